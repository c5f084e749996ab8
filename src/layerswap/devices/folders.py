"""Which files of a downloaded model's folder hold its weights."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from layerswap.errors import PlacementError
from layerswap.loading import describe
from layerswap.text import first_few, printable

INDEX = ".index.json"
SUFFIXES = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".tar",
)  # the earlier, the more likely to be loaded
_USUAL = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d+)(\..+)")


def parts_of(folder: Path) -> Iterator[tuple[str, list[Path]]]:
    """The files of each model, under its path. A pipeline has one in each subfolder."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    # A folder often holds the same weights in several formats, and an optimizer's state beside them.
    names = {_whole_name(path.name) for path in entries if not path.is_dir()}
    names = {name for name in names if name.endswith(SUFFIXES)}
    usual = (stem + suffix for suffix in SUFFIXES for stem in _USUAL)
    chosen = next(([name] for name in usual if name in names), None)
    chosen = chosen or sorted(name for name in names if name.endswith(SUFFIXES[0])) or sorted(names)
    if len(chosen) > 1:
        raise PlacementError(
            printable(f"{folder} holds several checkpoints, {first_few(chosen, 3)}; name one")
        )
    if chosen:
        yield "", _files_of(folder / chosen[0], entries)
        return
    for inner in entries:
        if inner.is_dir() and not inner.is_symlink():
            yield from ((f"{inner.name}.{name}", files) for name, files in parts_of(inner))


def _whole_name(name: str) -> str:
    """`model.bin`, for its index or one of its shards. A variant's index is `model.bin.index.fp16.json`."""
    if variant := re.fullmatch(r"(.+)(\.\w+)\.index(\.\w+)\.json", name):
        return variant[1] + variant[3] + variant[2]
    shard = _SHARD.fullmatch(name)
    return shard[1] + shard[4] if shard else name.removesuffix(INDEX)


def _files_of(whole: Path, entries: list[Path]) -> list[Path]:
    if whole in entries:
        return [whole]
    own = [path for path in entries if _whole_name(path.name) == whole.name]
    if index := next((path for path in own if path.suffix == ".json"), None):
        return shards_of(index)
    count = next(filter(None, (_SHARD.fullmatch(path.name) for path in own)))[3]
    if len(own) != int(count):
        raise PlacementError(
            printable(f"{whole.parent} has only {len(own)} of the {int(count)} shards of {whole.name}")
        )
    return own


def shards_of(index: Path) -> list[Path]:
    try:
        return [
            index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise PlacementError(printable(f"{index} is not an index of shards ({describe(error)})")) from None
