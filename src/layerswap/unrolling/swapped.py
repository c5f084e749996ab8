"""A swapped layer within a step: its formula takes the place of its op, and is fused with the rest."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor

from layerswap.backends import eager
from layerswap.runtime.exported import operation_of
from layerswap.runtime.library import Operation


def is_call(target: Any) -> bool:
    return re.match(r"layerswap\.(\w+_forward|exported)", str(target)) is not None


def operation(*given: Any) -> Operation:
    """From the arguments of either op."""
    return Operation(*given) if len(given) == len(Operation._fields) else operation_of(*given)


def arguments(*given: Any) -> tuple[Any, ...]:
    """Without the layer's id, so that like layers share one graph."""
    return tuple(operation(*given)._replace(layer_id=0))


def run_formula(*given: Any) -> list[Tensor]:
    call = Operation(*given).call()
    outputs = eager.run(call._replace(program=call.program.widened(call.x.dtype)))
    return [outputs[name] for name in call.program.outputs]
