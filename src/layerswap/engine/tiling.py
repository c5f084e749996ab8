"""The ways to share out a recurrence's loop among programs, and which of them suit it on a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

from layerswap.backends.triton.launch import Limits
from layerswap.engine.phases import Job, Task, is_local, phases
from layerswap.engine.stages import Product, Sweep

SIDE = 16  # the least that a dot takes on any side
_MOST_HELD_DOTS = 96  # each is unrolled
_EXCHANGE = 8 * 1024  # bytes of shared memory through which the slices of one gate are summed
_IN_FLIGHT = 96 * 1024  # bytes of a product's vectors that a program's registers can take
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
    spare: int = 4 * _EXCHANGE  # bytes of shared memory beside the held weights
    tensor_cores: bool = True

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

    @property
    def in_flight(self) -> int:
        """How much of a summed axis is loaded at once. It passes through registers and shared memory."""
        return min(_IN_FLIGHT, self.spare) // (self.rows * self.item)

    @property
    def joined(self) -> int:
        """How many gates' slices are summed in one exchange."""
        return max(
            gates
            for gates in (1, 2, 4)
            if gates == 1 or gates * _EXCHANGE * max(1, self.item // 4) <= self.spare
        )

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
        jobs, dots = self._jobs(loop), self._dots(loop)
        passing = [
            2 * chunk * (self.rows + blocks * self.units * (not self.held)) for blocks, _, chunk in dots
        ]
        unrolled = sum(blocks * cdiv(depth, chunk) for blocks, depth, chunk in dots)
        if self.held and (
            unrolled > _MOST_HELD_DOTS or any(j.dots and j.tiles(self.units) > limits.sms for j in jobs)
        ):
            return False
        return self.held_bytes(loop) + max(passing, default=0) * self.item <= limits.shared

    def held_bytes(self, loop: Sequence[Task]) -> int:
        padded = sum(blocks * chunk * cdiv(depth, chunk) for blocks, depth, chunk in self._dots(loop))
        return padded * self.units * self.item * self.held

    def _jobs(self, loop: Sequence[Task]) -> list[Job]:
        return [job for phase in self.phases(loop) for job in phase]

    def _dots(self, loop: Sequence[Task]) -> list[tuple[int, int, int]]:
        """For each vector that is multiplied: its blocks of weights, its depth and its chunk."""
        dots = [(len(group), group[0][2].depth) for job in self._jobs(loop) for group in job.dots]
        return [(blocks, depth, self.chunk(depth, blocks)) for blocks, depth in dots]

    def fits_twice(self, loops: Loops, limits: Limits) -> bool:
        """Whether half of the device still has a program for each tile of a product."""
        jobs = [job for loop in loops for job in self._jobs(loop) if job.dots]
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
    if not limits.has_tensor_cores:  # a thread then holds a whole chunk of each operand, so those are short
        plain = Tiling("cooperative", SIDE, SIDE, stage=0, item=item, tensor_cores=False)
        return [*[alone] * (alone.units == SIDE and fits(alone)), plain, replace(plain, rows=32, units=32)]
    # A cell that reduces keeps many more values at once, and a wider tile would not fit the registers.
    reduces = any(isinstance(stage, Sweep) and stage.reduces for stage in stages)
    found = [alone] if alone.units <= (32 if reduces else 128) and fits(alone) else []
    streamed = Tiling("cooperative", SIDE, SIDE, item=item)
    held = replace(streamed, held=True)
    narrow = [
        replace(held, spare=limits.shared - max(map(held.held_bytes, loops))),
        replace(streamed, stage=2 * streamed.stage),
        streamed,
        replace(streamed, warps=4),
    ]
    found += [tiling for tiling in narrow if fits(tiling)][:1]
    return [*found, Tiling("cooperative", 64, 32, item=item)]
