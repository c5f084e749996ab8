"""What is tracing, transforming or intercepting the current call."""

from __future__ import annotations

from collections.abc import Callable

import torch

from layerswap.torch_private import private

dispatch_modes: Callable[[], int] = private("torch._C._len_torch_dispatch_stack")


function_modes_active: Callable[[], bool] = private("torch._C._is_torch_function_mode_enabled")


def function_modes() -> list[object]:
    """The `TorchFunctionMode`s that are active, outermost first, but for that of a default device."""
    if not function_modes_active():
        return []
    modes = torch.overrides._get_current_function_mode_stack()
    return [mode for mode in modes if type(mode).__name__ != "DeviceContext"]


jit_tracing: Callable[[], bool] = private("torch._C._is_tracing")


func_transforms_active: Callable[[], bool] = private("torch._C._are_functorch_transforms_active")


def forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_traced_or_transformed() -> bool:
    """By anything but Dynamo."""
    return bool(dispatch_modes()) or jit_tracing() or func_transforms_active() or forward_ad_active()


def is_exporting() -> bool:
    """`torch.compiler.is_exporting()`, which in torch 2.11 is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether `tensor` stands for many, as a gradient does under `is_grads_batched=True`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or func_transforms_active()


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version
