"""What the launch code of every kind shares."""

from __future__ import annotations

import struct
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerswap.backends.call import Call, Kernel

NARROW_LIMIT = 2**30


class Variant(Kernel, Protocol):
    """One way to run a program. All variants with one key can finish each other's forward."""

    @property
    def name(self) -> str: ...

    @property
    def source(self) -> str: ...


class Limits(NamedTuple):
    processors: int
    shared: int  # bytes of shared memory for one program
    arch: int  # 90 for sm_90, and 0 in the interpreter


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def limits(x: Tensor) -> Limits:
    """Those of the device that runs kernels on `x`."""
    if interpreting() or x.is_cpu:
        return Limits(2, 101_376, 0)  # the interpreter runs programs one after another, so few are best
    return _limits(x.device.index if x.is_cuda else triton.runtime.driver.active.get_current_device())


@cache
def _limits(index: int) -> Limits:
    driver = triton.runtime.driver.active
    with torch.cuda.device(index) if torch.cuda.is_initialized() else nullcontext():
        found, arch = driver.utils.get_device_properties(index), driver.get_current_target().arch
    return Limits(
        found["multiprocessor_count"], found["max_shared_mem"], arch if isinstance(arch, int) else 0
    )


def on_device(x: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments are."""
    if x.is_cuda and x.device.index != torch.cuda.current_device():
        return torch.cuda.device(x.device)
    return nullcontext()


def packed(value: float, dtype: torch.dtype) -> float | tuple[int, ...]:
    """`value` as the argument of `number` in templates/maths.py."""
    if dtype != torch.float64:
        return float(value)
    # Odd and wider than 32 bits, so that Triton sees nothing to specialise on.
    return tuple(1 << 40 | half << 1 | 1 for half in struct.unpack(">II", struct.pack(">d", value)))


def cdiv(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def uses_tf32(dtype: torch.dtype) -> bool:
    """Whether PyTorch's switch lets matrix products of `dtype` round their operands to TF32."""
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def dtypes(call: Call) -> tuple[torch.dtype, ...]:
    """Part of every variant key: Triton compiles anew for each, and what it compiles must be checked."""
    return tuple([tensor.dtype for name, tensor in call.tensors.items() if name != "batch_sizes"])


def index_type(*tensors: Tensor) -> Any:
    """The type of a kernel's offsets. The margin is for masked lanes past the end."""
    return tl.int32 if max(tensor.numel() for tensor in tensors) < NARROW_LIMIT else tl.int64
