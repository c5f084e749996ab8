"""The ways to share out an LSTM's recurrence among programs, and which of them suit a layer on a device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from layerswap.backends.triton.launch import Limits

_SIDE = 16  # the least that a dot takes on any side


class Sizes(NamedTuple):
    hidden: int
    fed: int  # the size of the h that is fed back
    gates: int
    item: int  # bytes of shared memory for one element of a product's operand


@dataclass(frozen=True)
class Tiling:
    """A program owns some samples for the whole sequence, or `cooperative` ones share out the units too."""

    cooperative: bool
    rows: int
    units: int
    held: bool = False
    warps: int = 8
    stage: int = 32 * 1024  # bytes of operands that one dot loads

    @property
    def name(self) -> str:
        return (
            f"{'cooperative' if self.cooperative else 'alone'}-{self.rows}x{self.units}{'-held' * self.held}"
        )

    @property
    def slices(self) -> int:
        """How many warps share the summed axis, because the tile is too small to share."""
        return self.warps if self.rows == _SIDE and self.cooperative else 1

    def chunk(self, depth: int, blocks: int, item: int) -> int:
        """How much of a summed axis of `depth` one dot takes, for `blocks` blocks of weights."""
        least = _SIDE * self.slices
        room = self.stage // (item * (self.rows + (0 if self.held else blocks * self.units)))
        chunk = max(least, min(next_power_of_2(depth), next_power_of_2(room + 1) // 2))
        while chunk > least and cdiv(depth, chunk) * chunk > 1.15 * depth:
            chunk //= 2
        return chunk

    def shared(self, sizes: Sizes) -> int:
        """An upper estimate of the bytes of shared memory that the larger of the two directions takes."""

        def product(depth: int, blocks: int) -> int:
            chunk = self.chunk(depth, blocks, sizes.item)
            weights = blocks * self.units * chunk * (cdiv(depth, chunk) if self.held else 2)
            return (weights + 2 * self.rows * chunk) * sizes.item

        return max(product(sizes.fed, sizes.gates), product(sizes.gates * sizes.hidden, 1))


def tilings(sizes: Sizes, needs_rows: bool, limits: Limits) -> list[Tiling]:
    """Best first, as far as can be told without timing them."""

    def fits(tiling: Tiling) -> bool:
        return tiling.shared(sizes) <= limits.shared

    alone = Tiling(False, _SIDE, max(_SIDE, next_power_of_2(sizes.hidden)), held=True)
    if 0 < limits.arch < 80:  # Triton has no tensor cores for these, and wider products spill
        return [alone] if alone.units == _SIDE else []
    # A cell that reduces keeps many more values at once, and a wider tile would not fit the registers.
    found = [alone] if alone.units <= (32 if needs_rows else 128) and fits(alone) else []
    streamed = Tiling(True, _SIDE, _SIDE)
    narrow = [replace(streamed, stage=2 * streamed.stage), streamed, replace(streamed, warps=4)]
    if cdiv(sizes.hidden, _SIDE) <= limits.sms:
        narrow.insert(0, replace(streamed, held=True))
    found += [tiling for tiling in narrow if fits(tiling)][:1]
    return [*found, Tiling(True, 64, 32)]
