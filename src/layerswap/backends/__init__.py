"""The back ends. `cpp` and `triton` offer `kernel_for(call)` and `source(call)`, and `eager` `run(call)`."""

from __future__ import annotations

import importlib.util
import os
from types import ModuleType

import torch

from layerswap.errors import BackendError
from layerswap.programs.call import Call
from layerswap.programs.stages import Kernel

NAMES = ("auto", "triton", "cpp", "eager")
STOCK = "stock"  # what `report` shows where `auto` has left the stock maths to PyTorch's own kernel
BY_DEVICE = {"cuda": "triton", "cpu": "cpp"}


def require(backend: str) -> None:
    """Raise `BackendError` if what the back end needs is not installed."""
    if backend == "cpp":
        from layerswap.backends.cpp.build import compiler

        compiler()
    elif backend == "triton" and importlib.util.find_spec("triton") is None:
        raise BackendError("Triton is not installed; it comes with PyTorch's CUDA builds for Linux")


def package_of(backend: str) -> ModuleType:
    if backend == "cpp":
        from layerswap.backends import cpp

        return cpp
    from layerswap.backends import triton

    return triton


def expected_backend(device: torch.device | str) -> str:
    """The back end that `auto` would pick for tensors on `device`."""
    backend = BY_DEVICE.get(str(device).partition(":")[0], "eager")
    try:
        require(backend)
    except BackendError:
        return "eager"
    return backend


def kernel_for(backend: str, call: Call) -> tuple[str, Kernel]:
    """The back end that `backend` stands for, and its kernel for `call`, or `BackendError`."""
    device, own = call.x.device, BY_DEVICE.get(call.x.device.type)
    if backend == "auto":
        if own is None:
            raise BackendError(f"there are no kernels for {device.type} devices; use the CPU or CUDA")
        backend = own
    elif backend != own and not (backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        raise BackendError(f"the {backend} back end cannot run tensors on {device}; use backend='auto'")
    try:
        package = package_of(backend)
    except ImportError as error:
        require(backend)
        raise BackendError(f"the {backend} back end cannot be imported: {error}") from error
    return backend, package.kernel_for(call)
