"""Launch code for templates/norm.h."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from layerswap.backends.call import Call, Tensors, dense, empty, empty_saved, is_channels_last
from layerswap.backends.cpp import emit
from layerswap.backends.cpp.launch import Library, address, fresh, given_fields, plain, threads_for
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
        self.results = max(1, len(schedule.forward.results), len(schedule.backward.results))
        layout = f"{7 + max(1, len(self.elements)) + 2 * self.results}q" + "qd" * max(1, len(self.given))
        self.library = Library(program.formula.name, source(program, dtype, channels_last), layout)

    def _run(
        self,
        call: Call,
        plan: Pass,
        streams: Tensors,
        out: Tensor | None,
        saved: Sequence[Tensor],
        *lead: int,
    ) -> Tensors:
        """Returns the pass's results, `[chunks, C, ...]` each, with `lead` in the place of `chunks`."""
        x, real, tensors = streams["x"], self.real, call.tensors
        samples, channels = x.shape[:2]
        for name in self.sides:
            streams[name] = plain(tensors[name], real)
        given = [plain(v, real) if isinstance(v, Tensor) else v for v in map(call.per_channel, self.given)]
        results: Tensors = {}
        places = [0] * (2 * self.results)
        for index, (name, at) in enumerate(plan.results):
            if name not in results:
                results[name] = x.new_empty(lead + tensors[name].shape, dtype=real)
            places[2 * index] = results[name].data_ptr() + at * real.itemsize
            places[2 * index + 1] = tensors[name].numel() // channels
        self.library(
            plan is self.schedule.backward,
            threads_for(x.numel()),
            *(samples, channels, x.numel() // (samples * channels), call.geometry[0] or samples),
            0 if out is None else fresh(out).data_ptr(),
            *([part.data_ptr() for part in saved] or (0, 0)),
            *([address(streams.get(name)) for name in self.elements] or (0,)),
            *places,
            *given_fields(given),
        )
        return results

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        x, plan = call.tensors["x"], self.schedule.forward
        y = empty(x.shape, x)
        saved = empty_saved(call) if save or len(plan.slots) > plan.given else []
        return {"y": y, **self._run(call, plan, {"x": dense(x, x)}, y, saved, call.chunks)}, saved

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        x, plan = call.tensors["x"], self.schedule.backward
        streams = {"x": dense(x, x), "grad.y": dense(grads["y"].to(x.dtype), x)}
        dx = empty(x.shape, x) if plan.stores else None
        lead = (call.chunks,) if call.geometry[0] else ()
        found = self._run(call, plan, streams, dx, [part.contiguous() for part in saved], *lead)
        found = {name: grad.sum(0) for name, grad in found.items()} if lead else found
        return found if dx is None else {"x": dx, **found}
