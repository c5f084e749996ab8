"""The placement report, as data and as text."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from layerswap.devices.rows import META, OFFLOADED, UNREGISTERED, Problem, TensorRow, parse_device
from layerswap.devices.tree import Branch, branches, is_float, main_device
from layerswap.display import Table, as_html
from layerswap.errors import PlacementError
from layerswap.text import first_few, printable

if TYPE_CHECKING:
    import torch

    from layerswap.devices.blame import Forward

Tone = Literal["good", "bad", "odd", None]
Line = tuple[str, Tone]

_WIDTH = 80
_MOST_PROBLEMS = 10
_KEYS = ("name", "role", "device", "dtype", "shape", "bytes", "trainable", "shares", "note")


@dataclass(repr=False)
class Placement:
    """Where each tensor lives (`tensors`), and what is or would be in the wrong place (`problems`)."""

    tensors: list[TensorRow]
    problems: list[Problem]
    notes: list[str] = field(default_factory=list)
    to: str | None = None
    forward: Forward | None = None
    saved: bool = False  # read from a checkpoint

    @property
    def totals(self) -> dict[str | None, int]:
        """The bytes on each device, with shared storage counted once."""
        totals: Counter[str | None] = Counter()
        for row in self.tensors:
            totals[row.device] += row.counted
        return dict(totals.most_common())

    @property
    def verdict(self) -> str:
        """The report in one line."""
        rows = [row for row in self.tensors if not row.host] or self.tensors
        places = Counter(OFFLOADED if row.note == OFFLOADED else row.device for row in rows)
        size = _size(sum(self.totals.values()))
        amount = f"{_count(len(self.tensors), 'tensor')}, {size}"
        if not places:
            found = "no tensors"
        elif None in places:
            found = f"{amount}; this format records no devices"
        elif len(places) == 1:
            (place,) = places
            where = f"saved from {place}" if self.saved else place if place == OFFLOADED else f"on {place}"
            found = f"all {where} ({amount}{', no data' if place == META else ''})"
        else:
            parts = [
                f"{n:,} {'' if place == OFFLOADED else 'on '}{place}" for place, n in places.most_common()
            ]
            shown = parts if len(parts) <= 3 else [*parts[:2], f"and {len(parts) - 2} more devices"]
            found = f"{'saved from a mix' if self.saved else 'mixed'}, {', '.join(shown)}"
        text = f"after .to({self.to!r}): {found}" if self.to else found
        problems = f"; {_count(len(self.problems), 'problem')}" if self.problems else ""
        return printable(f"{text[0].upper()}{text[1:]}{problems}.")

    def elsewhere(self, device: torch.device | str | int) -> list[TensorRow]:
        """The tensors that are not on `device`. Without an index, `cuda` matches any."""
        wanted = parse_device(device)
        if any(row.device is None for row in self.tensors):
            raise PlacementError("this file records no devices, so there is none to compare")
        indexed = wanted.index is not None and wanted.type not in ("cpu", META)

        def matches(found: str) -> bool:
            kind, _, index = found.partition(":")
            return kind == wanted.type and (not indexed or (index or "0") == str(wanted.index))

        return [row for row in self.tensors if not (row.host or matches(str(row.device)))]

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, which `json.dumps` accepts."""
        forward = self.forward and {k: v for k, v in asdict(self.forward).items() if k != "problem"}
        return {
            "verdict": self.verdict,
            "tensors": [{key: getattr(row, key) for key in _KEYS} for row in self.tensors],
            "problems": [asdict(problem) for problem in self.problems],
            "totals": {device or "unknown": size for device, size in self.totals.items()},
            "notes": self.notes,
            "to": self.to,
            "forward": forward,
        }

    def format(self, *, all: bool = False) -> str:
        """The report as text: a folded tree, or with `all` a line for each tensor and every problem."""
        return "\n".join(text for text, _ in lines(self, all))

    def __repr__(self) -> str:
        return self.format()

    def _repr_html_(self) -> str:
        parts: list[str | Table] = [self.verdict]
        for section in _sections(self, False):
            parts += [section.table] if isinstance(section, _Marked) else [text for text, _ in section]
        return as_html(parts)


@dataclass
class _Marked:
    """A table, and which of its rows are on an odd device."""

    table: Table
    odd: Sequence[bool]

    def __iter__(self) -> Iterator[Line]:
        for line, mark in zip(str(self.table).split("\n"), [False, False, *self.odd], strict=True):
            yield line, "odd" if mark else None


def lines(report: Placement, everything: bool) -> Iterator[Line]:
    """The lines of the report, each with the tone that a terminal may colour it in."""
    yield report.verdict, "bad" if report.problems else "good"
    for section in _sections(report, everything):
        yield "", None
        yield from section


def _sections(report: Placement, everything: bool) -> list[_Marked | list[Line]]:
    sections: list[_Marked | list[Line]] = [_problems(report, everything), _notes(report)]
    if report.tensors:
        sections[:0] = [_listing(report.tensors) if everything else _tree(report), _totals(report)]
    return [section for section in sections if section]


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], odd: Sequence[bool] = ()) -> _Marked:
    """A table without its empty columns."""
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    table = Table([header[i] for i in used], [[row[i] for i in used] for row in rows])
    return _Marked(table, odd or [False] * len(rows))


def _listing(rows: list[TensorRow]) -> _Marked:
    header = ("name", "role", "device", "dtype", "shape", "size", "trains", "note")
    cells = [
        (
            row.name,
            row.role,
            row.device or "",
            row.dtype,
            "x".join(map(str, row.shape)) or "-",
            _size(row.bytes),
            {True: "yes", False: "no", None: ""}[row.trainable],
            ", ".join(filter(None, [row.note, row.shares and f"shares {row.shares}"])),
        )
        for row in rows
    ]
    home = main_device(rows)
    return _table(header, cells, [row.device != home and not row.host for row in rows])


def _tree(report: Placement) -> _Marked:
    home = report.to or main_device(report.tensors)
    folded = branches(report.tensors)
    odd = [not b.open and any(row.device != home and not row.host for row in b.rows) for b in folded]
    cells = [_cells(branch, mark) for branch, mark in zip(folded, odd, strict=True)]
    return _table(("name", "device", "dtype", "tensors", "size", "note"), cells, odd)


def _cells(branch: Branch, odd: bool) -> tuple[str, ...]:
    name = "  " * branch.depth + branch.label
    if branch.open:
        return name, "", "", "", "", ""
    rows = [row for row in branch.rows if not row.host] or branch.rows
    device = _common([row.device or "" for row in rows])
    dtype = _common([row.dtype for row in rows if is_float(row)] or [row.dtype for row in rows])
    parameters = [row.trainable for row in rows if row.role == "parameter"]
    frozen = parameters.count(False)
    notes = [
        _common([row.note for row in rows]),
        "unregistered" if any(row.role in UNREGISTERED for row in rows) else "",
        "" if not frozen else "frozen" if frozen == len(parameters) else f"{frozen:,} frozen",
        "shared" if any(row.shares for row in rows) else "",
    ]
    size = _size(sum(row.counted for row in branch.rows))
    return (
        name,
        f"{device} *" if odd else device,
        dtype,
        f"{len(branch.rows):,}",
        size,
        ", ".join(filter(None, notes)),
    )


def _totals(report: Placement) -> _Marked | list[Line]:
    counts = Counter(row.device for row in report.tensors)
    if len(counts) == 1:
        return []  # the verdict has the total
    cells = [(device, f"{counts[device]:,}", _size(size)) for device, size in report.totals.items()]
    return _table(("device", "tensors", "size"), cells)


def _problems(report: Placement, everything: bool) -> list[Line]:
    alike: dict[tuple[str, str], list[str]] = {}
    for problem in report.problems:
        alike.setdefault((problem.problem, problem.fix), []).append(problem.name)
    shown = list(alike.items())[: None if everything else _MOST_PROBLEMS]
    forward = report.forward
    text: list[Line] = []
    for (what, fix), names in shown:
        text += _wrap(
            first_few(names, len(names) if everything or len(names) <= 4 else 3), "", "bad"
        ) + _wrap(what, "  ")
        if forward and forward.problem and forward.problem.problem == what and forward.source:
            text.append((f"    {printable(forward.source)}", None))
        text += _wrap(f"Fix: {fix}", "  ")
    hidden = len(report.problems) - sum(len(names) for _, names in shown)
    return [*text, (f"... and {hidden:,} more; --all lists them.", None)] if hidden else text


def _notes(report: Placement) -> list[Line]:
    notes, forward = list(report.notes), report.forward
    if forward and forward.stopped:
        notes.append(f"The fake forward did not finish: {forward.stopped}.")
    elif forward and not forward.problem:
        notes.append("The fake forward mixed no devices.")
        if forward.guessed:
            notes.append(f"It took a value at {forward.guessed} as zero, so other branches went unchecked.")
    return [line for note in notes for line in _wrap(note, "")]


def _wrap(text: str, indent: str, tone: Tone = None) -> list[Line]:
    parts = textwrap.wrap(
        printable(text), _WIDTH - len(indent), break_long_words=False, break_on_hyphens=False
    )
    return [(indent + part, tone) for part in parts]


def _common(values: list[str]) -> str:
    return values[0] if len(set(values)) == 1 else "mixed"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
