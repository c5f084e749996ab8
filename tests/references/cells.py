"""The built-in cells as plain loops over whole batches, written without layerswap.

REFERENCES[name](x, state, tensors, options, *, training, noise, inputs) -> (y, final_state)

One layer, one direction. x is [T, B, I] and `state` is (h, c, *extras) or (h,), each [B, H]. `tensors` maps
names without `_l0` to tensors; the biases may be missing. `noise` maps names to [T, B, H] or, for a
whole sequence, [B, H]; it is read only in training. `inputs` maps side inputs to [T, B].
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

REFERENCES = {}


def reference(step):
    """Loop over `step(cell, x, *state, **options) -> (y, *state)`."""

    def run(x, state, tensors, options, *, training, noise, inputs):
        outputs = []
        for t, row in enumerate(x):
            cell = SimpleNamespace(**{"bias_ih": None, "bias_hh": None, **tensors}, training=training)
            cell.hidden = state[-1].shape[1]
            cell.noise = {name: value[t] if value.dim() == 3 else value for name, value in noise.items()}
            cell.inputs = {name: value[t, :, None] for name, value in inputs.items()}
            y, *state = step(cell, row, *state, **options)
            outputs.append(y)
        return torch.stack(outputs), tuple(state)

    REFERENCES[step.__name__] = run
    return step


def blocks(cell, x, h):
    z = F.linear(x, cell.weight_ih, cell.bias_ih) + F.linear(h, cell.weight_hh, cell.bias_hh)
    return z.split(cell.hidden, dim=1)


def biases(cell):
    return 0 if cell.bias_ih is None else cell.bias_ih + cell.bias_hh


def drop(cell, value, p):
    if not cell.training:
        return value
    return value.masked_fill(cell.noise["drop"] < p, 0) * (1 / (1 - p) if p < 1 else 0)


def finish(o, c):
    h = o * c.tanh()
    return h, h, c


@reference
def stock_lstm(cell, x, h, c):
    # h joins the input, since torch's cell takes no projected one.
    weights = torch.cat([cell.weight_ih, cell.weight_hh], 1), c.new_zeros(4 * c.shape[1], c.shape[1])
    h, c = torch.lstm_cell(torch.cat([x, h], 1), (c * 0, c), *weights, cell.bias_ih, cell.bias_hh)
    return h, h, c


class Step(torch.autograd.Function):
    """round(sigmoid(k)), with the sigmoid's derivative or with none."""

    @staticmethod
    def forward(ctx, k, straight_through):
        ctx.slope = straight_through / (2 + 2 * k.cosh())
        return (k > 0).to(k.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope, None


@reference
def choice_lstm(cell, x, h, c, straight_through):
    i, f, g, o, k = blocks(cell, x, h)
    candidate = torch.lerp(g.relu(), g.tanh(), Step.apply(k, straight_through))
    return finish(o.sigmoid(), f.sigmoid() * c + i.sigmoid() * candidate)


@reference
def peephole(cell, x, h, c):
    i, f, g, o = blocks(cell, x, h)
    to_i, to_f, to_o = cell.peep
    c = f.addcmul(to_f, c).sigmoid() * c + i.addcmul(to_i, c).sigmoid() * g.tanh()
    return finish(o.addcmul(to_o, c).sigmoid(), c)


@reference
def coupled_lstm(cell, x, h, c):
    f, g, o = blocks(cell, x, h)
    return finish(o.sigmoid(), torch.lerp(g.tanh(), c, f.sigmoid()))


@reference
def layer_norm_lstm(cell, x, h, c, eps):
    def normed(value, gain, shift=None):
        return F.layer_norm(value, value.shape[1:], gain.flatten(), shift, eps)

    z = normed(x @ cell.weight_ih.T, cell.gain_input) + normed(h @ cell.weight_hh.T, cell.gain_hidden)
    i, f, g, o = (z + biases(cell)).chunk(4, dim=1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * normed(c, cell.gain_cell, cell.shift_cell).tanh()
    return h, h, c


@reference
def zoneout(cell, x, h, c, p_h, p_c):
    _, new_h, new_c = stock_lstm(cell, x, h, c)
    if cell.training:
        p_h, p_c = (cell.noise["zone_h"] < p_h).to(h.dtype), (cell.noise["zone_c"] < p_c).to(h.dtype)
    h = torch.lerp(new_h, h, p_h)
    return h, h, torch.lerp(new_c, c, p_c)


@reference
def recurrent_dropout(cell, x, h, c, p):
    i, f, g, o = blocks(cell, x, h)
    return finish(o.sigmoid(), f.sigmoid() * c + drop(cell, i.sigmoid() * g.tanh(), p))


@reference
def variational_dropout(cell, x, h, c, p):
    _, h, c = stock_lstm(cell, x, h, c)
    return h, drop(cell, h, p), c


@reference
def slstm(cell, x, h, c, n, m):
    """Without the stabiliser, which float64 can spare; m only sets the units of the states."""
    i, f, g, o = blocks(cell, x, h)
    write, keep, unit = i.exp(), f.sigmoid(), m.exp()
    keep = torch.where(n == 0, torch.min(keep, write / unit), keep)
    c, n = keep * c * unit + write * g.tanh(), keep * n * unit + write
    h, unit = o.sigmoid() * c / n, torch.max(keep * unit, write)
    return h, h, c / unit, n / unit, unit.log()


@reference
def multiplicative_integration(cell, x, h, c):
    wx, uh = x @ cell.weight_ih.T, h @ cell.weight_hh.T
    z = wx * (cell.alpha.flatten() * uh + cell.beta_input.flatten()) + uh * cell.beta_hidden.flatten()
    i, f, g, o = (z + biases(cell)).chunk(4, dim=1)
    return finish(o.sigmoid(), f.sigmoid() * c + i.sigmoid() * g.tanh())


@reference
def hard_sigmoid_lstm(cell, x, h, c, keras):
    edge = {2: 2.5, 3: 3.0}[keras]
    i, f, g, o = blocks(cell, x, h)
    i, f, o = ((F.hardtanh(z, -edge, edge) + edge) / (2 * edge) for z in (i, f, o))
    return finish(o, f * c + i * g.tanh())


@reference
def episode_reset(cell, x, h, c):
    carry = cell.inputs.get("reset", 0) == 0
    return stock_lstm(cell, x, h * carry, c * carry)


@reference
def stock_gru(cell, x, h):
    h = torch.gru_cell(x, h, cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    return h, h


@reference
def layer_norm_gru(cell, x, h, eps):
    size = [3 * cell.hidden]
    xr, xz, xn = F.layer_norm(x @ cell.weight_ih.T, size, cell.gain_input.flatten(), cell.bias_ih, eps).chunk(
        3, 1
    )
    hr, hz, hn = F.layer_norm(
        h @ cell.weight_hh.T, size, cell.gain_hidden.flatten(), cell.bias_hh, eps
    ).chunk(3, 1)
    h = torch.lerp(xn.addcmul((xr + hr).sigmoid(), hn).tanh(), h, (xz + hz).sigmoid())
    return h, h


@reference
def episode_reset_gru(cell, x, h):
    return stock_gru(cell, x, h * (cell.inputs.get("reset", 0) == 0))


@reference
def augru(cell, x, h):
    """Scaling the update gate scales the whole move that a GRU would make."""
    h = h + cell.inputs.get("attention", 1) * (stock_gru(cell, x, h)[0] - h)
    return h, h


@reference
def stock_rnn(cell, x, h):
    h = torch.rnn_tanh_cell(x, h, cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    return h, h
