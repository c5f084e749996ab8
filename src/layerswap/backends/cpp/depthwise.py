"""Launch code for templates/depthwise.h, with bands.h or ring.h."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from layerswap.backends.call import Call, Tensors, format_of, is_channels_last, stacked
from layerswap.backends.cpp import emit
from layerswap.backends.cpp.launch import Library, fresh, given_fields, plain, threads_for
from layerswap.schedule import schedule_depthwise
from layerswap.trace.program import Program

T = TypeVar("T")
Steps = tuple[int, ...]
_MOST_LANES = 16  # ring.h needs a whole vector of channels; fewer take the way through contiguous copies


def variant(call: Call) -> tuple[torch.dtype, bool, Steps, Steps]:
    x = call.tensors["x"]
    in_place = is_channels_last(x) and len(call.tensors["weight"]) >= _MOST_LANES
    return x.dtype, in_place, call.geometry[1::5], call.geometry[4::5]


def _three(values: Sequence[T], missing: T) -> tuple[T, ...]:
    """One value for each of the template's axes. The first is cut into bands, the last into tiles."""
    return (*values[:-1], *[missing] * (3 - len(values)), values[-1])


def source(program: Program, dtype: torch.dtype, channels_last: bool, stride: Steps, dilation: Steps) -> str:
    schedule = schedule_depthwise(program.ir)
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
    elements = (schedule.x, *schedule.tables)
    passes = [
        emit.emit_pass("Forward", schedule.forward, elements),
        emit.emit_pass("Backward", backward, elements),
    ]
    return emit.assemble("ring.h" if channels_last else "bands.h", dtype, declarations, passes)


def layout(program: Program) -> str:
    schedule = schedule_depthwise(program.ir)
    given = len(schedule.tables) + len(schedule.channel)
    return f"{17 + max(1, len(schedule.totals))}q" + "qd" * max(1, given)


class Kernel:
    def __init__(self, call: Call, library: Library) -> None:
        x, weight = call.tensors["x"], call.tensors["weight"]
        self.schedule = schedule = schedule_depthwise(call.program.ir)
        self.library, self.real = library, call.program.signature.dtype
        self.outer_format = format_of(x)
        self.format = self.outer_format if variant(call)[1] else torch.contiguous_format
        lengths = call.output_lengths()
        self.shape, self.multiplier = (len(x), len(weight), *lengths), len(weight) // x.shape[1]
        self.sizes = (*self.shape[:2], *_three(x.shape[2:], 1), *_three(lengths, 1))
        self.sizes += (*_three(call.geometry[2::5], 0), *_three(call.geometry[3::5], 0))
        self.work = math.prod(self.shape) * schedule.taps
        self.hoists = any(node.op != "input" for node in (*schedule.tables, *schedule.channel))
        self.given = [node.attr for node in (*schedule.tables, *schedule.channel)]
        self.totals = sorted(schedule.totals, key=lambda total: not total.axes)  # in the template's order
        # Most formulas do no work on the weights, and then each total is a parameter's whole gradient.
        whole = {
            node: ref.name
            for ref, node in schedule.grads.items()
            if call.tensors[ref.name].numel() == len(weight) * (schedule.taps if node.axes else 1)
        }
        direct = len(whole) == len(schedule.grads) and whole.keys() == set(self.totals)
        self.gradients = [whole[total] for total in self.totals] if direct else None

    def _weight(self, call: Call) -> Tensor:
        return call.tensors["weight"].to(self.real).flatten(1)

    def _input(self, call: Call) -> Tensor:
        x = call.tensors["x"]
        x = x if self.multiplier == 1 else x.repeat_interleave(self.multiplier, 1)
        return x.contiguous(memory_format=self.format)

    def _run(self, call: Call, x: Tensor, y: Tensor, dx: int, totals: Sequence[int]) -> None:
        kept = self.schedule.hoisted(call.per_channel, self._weight(call)) if self.hoists else []
        given = [field for value in kept for field in (value.data_ptr(), 0.0)]
        given = given or given_fields(call, self.given, kept)
        pointers = (x.data_ptr(), y.data_ptr(), dx, *(totals or (0,)))
        self.library(dx != 0, threads_for(self.work), *self.sizes, *pointers, *given)

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        x = self._input(call)
        y = fresh(torch.empty(self.shape, dtype=x.dtype, device=x.device, memory_format=self.format))
        self._run(call, x, y, 0, (0,) * len(self.totals))
        return {"y": y.contiguous(memory_format=self.outer_format)}, []

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        schedule, x, tensors = self.schedule, self._input(call), call.tensors
        dx = fresh(torch.empty_like(x, memory_format=self.format))
        shapes: list[Sequence[int]]
        if self.gradients is None:
            shapes = [(self.shape[1], schedule.taps if total.axes else 1) for total in self.totals]
        else:
            shapes = [tensors[name].shape for name in self.gradients]
        totals = [x.new_empty(shape, dtype=self.real) for shape in shapes]
        grad = plain(grads["y"], x.dtype, self.format)
        self._run(call, x, grad, dx.data_ptr(), [total.data_ptr() for total in totals])
        if self.gradients is None:
            ordered = [totals[self.totals.index(total)] for total in schedule.totals]
            found = stacked(call, schedule.gradients(call.per_channel, self._weight(call), ordered), needs)
        else:
            found = dict(zip(self.gradients, totals, strict=True))
        if self.multiplier > 1:
            dx = dx.unflatten(1, (-1, self.multiplier)).sum(2)
        return {"x": dx.contiguous(memory_format=self.outer_format), **found}
