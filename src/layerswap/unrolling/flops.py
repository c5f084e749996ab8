"""The products that the engine runs for a step."""

from __future__ import annotations

from collections.abc import Collection

from layerswap.engine.recurrence import loop_of
from layerswap.programs.call import Call


def forward(call: Call) -> int:
    recurrence = loop_of(call)
    return recurrence.flops(recurrence.extent(call).rows)


def backward(call: Call, needs: Collection[str]) -> int:
    recurrence = loop_of(call)
    return recurrence.flops(recurrence.extent(call).rows, recurrence.results_for(needs))
