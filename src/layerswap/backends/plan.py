"""A call's plan: its guard, its forward and backward stages, and their place in autograd."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import gcd
from operator import call
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from layerswap.backends import eager
from layerswap.errors import LayerSwapError
from layerswap.ir import Ref, Role, gradient
from layerswap.programs.call import Call
from layerswap.programs.layout import format_of, spec_of
from layerswap.programs.stages import Kernel, Stages, Value
from layerswap.torch_private.compiling import never_compiled
from layerswap.torch_private.modes import is_batched
from layerswap.torch_private.plans import direct_apply, tensor_guard

PLAIN = (Tensor, torch.nn.Parameter)
Record = Callable[[Stages], Any]


class Guarded(Protocol):
    guard: Callable[..., bool]


G = TypeVar("G", bound=Guarded)


def remembered(
    plans: dict[Hashable, list[G]], key: Hashable, tensors: Sequence[Tensor], make: Callable[[], G], most: int
) -> G:
    """The plan under `key` whose guard holds, or a new one. Only `most` stay, as sizes may not repeat."""
    for plan in plans.get(key, ()):
        if plan.guard(*tensors):
            return plan
    plan = make()
    if sum(map(len, list(plans.values()))) >= most:
        plans.clear()
    plans.setdefault(key, []).append(plan)
    return plan


def inputs_of(call: Call, more: Mapping[Ref, Tensor] | None = None) -> dict[Ref, Any]:
    """In the order that a replay takes them: the tensors, then the numbers."""
    return {**{Ref(name): tensor for name, tensor in call.tensors.items()}, **(more or {}), **call.numbers}


class Replay:
    """One pass. `guard` takes the tensors; `run` takes the numbers too, and returns what `record` did."""

    guard: Callable[..., bool]
    run: Callable[..., Any]

    def __init__(self, call: Call, inputs: Mapping[Ref, Any], record: Record) -> None:
        self._empty = Call(call.program, {}, dict.fromkeys(call.numbers, 0.0), call.geometry)
        self._refs, self._record = tuple(inputs), record
        self._plan(*inputs.values())

    def _plan(self, *values: Any) -> None:
        inputs = dict(zip(self._refs, values, strict=True))
        stages = Stages(call_from(self._empty, inputs), inputs)
        self.run = stages.compile(self._record(stages), self._plan_and_run)
        self.guard = _guard(
            [inputs[ref] for ref in inputs if ref not in self._empty.numbers], stages.switches
        )

    def _plan_and_run(self, *values: Any) -> Any:
        self._plan(*values)
        return self.run(*values)


def call_from(empty: Call, inputs: Mapping[Ref, Any]) -> Call:
    tensors = {
        ref.name: inputs[ref] for ref in inputs if ref.role is Role.OPERAND and ref not in empty.numbers
    }
    return Call(empty.program, tensors, {ref: inputs[ref] for ref in empty.numbers}, empty.geometry)


def _guard(tensors: Sequence[Tensor], switches: Mapping[Callable[[], Any], Any]) -> Callable[..., bool]:
    alike, readers, settings = tensor_guard(tensors), list(switches), list(switches.values())
    if tensors[0].is_cpu:
        return (lambda *given: alike(*given) and [*map(call, readers)] == settings) if switches else alike
    # The stages copy just those tensors that are not aligned to 16 bytes.
    address, offsets = Tensor.data_ptr, [tensor.data_ptr() % 16 for tensor in tensors]

    def all_aligned(*given: Tensor) -> bool:
        return alike(*given) and gcd(16, *map(address, given)) == 16 and [*map(call, readers)] == settings

    def as_aligned(*given: Tensor) -> bool:
        return (
            alike(*given)
            and [address(t) % 16 for t in given] == offsets
            and [*map(call, readers)] == settings
        )

    return as_aligned if any(offsets) else all_aligned


def record_backward(kernel: Kernel, needs: Sequence[str], stages: Stages) -> list[Value]:
    found, grads = kernel.backward(stages, needs), list[Value]()
    for name in needs:
        # Two operands may have equal gradients, but a step that scales one must leave the other.
        grads.append(stages.add(Tensor.clone, found[name]) if found[name] in grads else found[name])
    return grads


class CallPlan:
    """How calls like `call` run. `run(operands, numbers)` returns `outputs`, attached to autograd."""

    def __init__(self, call: Call, backend: str, kernel: Kernel) -> None:
        program, names = call.program, list(call.tensors)
        self.backend, self.kernel, self.calls = backend, kernel, program.kind.counts_as(call)
        # Autograd leaves the gradient of an unused parameter None, and optimizers then skip its weight decay.
        self.needs = [
            name for name in call.learning if call.tensors[name].requires_grad and torch.is_grad_enabled()
        ]
        self._learning = [names.index(name) for name in self.needs]
        self._forward = Replay(call, inputs_of(call), self._record_forward)
        self.guard = self._forward.guard

        pure = program.kind.pure(call)
        self._empty = Call(program, {}, dict.fromkeys(call.numbers, 0.0), pure.geometry)
        self._backwards: dict[Hashable, list[Replay]] = {}

    def _record_forward(self, stages: Stages) -> Any:
        call, kind = stages.call, stages.call.program.kind
        outputs, saved = self.kernel.forward(stages, bool(self.needs))
        self.outputs = tuple(name for name in call.program.outputs if name in outputs)
        results = tuple(outputs[name] for name in self.outputs)
        if not self.needs:
            return results
        # Buffers move before the backward runs. Those that the maths reads are among the saved.
        operands, buffers = kind.pure(call).tensors, call.program.buffers
        kept = {Ref(name): stages.inputs[Ref(name)] for name in operands if name not in buffers} | saved
        self._kept = tuple(kept)
        self._specs = {Ref(name): spec_of(tensor) for name, tensor in operands.items()} | kind.saved(call)
        return results, tuple(kept.values())

    def run(self, operands: Sequence[Tensor], numbers: Sequence[float]) -> tuple[Tensor, ...]:
        if not self._learning:
            return self._forward.run(*operands, *numbers)  # type: ignore[no-any-return]
        return _apply((self, operands, numbers), *[operands[at] for at in self._learning])  # type: ignore[no-any-return]

    def _backward(
        self, kept: tuple[Tensor, ...], grads: Sequence[Tensor | None], numbers: Sequence[float]
    ) -> Any:
        arrived = [grad for grad in grads if grad is not None]
        key = len(grads) == len(arrived) or tuple([grad is None for grad in grads])
        if not torch.is_grad_enabled():
            for replay in self._backwards.get(key, ()):
                if replay.guard(*kept, *arrived):
                    return replay.run(*kept, *arrived, *numbers)

        program = self._empty.program
        by_name = {
            name: grad for name, grad in zip(program.differentiable, grads, strict=False) if grad is not None
        }
        if not by_name:
            return [None] * len(self.needs)
        kept = tuple(map(self._as_saved, self._kept, kept))
        inputs: dict[Ref, Any] = dict(zip(self._kept, kept, strict=True))
        inputs |= {gradient(name): grad for name, grad in by_name.items()}
        inputs |= dict(zip(self._empty.numbers, numbers, strict=True))
        call = call_from(self._empty, inputs)
        if differentiate := program.kind.backward_from(program, by_name, self.needs, self.backend):
            return differentiate(call, by_name)
        if torch.is_grad_enabled() or not all(type(g) in PLAIN and not is_batched(g) for g in arrived):
            unread = {
                ref.name: call.x.new_ones(spec.shape)
                for ref, spec in self._specs.items()
                if ref not in inputs
            }
            return eager.gradients(call.with_tensors(unread), by_name, self.needs, torch.is_grad_enabled())
        plan = partial(Replay, call, inputs, partial(record_backward, self.kernel, self.needs))
        return remembered(self._backwards, key, (*kept, *arrived), plan, 8).run(*inputs.values())

    def _as_saved(self, ref: Ref, tensor: Tensor) -> Tensor:
        """The kernel was chosen for the forward's dtypes and layout, which a saved-tensor hook may change."""
        spec = self._specs[ref]
        if tensor.shape != tuple(spec.shape):
            raise LayerSwapError(
                f"{ref.name!r} of {self._empty.program.name} was resized between forward and backward"
            )
        tensor = tensor.to(spec.dtype)
        return tensor if format_of(tensor) == spec.format else tensor.contiguous(memory_format=spec.format)


class _Fused(torch.autograd.Function):
    """The short way to a kernel: the dispatcher would cost more than a small layer does."""

    @staticmethod
    def forward(ctx: Any, work: tuple[CallPlan, Sequence[Tensor], Sequence[float]], *learning: Tensor) -> Any:
        plan, operands, numbers = work
        outputs, kept = plan._forward.run(*operands, *numbers)
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        ctx.work = plan, numbers
        return outputs

    # A compiled step may call `backward()`. Dynamo would read the saved tensors, and a checkpoint's can be
    # read only once.
    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, numbers = ctx.work
        if is_dynamo_compiling():  # as compiled autograd is
            return None, *torch.compiler.disable(plan._backward)(ctx.saved_tensors, grads, numbers)
        return None, *plan._backward(ctx.saved_tensors, grads, numbers)


_apply = direct_apply(_Fused)
