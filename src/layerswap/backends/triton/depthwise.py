"""Launch templates/depthwise.py."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from layerswap.backends.call import Call, Tensors, dense, empty, empty_outputs, is_channels_last, stacked
from layerswap.backends.triton import load
from layerswap.backends.triton.depthwise_source import Maths, Tiling, source
from layerswap.backends.triton.launch import (
    Variant,
    cdiv,
    dtypes,
    index_type,
    limits,
    on_device,
    power_of_two,
)
from layerswap.errors import BackendError

_WARPS = 4
_PROGRAMS = 8  # for each processor, where programs sum over many tiles
_HELD = 64  # registers that a thread may spend on the sums of the taps
_UNROLLED = 4096  # pairs of a tap and a column: more would take minutes to compile
_ROOM = {"maxnreg": 255}  # or ptxas spills a few values of a large kernel, to fit one more program

_maths = cache(Maths)


@dataclass(frozen=True)
class Depthwise:
    name: str
    maths: Maths
    tiling: Tiling  # for the call that this variant was made for
    _modules: dict[Tiling, ModuleType] = field(default_factory=dict, compare=False)

    @property
    def source(self) -> str:
        return source(self.maths, self.tiling)

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        outputs = empty_outputs(call)
        run = self._prepared(call, outputs["y"])
        with on_device(run.x):
            run.module.forward[(run.blocks(run.y) * run.tiles(run.y),)](
                *run.inputs, run.y, *run.sizes, **run.options
            )
        return outputs, []

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        maths, schedule, x = self.maths, self.maths.schedule, call.tensors["x"]
        run = self._prepared(call, dense(grads["y"], x))
        tiling, grad, learns = run.tiling, run.y, len(needs) > ("x" in needs)
        registers = (
            len(maths.tapped) * tiling.groups * tiling.group * tiling.across * maths.dtype.itemsize // 4
        )
        held = 0 if not (learns and maths.tapped) else tiling.groups if registers <= _HELD else 1
        # Where each group of taps has programs of its own, they should not all repeat the sweeps.
        staged = 0 < held < tiling.groups and bool(schedule.backward.folds)
        count = len(maths.fields) if staged else maths.gathered if "x" in needs else 0
        fields = tuple(
            grad
            if node is schedule.grad_y
            else torch.empty_like(grad, dtype=grad.dtype if maths.is_selection(node) else maths.dtype)
            for node in maths.fields[:count]
        )
        found, totals = {}, {}
        with on_device(x):
            if staged:
                totals = run.totals(fields, True, 0) | run.totals(fields, False, held)
            elif learns or any(tensor is not grad for tensor in fields):
                totals = run.totals(fields, True, held)
            if "x" in needs:
                found["x"] = empty(x.shape, x)
                run.module.at_inputs[(run.blocks(x) * run.tiles(x, tiling.windows[-1].stride),)](
                    *run.inputs, fields[: maths.gathered], found["x"], *run.sizes, **run.options
                )
        if learns:
            ordered = [totals[at] for at in range(len(totals))]
            columns = schedule.gradients(call.per_channel, _weight(call, maths), ordered)
            found |= stacked(call, columns, needs)
        return found

    def _prepared(self, call: Call, y: Tensor) -> Run:
        tiling = _tiling(call, self.name)
        if tiling not in self._modules:
            self._modules[tiling] = load.load("depthwise", source(self.maths, tiling))
        return Run(call, y, self.maths, tiling, self._modules[tiling])


class Run:
    """The arguments that all launches of one call share. `y` is the output or its gradient."""

    def __init__(self, call: Call, y: Tensor, maths: Maths, tiling: Tiling, module: ModuleType) -> None:
        x = call.tensors["x"]
        self.x, self.y, self.maths, self.tiling, self.module = x, y, maths, tiling, module
        values, count = _hoisted(call, maths), len(maths.schedule.tables)
        tables = tuple((table.T if tiling.last else table).contiguous() for table in values[:count])
        self.inputs = (dense(x, x), tables, tuple(value.contiguous() for value in values[count:]))
        self.sizes = [x.shape[0], x.shape[1] // tiling.across]
        for shape in (x.shape, y.shape):
            self.sizes += [*(1,) * (5 - x.ndim), *shape[2:-1], shape[-1] // tiling.span]
        self.options: dict[str, Any] = {
            "INDEX": index_type(x, y, call.tensors["weight"]),
            "num_warps": _WARPS,
            "enable_fp_fusion": maths.contract,
            **(_ROOM if _crowded(call) else {}),
        }

    def blocks(self, tensor: Tensor) -> int:
        return cdiv(tensor.shape[1], self.tiling.width)

    def tiles(self, tensor: Tensor, stride: int = 1) -> int:
        rows = tensor.shape[0] * tensor.shape[2:-1].numel()
        return cdiv(rows * cdiv(tensor.shape[-1], self.tiling.strip * stride), self.tiling.block)

    def totals(self, fields: tuple[Tensor, ...], compute: bool, held: int) -> dict[int, Tensor]:
        """Launch `at_outputs`, and sum its parts."""
        maths, y = self.maths, self.y
        widths = dict.fromkeys(maths.plain if compute else (), y.shape[1])
        widths |= dict.fromkeys(maths.tapped if held else (), y.shape[1] * maths.schedule.taps)
        programs = self.blocks(y) * (self.tiling.groups if held == 1 else 1)
        parts = min(self.tiles(y), cdiv(_PROGRAMS * limits(y).processors, programs))
        partials = y.new_empty((parts, sum(widths.values())), dtype=maths.dtype)
        options = self.options | (_ROOM if compute and self.tiling.last else {})  # several channels a thread
        self.module.at_outputs[(programs * parts,)](
            *self.inputs, y, fields, partials, parts, *self.sizes, compute, held, **options
        )
        sums = (partials.sum(0) if parts > 1 else partials[0]).split(list(widths.values()))
        return {at: total.view(y.shape[1], -1) for at, total in zip(widths, sums, strict=False)}


def _weight(call: Call, maths: Maths) -> Tensor:
    return call.tensors["weight"].flatten(1).to(maths.dtype)


def _hoisted(call: Call, maths: Maths) -> list[Any]:
    """The tables and the per-channel values. Plain parameters need no launch, not even a cast."""
    nodes = (*maths.schedule.tables, *maths.schedule.channel)
    if all(node.op == "input" and node.attr.name in call.tensors for node in nodes):
        return [call.tensors["weight"].flatten(1) if n.axes else call.per_channel(n.attr) for n in nodes]
    return maths.schedule.hoisted(call.per_channel, _weight(call, maths))


def _crowded(call: Call) -> bool:
    """Whether the backward keeps several folds for each output in registers, as that of `amax` does."""
    return len(_maths(call.program).schedule.backward.folds) > 1


def _tiling(call: Call, name: str) -> Tiling:
    """`vector` takes the widest loads, `long` longer strips, and `scalar` neither."""
    x, windows = call.tensors["x"], tuple(call.windows)
    along, last = windows[-1], is_channels_last(x)
    widest = 1 if name == "scalar" else 16 // x.element_size()
    if last:
        vector = math.gcd(x.shape[1], widest // 2 if name == "long" else widest)
        longest = min(8 if name == "long" else 4, 16 // vector) // (2 if _crowded(call) else 1)
        strip = 1 if name == "scalar" else max(1, longest // along.stride)
        width = min(32, power_of_two(x.shape[1]))
        block = 32 * _WARPS * vector // width
    else:
        vector = math.gcd(x.shape[-1], along.outputs(x.shape[-1]), widest) if along.stride <= 2 else 1
        strip, width, block = vector * (2 if name == "long" and vector < 8 else 1), 1, 32 * _WARPS
    return Tiling(windows, call.tensors["weight"].shape[0] // x.shape[1], last, vector, strip, block, width)


def variant_key(call: Call) -> Hashable:
    return dtypes(call), _tiling(call, "vector")


def variants(call: Call) -> list[Variant]:
    names: dict[Tiling, str] = {}
    for name in ("vector", "long", "scalar"):
        tiling = _tiling(call, name)
        if tiling.group * tiling.strip * tiling.windows[-1].stride <= _UNROLLED:
            names.setdefault(tiling, name)
    if not names:
        window = call.windows[-1]
        raise BackendError(f"there is no Triton kernel for {window.size} taps at a stride of {window.stride}")
    return [Depthwise(name, _maths(call.program), tiling) for tiling, name in names.items()]
