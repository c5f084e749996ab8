"""Built-in recurrent cells."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, sigmoid, tanh

from layerswap.errors import FormulaError
from layerswap.formula import Noise, Param
from layerswap.kinds.recurrent.decorator import gru, lstm, rnn

States = tuple[Tensor, ...]


def _dropout(x: Tensor, uniform: Tensor, p: float) -> Tensor:
    # The division stays off x's path, where p = 1 would give a gradient of 0 / 0.
    return x * torch.where(uniform >= p, torch.ones_like(uniform) / (1 - p), 0.0)


def _standardise(x: Tensor, eps: float) -> Tensor:
    return (x - x.mean()) * torch.rsqrt(x.var(correction=0) + eps)


@lstm
def stock_lstm(gates: Tensor, state: States, layer: Any) -> States:
    """The LSTM cell with unchanged maths."""
    i, f, g, o = gates
    c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


@lstm(gates=("i", "f", "g", "o", "k"))
def choice_lstm(gates: Tensor, state: States, layer: Any, *, straight_through: bool = False) -> States:
    """A fifth gate, k, chooses between tanh and ReLU for the candidate.

    Rounding has no gradient, so k learns only with `straight_through`.
    """
    i, f, g, o, k = gates
    p = sigmoid(k)
    q = torch.round(p)
    if straight_through:
        q = q.detach() + (p - p.detach())
    c = sigmoid(f) * state[1] + sigmoid(i) * (q * tanh(g) + (1 - q) * torch.relu(g))
    return sigmoid(o) * tanh(c), c


@lstm(params={"peep": Param(3, init=0.0)})
def peephole(gates: Tensor, state: States, layer: Any) -> States:
    """The input and forget gates see the old cell state, and the output gate sees the new one."""
    i, f, g, o = gates
    _, c = state
    c = sigmoid(f + layer.peep[1] * c) * c + sigmoid(i + layer.peep[0] * c) * tanh(g)
    return sigmoid(o + layer.peep[2] * c) * tanh(c), c


@lstm(gates=("f", "g", "o"))
def coupled_lstm(gates: Tensor, state: States, layer: Any) -> States:
    """Three gates: the input gate is one minus the forget gate."""
    f, g, o = gates
    keep = sigmoid(f)
    c = keep * state[1] + (1 - keep) * tanh(g)
    return sigmoid(o) * tanh(c), c


@lstm(
    params={
        "gain_input": Param(4, init=1.0),
        "gain_hidden": Param(4, init=1.0),
        "gain_cell": Param(init=1.0),
        "shift_cell": Param(init=0.0),
    }
)
def layer_norm_lstm(gates: Tensor, state: States, layer: Any, *, eps: float = 1e-5) -> States:
    """LayerNorm on W x, on U h (each over all four gates) and on the cell state's way to the output."""
    from_input = layer.gain_input * _standardise(layer.from_input, eps)
    from_hidden = layer.gain_hidden * _standardise(layer.from_hidden, eps)
    i, f, g, o = from_input + from_hidden + layer.bias
    c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(layer.gain_cell * _standardise(c, eps) + layer.shift_cell), c


@lstm(noise={"zone_h": Noise("uniform", per="step"), "zone_c": Noise("uniform", per="step")})
def zoneout(gates: Tensor, state: States, layer: Any, *, p_h: float = 0.05, p_c: float = 0.5) -> States:
    """Each unit keeps its old h with probability `p_h` and its old c with `p_c`; eval takes the mean."""
    old_h, old_c = state
    h, c = stock_lstm(gates, state, layer)
    if layer.training:
        return torch.where(layer.zone_h < p_h, old_h, h), torch.where(layer.zone_c < p_c, old_c, c)
    return p_h * old_h + (1 - p_h) * h, p_c * old_c + (1 - p_c) * c


@lstm(noise={"drop": Noise("uniform", per="step")})
def recurrent_dropout(gates: Tensor, state: States, layer: Any, *, p: float = 0.25) -> States:
    """Dropout on the candidate alone, so that no memory is lost; a new mask for each step."""
    i, f, g, o = gates
    candidate = _dropout(tanh(g), layer.drop, p) if layer.training else tanh(g)
    c = sigmoid(f) * state[1] + sigmoid(i) * candidate
    return sigmoid(o) * tanh(c), c


@lstm(noise={"drop": Noise("uniform", per="sequence")})
def variational_dropout(gates: Tensor, state: States, layer: Any, *, p: float = 0.25) -> States:
    """Dropout on the h that is fed back, with one mask for the whole sequence and all four gates.

    A formula runs after U h, so the mask is applied as h leaves a step. The outputs are whole, but
    in training the returned h is masked, and the caller's initial h is used as it comes.
    """
    h, c = stock_lstm(gates, state, layer)
    if not layer.training:
        return h, c
    layer.output(h)
    return _dropout(h, layer.drop, p), c


@lstm(states={"n": 0.0, "m": 0.0})
def slstm(gates: Tensor, state: States, layer: Any) -> States:
    """The sLSTM of xLSTM: an exponential input gate, a normaliser n, and a stabiliser m.

    c and n are stored divided by exp(m), so nothing overflows.
    """
    i, f, g, o = gates
    _, c, n, m = state
    carried = F.logsigmoid(f) + m
    # With nothing stored yet, m must start at i, or a very negative i would give 0 / 0.
    carried = torch.where(n == 0, torch.minimum(carried, i), carried)
    m = torch.maximum(carried, i)
    keep, write = torch.exp(carried - m), torch.exp(i - m)
    c, n = keep * c + write * tanh(g), keep * n + write
    return sigmoid(o) * c / n, c, n, m


@lstm(
    params={"alpha": Param(4, init=0.0), "beta_input": Param(4, init=1.0), "beta_hidden": Param(4, init=1.0)}
)
def multiplicative_integration(gates: Tensor, state: States, layer: Any) -> States:
    """The gates also get the product of W x and U h; it starts as the stock cell."""
    wx, uh = layer.from_input, layer.from_hidden
    i, f, g, o = layer.alpha * wx * uh + layer.beta_input * wx + layer.beta_hidden * uh + layer.bias
    c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


@lstm
def hard_sigmoid_lstm(gates: Tensor, state: States, layer: Any, *, keras: int = 2) -> States:
    """Gates with Keras's hard sigmoid, whose slope is 1/5 in Keras 2 and 1/6 in Keras 3."""
    if keras not in (2, 3):
        raise FormulaError(f"option 'keras' of hard_sigmoid_lstm is 2 or 3, not {keras}")

    def gate(x: Tensor) -> Tensor:
        return (x * (1 / 5 if keras == 2 else 1 / 6) + 0.5).clamp(0, 1)

    i, f, g, o = gates
    c = gate(f) * state[1] + gate(i) * tanh(g)
    return gate(o) * tanh(c), c


@lstm(inputs={"reset": 0.0})
def episode_reset(gates: Tensor, state: States, layer: Any) -> States:
    """A step whose `reset` is not zero starts from a zero state, as the first step of an episode."""
    reset = layer.reset != 0
    # U h is linear in h, so dropping the product is the same as zeroing h before it.
    i, f, g, o = layer.from_input + torch.where(reset, 0.0, layer.from_hidden) + layer.bias
    c = sigmoid(f) * torch.where(reset, 0.0, state[1]) + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def _gru_gates(from_input: Tensor, from_hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The update gate and the candidate. The reset gate scales the candidate's recurrent term."""
    r, z = sigmoid(from_input[:2] + from_hidden[:2])
    return z, tanh(from_input[2] + r * from_hidden[2])


@gru
def stock_gru(gates: Tensor, h: Tensor, layer: Any) -> Tensor:
    """The GRU cell with unchanged maths."""
    z, n = _gru_gates(layer.from_input + layer.bias_ih, layer.from_hidden + layer.bias_hh)
    return (1 - z) * n + z * h


@gru(params={"gain_input": Param(3, init=1.0), "gain_hidden": Param(3, init=1.0)})
def layer_norm_gru(gates: Tensor, h: Tensor, layer: Any, *, eps: float = 1e-5) -> Tensor:
    """LayerNorm on W x and on U h, each over all three gates; the stock biases are its shifts."""
    from_input = layer.gain_input * _standardise(layer.from_input, eps) + layer.bias_ih
    from_hidden = layer.gain_hidden * _standardise(layer.from_hidden, eps) + layer.bias_hh
    z, n = _gru_gates(from_input, from_hidden)
    return (1 - z) * n + z * h


@gru(inputs={"reset": 0.0})
def episode_reset_gru(gates: Tensor, h: Tensor, layer: Any) -> Tensor:
    """A GRU in which a step whose `reset` is not zero starts from a zero state."""
    reset = layer.reset != 0
    from_hidden = torch.where(reset, 0.0, layer.from_hidden)
    z, n = _gru_gates(layer.from_input + layer.bias_ih, from_hidden + layer.bias_hh)
    return (1 - z) * n + z * torch.where(reset, 0.0, h)


@gru(inputs={"attention": 1.0})
def augru(gates: Tensor, h: Tensor, layer: Any) -> Tensor:
    """DIEN's AUGRU: each step's `attention` scales how much of the candidate enters the state."""
    z, n = _gru_gates(layer.from_input + layer.bias_ih, layer.from_hidden + layer.bias_hh)
    update = layer.attention * (1 - z)  # PyTorch's z is the share that is kept
    return update * n + (1 - update) * h  # type: ignore[no-any-return]


@rnn
def stock_rnn(gates: Tensor, h: Tensor, layer: Any) -> Tensor:
    """The Elman cell with unchanged maths, and the layer's own tanh or ReLU."""
    return layer.nonlinearity(gates[0])  # type: ignore[no-any-return]
