"""Launch code for templates/norm.py."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from triton import cdiv

from layerswap.backends.triton import load
from layerswap.backends.triton.launch import Launch, Variant, halves, is_worth_tuning, number
from layerswap.ir import Ref
from layerswap.kinds.norm import tiling
from layerswap.kinds.norm.geometry import MOMENTUM, sizes_of
from layerswap.kinds.norm.maths import Stream
from layerswap.kinds.norm.passes import OF_CHUNK, OF_SAMPLE, NormPass
from layerswap.kinds.norm.tiling import Tiling
from layerswap.kinds.norm.triton_source import NormSource, source_of
from layerswap.programs.formulas import FormulaCall
from layerswap.programs.layout import Spec
from layerswap.programs.stages import Stages, Value

_SUMMED = 32  # columns for each program of `total`


class _Job(IntEnum):
    """What a launch does about the reductions that are still in parts. The template has the same names."""

    COMBINE_AND_SWEEP = 0
    ONLY_COMBINE = 1
    ONLY_SWEEP = 2


@dataclass(eq=False)
class Norm(Variant):
    filled: NormSource
    tiling: Tiling
    last_resort: bool = False

    def __post_init__(self) -> None:
        whole = "held" if self.tiling.held else "whole"
        self.name = whole if self.tiling.whole else f"split-{self.tiling.programs}"

    @property
    def source(self) -> str:
        return self.filled.text

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        return _Pass(self, stages, False).forward(save)

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        return _Pass(self, stages, True).gradients(needs)


class _Pass(NormPass):
    def __init__(self, variant: Norm, stages: Stages, backward: bool) -> None:
        super().__init__(stages, backward)
        self.variant, self.source = variant, variant.filled
        self.cut = tiling.cut(self.call, self.sizes, variant.tiling, backward)
        self.rows = self.sizes.samples if self.maths.per_sample else self.sizes.chunks * self.cut.parts
        self.outs: dict[Ref, Value] = {}
        self.shared: dict[str, Any] = {}

    def stream_dtype(self, ref: Ref) -> torch.dtype:
        return self.spec.dtype if ref.name == "y" else self.call.tensors[ref.name].dtype

    def launch(self, sweeps: range, finishes: bool) -> None:
        stages, source, cut = self.stages, self.source, self.cut
        self.shared = self.shared or self._shared_arguments()
        columns = [self.results.get((ref.name, ref.role), (None,))[0] for ref in self.plan.results]
        writes = finishes and (any(columns) or self.count is not None)
        steps = list(self._steps(sweeps, writes, writes or not finishes or bool(self.tables[self.backward])))
        for first, end, pending, job in steps:
            is_last = writes and (first, end) == steps[-1][:2]
            stores = bool(self.outs) and any(sweep.stores for sweep in source.sweeps[first:end])
            self._kernel("norm", num_warps=cut.warps, enable_fp_fusion=source.contract).stage(
                stages,
                (cut.slabs * self.sizes.chunks * (1 if job == _Job.ONLY_COMBINE else cut.parts),),
                outs=tuple(map(self.outs.get, self.plan.stores)) if stores else (),
                columns=tuple(columns) if is_last and any(columns) else (),
                momentum=number(stages, MOMENTUM) if is_last and self.in_place else None,
                share=self._number(self.share) if is_last and self.share else None,
                count=self.count if is_last else None,
                job=int(job),
                OUTS=len(self.plan.stores) * stores,
                COLUMNS=len(columns) if is_last and any(columns) else 0,
                FIRST=first,
                END=end,
                PENDING=pending,
                **self.shared,
            )
        if finishes:
            self._total([self._slabs(ref) for ref in source.sums if self.backward and ref in self.stores])

    def sum_chunks(self, parts: dict[str, Value]) -> dict[str, Value]:
        likes = {name: self.call.tensors[name] for name in parts}
        grads = {name: self.stages.empty(Spec(like.shape, like.dtype)) for name, like in likes.items()}
        self._total([(parts[name], grads[name], self.sizes.chunks, likes[name].numel()) for name in parts])
        return grads

    def _kernel(self, name: str, **options: Any) -> Launch:
        kernel = getattr(load.load("norm", self.source.text), name)
        return Launch(self.variant, kernel, self.stages, **options)

    def _number(self, value: Value) -> Value:
        return value if self.real == torch.float32 else self.stages.add(halves, value)

    def _shared_arguments(self) -> dict[str, Any]:
        stages, source, sizes, own = self.stages, self.source, self.sizes, self.tables[self.backward]
        slabs = Spec((self.cut.slabs, sizes.samples, sizes.positions), self.real)
        for ref, (out, _) in self.stores.items():
            self.outs[ref] = out if self.maths.stream(ref) is Stream.DENSE else stages.empty(slabs)

        def table(ref: Ref, rows: int) -> Value | None:
            spec = Spec((len(self.plan.reductions), rows, sizes.channels), self.real)
            return own.get(ref) or (stages.empty(spec) if self.plan.reductions else None)

        def both(ref: Ref, rows: int) -> tuple[Value | None, ...]:
            return (
                (self.tables[False].get(ref), table(ref, rows)) if self.backward else (table(ref, rows), None)
            )

        totals, streams = both(OF_CHUNK, sizes.chunks), (self.read(node.attr) for node in source.elements)
        return {
            "streams": tuple(stream for stream in streams if stream is not None),
            "numbers": tuple(number(stages, node.attr) for node in source.numbers),
            "operands": tuple(stages.read(node.attr.name) for node in source.operands),
            "totals": totals,
            "partials": totals if self.variant.tiling.whole else both(OF_SAMPLE, self.rows),
            "BACKWARD": int(self.backward),
            **self.cut.arguments,
        }

    def _steps(self, sweeps: range, writes: bool, needs_totals: bool) -> Iterator[tuple[int, int, int, _Job]]:
        """FIRST, END, PENDING and the job of each launch."""
        source, before = self.source, len(self.maths.passes[False].sweeps) * self.backward
        first, end, opens = before + sweeps.start, before + sweeps.stop, source.opens
        pending = opens[first]
        if end > first and not (self.stores or source.sweeps[end - 1].reductions):
            end -= 1

        def in_parts(sweep: int) -> bool:
            return any("N" not in reduction.axes for reduction in source.reductions[pending : opens[sweep]])

        if self.variant.tiling.whole or end == first:
            job = _Job.COMBINE_AND_SWEEP if end > first else _Job.ONLY_COMBINE
            yield from [(first, end, pending, job)] * (end > first or writes)
            return
        for sweep in range(first, end):
            apart = self.variant.tiling.combines_apart and in_parts(sweep)
            for job in (_Job.ONLY_COMBINE, _Job.ONLY_SWEEP) if apart else (_Job.COMBINE_AND_SWEEP,):
                yield sweep, sweep + 1, pending, job
            pending = opens[sweep]
        if in_parts(end) and needs_totals:
            yield end, end, pending, _Job.ONLY_COMBINE

    def _slabs(self, ref: Ref) -> tuple[Value, Value, int, int]:
        shape = (self.cut.slabs, self.sizes.samples, self.sizes.positions)
        summed = 1 if self.maths.stream(ref) is Stream.SIDE else 2
        return self.outs[ref], self.stores[ref][0], math.prod(shape[:summed]), math.prod(shape[summed:])

    def _total(self, sums: list[tuple[Value, Value, int, int]]) -> None:
        """Each is its parts, its result, and the parts' height and width. Like ones share a launch."""
        alike = defaultdict(list)
        for part, out, *shape in sums:
            alike[tuple(shape)].append((part, out))
        for (height, width), pairs in alike.items():
            parts, outs = zip(*pairs, strict=True)
            arguments = {"parts": parts, "outs": outs, "height": height, "width": width, "COLUMNS": _SUMMED}
            self._kernel("total", num_warps=4).stage(self.stages, (cdiv(width, _SUMMED),), **arguments)


def variant_key(call: FormulaCall) -> Hashable:
    sizes, geometry = sizes_of(call), call.geometry
    layout = sizes.channels_last, sizes.transposed, tiling.units(call, sizes)
    tiles = sizes.group, tiling.is_short(call, sizes), tiling.held_tile(call, sizes, False)
    modes = int(geometry.update), bool(geometry.process_group)
    return *layout, *tiles, *modes, *tiling.tilings(call), is_worth_tuning(call.x)


def variants(call: FormulaCall) -> list[Variant]:
    return [Norm(source_of(call), each, not is_worth_tuning(call.x)) for each in tiling.tilings(call)]
