"""The rule sets that come with the package."""

from __future__ import annotations

from pathlib import Path


def shipped_sets() -> dict[str, Path]:
    """The file of each set, by name."""
    here = Path(__file__).resolve().parent
    # A wheel holds them in the package; a checkout has them beside src/.
    folder = here / "sets" if (here / "sets").is_dir() else here.parents[2] / "rules"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
