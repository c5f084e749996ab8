"""Vectorised, threaded C++ for CPU tensors. Each kind has a module here and a template in templates/.

A module offers `variant(call)`, all that the code depends on besides the program; `source` and `layout` of a
program and a variant; and a `Kernel`, which works out its launch once, for all calls like the first.
"""

from __future__ import annotations

from typing import Any

from layerswap.backends.call import Call, Kernel
from layerswap.backends.cpp import depthwise, lstm, norm
from layerswap.backends.cpp.launch import Library

_KINDS: dict[str, Any] = {"batch_norm": norm, "lstm": lstm, "depthwise_conv": depthwise}


def source(call: Call) -> str:
    """The complete source of the kernel for `call`."""
    kind = _KINDS[call.program.formula.kind]
    return kind.source(call.program, *kind.variant(call))  # type: ignore[no-any-return]


def kernel_for(call: Call) -> Kernel:
    program = call.program
    kind = _KINDS[program.formula.kind]
    key = ("cpp", kind.variant(call))
    if key not in program.kernels:
        program.kernels[key] = Library(program.formula.name, source(call), kind.layout(program))
    return kind.Kernel(call, program.kernels[key])  # type: ignore[no-any-return]
