"""The op that `torch.export` records. It carries its program's maths, so that any process can run it.

Saved files name it. Unlike `<kind>_forward` it returns only the outputs, so a file does not depend on what
a release's kernels save for the backward. None of its lists is ever empty: AOTInductor would pass None.

`torch.export.load` needs it defined, so importing this must cost little and change nothing else. Its kernels
are in runtime/exported.py, and are imported on the first call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from layerswap.importing import when_imported
from layerswap.kind import Kind
from layerswap.torch_private.compiling import functional_mode

KERNELS: dict[str, Callable[..., Any]] = {}
_TAGS = {"exported": (), "exported_uncaptured": (torch.Tag.cudagraph_unsafe,)}
_SCHEMA = "(str program, str names, Tensor[] tensors, int[] geometry, str numbers, int layer_id) -> Tensor[]"
_library = torch.library.Library("layerswap", "FRAGMENT")


def _kernel(name: str, *arguments: Any, **keywords: Any) -> Any:
    if not KERNELS:
        Kind.all()  # which imports the families, and they the kernels
    return KERNELS[name](*arguments, **keywords)


def _define(name: str) -> None:
    _library.define(name + _SCHEMA, tags=_TAGS[name])
    op = getattr(torch.ops.layerswap, name).default
    _library.impl(name, partial(_kernel, "forward"), "CompositeExplicitAutograd")
    _library.impl(name, partial(_kernel, "autograd", op), "Autograd")
    torch.library.register_fake(op, partial(_kernel, "fake"), lib=_library)
    torch.library.register_torch_dispatch(op, functional_mode(), partial(_kernel, "functional"), lib=_library)


def _count_flops(counter: Any) -> None:
    ops = [getattr(torch.ops.layerswap, name) for name in _TAGS]
    counter.register_flop_formula(ops, get_raw=True)(partial(_kernel, "flops"))


for _name in _TAGS:
    _define(_name)
when_imported("torch.utils.flop_counter", _count_flops)
