"""Find which dimensions of a step's tensors are the same axis.

Broadcasting makes two dimensions one axis. A view can show that an axis is a product of two, as `[H·K]` is of
`H` and `K`, and then it is so in every tensor that has it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from layerswap.trace.arrays import Unsupported

BATCH = 1_000_003  # the size that stands for the batch's. It is prime, so no view can split it
_REGROUPS = "it reshapes a tensor across its axes, as from [4, 6] to [6, 4]; transpose it instead"


class Axis:
    def __init__(self, size: int) -> None:
        self.size = size
        self.parts: Sequence[Axis] | None = () if size == 1 else None  # once it is known to be others


def resolved(axes: Iterable[Axis]) -> list[Axis]:
    """Their parts that have no parts, in row-major order."""
    return [part for axis in axes for part in ([axis] if axis.parts is None else resolved(axis.parts))]


def unify(left: Sequence[Axis], right: Sequence[Axis]) -> None:
    """Note that both lay out the same elements."""
    while (left := resolved(left)) and (right := resolved(right)):
        small, large = sorted((left[0], right[0]), key=lambda axis: axis.size)
        if large.size % small.size:
            is_batch = any(axis.size % BATCH == 0 for axis in (small, large))
            raise Unsupported(
                "it merges the batch axis with one before it; keep the batch axis first"
                if is_batch
                else _REGROUPS
            )
        if small is large:
            left, right = left[1:], right[1:]
        else:
            large.parts = small, Axis(large.size // small.size)
