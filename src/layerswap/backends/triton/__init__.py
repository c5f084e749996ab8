"""The CUDA back end: hand-written Triton templates around generated maths."""

from __future__ import annotations

from layerswap.backends.kind import kernels_of
from layerswap.backends.triton.emit import DIALECT
from layerswap.backends.triton.first_use import kernel_for
from layerswap.programs.call import Call

__all__ = ["DIALECT", "kernel_for", "source"]


def source(call: Call) -> str:
    """The complete source of the variant that `call` tries first."""
    return kernels_of(call.program).triton(call).variants(call)[0].source  # type: ignore[no-any-return]
