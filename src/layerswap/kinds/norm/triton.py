"""Launch code for templates/norm.py."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from triton import cdiv

from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import Launch, Variant, index_type, limits, number
from layerswap.ir import Ref, Role, gradient
from layerswap.kinds.norm import passes
from layerswap.kinds.norm.geometry import MOMENTUM
from layerswap.kinds.norm.passes import OF_CHUNK, OF_SAMPLE, Results, entries_of, schedule_of
from layerswap.runtime.call import Call, Spec, is_channels_last, spec_of
from layerswap.runtime.stages import Stages, Value
from layerswap.trace.program import Program, per_program

_TEMPLATE = Path(__file__).with_name("templates") / "norm.py"
_SMALL = 1 << 19  # bytes that one program sweeps in about the time of a launch
_SECTOR = 32  # bytes: the least that is worth reading at one place
_LINE = 32  # positions: parts start on a cache line
_WARPS = 8
_STREAMS = (Ref("x"), gradient("y"))


class Maths:
    """A program's schedule, in the order that the template takes it."""

    def __init__(self, program: Program) -> None:
        schedule = schedule_of(program)
        self.program, self.passes = program, (schedule.forward, schedule.backward)
        self.sweeps = (*schedule.forward.sweeps, *schedule.backward.sweeps)
        self.reductions = (*schedule.forward.reductions, *schedule.backward.reductions)
        self.opens = tuple(accumulate((len(sweep.reductions) for sweep in self.sweeps), initial=0))
        self.per_sample = any(reduction.axes for reduction in self.reductions)
        self.contract = emit.may_contract(*self.passes)

        given = schedule.forward.slots[: schedule.forward.given]
        self.numbers = [
            node for node in given[2:] if node.attr.role is Role.OPTION or node.attr.name == "eps"
        ]
        self.operands = [node for node in given[2:] if node not in self.numbers]
        self.slots = (*given[:2], *self.numbers, *self.operands, *self.reductions)
        self.sides = [node for node in schedule.elements if node.attr not in _STREAMS]
        self.elements = [*self.sides, *(program.ir.graph.input(ref, "NS") for ref in _STREAMS)]

    @cached_property
    def source(self) -> str:
        program, exact, slots = self.program, self.passes[0].exact, {"slots": self.slots}
        terms: list[emit.Case] = [
            ({"uniform": sweep.uniforms, "elements": self.elements}, [sweep.terms, sweep.stores])
            for sweep in self.sweeps
        ]
        return load.render(
            [_TEMPLATE],
            program.signature.dtype,
            emit.constants(
                REDUCTIONS=[emit.REDUCTION_CODES[reduction.op] for reduction in self.reductions],
                EACH=[bool(reduction.axes) for reduction in self.reductions],
                OPENS=self.opens,
                SAVED=len(self.passes[0].reductions),
                OPERANDS=[(node.attr.at, entries_of(program, node.attr.name)) for node in self.operands],
                RESULT_AT=[[ref.at for ref in each.results] for each in self.passes],
                RESULT_ENTRIES=[
                    [entries_of(program, ref.name) for ref in each.results] for each in self.passes
                ],
                TRACKED=[[ref.role is Role.OPERAND for ref in each.results] for each in self.passes],
            ),
            emit.switch("uniforms", [(slots, [sweep.uniforms]) for sweep in self.sweeps], exact),
            emit.switch("terms", terms, exact),
            emit.switch("results", [(slots, [list(each.results.values())]) for each in self.passes], exact),
        )


_maths = per_program(Maths)


class Cut(NamedTuple):
    """How a call is shared among programs."""

    arguments: dict[str, Any]  # the template's
    blocks: int  # of channels
    parts: int
    combine_separately: bool  # there are so many parts that they get a launch of their own


@dataclass(eq=False)
class Norm(Variant):
    maths: Maths
    whole: bool
    vectors: int  # 128-bit loads of each thread in one tile
    programs: int = 0  # for each SM

    def __post_init__(self) -> None:
        self.name = "whole" if self.whole else f"split-{self.programs}"

    @property
    def source(self) -> str:
        return self.maths.source

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        return passes.forward(stages, save, lambda dtype: dtype, partial(self._launch, stages, False, True))

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        return passes.backward(
            stages, needs, lambda dtype: dtype, partial(self._launch, stages, True, "x" in needs)
        )

    def _launch(
        self, stages: Stages, backward: bool, stores: bool, tables: dict[Ref, Value], results: Results
    ) -> Any:
        call, maths = stages.call, self.maths
        x, spec, real = call.x, spec_of(call.x), call.program.signature.dtype
        plan, cut, chunks = maths.passes[backward], self._cut(call, backward), call.geometry.chunks(x)

        def table(rows: int) -> Value | None:
            return (
                stages.empty(Spec((rows, len(plan.reductions), x.shape[1]), real))
                if plan.reductions
                else None
            )

        totals = partials = (tables.get(OF_CHUNK), table(chunks) if backward else None)
        if not self.whole:
            by_sample = tables.get(OF_SAMPLE)
            partials = (
                (by_sample, table(chunks * cut.parts))
                if backward
                else (by_sample or table(chunks * cut.parts), None)
            )
        out = stages.empty(spec) if stores else None
        columns = [results.tensors.get((ref.name, ref.role), (None,))[0] for ref in plan.results]
        shared = {
            "dense": tuple(stages.read(ref, x.dtype, spec.format) for ref in _STREAMS[: 1 + backward]),
            "sides": tuple(stages.read(node.attr) for node in maths.sides),
            "numbers": tuple(number(stages, node.attr) for node in maths.numbers),
            "operands": tuple(stages.read(node.attr.name) for node in maths.operands),
            "totals": totals,
            "partials": partials,
            "WHOLE": self.whole,
            "BACKWARD": int(backward),
            "INDEX": index_type(x.numel(), chunks * cut.parts * len(maths.reductions) * x.shape[1]),
            **cut.arguments,
        }
        kernel = load.load("norm", self.source).norm
        steps = list(self._steps(backward, stores, any(columns), cut.combine_separately))
        for index, (first, end, pending) in enumerate(steps, 1):
            is_last = index == len(steps)
            Launch(self, kernel, x, num_warps=_WARPS, enable_fp_fusion=maths.contract).stage(
                stages,
                (cut.blocks * chunks * (cut.parts if end > first else 1),),
                out=out if any(sweep.stores for sweep in maths.sweeps[first:end]) else None,
                columns=tuple(columns) if is_last and any(columns) else (),
                momentum=number(stages, MOMENTUM) if is_last and results.in_place else None,
                count=results.count if is_last else None,
                COLUMNS=len(columns) if is_last and any(columns) else 0,
                FIRST=first,
                END=end,
                PENDING=pending,
                **shared,
            )
        return out

    def _steps(
        self, backward: bool, store: bool, results: bool, separately: bool
    ) -> Iterator[tuple[int, int, int]]:
        """FIRST, END and PENDING of each launch."""
        sweeps, opens, middle = self.maths.sweeps, self.maths.opens, len(self.maths.passes[0].sweeps)
        first, end = (middle, len(sweeps)) if backward else (0, middle)
        pending = opens[first]
        if end > first and not (store or sweeps[end - 1].reductions):
            end -= 1

        def in_parts(sweep: int) -> bool:
            return not all(reduction.axes for reduction in self.maths.reductions[pending : opens[sweep]])

        if self.whole or end == first:
            yield first, end, pending
            return
        for sweep in range(first, end):
            if separately and in_parts(sweep):
                yield sweep, sweep, pending
                pending = opens[sweep]
            yield sweep, sweep + 1, pending
            pending = opens[sweep]
        if in_parts(end) and (results or not backward):
            yield end, end, pending

    def _cut(self, call: Call, backward: bool) -> Cut:
        x = call.x
        samples, channels, length = x.shape[0], x.shape[1], x.shape[2:].numel()
        chunk, last, vector = call.geometry.chunk(x), _is_last(x), 16 // x.element_size()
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
            programs = self.programs * limits(x).sms // (blocks * call.geometry.chunks(x))
            span = cdiv(chunk * length, max(2, min(programs, chunk * length // block)) * _LINE) * _LINE
        parts = cdiv(chunk * length, span)
        sizes = {"samples": samples, "length": length // along, "channels": channels // across}
        sizes |= {"chunk": chunk, "span": span // along, "parts": parts}
        tile = {"LAST": last, "ALONG": along, "ACROSS": across, "BLOCK": block, "WIDTH": width}
        return Cut(sizes | tile, blocks, parts, parts * 4 > span)


def _is_last(x: Tensor) -> bool:
    return is_channels_last(x) or x.shape[2:].numel() == 1


def _units(x: Tensor) -> tuple[int, int]:
    """The elements in an aligned vector along the positions and across the channels."""
    vector = 16 // x.element_size()
    return (1, math.gcd(x.shape[1], vector)) if _is_last(x) else (math.gcd(x.shape[2:].numel(), vector), 1)


def _suits_one_launch(call: Call) -> bool:
    """Whether the programs of `whole` would each have little to do, and fill the chip if they need to."""
    x = call.x
    share = call.geometry.chunk(x) * x.shape[2:].numel() * (_SECTOR if _is_last(x) else x.element_size())
    return share <= _SMALL and (x.nbytes <= 4 * _SMALL or 2 * x.nbytes >= share * limits(x).sms)


def variant_key(call: Call) -> Hashable:
    return _is_last(call.x), _units(call.x), _suits_one_launch(call), int(call.geometry.update)


def variants(call: Call) -> list[Variant]:
    maths = _maths(call.program)
    split: list[Variant] = [Norm(maths, False, *shape) for shape in ((2, 4), (4, 2), (2, 12))]
    if _suits_one_launch(call) and maths.passes[0].reductions and not maths.per_sample:
        return [Norm(maths, True, 2), split[0]]
    return split
