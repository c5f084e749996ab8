"""A traced step as a program, so that the runtime plans, compiles, checks and exports it like any other."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from layerswap.engine.recurrence import Extent, Loop, Recurrence
from layerswap.engine.step import Buffer, Per, Use, masked
from layerswap.engine.tiled.recurrence import TiledRecurrence
from layerswap.engine.tiled.step import TiledStep
from layerswap.ir import Ref, Trace
from layerswap.programs.call import Call, CallKind, Program, register
from layerswap.programs.stages import Stages, Value
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling.tracing import Traced, as_in_version_2

KIND = "unroll"
LIVE = "live"  # [T, B]: 1 within a sample's length, and 0 beyond it


class Geometry(NamedTuple):
    reverse: bool = False


class _Unrolled(Loop):
    """The way from a step's own tensors to the engine's buffers, through the work that runs once a call."""

    def bind(self, traced: Traced) -> None:
        step, self.once, self.sources = traced.lowered
        self.floats = {leaf.name for leaf in traced.inputs if leaf.dtype.is_floating_point}
        self.results = {buffer.name for buffer in step.backward} | step.matrices.keys()
        self.shapes = {leaf.name: leaf.shape for leaf in traced.inputs}
        self.owners = {source: name for name, source in self.sources.items()}

    def extent(self, call: Call) -> Extent:
        steps, batch = call.x.shape[:2]
        return Extent(steps * batch, batch, steps, call.geometry.reverse)

    def _evaluated(self, stages: Stages, wanted: Sequence[str], found: Mapping[str, Value]) -> list[Value]:
        order, reads = self.once.plan(wanted)
        given = {
            n: found.get(n) or stages.read(n, self.step.real if n in self.floats else None) for n in reads
        }
        return stages.unpack(
            stages.add(self.once.evaluate, order, wanted, given, stages.call.x.device), len(wanted)
        )

    def read(self, stages: Stages, name: str, dtype: torch.dtype | None) -> Value:
        if name in stages.call.tensors:
            return stages.read(name, dtype)
        return stages.once(
            (name, dtype), lambda: stages.add(Tensor.to, self._evaluated(stages, [name], {})[0], dtype)
        )

    def shape(self, call: Call, name: str) -> tuple[int, ...] | None:
        """A sum that nothing but one gradient reads takes that operand's shape."""
        read = any(name in self.once.operations[one].reads for one in self._backward_order)
        return None if read else super().shape(call, self.owners.get(name, name))

    @cached_property
    def _backward_order(self) -> list[str]:
        return self.once.plan(self.sources.values())[0]

    def results_for(self, needs: Collection[str]) -> frozenset[str]:
        return frozenset(
            self.results.intersection(self.once.plan([self.sources.get(n, n) for n in needs])[1])
        )

    def gradients(
        self, stages: Stages, needs: Collection[str], found: Mapping[str, Value]
    ) -> dict[str, Value]:
        sources, specs = (
            {name: self.sources.get(name, name) for name in needs},
            self.result_specs(stages.call),
        )
        derived = [source for source in sources.values() if source not in found]
        values = {
            **found,
            **dict(zip(derived, self._evaluated(stages, derived, found) if derived else (), strict=True)),
        }
        grads = {}
        for name, source in sources.items():
            shape = tuple(stages.call.tensors[name].shape)
            fits = source not in found or specs[source].shape == shape
            # Two gradients may be views of one sum, and a step that scales one must leave the other.
            grads[name] = (
                values[source]
                if fits
                else stages.add(Tensor.clone, stages.add(Tensor.view, values[source], shape))
            )
        if derived:
            return dict(
                zip(
                    grads,
                    stages.unpack(stages.add(_unaliased, list(grads.values())), len(grads)),
                    strict=True,
                )
            )
        return grads


class _InRows(_Unrolled, Recurrence):
    pass


class _InTiles(_Unrolled, TiledRecurrence):
    pass


def _loop_of(traced: Traced, has_lengths: bool) -> _Unrolled:
    step, live = traced.lowered.step, Buffer(Use.INPUT, LIVE, 1, Per.ROW)
    loop: _Unrolled = (
        _InTiles(step, LIVE if has_lengths else None)
        if isinstance(step, TiledStep)
        else _InRows(masked(step, live) if has_lengths else step)
    )
    loop.bind(traced)
    return loop


def _unaliased(grads: Sequence[Tensor]) -> list[Tensor]:
    starts = [grad.untyped_storage().data_ptr() for grad in grads]
    return [
        grad.clone() if start in starts[:at] else grad
        for at, (grad, start) in enumerate(zip(grads, starts, strict=True))
    ]


@dataclass(frozen=True, eq=False, kw_only=True)
class UnrolledProgram(Program):
    traced: Traced
    recurrence: _Unrolled
    has_lengths: bool

    @cached_property
    def key(self) -> str:
        traced, once = self.traced, self.recurrence.once
        operations = [(getattr(one.function, "__name__", ""), one[1:]) for one in once.operations.values()]
        parts = [self.recurrence.key, traced.inputs, traced.outputs, operations, traced.lowered.gradients]
        return f"{self.name}.{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return self.differentiable

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(leaf.name for leaf in self.traced.inputs)

    @cached_property
    def learns(self) -> frozenset[str]:
        return frozenset(self.reads & {*self.recurrence.results, *self.recurrence.sources})

    @property
    def frozen(self) -> frozenset[str]:
        return frozenset(leaf.name for leaf in self.traced.inputs if not leaf.learns)

    def register_with(self, operands: Sequence[str]) -> None:
        """Version 2 named the tensors that a step reads by other paths, and those names are in the key."""
        own = [*(leaf.name for leaf in self.traced.inputs), *self.noise, *[LIVE] * self.has_lengths]
        if [name.rpartition(".")[2] for name in own] == [name.rpartition(".")[2] for name in operands]:
            with suppress(Unsupported):
                program_of(as_in_version_2(self.traced, operands), self.name, self.has_lengths)

    def widened(self, dtype: torch.dtype) -> Self:
        return replace(self, dtype=dtype)


StepCall = Call[UnrolledProgram]


def program_of(traced: Traced, name: str, has_lengths: bool) -> UnrolledProgram:
    if (name, has_lengths) not in traced.programs:
        recurrence = _loop_of(traced, has_lengths)
        step = recurrence.step
        program = traced.programs[name, has_lengths] = UnrolledProgram(
            name=name,
            kind=CallKind.named(KIND),
            dtype=step.real,
            trace=Trace(step.graph, {Ref("step", at): node for at, node in enumerate(step.roots)}, {}),
            differentiable=tuple(leaf.name for leaf in traced.outputs),
            noise=tuple(leaf.name for leaf in traced.noise),
            traced=traced,
            recurrence=recurrence,
            has_lengths=has_lengths,
        )
        register(program)
    return traced.programs[name, has_lengths]  # type: ignore[no-any-return]
