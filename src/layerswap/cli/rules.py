"""`layerswap rules`: what can be named without writing a file."""

from __future__ import annotations

from pathlib import Path

from layerswap.text import table


def rules() -> None:
    """List the shipped rule sets and the built-in formulas."""
    from layerswap.builtin import FORMULAS
    from layerswap.rules import shipped_sets

    sets = shipped_sets()
    print(table(("rule set", "what it does"), [(name, _summary(path)) for name, path in sets.items()]))
    for folder in {path.parent for path in sets.values()}:
        print(f"\nTheir files, and rules.schema.json for editors, are in {folder}\n")
    rows = [
        (f.name, f.kind, ", ".join(f"{name}={value}" for name, value in f.defaults.items()), f.summary)
        for f in sorted(FORMULAS.values(), key=lambda f: (f.kind, f.name))
    ]
    print(table(("formula", "kind", "options", "what it does"), rows))


def _summary(path: Path) -> str:
    """A set describes itself in a comment on its first line."""
    first = path.read_text(encoding="utf-8").partition("\n")[0]
    return first.lstrip("# ") if first.startswith("#") else ""
