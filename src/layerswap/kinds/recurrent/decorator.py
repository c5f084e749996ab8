"""`ls.lstm`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import overload

from layerswap.errors import FormulaError
from layerswap.formula import Formula, Maths, Noise, Param, define, is_count

STOCK_GATES = ("i", "f", "g", "o")


@overload
def lstm(fn: Maths, /) -> Formula: ...
@overload
def lstm(
    *,
    gates: int | Sequence[str] = 4,
    params: Mapping[str, Param] | None = None,
    states: Mapping[str, float] | None = None,
    noise: Mapping[str, Noise] | None = None,
    inputs: Mapping[str, float] | None = None,
) -> Callable[[Maths], Formula]: ...
def lstm(
    fn: Maths | None = None,
    /,
    *,
    gates: int | Sequence[str] = 4,
    params: Mapping[str, Param] | None = None,
    states: Mapping[str, float] | None = None,
    noise: Mapping[str, Noise] | None = None,
    inputs: Mapping[str, float] | None = None,
) -> Formula | Callable[[Maths], Formula]:
    """Define a cell: `fn(gates, state, layer)` maps one sample's gates, `[G, H]`, to its new state."""
    tables = {"params": params, "states": states, "noise": noise, "inputs": inputs}
    return define("lstm", fn, tables, gates=_gate_names(gates))  # type: ignore[no-any-return]


def _gate_names(gates: int | Sequence[str]) -> tuple[str, ...]:
    if isinstance(gates, int) and is_count(gates):
        return (*STOCK_GATES, *(f"gates[{index}]" for index in range(4, gates)))[:gates]
    names = tuple(gates) if isinstance(gates, Sequence) else ()
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) != len(names):
        raise FormulaError(f"gates= takes a positive count or distinct names, not {gates!r}")
    return names
