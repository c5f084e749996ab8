"""The CUDA back end: hand-written Triton templates around generated maths.

Each family's module `triton` offers `variants(call)`, best first, and `variant_key(call)`, which holds all
that the choice among them depends on besides the operands' names and dtypes.
"""

from __future__ import annotations

from layerswap.backends.triton.first_use import kernel_for
from layerswap.runtime.call import Call

__all__ = ["kernel_for", "source"]


def source(call: Call) -> str:
    """The complete source of the variant that `call` tries first."""
    return call.program.kind.part("triton").variants(call)[0].source  # type: ignore[no-any-return]
