"""Group stages into *phases*, between which a GPU needs a grid barrier, and each phase into *jobs*.

A job is one function of a tile. What it stores and reads again within a phase stays in registers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from layerswap.engine.stages import Product, Stage, Sweep
from layerswap.engine.step import Block, Slice, is_carry
from layerswap.ir import walk


class Access(NamedTuple):
    place: Slice
    step: int  # counted from the one that the phase is in

    def overlaps(self, other: Access) -> bool:
        return self.step == other.step and self.place.overlaps(other.place)


class Task(NamedTuple):
    stage: Stage
    ahead: bool = False  # whether it belongs to the next step
    whole: bool = False  # whether a program takes whole rows of it

    @property
    def reads(self) -> list[Access]:
        return [Access(place, self.ahead) for place in self.stage.reads]

    @property
    def writes(self) -> list[Access]:
        return [Access(place, self.ahead + is_carry(place.buffer)) for place in self.stage.writes]


@dataclass(eq=False)
class Job:
    """With `copies`, as for heads, it runs again with each slice and block moved on by its stride."""

    tasks: list[Task]
    copies: int = 1
    strides: dict[tuple[Task, Slice | Block], int] = field(default_factory=dict)

    @property
    def whole(self) -> bool:
        return self.tasks[0].whole

    @property
    def width(self) -> int:
        return max(task.stage.width for task in self.tasks)

    def tiles(self, units: int) -> int:
        return 1 if self.whole else self.copies * -(-self.width // units)

    @property
    def dots(self) -> list[list[tuple[Task, Slice, Block]]]:
        """The terms of its products. Those that take one operand lie together, and share its loads."""
        found = defaultdict[Hashable, list[tuple[Task, Slice, Block]]](list)
        for task in self.tasks:
            for operand, weight in task.stage.terms if isinstance(task.stage, Product) else ():
                stride = self.strides.get((task, operand))
                found[operand, stride, weight.width, weight.down].append((task, operand, weight))
        return list(found.values())


def rotated(loop: Sequence[Stage]) -> list[Task]:
    """The sweeps before a loop's first product join those that end the step before, and need no phase."""
    first = list(takewhile(lambda stage: isinstance(stage, Sweep), loop))
    if len(first) == len(loop):
        return [Task(stage) for stage in loop]
    return [*(Task(stage) for stage in loop[len(first) :]), *(Task(stage, ahead=True) for stage in first)]


def phases(tasks: Sequence[Task], whole: bool = False) -> list[list[Job]]:
    """With `whole`, one tile holds whole rows of every stage."""
    found: list[list[Task]] = [[]]
    for task in tasks:
        is_sweep = isinstance(task.stage, Sweep)
        modes = (
            [True]
            if whole or (isinstance(task.stage, Sweep) and task.stage.reduces)
            else [False, True][: 1 + is_sweep]
        )
        options = [task._replace(whole=mode) for mode in modes]
        if joining := next((option for option in options if _may_join(option, found[-1])), None):
            found[-1].append(joining)
        else:
            found.append(options[:1])
    return [_jobs(phase) for phase in found if phase]


def _may_join(task: Task, phase: Sequence[Task]) -> bool:
    return all(
        isinstance(task.stage, Sweep)
        and read == write
        and task.whole == other.whole
        and (task.whole or task.stage.width == other.stage.width)
        for other in phase
        for write in other.writes
        for read in task.reads
        if read.overlaps(write)
    )


def _jobs(phase: Sequence[Task]) -> list[Job]:
    tiled = [task for task in phase if not task.whole]
    merged: dict[tuple[int, int], Job] = {}
    for job in _rolled(_connected(tiled)):
        same = merged.setdefault((job.width, job.copies), Job([], job.copies))
        same.tasks = sorted([*same.tasks, *job.tasks], key=phase.index)
        same.strides |= job.strides
    whole = [task for task in phase if task.whole]
    return [*merged.values(), *([Job(whole)] if whole else [])]


def _connected(tasks: Sequence[Task]) -> list[list[Task]]:
    groups: list[list[Task]] = []
    for task in tasks:
        reads = set(task.reads)
        joined = [group for group in groups if any(not reads.isdisjoint(other.writes) for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append(sorted([task, *(other for group in joined for other in group)], key=tasks.index))
    return groups


def _parts(tasks: Sequence[Task]) -> list[tuple[Task, Slice | Block]]:
    return [
        (task, part)
        for task in tasks
        for part in (*task.stage.reads, *task.stage.writes, *(w for _, w in getattr(task.stage, "terms", ())))
    ]


def _shape(tasks: Sequence[Task]) -> Hashable:
    """Equal for tasks that differ only in where their slices and blocks start."""
    code: list[Hashable] = [(task.ahead, part._replace(start=0)) for task, part in _parts(tasks)]
    for sweep in (task.stage for task in tasks if isinstance(task.stage, Sweep)):
        at = {node: at for at, node in enumerate(walk([s.node for s in sweep.stores], stop=sweep.loads))}
        code += [n in sweep.loads or (n.op, repr(n.attr), *(at[arg] for arg in n.args)) for n in at]
        code += [at[store.node] for store in sweep.stores]
    writes = [write for task in tasks for write in task.writes]
    return (*code, *(read in writes and writes.index(read) + 1 for task in tasks for read in task.reads))


def _rolled(groups: Sequence[list[Task]]) -> Iterator[Job]:
    """Heads become copies of one job, so that they run side by side. Gates share an operand, and do not."""
    alike = defaultdict[Hashable, list[list[Task]]](list)
    for group in groups:
        alike[_shape(group)].append(group)
    candidates = [(copies, _as_copies(copies)) for copies in alike.values()]
    heads = {job.copies for _, job in candidates if job and any(job.strides[d[0][:2]] for d in job.dots)}
    for copies, job in candidates:
        yield from [job] if job and job.copies in heads else map(Job, copies)


def _as_copies(copies: list[list[Task]]) -> Job | None:
    ordered = sorted(copies, key=lambda tasks: [part.start for _, part in _parts(tasks)])
    starts = [[part.start for _, part in _parts(tasks)] for tasks in ordered]
    strides = [
        second - first for first, second in zip(starts[0], starts[min(1, len(starts) - 1)], strict=True)
    ]
    even = all(
        own == [first + at * stride for first, stride in zip(starts[0], strides, strict=True)]
        for at, own in enumerate(starts)
    )
    by_part = dict(zip(_parts(ordered[0]), strides, strict=True))
    agree = [by_part[part] for part in _parts(ordered[0])] == strides
    return Job(ordered[0], len(copies), by_part) if len(copies) > 1 and even and agree else None


def is_local(loop: Sequence[Sequence[Job]]) -> bool:
    """Whether each tile reads nothing of the loop's but what it wrote itself, and so waits for no other."""
    written = [
        (job, place) for phase in loop for job in phase for task in job.tasks for place in task.stage.writes
    ]
    return all(
        isinstance(task.stage, Sweep)
        and other is job
        and place == read
        and (job.whole or read.width == job.width)
        for phase in loop
        for job in phase
        for task in job.tasks
        for read in task.stage.reads
        for other, place in written
        if place.overlaps(read)
    )
