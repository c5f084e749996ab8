"""Group rows by their dotted names, and fold what is uniform."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerswap.devices.rows import UNREGISTERED, TensorRow

_STEP = re.compile(r"(?:\[[^\]]*\]|[^.])+")  # a dot inside brackets is part of a key
_MOST_SIBLINGS = 12
_SHORTEST_RUN = 4

_Entry = tuple[list[str], TensorRow]


class Branch(NamedTuple):
    """A line of the tree. An open branch has its children on the lines below."""

    depth: int
    label: str
    rows: list[TensorRow]
    open: bool = False


def main_device(rows: Sequence[TensorRow]) -> str | None:
    """The device with the most bytes. Meta counts only if there is no other."""
    sizes: Counter[str | None] = Counter()
    for row in rows:
        if not row.host:
            sizes[row.device] += row.bytes
    return max(sizes, key=lambda device: (device != "meta", sizes[device]), default=None)


def subtrees(rows: Sequence[TensorRow]) -> Iterator[tuple[str, str | None]]:
    """The name and the device of each largest subtree that is on one device."""
    stack: list[tuple[list[str], list[_Entry]]] = [([], _entries(rows))]
    while stack:
        path, entries = stack.pop()
        if len({row.device for _, row in entries}) == 1 or path[-1:] == [""]:
            yield ".".join(filter(None, path)), entries[0][1].device
        else:
            stack.extend(
                ([*path, step], group) for step, group in reversed(_split(entries, len(path)).items())
            )


def branches(rows: Sequence[TensorRow]) -> list[Branch]:
    """The top level, and below it only the subtrees that are not uniform."""
    return list(_branches(_entries(rows), 0, 0))


def is_float(row: TensorRow) -> bool:
    return "float" in row.dtype


def _entries(rows: Sequence[TensorRow]) -> list[_Entry]:
    return [(_STEP.findall(row.name) if "[" in row.name else row.name.split("."), row) for row in rows]


def _split(entries: list[_Entry], level: int) -> dict[str, list[_Entry]]:
    groups: dict[str, list[_Entry]] = {}
    for entry in entries:
        groups.setdefault(entry[0][level] if level < len(entry[0]) else "", []).append(entry)
    return groups


def _look(entries: list[_Entry]) -> tuple[object, ...] | None:
    """What these rows have in common, or None if one stands out. Counters and indices do not."""
    rows = [row for _, row in entries if not row.host] or [entries[0][1]]
    places = {(row.device, row.note, row.role in UNREGISTERED) for row in rows}
    dtypes = {row.dtype for row in rows if is_float(row)}
    return (*places, *dtypes) if len(places) == 1 and len(dtypes) <= 1 else None


def _branches(entries: list[_Entry], level: int, depth: int) -> Iterator[Branch]:
    groups = _split(entries, level)
    looks = {step: _look(group) for step, group in groups.items()}
    mixed = None in looks.values() or len(set(looks.values())) > 1
    for run in _runs(looks, crowded=(depth > 0 and mixed) or len(groups) > _MOST_SIBLINGS):
        members = [entry for step in run for entry in groups[step]]
        rows = [row for _, row in members]
        if len(run) > 1:
            yield Branch(depth, f"{run[0]} ... {run[-1]} ({len(run):,})", rows)
            continue
        steps, end = members[0][0], level + 1
        while end < len(steps) and all(other[end : end + 1] == [steps[end]] for other, _ in members):
            end += 1  # a chain of only children takes one line
        lone = depth == 0 and len(groups) == 1 and len(members) > _MOST_SIBLINGS  # a wrapper around it all
        is_open = (looks[run[0]] is None or lone) and any(len(other) > end for other, _ in members)
        yield Branch(depth, ".".join(steps[level:end]) or "(itself)", rows, is_open)
        if is_open:
            yield from _branches(members, end, depth + 1)


def _runs(looks: dict[str, tuple[object, ...] | None], crowded: bool) -> list[list[str]]:
    """The siblings for each line: neighbours that look alike share one, and then all that do."""
    runs: list[list[str]] = []
    for step, look in looks.items():
        if crowded and runs and look is not None and look == looks[runs[-1][0]]:
            runs[-1].append(step)
        else:
            runs.append([step])
    runs = [part for run in runs for part in ([run] if len(run) >= _SHORTEST_RUN else [[s] for s in run])]
    if len(runs) <= _MOST_SIBLINGS:
        return runs
    alike: dict[object, list[str]] = {}
    opened = 0
    for step, look in looks.items():
        opened += look is None
        alike.setdefault(step if look is None and opened < _SHORTEST_RUN else look, []).append(step)
    return list(alike.values())
