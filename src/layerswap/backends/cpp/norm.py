"""Launch code for templates/norm.h."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from layerswap.backends.call import Call, Tensors, dense, empty, empty_saved, is_channels_last, stacked
from layerswap.backends.cpp import emit
from layerswap.backends.cpp.launch import Library, address, given_fields, plain, threads_for
from layerswap.schedule import Pass, schedule_norm
from layerswap.trace.program import Program


def variant(call: Call) -> tuple[torch.dtype, bool]:
    x = call.tensors["x"]
    # With one position the two layouts are the same memory, and only channels can fill a vector.
    return x.dtype, is_channels_last(x) or x.shape[2:].numel() == 1


def source(program: Program, dtype: torch.dtype, channels_last: bool) -> str:
    schedule = schedule_norm(program.ir)

    def emit_pass(name: str, plan: Pass) -> str:
        per_sample = [bool(slot.axes) for slot in plan.slots]
        most = max((len(sweep.uniforms) for sweep in plan.sweeps), default=0)
        extra = [emit.array("bool", "per_sample", per_sample)]
        extra += [emit.integers(by_sample=int(any(per_sample)), most_uniforms=most)]
        return emit.emit_pass(name, plan, schedule.elements, extra)

    declarations = [
        emit.integers(channels_last=int(channels_last), inputs=len(schedule.elements)),
        emit.array(
            "bool", "is_side", (node.attr.name in program.formula.inputs for node in schedule.elements)
        ),
    ]
    passes = [emit_pass("Forward", schedule.forward), emit_pass("Backward", schedule.backward)]
    return emit.assemble("norm.h", dtype, declarations, passes)


class Kernel:
    def __init__(self, program: Program, dtype: torch.dtype, channels_last: bool) -> None:
        self.schedule = schedule = schedule_norm(program.ir)
        self.real = program.signature.dtype
        self.elements = [node.attr.name for node in schedule.elements]
        self.sides = [name for name in self.elements if name in program.formula.inputs]
        self.given = [node.attr for node in schedule.forward.slots[2 : schedule.forward.given]]
        layout = f"{10 + max(1, len(self.elements))}q" + "qd" * max(1, len(self.given))
        self.library = Library(program.formula.name, source(program, dtype, channels_last), layout)

    def _run(
        self, call: Call, plan: Pass, streams: Tensors, out: Tensor | None, folds: Sequence[Tensor | None]
    ) -> Sequence[Tensor]:
        """Returns the pass's results, each `[chunks, C]`."""
        x, real = streams["x"], self.real
        samples, channels = x.shape[:2]
        for name in self.sides:
            streams[name] = plain(call.tensors[name], real)
        given = [plain(v, real) if isinstance(v, Tensor) else v for v in map(call.per_channel, self.given)]
        results = (
            x.new_empty((len(plan.results), call.chunks, channels), dtype=real) if plan.results else None
        )
        self.library(
            plan is self.schedule.backward,
            threads_for(x.numel()),
            *(samples, channels, x.numel() // (samples * channels), call.chunk),
            *map(address, (out, results, *folds)),
            *([address(streams.get(name)) for name in self.elements] or [0]),
            *given_fields(given),
        )
        return () if results is None else results.unbind()

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        x, plan = call.tensors["x"], self.schedule.forward
        y = empty(x.shape, x)
        saved = empty_saved(call) if save or plan.folds else []
        results = self._run(call, plan, {"x": dense(x, x)}, y, (*(saved or (None, None)), None, None))
        outputs = {"y": y}
        for name in call.program.outputs[1:]:
            parts = [result for ref, result in zip(plan.results, results, strict=True) if ref.name == name]
            outputs[name] = torch.stack(parts, 2).view(-1, *call.tensors[name].shape)
        return outputs, saved

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        x, plan = call.tensors["x"], self.schedule.backward
        dx = empty(x.shape, x) if plan.stores else None
        counts = (call.chunks, len(x) if any(fold.axes for fold in plan.folds) else 0)
        folds = [x.new_empty((count, len(plan.folds), x.shape[1]), dtype=self.real) for count in counts]
        streams = {"x": dense(x, x), "grad.y": dense(grads["y"].to(x.dtype), x)}
        results = self._run(call, plan, streams, dx, [*(part.contiguous() for part in saved), *folds])
        columns = [result if call.chunks == 1 else result.sum(0, keepdim=True) for result in results]
        found = stacked(
            call, {ref: column[0] for ref, column in zip(plan.results, columns, strict=True)}, needs
        )
        return found if dx is None else {"x": dx, **found}
