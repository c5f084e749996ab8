"""Call a compiled kernel. Its arguments cross as one packed struct of 64-bit fields."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from layerswap import torch_private
from layerswap.backends.cpp import build

_GRAIN = 1 << 15  # operations that make another thread worth waking
_PROCESS = os.getpid()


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
    if work < 2 * _GRAIN or not _openmp()[0] or os.getpid() != _PROCESS:
        return 1
    return min(torch.get_num_threads(), work // _GRAIN)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def given_fields(values: Iterable[Tensor | float]) -> list[float]:
    """The fields of an array of `Given`. The caller keeps the tensors alive."""
    fields: list[float] = []
    for value in values:
        fields += (value.data_ptr(), 0.0) if isinstance(value, Tensor) else (0, value)
    return fields or [0, 0.0]


class Library:
    """`layout` is the struct format of `Arguments`, after its `Pool`."""

    def __init__(self, name: str, source: str, layout: str) -> None:
        library = build.load(name, source)
        self.entries: tuple[Any, Any] = (library.forward, library.backward)
        self.pack = struct.Struct(f"=4q{layout}").pack

    def __call__(self, backward: bool, threads: int, *fields: float) -> None:
        if self.entries[backward](self.pack(*_openmp(), threads, *fields)):
            raise MemoryError("a layerswap kernel could not allocate its working memory")
