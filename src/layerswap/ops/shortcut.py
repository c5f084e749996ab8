"""A call that differs from an earlier one only in its data goes straight to the kernel.

Between two kernels the caches hold little of the interpreter, so checking and routing a call again would cost
more than a small layer does.
"""

from __future__ import annotations

from collections.abc import Hashable
from operator import attrgetter

import torch
from torch import Tensor

from layerswap import torch_private
from layerswap.backends.call import Call, Kernel, Tensors
from layerswap.ops.binding import Binding
from layerswap.ops.execute import choose, forced_backend, interceptor, run_eagerly, run_kernel
from layerswap.trace.view import buffer_names

PLAIN = (Tensor, torch.nn.Parameter)
_REMEMBERED = 32  # for each layer; lengths may never repeat
_traits = attrgetter("__class__", "dtype", "shape", "device", "requires_grad")


def likeness(binding: Binding, tensors: Tensors, training: bool, arguments: Hashable) -> Hashable | None:
    """All that checking and routing depend on, or None if something is watching or transforming the call."""
    if torch_private.transforming() or interceptor.get() or forced_backend.get():
        return None
    operands = tensors.values()
    for tensor in operands:
        if type(tensor) not in PLAIN:
            return None
    mode = (training, torch.is_grad_enabled(), binding.options.stamp)
    return mode, arguments, *tensors, *map(_traits, operands), *map(Tensor.stride, operands)


class Shortcut:
    def __init__(self, call: Call, kernel: Kernel | None) -> None:
        self.program, self.geometry, self.kernel = call.program, call.geometry, kernel
        read = call.program.buffers & call.program.reads & call.tensors.keys()
        self.copied = read if torch.is_grad_enabled() else ()  # the layer may move them before the backward

    def __call__(self, binding: Binding, tensors: Tensors, eps: float | None) -> Tensors:
        for name in self.copied:
            tensors[name] = tensors[name].clone()
        call = Call(self.program, tensors, binding.scalars(self.program, eps), self.geometry)
        backend, kernel = ("cpp", self.kernel) if self.kernel else choose(binding, call)
        if kernel is None:
            return run_eagerly(binding, call.with_tensors(copies_of_buffers(binding, tensors)))
        return run_kernel(binding, call, backend, kernel)


def remember(binding: Binding, like: Hashable, call: Call, backend: str, kernel: Kernel) -> None:
    if len(binding.shortcuts) >= _REMEMBERED:
        binding.shortcuts.clear()
    # On CUDA the choice of a kernel also depends on PyTorch's switches, so it is made at each call.
    binding.shortcuts[like] = Shortcut(call, kernel if backend == "cpp" else None)


def copies_of_buffers(binding: Binding, tensors: Tensors) -> Tensors:
    """A norm's layer moves its buffers before the backward runs."""
    return {name: tensors[name].clone() for name in buffer_names(binding.formula) if name in tensors}
