"""The text in which an exported graph carries a program: its key, then its maths as compressed JSON.

Saved files hold this text, so every release must read each earlier `_FORMAT`.
"""

from __future__ import annotations

import base64
import json
import zlib
from typing import Any, TypeVar

from layerswap.errors import LayerSwapError

T = TypeVar("T")
Data = dict[str, Any]
_FORMAT = 1
_MARK = "#maths:"  # base64 has none of its signs


class Unstorable(Exception):
    """Says what keeps a program from being written as data."""


def packed(key: str, data: Data) -> str:
    text = json.dumps({"format": _FORMAT, **data}, separators=(",", ":"))
    return key + _MARK + base64.b64encode(zlib.compress(text.encode())).decode()


def key_in(text: str) -> str | None:
    """None if the text is a bare key."""
    return text.rpartition(_MARK)[0] or None


def unpacked(text: str) -> Data:
    data: Data = json.loads(zlib.decompress(base64.b64decode(text.rpartition(_MARK)[2], validate=True)))
    if data["format"] != _FORMAT:
        raise LayerSwapError(f"its format is {data['format']!r}; a later release of layerswap may read it")
    return data


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise LayerSwapError(otherwise)


def typed(value: object, wanted: type[T]) -> T:
    if type(value) is not wanted:
        raise LayerSwapError(f"it has {value!r:.40} in the place of a {wanted.__name__}")
    return value


def sizes(values: Any) -> tuple[int, ...]:
    require(all(typed(size, int) >= 0 for size in values), "it has a negative size")
    return tuple(values)
