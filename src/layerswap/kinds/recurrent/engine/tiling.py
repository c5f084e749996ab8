"""The ways to share out a recurrence's loop among programs, and which of them suit it on a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

from layerswap.backends.triton.launch import Limits
from layerswap.kinds.recurrent.engine.phases import Job, Task, is_local, phases
from layerswap.kinds.recurrent.engine.stages import Product, Sweep

SIDE = 16  # the least that a dot takes on any side
_MOST_HELD_DOTS = 96  # each is unrolled
Loops = Sequence[Sequence[Task]]  # forward and backward


@dataclass(frozen=True)
class Tiling:
    """How the programs that work on the same samples share them out.

    alone         there is one, and its tile holds whole rows
    cooperative   each takes some of the columns, with a grid barrier after each phase
    independent   the same, but no column needs another
    """

    mode: str
    rows: int
    units: int
    held: bool = False  # a program has one tile of each job, and loads its weights once
    warps: int = 8
    stage: int = 32 * 1024  # bytes of operands that one dot loads
    item: int = 4  # bytes of shared memory for one element of an operand
    paired: bool = False  # both directions of a layer share the launch

    @property
    def name(self) -> str:
        return f"{self.mode}-{self.rows}x{self.units}{'-held' * self.held}{'-paired' * self.paired}"

    @property
    def cooperative(self) -> bool:
        return self.mode == "cooperative"

    @property
    def slices(self) -> int:
        """How many warps share the summed axis, because the tile is too small to share."""
        return self.warps if self.rows == self.units == SIDE and self.cooperative else 1

    def phases(self, loop: Sequence[Task]) -> list[list[Job]]:
        return phases(loop, whole=self.mode == "alone")

    def chunk(self, depth: int, blocks: int) -> int:
        """How much of a summed axis of `depth` one dot takes, for `blocks` blocks of weights."""
        least = SIDE * self.slices
        room = self.stage // (self.item * (self.rows + (0 if self.held else blocks * self.units)))
        chunk = max(least, min(next_power_of_2(depth), next_power_of_2(room + 1) // 2))
        while chunk > least and cdiv(depth, chunk) * chunk > 1.15 * depth:
            chunk //= 2
        return chunk

    def fits(self, loop: Sequence[Task], limits: Limits) -> bool:
        """By an upper estimate of its shared memory."""
        jobs = [job for phase in self.phases(loop) for job in phase]
        dots = [(len(group), group[0][2].depth) for job in jobs for group in job.dots]
        chunks = [(blocks, depth, self.chunk(depth, blocks)) for blocks, depth in dots]
        held = sum(blocks * self.units * chunk * cdiv(depth, chunk) for blocks, depth, chunk in chunks)
        passing = (
            2 * chunk * (self.rows + blocks * self.units * (not self.held)) for blocks, _, chunk in chunks
        )
        unrolled = sum(blocks * cdiv(depth, chunk) for blocks, depth, chunk in chunks)
        if self.held and (
            unrolled > _MOST_HELD_DOTS or any(j.dots and j.tiles(self.units) > limits.sms for j in jobs)
        ):
            return False
        return (held * self.held + max(passing, default=0)) * self.item <= limits.shared

    def fits_twice(self, loops: Loops, limits: Limits) -> bool:
        """Whether half of the device still has a program for each tile of a product."""
        jobs = [job for loop in loops for phase in self.phases(loop) for job in phase if job.dots]
        return not self.cooperative or all(job.tiles(self.units) <= limits.sms // 2 for job in jobs)


def tilings(loops: Loops, item: int, limits: Limits) -> list[Tiling]:
    """Best first, as far as can be told without timing them."""
    stages = [task.stage for loop in loops for task in loop]
    widest = next_power_of_2(max(stage.width for stage in stages))
    if not any(isinstance(stage, Product) for stage in stages):
        # Many small programs, since each step waits for its loads.
        independent = all(
            is_local(own := phases(loop)) and not any(j.whole for p in own for j in p) for loop in loops
        )
        units = min(widest, 128) if independent else widest
        return [
            Tiling(
                "independent" if independent else "alone",
                max(1, 128 // units),
                units,
                warps=min(16, max(4, units // 256)),
            )
        ]

    def fits(tiling: Tiling) -> bool:
        return all(tiling.fits(loop, limits) for loop in loops)

    alone = Tiling("alone", SIDE, max(SIDE, widest), held=True, item=item)
    if 0 < limits.arch < 80:  # Triton has no tensor cores for these, and wider products spill
        return [alone] if alone.units == SIDE and fits(alone) else []
    # A cell that reduces keeps many more values at once, and a wider tile would not fit the registers.
    reduces = any(isinstance(stage, Sweep) and stage.reduces for stage in stages)
    found = [alone] if alone.units <= (32 if reduces else 128) and fits(alone) else []
    streamed = Tiling("cooperative", SIDE, SIDE, item=item)
    narrow = [
        replace(streamed, held=True),
        replace(streamed, stage=2 * streamed.stage),
        streamed,
        replace(streamed, warps=4),
    ]
    found += [tiling for tiling in narrow if fits(tiling)][:1]
    return [*found, Tiling("cooperative", 64, 32, item=item)]
