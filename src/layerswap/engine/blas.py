"""Matrix products on CUDA that sum in float32, and follow the TF32 switch of the layer that is replaced.

`nn.LSTM` follows cuDNN's switch, and `nn.LSTMCell` and `torch.mm` the one for products. Other switches let
`torch.mm` sum 16-bit products in 16 bits. Where it would be wrong, cuBLAS is called directly: flipping a
switch would change the precision of other threads' products too.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from layerswap.engine.recurrence import recurrence_of
from layerswap.errors import BackendError
from layerswap.programs.call import Call
from layerswap.torch_private.plans import extension_path

_DEFAULT_MATH, _TF32_MATH, _NO_NARROW_SUMS = 0, 3, 16  # cublasMath_t
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}  # cudaDataType_t
_COMPUTE_32F, _DEFAULT_ALGORITHM = 68, -1


def switches() -> tuple[bool, bool]:
    """Whether `nn.LSTM` and `torch.mm` may round to TF32."""
    cudnn, products = torch.backends.cudnn, torch.backends.cuda.matmul.fp32_precision == "tf32"
    return cudnn.rnn.fp32_precision == "tf32" if cudnn.enabled else products, products  # type: ignore[attr-defined]


def _capability(call: Call) -> tuple[int, int]:
    """Zero where products do not go to NVIDIA's cuBLAS."""
    return (
        torch.cuda.get_device_capability(call.x.device)
        if call.x.is_cuda and not torch.version.hip
        else (0, 0)
    )


def _has_tf32(call: Call) -> bool:
    return recurrence_of(call).step.narrow == torch.float32 and _capability(call) >= (8, 0)


def uses_tf32(call: Call) -> bool:
    return _has_tf32(call) and switches()[not recurrence_of(call).follows_cudnn(call)]


def math_mode(call: Call) -> int | None:
    """For `multiply`. None leaves the product to `torch.mm`."""
    least = {torch.float16: (5, 0), torch.bfloat16: (8, 0)}.get(recurrence_of(call).step.narrow)
    if least and _capability(call) >= least:
        return _NO_NARROW_SUMS
    if not _has_tf32(call) or uses_tf32(call) == switches()[1]:
        return None
    return _TF32_MATH if uses_tf32(call) else _DEFAULT_MATH


def multiply(a: Tensor, b: Tensor, out: Tensor, mode: int | None, add: bool = False) -> None:
    """`out` becomes or gains `a @ b`, which for 16-bit operands may be kept in float32.

    Each has a stride of 1.
    """
    if mode is not None:
        return _gemm(a, b, out, mode, add)
    wider: dict[str, Any] = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    if wider and not (a.is_cuda and torch.version.hip):
        a, b, wider = a.to(out.dtype), b.to(out.dtype), {}
    torch.addmm(out, a, b, **wider, out=out) if add else torch.mm(a, b, **wider, out=out)


@cache
def _cublas() -> ctypes.CDLL:
    return ctypes.CDLL(extension_path())


def _as_columns(matrix: Tensor) -> tuple[int, int]:
    """Whether cuBLAS must transpose it to get its transpose, and its leading dimension."""
    (rows, width), (down, across) = matrix.shape, matrix.stride()
    if across == 1 and (rows == 1 or down >= width):
        return 0, max(down, width)
    return 1, max(across, rows)


def _gemm(a: Tensor, b: Tensor, out: Tensor, mode: int, add: bool) -> None:
    # cuBLAS is column-major, so it computes the transpose: bᵀ aᵀ.
    (rows, depth), width, pointer = a.shape, b.shape[1], ctypes.c_void_p
    (turn_a, pitch_a), (turn_b, pitch_b) = _as_columns(a), _as_columns(b)
    one, kept = (ctypes.byref(ctypes.c_float(value)) for value in (1, add))
    handle = pointer(torch.cuda.current_blas_handle())  # torch sets its stream and its mode on each such call
    status = _cublas().cublasSetMathMode(handle, mode) or _cublas().cublasGemmEx(
        *(handle, turn_b, turn_a, width, rows, depth, one),
        *(pointer(b.data_ptr()), _TYPES[b.dtype], pitch_b),
        *(pointer(a.data_ptr()), _TYPES[a.dtype], pitch_a),
        *(kept, pointer(out.data_ptr()), _TYPES[out.dtype], max(out.stride(0), width)),
        *(_COMPUTE_32F, _DEFAULT_ALGORITHM),
    )
    if status:
        raise BackendError(f"cuBLAS failed with status {status} on {list(a.shape)} × {list(b.shape)}")
