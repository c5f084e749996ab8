"""The back ends. Each kernel back end is a package with `kernel_for(call)`; `eager` has `run(call)`."""

from __future__ import annotations

import functools
import importlib.util
import os
from types import ModuleType
from typing import TYPE_CHECKING

from layerswap.errors import BackendError

if TYPE_CHECKING:
    import torch

    from layerswap.backends.call import Call, Kernel

NAMES = ("auto", "triton", "cpp", "eager")
BY_DEVICE = {"cuda": "triton", "cpu": "cpp"}


@functools.cache
def _package(backend: str) -> ModuleType:
    return importlib.import_module(f"layerswap.backends.{backend}")


def require(backend: str) -> None:
    """Raise `BackendError` if what the back end needs is not installed."""
    if backend == "cpp":
        _package("cpp.build").compiler()
    elif backend == "triton" and importlib.util.find_spec("triton") is None:
        raise BackendError("Triton is not installed; it comes with PyTorch's CUDA builds for Linux")


def expected_backend(device: torch.device | str) -> str:
    """The back end that `auto` would pick for tensors on `device`."""
    backend = BY_DEVICE.get(str(device).partition(":")[0], "eager")
    try:
        require(backend)
    except BackendError:
        return "eager"
    return backend


def kernel_for(backend: str, call: Call) -> Kernel:
    """A kernel that is ready for `call`, or `BackendError`."""
    x = call.tensors["x"]
    if not (x.is_cpu if backend == "cpp" else x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"):
        raise BackendError(f"the {backend} back end cannot run tensors on {x.device}; use backend='auto'")
    try:
        package = _package(backend)
    except ImportError as error:
        require(backend)
        raise BackendError(f"the {backend} back end cannot be imported: {error}") from error
    return package.kernel_for(call)  # type: ignore[no-any-return]
