"""Launch code for templates/depthwise.py."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from layerswap.backends.triton import load
from layerswap.backends.triton.launch import Launch, Variant, index_type, limits, number
from layerswap.errors import BackendError
from layerswap.ir import Node, Ref, gradient
from layerswap.kinds.depthwise.triton_source import Maths, Tiling, source
from layerswap.runtime.call import Call, Spec, format_of, is_channels_last, spec_of
from layerswap.runtime.stages import Stages, Value
from layerswap.trace.program import per_program

_WARPS = 4
_PROGRAMS = 8  # for each SM, where programs sum over many tiles
_HELD = 64  # registers that a thread may spend on the sums of the taps
_UNROLLED = 4096  # pairs of a tap and a column: more would take minutes to compile

_maths = per_program(Maths)


@dataclass(eq=False)
class Depthwise(Variant):
    name: str
    maths: Maths
    tiling: Tiling

    @cached_property
    def source(self) -> str:
        return source(self.maths, self.tiling)

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        launches = _Launches(self, stages)
        y, shape = stages.empty(launches.output), launches.output.shape
        launches.add("forward", launches.blocks(shape) * launches.tiles(shape), y=y)
        return {"y": y}, {}

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        maths, schedule, tiling, x = self.maths, self.maths.schedule, self.tiling, stages.call.x
        launches, learns = _Launches(self, stages), len(needs) > ("x" in needs)
        grad = stages.read(gradient("y"), x.dtype, format_of(x))
        registers = (
            len(maths.tapped) * tiling.groups * tiling.group * tiling.across * maths.dtype.itemsize // 4
        )
        all_held = registers <= _HELD and not maths.is_long
        held = 0 if not (learns and maths.tapped) else tiling.groups if all_held else 1
        # Where each group of taps has programs of its own, they should not all repeat the sweeps.
        staged = 0 < held < tiling.groups and bool(schedule.backward.reductions)
        count = len(maths.fields) if staged else maths.gathered if "x" in needs else 0

        def field(node: Node) -> Value:
            dtype = x.dtype if maths.is_selection(node) else maths.dtype
            return grad if node is schedule.grad_y else stages.empty(launches.output._replace(dtype=dtype))

        fields, found, totals = tuple(map(field, maths.fields[:count])), {}, {}
        if staged:
            totals = launches.totals(grad, fields, True, 0) | launches.totals(grad, fields, False, held)
        elif learns or any(value is not grad for value in fields):
            totals = launches.totals(grad, fields, True, held)
        if "x" in needs:
            found["x"] = stages.empty(spec_of(x))
            programs = launches.blocks(x.shape) * launches.tiles(x.shape, tiling.windows[-1].stride)
            launches.add("at_inputs", programs, fields=fields[: maths.gathered], out=found["x"])
        return (
            found | schedule.gradients(stages, [totals[at] for at in sorted(totals)], needs)
            if learns
            else found
        )


class _Launches:
    """The launches of one pass, and the arguments that they share."""

    def __init__(self, variant: Depthwise, stages: Stages) -> None:
        call, tiling, x = stages.call, variant.tiling, stages.call.x
        self.variant, self.stages, self.maths, self.tiling = variant, stages, variant.maths, tiling
        self.output = call.program.kind.outputs(call)["y"]
        sizes = [x.shape[0], x.shape[1] // tiling.across]
        for shape in (x.shape, self.output.shape):
            sizes += [*(1,) * (5 - x.ndim), *shape[2:-1], shape[-1] // tiling.span]
        values, count = self._hoisted(), len(self.maths.schedule.tables)
        self.shared = dict(zip(("N", "C", "D", "H", "W", "OD", "OH", "OW"), sizes, strict=True)) | {
            "x": stages.read("x", None, format_of(x)),
            "tables": tuple(self._by_tap(table) if tiling.last else table for table in values[:count]),
            "numbers": tuple(number(stages, node.attr) for node in self.maths.schedule.numbers),
            "operands": tuple(values[count:]),
            "INDEX": index_type(x.numel(), math.prod(self.output.shape), call.tensors["weight"].numel()),
        }

    def _hoisted(self) -> list[Value]:
        """The tables and the operands. Plain parameters need no launch, not even a cast."""
        stages, schedule = self.stages, self.maths.schedule
        nodes, tensors = (*schedule.tables, *schedule.operands), stages.call.tensors
        inputs = all(node.op == "input" for node in nodes)
        if inputs and all(node.axes or tensors[node.attr.name].ndim == 1 for node in nodes):
            return [stages.read(node.attr.name) for node in nodes]
        return stages.unpack(stages.add(schedule.hoisted, stages.live_call()), len(nodes))

    def _by_tap(self, table: Value) -> Value:
        """`[K, C]`, so that a tap's channels are one vector."""
        stages, shape = self.stages, (self.output.shape[1], self.maths.schedule.taps)
        return stages.add(torch.as_strided_copy, table, shape[::-1], (1, shape[1]))

    def blocks(self, shape: Sequence[int]) -> int:
        return cdiv(shape[1], self.tiling.width)

    def tiles(self, shape: Sequence[int], stride: int = 1) -> int:
        rows = shape[0] * math.prod(shape[2:-1])
        return cdiv(rows * cdiv(shape[-1], self.tiling.strip * stride), self.tiling.block)

    def add(self, name: str, programs: int, **arguments: Any) -> None:
        call, kernel = self.stages.call, getattr(load.load("depthwise", self.variant.source), name)
        launch = Launch(self.variant, kernel, call.x, num_warps=_WARPS, enable_fp_fusion=self.maths.contract)
        launch.stage(self.stages, (programs,), **self.shared, **arguments)

    def totals(self, grad: Value, fields: tuple[Value, ...], compute: bool, held: int) -> dict[int, Value]:
        """Launch `at_outputs`, and sum its parts."""
        stages, maths, shape = self.stages, self.maths, self.output.shape
        every = maths.schedule.total_shapes(stages.call)
        shapes = {
            at: every[at] for at in (*(maths.plain if compute else ()), *(maths.tapped if held else ()))
        }
        widths = [math.prod(each) for each in shapes.values()]
        programs = self.blocks(shape) * (self.tiling.groups if held == 1 else 1)
        parts = min(self.tiles(shape), cdiv(_PROGRAMS * limits(stages.call.x).sms, programs))
        row = next(iter(shapes.values())) if len(shapes) == 1 else (sum(widths),)
        partials = stages.empty(Spec((parts, *row) if parts > 1 else row, maths.dtype))
        own = {
            "grad": grad,
            "fields": fields,
            "partials": partials,
            "parts": parts,
            "COMPUTE": compute,
            "HELD": held,
        }
        self.add("at_outputs", programs * parts, **own)
        sums = stages.add(Tensor.sum, partials, 0) if parts > 1 and shapes else partials
        if len(shapes) <= 1:
            return dict.fromkeys(shapes, sums)
        pieces = stages.unpack(stages.add(Tensor.split_with_sizes, sums, widths), len(widths))
        return {
            at: stages.add(Tensor.view, piece, shapes[at]) for at, piece in zip(shapes, pieces, strict=True)
        }


def _crowded(call: Call) -> bool:
    """Whether the backward keeps several reductions for each output in registers, as that of `amax` does."""
    return len(_maths(call.program).schedule.backward.reductions) > 1


def _tiling(call: Call, name: str) -> Tiling:
    """`vector` takes the widest loads, `long` longer strips, and `scalar` neither."""
    x, windows = call.x, call.geometry.windows
    along, last = windows[-1], is_channels_last(x)
    widest = 1 if name == "scalar" else 16 // x.element_size()
    if last:
        vector = math.gcd(x.shape[1], widest // 2 if name == "long" else widest)
        longest = min(8 if name == "long" else 4, 16 // vector) // (2 if _crowded(call) else 1)
        strip = 1 if name == "scalar" else max(1, longest // along.stride)
        width = min(32, next_power_of_2(x.shape[1]))
        block = 32 * _WARPS * vector // width
    else:
        vector = math.gcd(x.shape[-1], along.outputs(x.shape[-1]), widest) if along.stride <= 2 else 1
        strip, width, block = vector * (2 if name == "long" and vector < 8 else 1), 1, 32 * _WARPS
    return Tiling(windows, call.tensors["weight"].shape[0] // x.shape[1], last, vector, strip, block, width)


def variant_key(call: Call) -> Hashable:
    return _tiling(call, "vector"), _tiling(call, "long")


def variants(call: Call) -> list[Variant]:
    names: dict[Tiling, str] = {}
    for name in ("scalar",) if _maths(call.program).is_long else ("vector", "long", "scalar"):
        tiling = _tiling(call, name)
        if tiling.group * tiling.strip * tiling.windows[-1].stride <= _UNROLLED:
            names.setdefault(tiling, name)
    if not names:
        window = call.geometry.windows[-1]
        raise BackendError(f"there is no Triton kernel for {window.size} taps at a stride of {window.stride}")
    return [Depthwise(name, _maths(call.program), tiling) for tiling, name in names.items()]
