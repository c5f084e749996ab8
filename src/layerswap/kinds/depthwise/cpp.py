"""Launch code for templates/depthwise.h, with bands.h or ring.h."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerswap.backends.cpp import emit
from layerswap.backends.cpp.launch import ENTRIES, POOL, entries, given, large, launch, threads_for
from layerswap.backends.cpp.structs import Array, Struct
from layerswap.ir import Ref, gradient
from layerswap.kinds.depthwise.schedule import schedule_of
from layerswap.programs.formulas import FormulaCall, FormulaProgram
from layerswap.programs.layout import Spec, format_of, is_channels_last
from layerswap.programs.stages import Stages, Value

T = TypeVar("T")
Steps = tuple[int, ...]
_TEMPLATES = Path(__file__).with_name("templates")
_TILED = 7 + 3 + 1  # the outputs of the tiles in `each_tile`
_MOST_LANES = 16  # ring.h needs a whole vector of channels; fewer take the way through contiguous copies


def _arguments(program: FormulaProgram) -> Struct:
    schedule, axes = schedule_of(program), Array(3, "i64")
    return Struct(
        "Arguments",
        pool=POOL,
        samples="i64",
        channels="i64",
        input=axes,
        output=axes,
        before=axes,
        after=axes,
        x="const element*",
        y="element*",  # backward: its gradient
        dx="element*",
        total=Array(len(schedule.totals), "real*"),  # [C, taps] each, then [C] each
        given=Array(len(schedule.tables) + schedule.per_channel.given, ENTRIES),  # [C, taps] for a table
    )


def _reads_in_place(call: FormulaCall) -> bool:
    return is_channels_last(call.x) and len(call.tensors["weight"]) >= _MOST_LANES


def specialisation(call: FormulaCall) -> tuple[torch.dtype, bool, Steps, Steps]:
    windows = call.geometry.windows
    return (
        call.x.dtype,
        _reads_in_place(call),
        tuple(w.stride for w in windows),
        tuple(w.dilation for w in windows),
    )


def _three(values: Sequence[T], missing: T) -> tuple[T, ...]:
    """One value for each of the template's axes. The first is cut into bands, the last into tiles."""
    return (*values[:-1], *[missing] * (3 - len(values)), values[-1])


def source(
    program: FormulaProgram, dtype: torch.dtype, channels_last: bool, stride: Steps, dilation: Steps
) -> str:
    schedule = schedule_of(program)
    backward = schedule.backward
    placed = [ref.at for ref in backward.results if ref.name == "x_at"]
    counts = {"tables": schedule.tables, "channel_values": schedule.channel, "picks": schedule.picks}
    declarations = [
        emit.integers(
            channels_last=int(channels_last), **{name: len(nodes) for name, nodes in counts.items()}
        ),
        emit.integers(
            places=len(placed),
            tap_totals=len(backward.stores) - 1,
            plain_totals=len(backward.results) - len(placed),
        ),
        f"constexpr real pad_value = {emit.literal(program.formula.pad_value)};",
        emit.array("int", "size", _three(program.signature.kernel_size, 1)),
        emit.array("int", "stride", _three(stride, 1)),
        emit.array("int", "dilation", _three(dilation, 1)),
        emit.array("int", "pick", (node.attr for node in schedule.picks)),
        emit.array("int", "placed", placed),
    ]
    copies = _TILED, _TILED * min(program.signature.kernel_size[-1], 7)
    elements = (schedule.x, *schedule.tables)
    passes = [
        emit.emit_pass("PerChannel", schedule.per_channel, ()),
        emit.emit_pass("Forward", schedule.forward, elements, copies=copies),
        emit.emit_pass("Backward", backward, elements, copies=copies),
    ]
    return emit.assemble(
        _TEMPLATES / ("ring.h" if channels_last else "bands.h"),
        dtype,
        [_arguments(program)],
        *declarations,
        *passes,
    )


class Kernel:
    def __init__(self, library: ctypes.CDLL, program: FormulaProgram, *_: object) -> None:
        self.library, self.schedule, self.arguments = library, schedule_of(program), _arguments(program)

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        call = stages.call
        y = large(
            stages,
            Spec(call.geometry.output_shape(call.x, call.tensors["weight"]), call.x.dtype, _format(call)),
        )
        self._launch(stages, self.library.forward, y=y)
        return {"y": _laid_out(stages, y)}, {}

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        call, schedule, x = stages.call, self.schedule, stages.call.x
        filters = len(call.tensors["weight"])
        dx = large(stages, Spec((len(x), filters, *x.shape[2:]), x.dtype, _format(call)))
        totals = [stages.empty(Spec(shape, call.program.dtype)) for shape in schedule.total_shapes(call)]
        ordered = [
            totals[at] for at in sorted(range(len(totals)), key=lambda at: not schedule.totals[at].axes)
        ]
        grad = stages.read(gradient("y"), x.dtype, _format(call))
        self._launch(stages, self.library.backward, y=grad, dx=dx, total=ordered)
        if filters > x.shape[1]:
            dx = stages.add(Tensor.sum, stages.add(Tensor.unflatten, dx, 1, (x.shape[1], -1)), 2)
        return {"x": _laid_out(stages, dx), **schedule.gradients(stages, totals, needs)}

    def _launch(self, stages: Stages, entry: Any, **fields: Any) -> None:
        call, schedule, x = stages.call, self.schedule, stages.call.x
        shape, windows = call.geometry.output_shape(x, call.tensors["weight"]), call.geometry.windows
        nodes, count = (*schedule.tables, *schedule.operands), len(schedule.tables)
        if all(node.op == "input" for node in nodes):
            values = [given(stages, node.attr, whole=bool(node.axes)) for node in nodes]
        else:
            hoisted = stages.unpack(stages.add(schedule.hoisted, stages.live_call()), len(nodes))
            values = [entries(value, call.program.dtype) for value in hoisted]
        values[count:count] = [given(stages, node.attr) for node in schedule.numbers]
        source = stages.read("x", None, _format(call))
        if shape[1] > x.shape[1]:
            repeated = stages.add(Tensor.repeat_interleave, source, shape[1] // x.shape[1], 1)
            source = stages.add(Tensor.contiguous, repeated, memory_format=_format(call))
        launch(
            stages,
            entry,
            self.arguments,
            threads_for(stages, math.prod(shape) * schedule.taps),
            samples=shape[0],
            channels=shape[1],
            input=_three(x.shape[2:], 1),
            output=_three(shape[2:], 1),
            before=_three([window.before for window in windows], 0),
            after=_three([window.after for window in windows], 0),
            x=source,
            given=values,
            **fields,
        )


def _format(call: FormulaCall) -> torch.memory_format:
    """That of the tensors which the kernel reads and writes."""
    return format_of(call.x) if _reads_in_place(call) else torch.contiguous_format


def _laid_out(stages: Stages, result: Value) -> Value:
    wanted = format_of(stages.call.x)
    return (
        result
        if wanted == _format(stages.call)
        else stages.add(Tensor.contiguous, result, memory_format=wanted)
    )
