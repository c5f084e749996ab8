"""torch counts products only, and a norm has none."""

from __future__ import annotations

from collections.abc import Collection

from layerswap.runtime.call import Call


def forward(call: Call) -> int:
    return 0


def backward(call: Call, needs: Collection[str]) -> int:
    return 0
