"""What a norm's two passes read and write, on either back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from layerswap.ir import Ref, Role, Trace, saved
from layerswap.kinds.norm.geometry import COUNT, Update, commit
from layerswap.runtime.call import Call, Spec
from layerswap.runtime.stages import Stages, Value
from layerswap.schedule import Schedule, schedule
from layerswap.trace.program import Program, per_program

OF_CHUNK, OF_SAMPLE = saved("of_chunk"), saved("of_sample")  # the forward's reductions: [rows, reductions, C]
Native = Callable[[torch.dtype], torch.dtype]  # the dtype in which a kernel can write a tensor of this one


@per_program
def schedule_of(program: Program) -> Schedule:
    """The slots start with the sizes of `N` and `S`. A slot whose axes hold `N` has a value for each sample.

    Forward stores `y`. Its results are the tracked buffers, and saved copies of those that it reads. Backward
    stores the gradient of `x`, if it has one, and its results are the gradients of the parameters.
    """
    trace, buffers = program.ir, program.kind.buffers(program.formula)
    read = {
        ref: node for ref, node in trace.inputs.items() if ref.role is Role.OPERAND and ref.name in buffers
    }
    outputs = {**trace.outputs, **{saved(ref.name, ref.at): node for ref, node in read.items()}}
    return schedule(Trace(trace.graph, outputs, trace.grads), "S", "NS", lambda ref: ref.name in ("x", "y"))


def saved_specs(call: Call) -> dict[Ref, Spec]:
    x, forward, real = call.x, schedule_of(call.program).forward, call.program.signature.dtype
    rows = {OF_CHUNK: call.geometry.chunks(x)} if forward.reductions else {}
    rows |= {OF_SAMPLE: x.shape[0]} if any(reduction.axes for reduction in forward.reductions) else {}
    tables = {ref: Spec((count, len(forward.reductions), x.shape[1]), real) for ref, count in rows.items()}
    copied = [ref.name for ref in forward.results if ref.role is Role.SAVED]
    return tables | {Ref(name): Spec(call.tensors[name].shape, real) for name in copied}


@dataclass
class Results:
    """Where a pass writes its results. Entry `at` of chunk k and channel c is at `(k C + c) entries + at`."""

    tensors: dict[tuple[str, Role], tuple[Value, torch.dtype]] = field(default_factory=dict)
    in_place: bool = False  # whether the kernel moves the tracked buffers, which then are their `tensors`
    count: Value | None = None  # for the kernel to add one to


def entries_of(program: Program, name: str) -> int:
    """How many values an operand has for each channel."""
    declared = {**program.formula.params, **program.formula.buffers}.get(name)
    return math.prod(declared.lead) if declared else 1


def forward(
    stages: Stages, save: bool, native: Native, launch: Callable[[dict[Ref, Value], Results], Value]
) -> tuple[dict[str, Value], dict[Ref, Value]]:
    """`launch(tables, results)` runs the sweeps and returns `y`."""
    call, results = stages.call, Results()
    geometry, tensors, real = call.geometry, call.tensors, call.program.signature.dtype
    specs = call.program.kind.outputs(call)
    tracked = list(specs)[1:]
    count = tensors.get(COUNT)
    countable = count is None or (count.dtype, count.device, geometry.counted) == (
        torch.int64,
        call.x.device,
        0,
    )
    writable = all(stages.is_ready(Ref(name), native(tensors[name].dtype)) for name in tracked)
    results.in_place = (
        geometry.update == Update.EXPONENTIAL and not geometry.chunk_size and countable and writable
    )
    results.count = stages.inputs.get(Ref(COUNT)) if results.in_place else None
    for name in tracked:
        own = (
            (stages.inputs[Ref(name)], tensors[name].dtype)
            if results.in_place
            else (stages.empty(specs[name]), real)
        )
        results.tensors[name, Role.OPERAND] = own

    kept = {}
    for ref, spec in saved_specs(call).items():
        if ref.role is Role.SAVED:
            kept[ref] = stages.empty(spec)
        elif save and (
            geometry.chunk_size or len(spec.shape) > 1
        ):  # the kernel would write more, or only a part
            kept[ref] = stages.add(Tensor.copy_, stages.empty(spec), stages.inputs[ref])
        elif save:
            kept[ref] = stages.empty(spec)
            results.tensors[ref.name, Role.SAVED] = kept[ref], real
    outputs = {"y": launch(kept, results)}
    if results.in_place:  # so that autograd notices if it had saved them
        stages.add(
            increment_version, [stages.inputs[Ref(name)] for name in (*tracked, COUNT) if name in tensors]
        )
    else:
        outputs |= {name: results.tensors[name, Role.OPERAND][0] for name in tracked}
        if geometry.update or COUNT in tensors:
            stages.add(commit, stages.live_call(), outputs)
            outputs = {"y": outputs["y"]}
    return outputs, kept


def backward(
    stages: Stages,
    needs: Collection[str],
    native: Native,
    launch: Callable[[dict[Ref, Value], Results], Value | None],
) -> dict[str, Value]:
    """`launch(tables, results)` runs the sweeps and returns the gradient of `x`."""
    call, results = stages.call, Results()
    chunks, real = call.geometry.chunks(call.x), call.program.signature.dtype
    for name in [name for name in needs if name != "x"]:
        shape, dtype = call.tensors[name].shape, native(call.tensors[name].dtype)
        spec = Spec(shape, dtype) if chunks == 1 else Spec((chunks, *shape), real)
        results.tensors[name, Role.OPERAND] = stages.empty(spec), spec.dtype
    of_x = launch({ref: stages.read(ref) for ref in (OF_CHUNK, OF_SAMPLE) if ref in stages.inputs}, results)
    grads = {
        name: grad if chunks == 1 else stages.add(Tensor.sum, grad, 0)
        for (name, _), (grad, _) in results.tensors.items()
    }
    return grads if of_x is None else {"x": of_x, **grads}
