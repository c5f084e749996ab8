"""Keeps what earlier releases stored readable: the paths that their pickles name, and their exported ops."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# Each old module, and where the names that it had now live.
_MOVED = {
    "layers.conv": dict.fromkeys(("Conv1d", "Conv2d", "Conv3d"), "kinds.depthwise.layers"),
    "layers.lstm": dict.fromkeys(("LSTM", "LSTMCell"), "kinds.recurrent.layers"),
    "layers.norm": dict.fromkeys(("BatchNorm", "SyncBatchNorm"), "kinds.norm.layers"),
    "layers.state": {"State": "kinds.recurrent.state"},
    "ops": {},
    "ops.binding": {"Binding": "runtime.binding", "Options": "runtime.options"},
    "swap.fold": {"Folded": "swap.graph_folds"},
}
FIRST_KINDS = ("batch_norm", "lstm", "depthwise_conv")  # those of version 1


def _moved(homes: dict[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    return getattr(import_module(f"layerswap.{homes[name]}"), name)


def keep_old_paths() -> None:
    for old, homes in _MOVED.items():
        module = sys.modules[f"layerswap.{old}"] = ModuleType(f"layerswap.{old}")
        vars(module)["__getattr__"] = partial(_moved, homes)


def keep_old_ops(library: Any) -> None:
    """Version 1 exported `layerswap::<kind>`, with its numbers in a tensor and a cell's two biases summed."""
    import torch

    from layerswap.kinds import kind_named
    from layerswap.runtime.options import as_bits

    def forward(kind: str, program: str, names: str, tensors: Any, scalars: Any, geometry: Any) -> Any:
        numbers, count = scalars.tolist()[1:], len(kind_named(kind).numbers[:1])
        names = ",".join(kind_named(kind).optional.get(name, name) for name in names.split(","))
        op = getattr(torch.ops.layerswap, f"{kind}_forward")
        results = op(program, names, tensors, geometry, numbers[:count], 0, [*map(as_bits, numbers[count:])])
        return results + [torch.empty(0)] * 5  # the graph may also pick out what was saved, and drop it

    for kind in FIRST_KINDS:
        library.define(
            f"{kind}(str program, str names, Tensor[] tensors, Tensor scalars, int[] geometry) -> Tensor[]"
        )
        library.impl(kind, partial(forward, kind), "CompositeImplicitAutograd")
