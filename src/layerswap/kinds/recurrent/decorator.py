"""`ls.lstm`, `ls.gru` and `ls.rnn`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import overload

from layerswap.errors import FormulaError
from layerswap.formula import Formula, Maths, Noise, Param, define, is_count

STOCK_GATES = {"lstm": ("i", "f", "g", "o"), "gru": ("r", "z", "n"), "rnn": ("a",)}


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
    """Define an LSTM's cell: `fn(gates, state, layer)` maps one sample's gates, `[G, H]`, to its new state.

    `gates` is W x + U h + the biases, and `state` is `(h, c)`, each `[H]`:

        @ls.lstm
        def softsign_lstm(gates, state, layer):
            i, f, g, o = gates
            c = f.sigmoid() * state[1] + i.sigmoid() * F.softsign(g)
            return o.sigmoid() * F.softsign(c), c
    """
    tables = {"params": params, "states": states, "noise": noise, "inputs": inputs}
    return define("lstm", fn, tables, gates=_gate_names("lstm", gates))  # type: ignore[no-any-return]


@overload
def gru(fn: Maths, /) -> Formula: ...
@overload
def gru(
    *,
    gates: int | Sequence[str] = 3,
    params: Mapping[str, Param] | None = None,
    noise: Mapping[str, Noise] | None = None,
    inputs: Mapping[str, float] | None = None,
) -> Callable[[Maths], Formula]: ...
def gru(
    fn: Maths | None = None,
    /,
    *,
    gates: int | Sequence[str] = 3,
    params: Mapping[str, Param] | None = None,
    noise: Mapping[str, Noise] | None = None,
    inputs: Mapping[str, float] | None = None,
) -> Formula | Callable[[Maths], Formula]:
    """Define a GRU's cell: `fn(gates, h, layer)` maps one sample's gates, `[G, H]`, to its new `h`.

    `gates` is the sum of `layer.from_input`, `layer.from_hidden` and `layer.bias`:

        @ls.gru
        def relu_gru(gates, h, layer):
            r, z = gates[:2].sigmoid()
            n = layer.from_input[2] + layer.bias_ih[2] + r * (layer.from_hidden[2] + layer.bias_hh[2])
            return torch.lerp(n.relu(), h, z)
    """
    tables = {"params": params, "noise": noise, "inputs": inputs}
    return define("gru", fn, tables, gates=_gate_names("gru", gates))  # type: ignore[no-any-return]


@overload
def rnn(fn: Maths, /) -> Formula: ...
@overload
def rnn(
    *,
    gates: int | Sequence[str] = 1,
    params: Mapping[str, Param] | None = None,
    noise: Mapping[str, Noise] | None = None,
    inputs: Mapping[str, float] | None = None,
) -> Callable[[Maths], Formula]: ...
def rnn(
    fn: Maths | None = None,
    /,
    *,
    gates: int | Sequence[str] = 1,
    params: Mapping[str, Param] | None = None,
    noise: Mapping[str, Noise] | None = None,
    inputs: Mapping[str, float] | None = None,
) -> Formula | Callable[[Maths], Formula]:
    """Define an RNN's cell: `fn(gates, h, layer)` maps one sample's gate, `[1, H]`, to its new `h`.

    `layer.nonlinearity` is the layer's own tanh or ReLU:

        @ls.rnn
        def leaky_rnn(gates, h, layer, *, rate=0.1):
            return torch.lerp(h, layer.nonlinearity(gates[0]), rate)
    """
    tables = {"params": params, "noise": noise, "inputs": inputs}
    return define("rnn", fn, tables, gates=_gate_names("rnn", gates))  # type: ignore[no-any-return]


def _gate_names(kind: str, gates: int | Sequence[str]) -> tuple[str, ...]:
    if isinstance(gates, int) and is_count(gates):
        stock = STOCK_GATES[kind]
        return (*stock, *(f"gates[{index}]" for index in range(len(stock), gates)))[:gates]
    names = tuple(gates) if isinstance(gates, Sequence) else ()
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) != len(names):
        raise FormulaError(f"gates= takes a positive count or distinct names, not {gates!r}")
    return names
