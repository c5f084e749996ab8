"""The structs in which a kernel's arguments cross. One list of fields gives the C++ and the packing."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Array(NamedTuple):
    length: int
    item: str | Struct


class Struct:
    """A field is a C++ type of 8 bytes (`i64`, `double` or a pointer), a struct, or an array of either."""

    def __init__(self, name: str, /, **fields: str | Struct | Array) -> None:
        self.name, self.fields = name, fields
        self.format = "".join(map(_format, fields.values()))
        self.packing = struct.Struct(f"={self.format}")

    def declarations(self) -> list[str]:
        """Those of the structs inside it, then its own."""
        before, members = [], []
        for name, field in self.fields.items():
            item, length = (
                (field.item, f"[{max(1, field.length)}]") if isinstance(field, Array) else (field, "")
            )
            before += item.declarations() if isinstance(item, Struct) else []
            members.append(f"  {item.name if isinstance(item, Struct) else item} {name}{length};\n")
        own = f"struct {self.name} {{\n{''.join(members)}}};\n"
        own += f"static_assert(sizeof({self.name}) == {self.packing.size});"
        return list(dict.fromkeys([*before, own]))

    def flatten(self, values: Mapping[str, Any], address: Callable[[Any], Any]) -> list[Any]:
        """One item for each letter of `format`. What `values` leaves out is zero."""
        assert values.keys() <= self.fields.keys(), values.keys() - self.fields.keys()
        flat: list[Any] = []
        for name, field in self.fields.items():
            _flatten(field, values.get(name), address, flat)
        return flat


def _format(field: str | Struct | Array) -> str:
    if isinstance(field, Array):
        return _format(field.item) * max(1, field.length)
    return field.format if isinstance(field, Struct) else "d" if field == "double" else "q"


def _flatten(field: str | Struct | Array, value: Any, address: Callable[[Any], Any], flat: list[Any]) -> None:
    if value is None:
        flat += [0] * len(_format(field))
    elif isinstance(field, str):
        flat.append(address(value) if field.endswith("*") else value)
    elif isinstance(field, Struct):
        flat += field.flatten(value, address)
    else:
        for item in [*value, *[None] * (max(1, field.length) - len(value))]:
            _flatten(field.item, item, address, flat)
