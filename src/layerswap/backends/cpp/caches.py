"""The sizes of the CPU's caches, where the system tells them."""

from __future__ import annotations

from functools import cache
from pathlib import Path

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


@cache
def cache_bytes(level: int, threads: int = 1) -> int | None:
    """The room that `threads` have together in the caches of this level."""
    try:
        for folder in _CACHES.glob("index*"):
            found, size, cpus = (
                (folder / n).read_text().strip() for n in ("level", "size", "shared_cpu_map")
            )
            if int(found) == level:
                sharing = int(cpus.replace(",", ""), 16).bit_count()
                return 1024 * int(size.removesuffix("K")) * -(-threads // max(sharing, 1))
    except (OSError, ValueError):
        pass
    return None
