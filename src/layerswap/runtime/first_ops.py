"""The ops in programs that version 1 exported: `layerswap::<kind>`.

They have their numbers in a tensor, and a cell's two biases summed.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from layerswap.kind import FIRST_KINDS
from layerswap.runtime.binding import BoundKind
from layerswap.runtime.options import as_bits

_library = torch.library.Library("layerswap", "FRAGMENT")


def _forward(kind: str, program: str, names: str, tensors: Any, scalars: Any, geometry: Any) -> Any:
    numbers, count = scalars.tolist()[1:], len(BoundKind.named(kind).numbers[:1])
    names = ",".join(BoundKind.named(kind).optional.get(name, name) for name in names.split(","))
    op = getattr(torch.ops.layerswap, f"{kind}_forward")
    results = op(program, names, tensors, geometry, numbers[:count], 0, [*map(as_bits, numbers[count:])])
    return results + [torch.empty(0)] * 5  # the graph may also pick out what was saved, and drop it


def register() -> None:
    for kind in FIRST_KINDS:
        _library.define(
            f"{kind}(str program, str names, Tensor[] tensors, Tensor scalars, int[] geometry) -> Tensor[]"
        )
        _library.impl(kind, partial(_forward, kind), "CompositeImplicitAutograd")
