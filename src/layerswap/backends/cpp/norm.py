"""Launch code for templates/norm.h."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from layerswap.backends.call import Call, Tensors, empty_saved, format_of, is_channels_last
from layerswap.backends.cpp import emit
from layerswap.backends.cpp.launch import Library, fresh, given_fields, plain, threads_for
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


def layout(program: Program) -> str:
    schedule = schedule_norm(program.ir)
    results = max(1, len(schedule.forward.results), len(schedule.backward.results))
    return f"{7 + max(1, len(schedule.elements)) + 2 * results}q" + "qd" * max(1, schedule.forward.given - 2)


class Kernel:
    def __init__(self, call: Call, library: Library) -> None:
        program, x = call.program, call.tensors["x"]
        schedule = schedule_norm(program.ir)
        self.library, self.real, self.format = library, program.signature.dtype, format_of(x)
        self.elements = [node.attr.name for node in schedule.elements]
        self.sides = [name for name in self.elements if name in program.formula.inputs]
        self.given = [node.attr for node in schedule.forward.slots[2 : schedule.forward.given]]
        self.sizes, self.work = (*x.shape[:2], x.shape[2:].numel(), min(call.chunk, len(x))), x.numel()
        self.folds, self.stores = bool(schedule.forward.folds), bool(schedule.backward.stores)
        self.saved = [part.shape for part in empty_saved(call)]
        self.plans = (schedule.forward, schedule.backward)
        self.no_results = (0, 0) * max(1, *(len(plan.results) for plan in self.plans))

    def _run(
        self, call: Call, backward: bool, streams: Tensors, out: Tensor | None, saved: Sequence[Tensor]
    ) -> Tensors:
        """Returns the pass's results, `[chunks, C, ...]` each; a backward without chunks omits that axis."""
        real, tensors = self.real, call.tensors
        for name in self.sides:
            streams[name] = plain(tensors[name], real)
        results: Tensors = {}
        places: Sequence[int] = self.no_results
        if self.plans[backward].results:
            lead, places = (call.chunks,) if call.geometry[0] or not backward else (), []
            for name, at in self.plans[backward].results:
                like = tensors[name]
                if name not in results:
                    results[name] = like.new_empty(lead + like.shape, dtype=real)
                places += (results[name].data_ptr() + at * real.itemsize, like.numel() // self.sizes[1])
            places += self.no_results[len(places) :]
        kept: list[Tensor] = []
        self.library(
            backward,
            threads_for(self.work),
            *self.sizes,
            0 if out is None else fresh(out).data_ptr(),
            *(map(Tensor.data_ptr, saved) if saved else (0, 0)),
            *([streams[name].data_ptr() if name in streams else 0 for name in self.elements] or (0,)),
            *places,
            *given_fields(call, self.given, kept),
        )
        return results

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        x = call.tensors["x"].contiguous(memory_format=self.format)
        y = torch.empty_like(x, memory_format=self.format)
        saved = [x.new_empty(shape, dtype=self.real) for shape in self.saved] if save or self.folds else []
        return {"y": y, **self._run(call, False, {"x": x}, y, saved)}, saved

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        x = call.tensors["x"].contiguous(memory_format=self.format)
        streams = {"x": x, "grad.y": plain(grads["y"], x.dtype, self.format)}
        dx = torch.empty_like(x, memory_format=self.format) if self.stores else None
        found = self._run(call, True, streams, dx, [part.contiguous() for part in saved])
        found = {name: grad.sum(0) for name, grad in found.items()} if call.geometry[0] else found
        return found if dx is None else {"x": dx, **found}
