"""`layerswap cache`: see and clear the compiled kernels."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from layerswap.errors import LayerSwapError
from layerswap.text import printable, table

# An entry with any suffix, Python's bytecode for it, or a write that was cut short.
_OURS = re.compile(r"(?P<formula>\w*)_[0-9a-f]{24}(\.[\w-]+)+|tmp\w+\.partial")


def cache(clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False) -> None:
    """List the cached kernels. They are compiled again when needed, so clearing is always safe."""
    from layerswap.backends.cache import directory

    folder = directory()
    try:
        entries = _entries(folder)
        if clear:
            for path in entries:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise LayerSwapError(printable(f"cannot {'clear' if clear else 'read'} {folder}: {error}")) from None
    summary = f"{len(entries)} files, {_megabytes(sum(entries.values()))} MB"
    if clear:
        print(printable(f"Removed {summary} from {folder}"))
        return
    sizes = defaultdict(list)
    for path, size in entries.items():
        sizes[((match := _OURS.fullmatch(path.name)) and match["formula"]) or "(unfinished)"].append(size)
    if rows := [(name, len(found), _megabytes(sum(found))) for name, found in sorted(sizes.items())]:
        print(table(("formula", "files", "MB"), rows), end="\n\n")
    print(printable(f"{summary} in {folder}"))


def _entries(folder: Path) -> dict[Path, int]:
    """Our own files, with their sizes. Links may lead anywhere, so none is followed."""
    found = {}
    for place in (folder, folder / "__pycache__"):
        if place.is_symlink() or not place.is_dir():
            break
        for path in place.iterdir():
            if _OURS.fullmatch(path.name) and not path.is_dir():
                with suppress(FileNotFoundError):  # another process has just renamed it
                    found[path] = path.lstat().st_size
    return found


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.2f}"
