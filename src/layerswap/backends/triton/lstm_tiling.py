"""The ways to share out an LSTM's recurrence among programs, and which of them suit a layer on a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from layerswap.backends.triton.launch import Limits, cdiv, power_of_two

WARPS = 8
_SIDE = 16  # the least that a dot takes on any side
_WIDEST = 128  # the most units that one program takes alone
_STAGE = 32 * 1024  # bytes of both operands in one chunk of a streamed product
_HELD = 128 * 1024


class Sizes(NamedTuple):
    hidden: int
    fed: int  # the size of the h that is fed back
    gates: int
    item: int  # bytes in one element of a product's operands


@dataclass(frozen=True)
class Tiling:
    """`alone`: a program owns some samples for the whole sequence. `cooperative`: programs tile the units and
    meet after each step, in one launch. `stepwise`: the same tiles, with a launch in place of each meeting.
    """

    mode: Literal["alone", "cooperative", "stepwise"]
    rows: int
    units: int
    held: bool = False

    @property
    def name(self) -> str:
        return f"{self.mode}-{self.rows}x{self.units}{'-held' * self.held}"

    @property
    def slices(self) -> int:
        """How many warps share the summed axis, because the tile is too small to share."""
        return WARPS if self.rows == _SIDE and self.mode != "alone" else 1

    def chunk(self, depth: int, blocks: int, item: int) -> int:
        """How much of a summed axis of `depth` one dot takes, for `blocks` blocks of weights."""
        least = _SIDE * self.slices
        room = _STAGE // (item * (self.rows + (0 if self.held else blocks * self.units)))
        chunk = max(least, min(power_of_two(depth), power_of_two(room + 1) // 2))
        while chunk > least and cdiv(depth, chunk) * chunk > 1.15 * depth:
            chunk //= 2
        return chunk


def tilings(sizes: Sizes, limits: Limits) -> list[Tiling]:
    """Best first, as far as can be told without timing them."""
    found = []
    whole = max(_SIDE, power_of_two(sizes.hidden))

    def fits(units: int) -> bool:
        return sizes.gates * units * sizes.fed * sizes.item <= min(_HELD, limits.shared - _STAGE)

    if whole <= _WIDEST and fits(whole):
        found.append(Tiling("alone", _SIDE, whole, held=True))
    if cdiv(sizes.hidden, _SIDE) <= limits.processors and fits(_SIDE):
        found.append(Tiling("cooperative", _SIDE, _SIDE, held=True))
    else:
        found.append(Tiling("cooperative", _SIDE, _SIDE))
    found.append(Tiling("cooperative", 64, 32))
    return [*found, Tiling("stepwise", 32, 32)]
