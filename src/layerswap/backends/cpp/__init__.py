"""Vectorised, threaded C++ for CPU tensors. Each family has a module `cpp`, and its templates beside it."""

from __future__ import annotations

from layerswap.backends.cpp import build
from layerswap.backends.cpp.emit import DIALECT
from layerswap.backends.kind import kernels_of
from layerswap.programs.call import Call
from layerswap.programs.stages import Kernel

__all__ = ["DIALECT", "kernel_for", "source"]


def source(call: Call) -> str:
    """The complete source of the kernel for `call`."""
    family = kernels_of(call.program).cpp(call)
    return family.source(call.program, *family.specialisation(call))


def kernel_for(call: Call) -> Kernel:
    program, family = call.program, kernels_of(call.program).cpp(call)
    key = ("cpp", specialisation := family.specialisation(call))
    if key not in program.kernels:
        library = build.load(program.name, source(call))
        program.kernels[key] = family.Kernel(library, program, *specialisation)
    return program.kernels[key]  # type: ignore[no-any-return]
