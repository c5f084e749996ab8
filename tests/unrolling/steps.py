"""Steps as their authors would write them. Each function gives the arguments of `ls.unroll`."""

import torch
import torch.nn.functional as F
from torch import nn, randn

STEPS = {}


def example(make):
    STEPS[make.__name__] = make
    return make


def weight(*shape):
    return randn(shape) / shape[-1] ** 0.5


@example
def five_gates(t=4, b=3, i=5, h=19):
    def step(x, state, w, u, bias):
        i, f, g, o, k = (F.linear(x, w, bias) + F.linear(state[0], u)).chunk(5, 1)
        k = k.sigmoid()
        c = f.sigmoid() * state[1] + i.sigmoid() * (k * g.tanh() + (1 - k) * F.softsign(g))
        return o.sigmoid() * c.tanh(), c

    return step, randn(t, b, i), (randn(b, h), randn(b, h)), weight(5 * h, i), weight(5 * h, h), randn(5 * h)


class ResetBefore(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.gates, self.candidate = (
            nn.Linear(inputs + hidden, 2 * hidden),
            nn.Linear(inputs + hidden, hidden),
        )

    def forward(self, x, h):
        r, z = self.gates(torch.cat([x, h], -1)).sigmoid().chunk(2, -1)
        return torch.lerp(h, self.candidate(torch.cat([x, r * h], -1)).tanh(), z)


@example
def reset_before_the_product(t=4, b=3, i=5, h=19):
    return ResetBefore(i, h), randn(t, b, i), randn(b, h)


class Deep(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(inputs, 7), nn.GELU(), nn.Linear(7, 6))
        self.core = nn.Sequential(
            nn.Linear(6 + hidden, 33), nn.SiLU(), nn.Linear(33, 9), nn.Tanh(), nn.Linear(9, hidden)
        )
        self.halt, self.head = nn.Linear(hidden, 1), nn.Linear(hidden, 4)

    def forward(self, x, h):
        h = h + self.halt(h).sigmoid() * self.core(torch.cat([self.embed(x["x"]), h], 1))
        return {"scores": self.head(h).log_softmax(1), "size": h.norm(dim=1)}, h


@example
def products_in_a_row(t=4, b=3, i=5, h=19):
    return Deep(i, h), {"x": randn(t, b, i)}, randn(b, h)


@example
def heads(t=4, b=3, count=3, size=18):
    def step(x, state, recurrent):
        h, c = state["h"], state["c"]
        z = x.view(x.shape[0], count, -1) + torch.einsum("bnd,nde->bne", h, recurrent)
        f, g, o = z.chunk(3, -1)
        c = f.sigmoid() * c + g.tanh()
        h = o.sigmoid() * c.tanh()
        return h.flatten(1), {"h": h, "c": c}

    state = {"h": randn(b, count, size), "c": randn(b, count, size)}
    return step, randn(t, b, 3 * count * size), state, weight(count, size, 3 * size)


@example
def heads_with_a_norm_each(t=3, b=3, count=2, size=6):
    def step(x, h, blocks, shared, gain):
        mixed = torch.bmm(h.view(-1, count, size).transpose(0, 1), blocks).transpose(0, 1)
        return F.group_norm((x + (mixed @ shared).flatten(1)).tanh(), count, gain)

    width = count * size
    return (
        step,
        randn(t, b, width),
        randn(b, width),
        weight(count, size, size),
        weight(size, size),
        randn(width),
    )


class NormedGRU(nn.Module):
    """One Linear and one LayerNorm for all gates, as in the Dreamer agents."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.linear, self.norm = nn.Linear(inputs + hidden, 3 * hidden, bias=False), nn.LayerNorm(3 * hidden)

    def forward(self, x, h):
        reset, candidate, update = self.norm(self.linear(torch.cat([x, h], 1))).split(h.shape[1], 1)
        update = torch.sigmoid(update - 1)
        return update * torch.tanh(reset.sigmoid() * candidate) + (1 - update) * h


@example
def layer_norm_over_all_gates(t=4, b=3, i=5, h=19):
    return NormedGRU(i, h), randn(t, b, i), randn(b, h)


@example
def trained_scalars(t=4, b=3, h=19):
    def step(inputs, h, u, rate):
        x, attention, done = inputs
        h = h * ~done[:, None]
        return h + attention.unsqueeze(1) * rate.sigmoid() * (torch.tanh(x + h @ u) - h)

    return (
        step,
        (randn(t, b, h), torch.rand(t, b), torch.rand(t, b) < 0.3),
        randn(b, h),
        weight(h, h),
        randn(()),
    )


@example
def static_input(t=4, b=6, h=6):
    """As many samples as units, so that only their use tells the constants apart."""

    def step(x, h, context, u, v, scale):
        return torch.tanh(x + h @ u + context @ v) * context * scale

    return step, randn(t, b, h), randn(b, h), randn(b, h), weight(h, h), weight(h, h), randn(h)


SHARPNESS = 4.0


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + SHARPNESS * ctx.saved_tensors[0].abs()) ** 2


spike = Spike.apply


@example
def spiking(t=6, b=3, h=19):
    def step(x, state, u, leak):
        fired, v = state
        v = leak.sigmoid() * v * (1 - fired.detach()) + x + fired @ u
        return spike(v - 0.5), v

    return step, randn(t, b, h), (torch.zeros(b, h), randn(b, h)), weight(h, h), randn(h)


@example
def no_product(t=4, b=3, h=19):
    return lambda ax, h: ax[0].sigmoid() * h + ax[1], (randn(t, b, h), randn(t, b, h)), randn(b, h)


@example
def delay_line(t=5, b=3, h=6):
    def step(x, line):
        return line[:, :h] * x.softmax(1), torch.cat([line[:, h:], (x + line[:, :h]).tanh()], 1)

    return step, randn(t, b, h), randn(b, 3 * h)


@example
def matrix_memory(t=3, b=2, h=4):
    def step(qkv, memory, decay):
        q, k, v = qkv.unbind(1)
        memory = decay.sigmoid() * memory + k[:, :, None] * v[:, None]
        return torch.bmm(q[:, None], memory)[:, 0], memory

    return step, randn(t, b, 3, h), randn(b, h, h), randn(h, 1)


class Stock(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.lstm, self.rnn = nn.LSTMCell(inputs, hidden), nn.RNNCell(7, 3)
        self.gru = nn.utils.parametrizations.weight_norm(nn.GRUCell(hidden, 7), "weight_hh")

    def forward(self, x, state):
        first = self.lstm(x, state[0])
        second = self.gru(first[0], state[1])
        return first, second, self.rnn(second, state[2])


@example
def stock_cells(t=4, b=3, i=5, h=19):
    return Stock(i, h), randn(t, b, i), ((randn(b, h), randn(b, h)), randn(b, 7), randn(b, 3))
