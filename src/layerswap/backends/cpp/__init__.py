"""Vectorised, threaded C++ for CPU tensors. Each family has a module `cpp`, and its templates beside it."""

from __future__ import annotations

from layerswap.backends.cpp import build
from layerswap.runtime.call import Call
from layerswap.runtime.stages import Kernel


def source(call: Call) -> str:
    """The complete source of the kernel for `call`."""
    family = call.program.kind.part("cpp")
    return family.source(call.program, *family.specialisation(call))  # type: ignore[no-any-return]


def kernel_for(call: Call) -> Kernel:
    program, family = call.program, call.program.kind.part("cpp")
    key = ("cpp", specialisation := family.specialisation(call))
    if key not in program.kernels:
        library = build.load(program.formula.name, source(call))
        program.kernels[key] = family.Kernel(library, program, *specialisation)
    return program.kernels[key]  # type: ignore[no-any-return]
