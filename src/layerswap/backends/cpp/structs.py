"""The structs in which a kernel's arguments cross. One list of fields gives the C++ and the packing."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple


class Array(NamedTuple):
    length: int
    item: str | Struct


class Struct:
    """A field is a C++ type of 8 bytes (`i64`, `double` or a pointer), a struct, or an array of either."""

    def __init__(self, name: str, /, **fields: str | Struct | Array) -> None:
        self.name, self.fields = name, fields
        self.format = "".join(map(_format, fields.values()))
        self.places = dict(
            zip(fields, accumulate(map(len, map(_format, fields.values())), initial=0), strict=False)
        )
        self.packing = struct.Struct(self.format)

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

    def fill(self, values: Mapping[str, Any], flat: list[Any], start: int = 0) -> None:
        """Put `values` into `flat`, which has an item for each letter of `format`. None is skipped."""
        for name, value in values.items():
            field, at = self.fields[name], start + self.places[name]
            item = field.item if isinstance(field, Array) else field
            for one in () if value is None else (value,) if item is field else value:
                if one is not None and isinstance(item, Struct):
                    item.fill(one, flat, at)
                elif one is not None:
                    flat[at] = one
                at += len(item.format) if isinstance(item, Struct) else 1


def _format(field: str | Struct | Array) -> str:
    if isinstance(field, Array):
        return _format(field.item) * max(1, field.length)
    return (
        field.format
        if isinstance(field, Struct)
        else "d"
        if field == "double"
        else "P"
        if "*" in field
        else "q"
    )
