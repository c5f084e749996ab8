"""The kernels as `torch.library` ops, for compilers, exporters and fake tensors. They change no argument.

A CUDA graph can hold them, since all but the tensors are plain numbers. `options` holds the bits of the float
options as ints, which a compiled graph takes as inputs; Inductor records a CUDA graph for each set of them.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerswap import backends
from layerswap.backends import eager
from layerswap.backends.kind import kernels_of
from layerswap.backends.plan import Record, Replay, inputs_of, record_backward, remembered
from layerswap.errors import BackendError, LayerSwapError
from layerswap.importing import when_imported
from layerswap.ir import Ref, Role, gradient, option
from layerswap.programs.call import Call, Tensors, program_for
from layerswap.programs.layout import dense, spec_of
from layerswap.programs.stages import Kernel, Stages, Value
from layerswap.runtime import first_ops, flops, plain_onnx, warm_ops
from layerswap.runtime.binding import Binding, members_of
from layerswap.runtime.options import from_bits
from layerswap.runtime.overrides import count, overrides
from layerswap.runtime.runner import RUNNERS, Runner, layer_id_of
from layerswap.torch_private.compiling import autograd_inside_op, constant_when_compiled, functional_mode
from layerswap.torch_private.modes import is_exporting

_REPLAYS = 512  # for each program, whose layers share them
_SCHEMA = "str program, str names, Tensor[] tensors, int[] geometry, float[] numbers"
_SCHEMA += ", SymInt layer_id, SymInt[] options"


class Operation(NamedTuple):
    """The arguments of a forward op. `names` names the tensors, with commas."""

    program: str
    names: str
    tensors: list[Tensor]
    geometry: list[int]
    numbers: list[float]
    layer_id: int
    options: list[int]

    def call(self, real: bool = True) -> Call:
        program = program_for(self.program, names := self.names.split(","))
        numbers = dict(zip(map(Ref, program.kind.numbers), self.numbers, strict=False))
        if real:
            numbers |= dict(zip(map(option, program.runtime), map(from_bits, self.options), strict=True))
        tensors = dict(zip(names, self.tensors, strict=True))
        return Call(program, tensors, numbers, program.kind.unflatten(self.geometry))

    def runner(self) -> Runner | None:
        """None if the layer is gone. A graph from another process may give the id of an unrelated one."""
        runner = RUNNERS.get(int(self.layer_id))
        return runner if runner and runner.name == program_for(self.program).name else None


class Facts(NamedTuple):
    """As much of a program as Dynamo needs, which cannot hold one."""

    key: str
    with_maths: str  # empty unless the graph is being exported
    runtime: tuple[str, ...]
    differentiable: tuple[str, ...]
    outputs: tuple[str, ...]
    learns: tuple[str, ...]
    reads: tuple[str, ...]


def _learning_sides(binding: Binding, tensors: Tensors, checking: bool) -> list[str]:
    """A check runs the model without autograd, so it tries the gradient of each that could have one."""
    fed = [name for name in binding.formula.inputs if name in tensors]
    return [n for n in fed if (tensors[n].is_floating_point() if checking else tensors[n].requires_grad)]


def traits(
    binding: Binding, training: bool, tensors: Tensors, geometry: Any, checking: bool = False
) -> tuple[Any, ...]:
    """The arguments of `Binding.program`."""
    sides = binding.kind.sides(binding.formula, tensors, _learning_sides(binding, tensors, checking))
    size, shapes = binding.kind.kernel_size(geometry), binding.kind.shapes(binding.formula, tensors)
    return training, tensors["x"].dtype, tuple(tensors), size, sides, shapes


def facts(binding: Binding, training: bool, tensors: Tensors, geometry: Any) -> Facts | None:
    found = _facts(
        binding.program_group,
        binding.options.stamp,
        is_exporting(),
        *traits(binding, training, tensors, geometry),
    )
    return None if found is None else Facts(*found)


@constant_when_compiled
def _facts(program_group: str, stamp: str, exporting: bool, *signature: Any) -> Any:
    members = members_of(program_group, stamp)
    program = members[0].program(*signature)
    for each in members:
        each.options.refresh()
    # The trace may have fixed an option in which they differ.
    if program.trace is None or len({each.options.stamp for each in members}) > 1:
        return None
    names = program.differentiable, program.outputs, tuple(program.learns), tuple(program.reads)
    return program.key, program.with_maths if exporting else "", program.runtime, *names


def through_op(runner: Runner, call: Call) -> Tensors:
    """The outputs of a pure call, whose program may be only its `Facts`."""
    program, kind = call.program, runner.kind
    # Autograd leaves the gradient of an unused parameter None, and optimizers then skip its weight decay.
    tensors = [
        t.detach() if t.requires_grad and n not in program.learns else t for n, t in call.tensors.items()
    ]
    numbers = [float(call.numbers[Ref(name)]) for name in kind.numbers if Ref(name) in call.numbers]
    layer_id, bits = layer_id_of(runner), runner.option_bits(program.runtime)
    # A CUDA graph would keep the values that it first read from the host.
    mixed = not call.x.is_cpu and any(name in call.tensors for name in kind.on_host)
    operands = ",".join(call.tensors), tensors, kind.flatten(call.geometry)
    if is_exporting():  # see exported_op.py
        op = torch.ops.layerswap.exported_uncaptured if mixed else torch.ops.layerswap.exported
        text = ";".join([" ".join([f"{number}" for number in own]) for own in (numbers, bits)])
        results = op(program.with_maths, *operands, text, layer_id)
    else:
        op = getattr(torch.ops.layerswap, f"{'uncaptured' if mixed else kind.name}_forward")
        results = op(program.key, *operands, numbers, layer_id, bits)
    return {name: results[at] for at, name in enumerate(program.outputs)}


def choose(runner: Runner | None, call: Call) -> tuple[str, Kernel | None]:
    """The back end for `call`, with its kernel unless the user's own function is to run."""
    backend, kind = overrides().backend or (runner.backend if runner else "auto"), kernels_of(call.program)
    if call.program.trace is None or not kind.fuses(call):
        return "eager", None
    if backend == "eager" or not call.x.numel():
        return "eager", kind.unfused(call)
    try:
        return backends.kernel_for(backend, call)
    except BackendError as error:
        if runner is None:
            raise
        runner.fall_back(error)
        return "eager", kind.unfused(call)


def _replay_for(call: Call, inputs: dict[Ref, Any], key: tuple[Any, ...], record: Record) -> Replay:
    tensors = list(inputs.values())[: len(inputs) - len(call.numbers)]
    key = (*key, call.geometry, call.x.shape, *call.tensors)
    replays: dict[Any, list[Replay]] = call.program.replays
    return remembered(replays, key, tensors, partial(Replay, call, inputs, record), _REPLAYS)


def _record_forward(kernel: Kernel, save: bool, stages: Stages) -> list[Value]:
    call = stages.call
    call.program.kind.check(call)  # a graph's weights can be replaced, and kernels index them unchecked
    outputs, saved = kernel.forward(stages, save)
    return [
        *(outputs[name] for name in call.program.outputs),
        *(saved[ref] for ref in call.program.kind.saved(call) if save),
    ]


def forward(*arguments: Any, save: bool = True) -> list[Tensor]:
    operation = Operation(*arguments)
    if (warm := warm_ops.run(operation, save)) is not None:
        return warm
    call, runner = operation.call(), operation.runner()
    backend, kernel = choose(runner, call)
    count(runner, backend, calls := call.program.kind.counts_as(call))
    if kernel is not None:
        inputs = inputs_of(call)
        replay = _replay_for(call, inputs, (kernel, save), partial(_record_forward, kernel, save))
        results = list(replay.run(*inputs.values()))
        warm_ops.keep(runner, operation, save, warm_ops.WarmOp(replay, (), backend, calls))
        return results
    with torch.no_grad(), autograd_inside_op():
        found = eager.run(call)
    results = [tensor.zero_() for tensor in _empty_results(call)]
    for result, name in zip(results, call.program.outputs, strict=False):
        result.copy_(found[name])
    return results


def _empty_results(call: Call) -> list[Tensor]:
    kind = call.program.kind
    return [spec.empty(call.x.device) for spec in (*kind.outputs(call).values(), *kind.saved(call).values())]


def fake_forward(*arguments: Any) -> list[Tensor]:
    call = Operation(*arguments).call(real=False)
    if torch.onnx.is_in_onnx_export():
        plain_onnx.require(call)
    return _empty_results(call)


def _functional_forward(mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """`torch.onnx.export` meets the op here if it is given an `ExportedProgram`, or traces with Dynamo."""
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(op, types, arguments, keywords)
    return for_onnx(mode, *arguments)


def for_onnx(mode: Any, *arguments: Any) -> list[Tensor]:
    call = Operation(*arguments).call()
    with mode:
        return [plain_onnx.output(call), *(unread.zero_() for unread in _empty_results(call)[1:])]


def _backward(saved: list[Tensor], arriving: list[Tensor], needed: str, *arguments: Any) -> list[Tensor]:
    operation = Operation(*arguments)
    if (warm := warm_ops.run(operation, needed, [*saved, *arriving])) is not None:
        return warm
    call, needs = operation.call(), needed.split(",")
    grads = dict(zip(call.program.differentiable, arriving, strict=True))
    # A layer that is gone may have run its forward eagerly, which saves nothing for a kernel.
    kernel = choose(runner, call)[1] if (runner := operation.runner()) else None
    found: Sequence[Tensor]
    if kernel is None:
        with autograd_inside_op():
            found = eager.gradients(call, grads, needs, False)
    else:
        # The operands of a pure call stay as they are, so copies of them are not needed.
        refs, more = [*call.program.kind.saved(call), *map(gradient, grads)], [*saved, *arriving]
        read = [at for at, ref in enumerate(refs) if ref.role is Role.SAVED or at >= len(saved)]
        inputs = inputs_of(call, {refs[at]: more[at] for at in read})
        replay = _replay_for(call, inputs, (kernel, needed), partial(record_backward, kernel, needs))
        found = replay.run(*inputs.values())
    # An op's results may not share memory with each other or with its arguments.
    results: list[Tensor] = []
    for name, grad in zip(needs, found, strict=True):
        shared = kernel is None or grad.untyped_storage().nbytes() != grad.nbytes
        shared = shared or any(grad is given for given in arriving)
        results.append(dense(grad.to(call.tensors[name].dtype, copy=shared), call.tensors[name]))
    if kernel is not None and all(map(operator.is_, results, found)):
        warm_ops.keep(runner, operation, needed, warm_ops.WarmOp(replay, read), more)
    return results


def _fake_backward(saved: list[Tensor], arriving: list[Tensor], needed: str, *arguments: Any) -> list[Tensor]:
    call = Operation(*arguments).call(real=False)
    return [spec_of(call.tensors[name]).empty(call.x.device) for name in needed.split(",")]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    operation = Operation(*inputs)
    program = program_for(operation.program)
    ctx.operation = operation._replace(tensors=[])
    ctx.set_materialize_grads(not program.kind.skips_unused_outputs)
    ctx.mark_non_differentiable(*output[len(program.differentiable) :])
    named = dict(zip(operation.names.split(","), operation.tensors, strict=True))
    # As many tensors as a `CallPlan` saves, since a checkpoint's recomputation may take the other way.
    ctx.buffers = {name: named.pop(name).clone() for name in program.buffers if name in named}
    kept = [output[0] if name == program.rectified else tensor for name, tensor in named.items()]
    ctx.save_for_backward(*kept, *output[len(program.outputs) :])


def _differentiate(name: str, ctx: Any, arriving: list[Tensor]) -> tuple[Any, ...]:
    names, kept = ctx.operation.names.split(","), list(ctx.saved_tensors)
    tensors = [ctx.buffers[name] if name in ctx.buffers else kept.pop(0) for name in names]
    operation = ctx.operation._replace(tensors=tensors)
    program = program_for(operation.program)
    grads = {
        name: grad for name, grad in zip(program.differentiable, arriving, strict=False) if grad is not None
    }
    needs = [name for name, needed in zip(names, ctx.needs_input_grad[2], strict=True) if needed]
    if frozen := program.frozen.intersection(needs):
        raise LayerSwapError(
            f"{program.name} was exported while its {min(frozen)!r} needed no gradient, so it has none. "
            "Export it with gradients enabled, on example inputs that require them"
        )
    needs = [name for name in needs if name in program.learns]
    if not needs:  # a graph from `torch.export` may be given more tensors that need a gradient
        found: Sequence[Tensor | None] = ()
    elif differentiate := program.kind.backward_from(program, grads, needs, "auto"):
        found = differentiate(operation.call(), grads)
    elif torch.is_grad_enabled():
        found = eager.gradients(operation.call(), grads, needs, True)
    else:
        if len(grads) < len(program.differentiable):
            specs = program.kind.outputs(call := operation.call(real=False))
            grads = {n: grads[n] if n in grads else specs[n].empty(call.x.device).zero_() for n in specs}
        op = getattr(torch.ops.layerswap, f"{name}_backward")
        found = op(kept, list(grads.values()), ",".join(needs), *operation)
    by_name = dict(zip(needs, found, strict=True))
    # torch matches this against the arguments, and takes an empty list for a list of tensors.
    nothing: list[Any] = [[] if argument == [] else None for argument in operation[3:]]
    return None, None, [by_name.get(name) for name in names], *nothing


def _register(name: str, tags: tuple[torch.Tag, ...] = ()) -> None:
    define: Any = partial(torch.library.custom_op, mutates_args=(), tags=tags)
    op = define(f"layerswap::{name}_forward", forward, schema=f"({_SCHEMA}) -> Tensor[]")
    op.register_fake(fake_forward)
    op.register_torch_dispatch(functional_mode(), _functional_forward)
    op.register_autograd(partial(_differentiate, name), setup_context=_setup_context)
    schema = f"(Tensor[] saved, Tensor[] grads, str needs, {_SCHEMA}) -> Tensor[]"
    define(f"layerswap::{name}_backward", _backward, schema=schema).register_fake(_fake_backward)


def register(kinds: Sequence[str]) -> None:
    """Define the ops `<kind>_forward` and `<kind>_backward`."""
    for name in kinds:
        _register(name)
    _register("uncaptured", (torch.Tag.cudagraph_unsafe,))
    # Importing the counter would import Triton.
    counted = partial(
        flops.register, (*kinds, "uncaptured"), lambda *given: Operation(*given).call(real=False)
    )
    when_imported("torch.utils.flop_counter", counted)
    first_ops.register()
