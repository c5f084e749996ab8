"""Lists of problems, cut to what a screen holds."""

from __future__ import annotations

from collections.abc import Sequence

_LINES = 15
_WIDTH = 600


def screenful(problems: Sequence[str], total: int = 0) -> list[str]:
    """The first of `problems`, and a count of the rest. `total` counts those that were not worded too."""
    shown: list[str] = []
    room = _LINES
    for problem in problems:
        lines = problem.split("\n")
        room -= sum(1 + min(len(line), _WIDTH) // 200 for line in lines)
        if shown and room < 0:
            break
        shown.append("\n".join(map(_clipped, lines)))
    rest = max(total, len(problems)) - len(shown)
    return [*shown, f"... and {rest:,} more"] if rest else shown


def _clipped(line: str) -> str:
    """Without its middle, since a message ends in its cure."""
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH // 2]} ... {line[-_WIDTH // 2 :]}"
