"""Keeps what earlier releases stored readable: the paths that their pickles name."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# Each old module, and where the names that it had now live. A colon gives a new name.
_MOVED = {
    "fold.steps": {"Step": "fold.spellings:FoldStep"},
    "fold.routes": {"Route": "compat:_Route", "Stop": "compat:_Stop"},
    "layers.conv": dict.fromkeys(("Conv1d", "Conv2d", "Conv3d"), "kinds.depthwise.layers"),
    "layers.lstm": dict.fromkeys(("LSTM", "LSTMCell"), "kinds.recurrent.layers"),
    "layers.norm": dict.fromkeys(("BatchNorm", "SyncBatchNorm"), "kinds.norm.layers"),
    "layers.state": {"State": "kinds.recurrent.state"},
    "ops": {},
    "ops.binding": {"Binding": "runtime.binding", "Options": "runtime.options"},
    "trace.program": {"source_of": "programs.formulas"},
    "swap.fold": {"Folded": "swap.graph_folds"},
}


class _Route:
    """A fold's steps, which were stored with the way from the layer to them."""

    def __new__(cls, host: str, layer: Any, steps: Any, *way: Any) -> Any:
        return steps


class _Stop:
    """A part of that way."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


def _moved(homes: dict[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    home, _, new_name = homes[name].partition(":")
    return getattr(import_module(f"layerswap.{home}"), new_name or name)


def keep_old_paths() -> None:
    for old, homes in _MOVED.items():
        module = sys.modules[f"layerswap.{old}"] = ModuleType(f"layerswap.{old}")
        vars(module)["__getattr__"] = partial(_moved, homes)
