"""Call a compiled kernel. Its arguments cross as one packed struct of 64-bit fields."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Callable, Iterable
from functools import cache, partial

import torch
from torch import Tensor

from layerswap import torch_private
from layerswap.backends.call import Call
from layerswap.backends.cpp import build
from layerswap.ir import Ref

_GRAIN = 1 << 15  # operations that make another thread worth waking
_FEWEST_ROWS = 16  # with fewer, packing a matrix costs more than it saves
_HUGE_PAGE = 1 << 21
_NO_MEMORY = "a layerswap kernel could not allocate its working memory"
_forked: list[bool] = []
if os.name == "posix":
    os.register_at_fork(after_in_child=lambda: _forked.append(True))


@cache
def _openmp() -> tuple[int, ...]:
    """The addresses in `Pool`, from the runtime that PyTorch uses, or zeros if it has none."""
    library = ctypes.CDLL(torch_private.extension_path())
    try:
        functions = (library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads)
    except AttributeError:
        return (0, 0, 0)
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def threads_for(work: int) -> int:
    # A forked child inherits OpenMP's state without its threads, and would wait for them for ever.
    if work < 2 * _GRAIN or _forked or not _openmp()[0]:
        return 1
    return min(torch.get_num_threads(), work // _GRAIN)


@cache
def _madvise() -> Callable[..., int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def fresh(tensor: Tensor) -> Tensor:
    """Ask for huge pages for a large new tensor, as NumPy does: page faults can outlast the kernel."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr()
        skipped = -start % _HUGE_PAGE
        _madvise()(start + skipped, (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return tensor


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def plain(
    tensor: Tensor, dtype: torch.dtype, format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous(memory_format=format)


def given_fields(call: Call, refs: Iterable[Ref], kept: list[Tensor]) -> list[float]:
    """The fields of an array of `Given`. Copies go into `kept`, which must outlive the kernel's run."""
    fields: list[float] = []
    tensors, scalars, real = call.tensors, call.scalars, call.program.signature.dtype
    for ref in refs:
        if ref.name in scalars:
            fields += (0, scalars[ref.name])
            continue
        value = tensors[ref.name]
        if value.ndim > 1 and ref.name != "weight":  # a convolution's weight goes whole, as a table
            kept.append(value := value.flatten(1)[:, ref.at])
        if value.dtype is not real or not value.is_contiguous():
            kept.append(value := plain(value, real))
        fields += (value.data_ptr(), 0.0)
    return fields or [0, 0.0]


class Library:
    """`layout` is the struct format of `Arguments`, after its `Pool`."""

    def __init__(self, name: str, source: str, layout: str) -> None:
        self.loaded = build.load(name, source)
        self.pack = partial(struct.Struct(f"=4q{layout}").pack, *_openmp())
        self.entries = (self.loaded.forward, self.loaded.backward)

    def __call__(self, backward: bool, threads: int, *fields: float) -> None:
        if self.entries[backward](self.pack(threads, *fields)):
            raise MemoryError(_NO_MEMORY)

    def product(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """`a @ b`, by gemm.h. Each is a contiguous matrix or the transpose of one."""
        (rows, depth), width = a.shape, b.shape[1]
        out = fresh(a.new_empty(rows, width)) if out is None else out
        if min(rows, depth) < _FEWEST_ROWS:
            return torch.mm(a, b, out=out)
        fields = (rows, width, depth, address(a), address(b), not a.is_contiguous(), not b.is_contiguous())
        threads = threads_for(rows * width * depth // 16)
        if self.loaded.product(struct.pack("=12q", *_openmp(), threads, *fields, address(out))):
            raise MemoryError(_NO_MEMORY)
        return out
