"""Launch code for templates/norm.h."""

from __future__ import annotations

import ctypes
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch

from layerswap.backends.cpp import emit
from layerswap.backends.cpp.launch import (
    ENTRIES,
    POOL,
    entries,
    given,
    large,
    launch,
    native_dtype,
    threads_for,
)
from layerswap.backends.cpp.structs import Array, Struct
from layerswap.ir import Ref, Role
from layerswap.kinds.norm import passes
from layerswap.kinds.norm.geometry import MOMENTUM
from layerswap.kinds.norm.passes import OF_CHUNK, OF_SAMPLE, Results, entries_of, schedule_of
from layerswap.runtime.call import Call, is_channels_last, spec_of
from layerswap.runtime.stages import Stages, Value
from layerswap.schedule import Pass
from layerswap.trace.program import Program

_TEMPLATE = Path(__file__).with_name("templates") / "norm.h"


def _arguments(program: Program) -> Struct:
    schedule = schedule_of(program)
    return Struct(
        "NormArguments",
        pool=POOL,
        samples="i64",
        channels="i64",
        positions="i64",
        chunk="i64",
        streams=Array(len(schedule.elements), "const void*"),
        out="element*",
        saved=Struct("Reductions", of_chunk="real*", of_sample="real*"),
        given=Array(schedule.forward.given - 2, ENTRIES),  # after the two sizes
        results=Array(max(len(schedule.forward.results), len(schedule.backward.results)), ENTRIES),
        in_place="i64",
        momentum="double",
        count="i64*",
    )


def specialisation(call: Call) -> tuple[torch.dtype, bool]:
    # With one position the two layouts are the same memory, and only channels can fill a vector.
    return call.x.dtype, is_channels_last(call.x) or call.x.shape[2:].numel() == 1


def _is_side(program: Program, ref: Ref) -> bool:
    return ref.name in program.formula.inputs


def source(program: Program, dtype: torch.dtype, channels_last: bool) -> str:
    schedule = schedule_of(program)

    def emit_pass(name: str, plan: Pass) -> str:
        per_sample = [bool(slot.axes) for slot in plan.slots]
        most = max((len(sweep.uniforms) for sweep in plan.sweeps), default=0)
        extra = [emit.array("bool", "per_sample", per_sample)]
        extra += [emit.integers(by_sample=int(any(per_sample)), most_uniforms=most)]
        return emit.emit_pass(name, plan, schedule.elements, extra)

    return emit.assemble(
        _TEMPLATE,
        dtype,
        [_arguments(program)],
        emit.integers(channels_last=int(channels_last), inputs=len(schedule.elements)),
        emit.array("bool", "is_side", (_is_side(program, node.attr) for node in schedule.elements)),
        emit.array("bool", "is_copy", (ref.role is Role.SAVED for ref in schedule.forward.results)),
        emit_pass("Forward", schedule.forward),
        emit_pass("Backward", schedule.backward),
    )


class Kernel:
    def __init__(self, library: ctypes.CDLL, program: Program) -> None:
        self.library, self.schedule, self.arguments = library, schedule_of(program), _arguments(program)

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        return passes.forward(
            stages, save, partial(native_dtype, stages), partial(self._launch, stages, False)
        )

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        return passes.backward(
            stages, needs, partial(native_dtype, stages), partial(self._launch, stages, True)
        )

    def _launch(self, stages: Stages, backward: bool, tables: dict[Ref, Value], results: Results) -> Any:
        call, schedule = stages.call, self.schedule
        program, x, spec = call.program, call.x, spec_of(call.x)
        plan = schedule.backward if backward else schedule.forward

        def stream(ref: Ref) -> Value | None:
            if _is_side(program, ref):
                return stages.read(ref, program.signature.dtype)
            return stages.read(ref, x.dtype, spec.format) if backward or ref.role is Role.OPERAND else None

        def result(ref: Ref) -> Any:
            found = results.tensors.get((ref.name, ref.role))
            return found and entries(*found, ref.at, entries_of(program, ref.name))

        out = large(stages, spec) if plan.stores else None
        launch(
            stages,
            self.library.backward if backward else self.library.forward,
            self.arguments,
            threads_for(stages, x.numel()),
            samples=len(x),
            channels=x.shape[1],
            positions=x.shape[2:].numel(),
            chunk=call.geometry.chunk(x),
            streams=[stream(node.attr) for node in schedule.elements],
            out=out,
            saved={"of_chunk": tables.get(OF_CHUNK), "of_sample": tables.get(OF_SAMPLE)},
            given=[given(stages, node.attr) for node in schedule.forward.slots[2 : schedule.forward.given]],
            results=[result(ref) for ref in plan.results],
            in_place=results.in_place,
            momentum=stages.inputs[MOMENTUM] if results.in_place else 0.0,
            count=results.count,
        )
        return out
