"""What the C++ launch code of every family shares."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from layerswap.backends.cpp.structs import Struct
from layerswap.ir import Ref
from layerswap.programs.layout import Spec
from layerswap.programs.stages import Stages, Value
from layerswap.torch_private.plans import extension_path

# See threads.h and entries.h.
POOL = Struct("Pool", run="void*", rank="void*", size="void*", threads="i64")
ENTRIES = Struct("Entries", data="void*", type="i64", first="i64", stride="i64", value="double")
_NARROW_TYPES = {torch.float16: 1, torch.bfloat16: 2}

_GRAIN = 1 << 15  # operations that make another thread worth waking
_HUGE_PAGE = 1 << 21
_forked: list[bool] = []
if os.name == "posix":
    os.register_at_fork(after_in_child=lambda: _forked.append(True))


@cache
def _openmp() -> dict[str, int]:
    """The functions in `Pool`, from the runtime that PyTorch uses, if it has one."""
    library = ctypes.CDLL(extension_path())
    names = {"run": "GOMP_parallel", "rank": "omp_get_thread_num", "size": "omp_get_num_threads"}
    if not all(hasattr(library, name) for name in names.values()):
        return {}
    return {
        field: ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0
        for field, name in names.items()
    }


def _thread_limit() -> int:
    # A forked child inherits OpenMP's state without its threads, and would wait for them for ever.
    return 1 if _forked else torch.get_num_threads()


def threads_for(stages: Stages, work: int) -> int:
    return min(stages.switch(_thread_limit), work // _GRAIN) if work >= 2 * _GRAIN and _openmp() else 1


def launch(
    stages: Stages, entry: Callable[[bytes], int], struct: Struct, threads: int, **fields: Any
) -> None:
    """Call `entry` with `struct`. A pointer field takes a tensor, as a value or as a constant of the plan."""
    flat: list[Any] = [0] * len(struct.format)
    struct.fill({"pool": {**_openmp(), "threads": threads}, **fields}, flat)
    addresses: dict[int, Value] = {}
    for at, item in enumerate(flat):
        if type(item) is not int and struct.format[at] == "P":
            flat[at] = addresses[id(item)] = addresses.get(id(item)) or stages.add(Tensor.data_ptr, item)
    stages.add(_raise_if_failed, stages.add(entry, stages.add(struct.packing.pack, *flat)))


def _raise_if_failed(status: int) -> None:
    if status:
        raise MemoryError("a layerswap kernel could not allocate its working memory")


def native_dtype(stages: Stages, dtype: torch.dtype) -> torch.dtype:
    """`dtype` if a kernel's `Entries` can have it, or else that of the maths."""
    real = stages.call.program.dtype
    return dtype if dtype in _NARROW_TYPES and real == torch.float32 else real


def entries(tensor: Value, dtype: torch.dtype, first: int = 0, stride: int = 1) -> dict[str, Any]:
    return {"data": tensor, "type": _NARROW_TYPES.get(dtype, 0), "first": first, "stride": stride}


def given(stages: Stages, ref: Ref, whole: bool = False) -> dict[str, Any]:
    """`Entries` for a number, for entry `ref` of each row of an operand, or for the `whole` operand."""
    if ref in stages.call.numbers:
        return {"value": stages.inputs[ref]}
    tensor = stages.call.tensors[ref.name]
    dtype = native_dtype(stages, tensor.dtype)
    return entries(stages.read(ref.name, dtype), dtype, ref.at, 1 if whole else tensor.shape[1:].numel())


def large(stages: Stages, spec: Spec) -> Value:
    """A new tensor, on huge pages if it is large, as NumPy's are: page faults can outlast the kernel."""
    tensor = stages.empty(spec)
    if math.prod(spec.shape) * spec.dtype.itemsize >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        stages.add(_advise_huge_pages, tensor)
    return tensor


def _advise_huge_pages(tensor: Tensor) -> None:
    start = tensor.data_ptr()
    skipped = -start % _HUGE_PAGE
    _madvise()(start + skipped, (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)


@cache
def _madvise() -> Callable[..., int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
