"""Launch code for templates/depthwise.h."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from layerswap.backends.call import Call, Tensors, dense, empty, empty_outputs, is_channels_last, stacked
from layerswap.backends.cpp import emit
from layerswap.backends.cpp.launch import Library, address, fresh, given_fields, plain, threads_for
from layerswap.schedule import schedule_depthwise
from layerswap.trace.program import Program

T = TypeVar("T")
Steps = tuple[int, ...]


def variant(call: Call) -> tuple[torch.dtype, bool, Steps, Steps]:
    x = call.tensors["x"]
    return x.dtype, is_channels_last(x), call.geometry[1::5], call.geometry[4::5]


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
    return emit.assemble("depthwise.h", dtype, declarations, passes)


class Kernel:
    def __init__(
        self, program: Program, dtype: torch.dtype, channels_last: bool, stride: Steps, dilation: Steps
    ) -> None:
        self.schedule = schedule = schedule_depthwise(program.ir)
        self.real = program.signature.dtype
        self.hoists = any(node.op != "input" for node in (*schedule.tables, *schedule.channel))
        layout = f"{18 + max(1, len(schedule.tables))}q" + "qd" * max(1, len(schedule.channel))
        text = source(program, dtype, channels_last, stride, dilation)
        self.library = Library(program.formula.name, text, layout)

    def _weight(self, call: Call) -> Tensor:
        return call.tensors["weight"].to(self.real).flatten(1)

    def _run(self, call: Call, y: Tensor, dx: Tensor | None, sums: Tensor | None, threads: int) -> None:
        schedule, like = self.schedule, call.tensors["x"]
        x = like if y.shape[1] == like.shape[1] else like.repeat_interleave(y.shape[1] // like.shape[1], 1)
        x, count = dense(x, like), len(schedule.tables)
        values: Sequence[Tensor | float]
        if self.hoists:
            values = schedule.hoisted(call.per_channel, self._weight(call))
        else:
            values = [call.tensors["weight"]] * count + [
                call.per_channel(node.attr) for node in schedule.channel
            ]
            values = [plain(value, self.real) if isinstance(value, Tensor) else value for value in values]
        self.library(
            dx is not None,
            threads,
            *y.shape[:2],
            *_three(x.shape[2:], 1),
            *_three(y.shape[2:], 1),
            *_three(call.geometry[2::5], 0),
            *_three(call.geometry[3::5], 0),
            *map(address, (x, y, dx, sums)),
            *(given_fields(values[:count])[::2]),
            *given_fields(values[count:]),
        )

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        outputs = empty_outputs(call)
        self._run(
            call, fresh(outputs["y"]), None, None, threads_for(outputs["y"].numel() * self.schedule.taps)
        )
        return outputs, []

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        schedule, x = self.schedule, call.tensors["x"]
        grad = dense(grads["y"].to(x.dtype), x)
        channels, threads = grad.shape[1], threads_for(grad.numel() * schedule.taps)
        dx = fresh(empty((len(x), channels, *x.shape[2:]), x))
        order = sorted(schedule.totals, key=lambda total: not total.axes)
        widths = [schedule.taps if total.axes else 1 for total in order]
        sums = x.new_zeros((threads, sum(widths), channels), dtype=self.real)
        self._run(call, grad, dx, sums, threads)
        totals = dict(zip(order, sums.sum(0).t().split(widths, 1), strict=True))
        columns = schedule.gradients(
            call.per_channel, self._weight(call), [totals[t] for t in schedule.totals]
        )
        if channels > x.shape[1]:
            dx = dx.unflatten(1, (x.shape[1], -1)).sum(2)
        return {"x": dx, **stacked(call, columns, needs)}
