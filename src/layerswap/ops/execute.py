"""Run a call on the back end that its binding and its device choose."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from layerswap import backends, torch_private
from layerswap.backends import eager
from layerswap.backends.call import Call, Kernel, Tensors, format_of
from layerswap.errors import BackendError, ExportError
from layerswap.ops.binding import Binding

T = TypeVar("T")
Interceptor = Callable[[Binding, Call], Tensors]

_counting: ContextVar[bool] = ContextVar("counting", default=True)
forced_backend: ContextVar[str | None] = ContextVar("forced", default=None)
interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def uncounted() -> AbstractContextManager[None]:
    """Leave the calls in this block out of `report`."""
    return _setting(_counting, False)


def forced(backend: str | None) -> AbstractContextManager[None]:
    """Run every swapped layer in this block on `backend`."""
    return _setting(forced_backend, backend)


def intercepted(handler: Interceptor | None) -> AbstractContextManager[None]:
    """Hand every call in this block to `handler`, which returns its outputs."""
    return _setting(interceptor, handler)


def refuse_plain_onnx(formula: str) -> None:
    """torch's exporters cannot translate the ops, and would freeze the length of an eager loop."""
    if torch.onnx.is_in_onnx_export():
        raise ExportError(
            f"torch.onnx.export cannot translate the formula {formula}; "
            "use layerswap.export_onnx(model, example_inputs, path) on the module instead"
        )


def count(binding: Binding | None, backend: str) -> None:
    if binding and _counting.get():
        binding.calls += 1
        binding.last_backend = backend


def choose(binding: Binding | None, call: Call) -> tuple[str, Kernel | None]:
    """The back end for `call`, with its kernel unless it is `eager`."""
    backend = forced_backend.get() or (binding.backend if binding else "auto")
    x = call.tensors["x"]
    if backend == "eager" or call.program.trace is None or not x.numel():
        return "eager", None
    try:
        if backend == "auto":
            backend = "cpp" if x.is_cpu else backends.BY_DEVICE.get(x.device.type, "eager")
        if backend == "eager":
            raise BackendError(f"there are no kernels for {x.device.type} devices; use the CPU or CUDA")
        return backend, backends.kernel_for(backend, call)
    except BackendError as error:
        if binding is None:
            raise
        binding.fall_back(error)
        return "eager", None


def run_eagerly(binding: Binding, call: Call) -> Tensors:
    outputs = eager.run(call)
    count(binding, "eager")
    return outputs


def execute(binding: Binding, call: Call) -> Tensors:
    """The outputs of a call on real tensors, attached to autograd."""
    backend, kernel = choose(binding, call)
    return run_eagerly(binding, call) if kernel is None else run_kernel(binding, call, backend, kernel)


def run_kernel(binding: Binding, call: Call, backend: str, kernel: Kernel) -> Tensors:
    # Autograd leaves the gradient of an unused parameter None, and optimizers then skip its weight decay.
    learns, tensors = call.program.learns, call.tensors
    needs = torch.is_grad_enabled() and [n for n in tensors if n in learns and tensors[n].requires_grad]
    if needs:
        outputs: Tensors = {}
        results = _Fused.apply((call, kernel, needs, outputs), *map(tensors.get, needs))
        outputs.update(zip(differentiable_outputs(call), results, strict=True))
    else:
        outputs = kernel.forward(call, False)[0]
    count(binding, backend)
    return outputs


def eager_gradients(call: Call, grads: Tensors, needs: Collection[str], create_graph: bool) -> Tensors:
    """The backward through the user's own function, which, unlike a kernel, can be differentiated again."""
    with torch.enable_grad():
        # Views keep two operands that are one tensor, such as h and c, apart.
        leaves = {
            name: (tensor.view_as(tensor) if create_graph else tensor.detach().requires_grad_())
            for name, tensor in call.tensors.items()
            if name in needs
        }
        outputs = eager.run(call.with_tensors(leaves))
        live = [name for name in grads if outputs[name].requires_grad]
        found = torch.autograd.grad(
            [outputs[name] for name in live],
            list(leaves.values()),
            [grads[name] for name in live],
            create_graph=create_graph,
            materialize_grads=True,
        )
    return dict(zip(leaves, found, strict=True))


def differentiable_outputs(call: Call) -> Sequence[str]:
    return call.program.outputs if call.program.formula.kind == "lstm" else ("y",)


class _Fused(torch.autograd.Function):
    """The short way to a kernel: the registered ops cost more than a small layer does."""

    @staticmethod
    def forward(ctx: Any, work: tuple[Call, Kernel, list[str], Tensors], *learning: Tensor) -> Any:
        """All outputs go into the last part of `work`. Autograd is shown only those with a gradient."""
        (call, kernel, needs, outputs), program = work, work[0].program
        found, saved = kernel.forward(call, True)
        outputs.update(found)
        # Buffers that the maths never reads may move meanwhile, so autograd must not watch them.
        watched, unread = dict(call.tensors), program.buffers - program.reads
        rest = {name: watched.pop(name) for name in unread if name in watched}
        ctx.save_for_backward(*watched.values(), *saved)
        rest_of_call = Call(program, rest, call.scalars, call.geometry)
        ctx.work = rest_of_call, kernel, needs, tuple(watched), format_of(watched["x"])
        return tuple(map(found.get, differentiable_outputs(call)))

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor) -> tuple[Tensor | None, ...]:
        (call, kernel, needs, names, layout), kept = ctx.work, ctx.saved_tensors
        call = call.with_tensors(dict(zip(names, kept, strict=False)))
        # A hook on saved tensors, such as `save_on_cpu`, can change the layout.
        if format_of(call.tensors["x"]) != layout:
            call.tensors["x"] = call.tensors["x"].contiguous(memory_format=layout)
        grads = dict(zip(differentiable_outputs(call), arriving, strict=True))
        if torch.is_grad_enabled() or torch_private.is_batched(arriving[0]):
            found = eager_gradients(call, grads, needs, torch.is_grad_enabled())
        else:
            for name, grad in grads.items():
                if torch_private.is_zero_without_memory(grad):
                    grads[name] = grad.clone()
            found = kernel.backward(call, kept[len(names) :], grads, needs)
        return None, *map(found.__getitem__, needs)
