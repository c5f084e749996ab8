"""What a call saw, kept for when activation checkpointing makes that call again.

A side input, a buffer or a hook may have changed by the time of the backward. So a call notes what it saw
with each checkpoint around it, and the n-th call of a recomputation recalls the note of the n-th call.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from layerswap.torch_private.recomputing import Checkpoints


class _Record:
    def __init__(self) -> None:
        self.notes: dict[Hashable, list[Any]] = defaultdict(list)
        self.recomputation: object = None  # the latest, whose calls `recalled` counts
        self.recalled: Counter[Hashable] = Counter()


_records: WeakKeyDictionary[object, _Record] = WeakKeyDictionary()


def note(checkpoint: object, key: Hashable, seen: object) -> None:
    """`seen` must not hold a tensor that was computed within the checkpoint, or neither would be freed."""
    _records.setdefault(checkpoint, _Record()).notes[key].append(seen)


def recall(around: Checkpoints, key: Hashable) -> Any:
    """None outside a recomputation, and if its forward noted nothing under `key`."""
    record = None if around.recomputed is None else _records.get(around.recomputed)
    if record is None or key not in record.notes:
        return None
    if record.recomputation != around.recomputation:
        record.recomputation, record.recalled = around.recomputation, Counter()
    record.recalled[key] += 1
    # A solver's backward may call a layer more often than its forward did.
    return record.notes[key][min(record.recalled[key], len(record.notes[key])) - 1]
