"""Matrix products on CUDA that follow the TF32 switch of the layer that is replaced.

`nn.LSTM` follows cuDNN's switch, and `nn.LSTMCell` and `torch.mm` the one for products. Where the two differ,
cuBLAS is called directly: flipping the second would change the precision of other threads' products too.
"""

from __future__ import annotations

import ctypes
from functools import cache

import torch
from torch import Tensor

from layerswap import torch_private
from layerswap.errors import BackendError
from layerswap.runtime.call import Call

_DEFAULT_MATH, _TF32_MATH = 0, 3  # cublasMath_t


def switches() -> tuple[bool, bool]:
    """Whether `nn.LSTM` and `torch.mm` may round to TF32."""
    cudnn, products = torch.backends.cudnn, torch.backends.cuda.matmul.fp32_precision == "tf32"
    return cudnn.rnn.fp32_precision == "tf32" if cudnn.enabled else products, products  # type: ignore[attr-defined]


def _has_choice(x: Tensor) -> bool:
    return (
        x.dtype == torch.float32
        and x.is_cuda
        and not torch.version.hip
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
    )


def uses_tf32(call: Call) -> bool:
    return _has_choice(call.x) and switches()[call.geometry.single_step]


def math_mode(call: Call) -> int | None:
    """For `multiply`. None where `torch.mm` has the right precision."""
    if not _has_choice(call.x) or uses_tf32(call) == switches()[1]:
        return None
    return _TF32_MATH if uses_tf32(call) else _DEFAULT_MATH


def multiply(a: Tensor, b: Tensor, out: Tensor, mode: int | None) -> Tensor:
    """`a @ b`, each contiguous or the transpose of such. That of 16-bit operands may be kept in float32."""
    if mode is not None:
        return _sgemm(a, b, out, mode)
    if a.dtype == out.dtype:
        return torch.mm(a, b, out=out)
    if a.is_cuda and (a.dtype == torch.float16 or torch.cuda.get_device_capability(a.device) >= (8, 0)):
        return torch.mm(a, b, out_dtype=out.dtype, out=out)
    return torch.mm(a.to(out.dtype), b.to(out.dtype), out=out)


@cache
def _cublas() -> ctypes.CDLL:
    return ctypes.CDLL(torch_private.extension_path())


def _sgemm(a: Tensor, b: Tensor, out: Tensor, mode: int) -> Tensor:
    # cuBLAS is column-major, so it computes the transpose: bᵀ aᵀ.
    (rows, depth), width, pointer = a.shape, b.shape[1], ctypes.c_void_p
    turn_a, turn_b = int(not a.is_contiguous()), int(not b.is_contiguous())
    left = pointer(b.data_ptr()), depth if turn_b else width
    right = pointer(a.data_ptr()), rows if turn_a else depth
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
    with torch.cuda.device(out.device):
        handle = pointer(
            torch.cuda.current_blas_handle()
        )  # torch sets its stream and its mode on each such call
        status = _cublas().cublasSetMathMode(handle, mode) or _cublas().cublasSgemm_v2(
            handle,
            turn_b,
            turn_a,
            width,
            rows,
            depth,
            one,
            *left,
            *right,
            zero,
            pointer(out.data_ptr()),
            width,
        )
    if status:
        raise BackendError(f"cuBLAS failed with status {status} on {list(a.shape)} × {list(b.shape)}")
    return out
