"""Launch templates/norm.py."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerswap.backends.call import Call, Tensors, dense, empty, empty_saved, is_channels_last, stacked
from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import Variant, cdiv, dtypes, index_type, limits, on_device, packed
from layerswap.ir import Node, Ref
from layerswap.schedule import schedule_norm
from layerswap.trace.program import Program

_SMALL = 1 << 19  # bytes that one program sweeps in about the time of a launch
_SECTOR = 32  # bytes: the least that is worth reading at one place
_LINE = 32  # positions: parts start on a cache line
_WARPS = 8


class Maths:
    """A program's schedule, in the order that the template takes it."""

    def __init__(self, program: Program) -> None:
        schedule = schedule_norm(program.ir)
        self.dtype, self.passes = program.signature.dtype, (schedule.forward, schedule.backward)
        self.sweeps = (*schedule.forward.sweeps, *schedule.backward.sweeps)
        self.folds = (*schedule.forward.folds, *schedule.backward.folds)
        self.opens = tuple(accumulate((len(sweep.folds) for sweep in self.sweeps), initial=0))
        self.per_sample = any(fold.axes for fold in self.folds)
        self.contract = emit.may_contract(*self.passes)

        given = schedule.forward.slots[: schedule.forward.given]
        scalars = {"eps", *(f"option.{name}" for name in program.runtime)}
        self.numbers = [node for node in given[2:] if node.attr.name in scalars]
        self.operands = [node for node in given[2:] if node.attr.name not in scalars]
        self.slots = (*given[:2], *self.numbers, *self.operands, *self.folds)
        self.sides = [node for node in schedule.elements if node.attr.name not in ("x", "grad.y")]
        self.elements: list[Node] = [
            *self.sides,
            *(program.ir.graph.input(Ref(name), "NS") for name in ("x", "grad.y")),
        ]

    @cached_property
    def source(self) -> str:
        exact, slots = self.passes[0].exact, {"slots": self.slots}
        terms: list[emit.Case] = [
            ({"uniform": sweep.uniforms, "elements": self.elements}, [sweep.terms, sweep.stores])
            for sweep in self.sweeps
        ]
        return load.render(
            "norm",
            self.dtype,
            emit.constants(
                FOLDS=[emit.FOLD_CODES[fold.op] for fold in self.folds],
                EACH=[bool(fold.axes) for fold in self.folds],
                OPENS=self.opens,
                SAVED=len(self.passes[0].folds),
            ),
            emit.switch("uniforms", [(slots, [sweep.uniforms]) for sweep in self.sweeps], exact),
            emit.switch("terms", terms, exact),
            emit.switch("results", [(slots, [list(each.results.values())]) for each in self.passes], exact),
        )


_maths = cache(Maths)


class Cut(NamedTuple):
    """How a call is shared among programs; see the template for the names."""

    sizes: tuple[int, ...]
    tile: dict[str, Any]
    blocks: int
    parts: int
    apart: bool  # there are so many parts that they are combined in a launch of their own


@dataclass(frozen=True)
class Norm:
    maths: Maths
    whole: bool
    vectors: int  # 128-bit loads of each thread in one tile
    programs: int = 0  # for each processor

    @property
    def name(self) -> str:
        return "whole" if self.whole else f"split-{self.programs}"

    @property
    def source(self) -> str:
        return self.maths.source

    @cached_property
    def _kernel(self) -> Any:
        return load.load("norm", self.source).norm

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        x = call.tensors["x"]
        y, saved = empty(x.shape, x), empty_saved(call)
        columns = self._run(call, (dense(x, x),), y, saved, True)
        outputs = {"y": y}
        for name in call.program.outputs[1:]:
            shape = call.tensors[name].shape
            parts = [columns[Ref(name, at)] for at in range(shape[1:].numel())]
            outputs[name] = parts[0] if len(shape) == 1 else torch.stack(parts, 2).view(-1, *shape)
        return outputs, saved

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        x = call.tensors["x"]
        found = {"x": empty(x.shape, x)} if "x" in needs else {}
        inputs = (dense(x, x), dense(grads["y"], x))
        columns = self._run(call, inputs, found.get("x"), saved, len(needs) > len(found))
        summed = {ref: column.sum(0) if len(column) > 1 else column[0] for ref, column in columns.items()}
        return found | stacked(call, summed, needs)

    def _run(
        self,
        call: Call,
        inputs: tuple[Tensor, ...],
        out: Tensor | None,
        saved: Sequence[Tensor],
        finish: bool,
    ) -> dict[Ref, Tensor]:
        """One pass, and its results, `[chunks, C]` each, if `finish`."""
        maths, x, backward = self.maths, inputs[0], len(inputs) > 1
        plan, cut, chunks = maths.passes[backward], self._cut(call, backward), call.chunks

        def table(rows: int) -> Tensor:
            return x.new_empty((rows, len(plan.folds), x.shape[1]), dtype=maths.dtype)

        totals = (saved[0], table(chunks)) if backward else (saved[0],)
        partials = totals
        if maths.folds and not self.whole:
            own = saved[1] if len(saved[1]) and not backward else table(chunks * cut.parts)
            partials = (saved[1], own) if backward else (own,)
        columns = {
            ref: x.new_empty((chunks, x.shape[1]), dtype=maths.dtype) for ref in plan.results if finish
        }
        sides = tuple(call.tensors[node.attr.name].contiguous() for node in maths.sides)
        numbers = tuple(packed(call.scalars[node.attr.name], maths.dtype) for node in maths.numbers)
        operands = tuple(call.per_channel(node.attr).contiguous() for node in maths.operands)  # type: ignore[union-attr]
        steps = list(self._steps(backward, out is not None, bool(columns), cut.apart))
        with on_device(x):
            for index, (first, end, pending) in enumerate(steps, 1):
                self._kernel[(cut.blocks * chunks * (cut.parts if end > first else 1),)](
                    inputs,
                    sides,
                    out if any(sweep.stores for sweep in maths.sweeps[first:end]) else None,
                    numbers,
                    operands,
                    totals,
                    partials,
                    tuple(columns.values()) if index == len(steps) else (),
                    *cut.sizes,
                    FIRST=first,
                    END=end,
                    PENDING=pending,
                    WHOLE=self.whole,
                    BACKWARD=int(backward),
                    INDEX=index_type(x, *partials),
                    num_warps=_WARPS,
                    enable_fp_fusion=maths.contract,
                    **cut.tile,
                )
        return columns

    def _steps(
        self, backward: bool, store: bool, results: bool, apart: bool
    ) -> Iterator[tuple[int, int, int]]:
        """FIRST, END and PENDING of each launch."""
        sweeps, opens, middle = self.maths.sweeps, self.maths.opens, len(self.maths.passes[0].sweeps)
        first, end = (middle, len(sweeps)) if backward else (0, middle)
        pending = opens[first]
        if end > first and not (store or sweeps[end - 1].folds):
            end -= 1

        def in_parts(sweep: int) -> bool:
            return not all(fold.axes for fold in self.maths.folds[pending : opens[sweep]])

        if self.whole or end == first:
            yield first, end, pending
            return
        for sweep in range(first, end):
            if apart and in_parts(sweep):
                yield sweep, sweep, pending
                pending = opens[sweep]
            yield sweep, sweep + 1, pending
            pending = opens[sweep]
        if in_parts(end) and (results or not backward):
            yield end, end, pending

    def _cut(self, call: Call, backward: bool) -> Cut:
        x = call.tensors["x"]
        samples, channels, length = x.shape[0], x.shape[1], x.shape[2:].numel()
        chunk, last, vector = min(call.chunk, samples), _is_last(x), 16 // x.element_size()
        along, across = _units(x)
        if last:
            width = _SECTOR // x.element_size() if self.whole else 32
        else:
            width = 8 if self.maths.per_sample else 1  # one sample of one channel is too little for a program
        # The backward reads two tensors and keeps more sums, which leaves registers for fewer elements.
        block = self.vectors * (min(vector, 4) if backward else vector) * 32 * _WARPS // width
        blocks = cdiv(channels, width)
        if self.whole:
            span = chunk * length
        elif self.maths.per_sample:
            span = length
        else:
            wanted = min(
                self.programs * limits(x).processors // (blocks * call.chunks), chunk * length // block
            )
            span = cdiv(chunk * length, max(2, wanted) * _LINE) * _LINE
        parts = cdiv(chunk * length, span)
        sizes = (samples, length // along, channels // across, chunk, span // along, parts)
        tile = {"LAST": last, "ALONG": along, "ACROSS": across, "BLOCK": block, "WIDTH": width}
        return Cut(sizes, tile, blocks, parts, parts * 4 > span)


def _is_last(x: Tensor) -> bool:
    return is_channels_last(x) or x.shape[2:].numel() == 1


def _units(x: Tensor) -> tuple[int, int]:
    """The elements in an aligned vector along the positions and across the channels."""
    vector = 16 // x.element_size()
    return (1, math.gcd(x.shape[1], vector)) if _is_last(x) else (math.gcd(x.shape[2:].numel(), vector), 1)


def _is_small(call: Call) -> bool:
    x = call.tensors["x"]
    positions = min(call.chunk, x.shape[0]) * x.shape[2:].numel()
    return positions * (_SECTOR if _is_last(x) else x.element_size()) <= _SMALL


def variant_key(call: Call) -> Hashable:
    x = call.tensors["x"]
    return dtypes(call), _is_last(x), _units(x), _is_small(call)


def variants(call: Call) -> list[Variant]:
    maths = _maths(call.program)
    split: list[Variant] = [Norm(maths, False, *shape) for shape in ((2, 4), (4, 2), (2, 12))]
    if _is_small(call) and maths.passes[0].folds and not maths.per_sample:
        return [Norm(maths, True, 2), split[0]]
    return split
