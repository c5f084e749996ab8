"""The options of one swapped layer."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from layerswap.errors import FormulaError
from layerswap.formula import Option
from layerswap.programs.formulas import Source
from layerswap.torch_private.compiling import dynamic_int


def as_bits(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]  # type: ignore[no-any-return]


def from_bits(bits: int) -> float:
    return struct.unpack("d", struct.pack("q", bits))[0]  # type: ignore[no-any-return]


class Options(MutableMapping[str, Option]):
    """A change takes effect on the next call."""

    def __init__(self, source: Source, values: Mapping[str, object]) -> None:
        self.source = source
        self.followers: list[tuple[weakref.ref[Options], str]] = []
        self.current = dict(source.formula.defaults)
        self.update(values)  # type: ignore[arg-type]
        self.refresh()

    def refresh(self) -> None:
        """Derive what calls read. Tracing may find that more options specialise."""
        self.stamp = repr([value for name, value in self.current.items() if name not in self.source.runtime])
        self.floats = {name: value for name, value in self.current.items() if isinstance(value, float)}
        # A compiled graph takes an int as an input, where a float would be a constant of it.
        self.bits = {name: dynamic_int(as_bits(value)) for name, value in self.floats.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "current": self.current}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.source, self.current = state["source"], dict(state["current"])
        self.followers = []
        self.refresh()

    def __setitem__(self, name: str, value: object) -> None:
        self.current[name] = self.source.formula.option(name, value)
        self.refresh()
        for reference, prefix in self.followers:
            if (follower := reference()) is not None and prefix + name in follower.current:
                follower[prefix + name] = value

    def lead(self, follower: Options, prefix: str) -> None:
        """Keep each option of `follower` that is named `prefix` and one of these equal to that one."""
        self.followers = [
            *(one for one in self.followers if one[0]() is not None),
            (weakref.ref(follower), prefix),
        ]
        follower.update({prefix + n: value for n, value in self.items() if prefix + n in follower.current})

    def __getitem__(self, name: str) -> Option:
        return self.current[name]

    def __delitem__(self, name: str) -> None:
        raise FormulaError(f"the option {name!r} cannot be removed; assign its default instead")

    def __iter__(self) -> Iterator[str]:
        return iter(self.current)

    def __len__(self) -> int:
        return len(self.current)

    def __repr__(self) -> str:
        return repr(self.current)
