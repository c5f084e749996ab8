"""Vectorised, threaded C++ for CPU tensors. Each kind has a module here and a template in templates/."""

from __future__ import annotations

from typing import Any

from layerswap.backends.call import Call, Kernel
from layerswap.backends.cpp import depthwise, lstm, norm

_KINDS: dict[str, Any] = {"batch_norm": norm, "lstm": lstm, "depthwise_conv": depthwise}


def source(call: Call) -> str:
    """The complete source of the kernel for `call`."""
    kind = _KINDS[call.program.formula.kind]
    return kind.source(call.program, *kind.variant(call))  # type: ignore[no-any-return]


def kernel_for(call: Call) -> Kernel:
    program = call.program
    kind = _KINDS[program.formula.kind]
    variant = kind.variant(call)
    kernel: Kernel | None = program.kernels.get(("cpp", variant))
    if kernel is None:
        kernel = program.kernels["cpp", variant] = kind.Kernel(program, *variant)
    return kernel
