"""Steps with a matrix state, from the papers' equations. Each maker gives the arguments of `ls.unroll`."""

import torch
import torch.nn.functional as F
from torch import nn, rand, randn


def mamba(t=19, b=2, d=37, n=5):
    def step(x, h, a, skip):
        u, dt, into, out = x
        h = torch.exp(dt[..., None] * a) * h + (dt * u)[..., None] * into[:, None]
        return (h * out[:, None]).sum(-1) + skip * u, h

    xs = randn(t, b, d), rand(t, b, d) / 4, randn(t, b, n), randn(t, b, n)
    return step, xs, randn(b, d, n), -4 * rand(d, n), randn(d)


def mamba2(t=19, b=2, heads=4, k=5, v=19, groups=2):
    """Groups of heads share their keys and queries."""

    def step(x, h, a):
        u, dt, *shared = x
        into, out = (one.repeat_interleave(heads // groups, 1) for one in shared)
        h = (dt * a).exp()[..., None, None] * h + torch.einsum("bh,bhp,bhn->bhpn", dt, u, into)
        return torch.einsum("bhpn,bhn->bhp", h, out), h

    xs = randn(t, b, heads, v), rand(t, b, heads) / 4, randn(t, b, groups, k), randn(t, b, groups, k)
    return step, xs, randn(b, heads, v, k), -4 * rand(heads)


def queries_keys_values(t, b, heads, k, v):
    return randn(t, b, heads, k) / k**0.5, F.normalize(randn(t, b, heads, k), dim=-1), randn(t, b, heads, v)


def gated_linear_attention(t=19, b=2, heads=3, k=7, v=19):
    def step(x, s):
        q, k, v, g = x
        s = g.exp()[..., None] * s + k[..., None] @ v[..., None, :]
        return (q[..., None, :] @ s).squeeze(-2), s

    return step, (*queries_keys_values(t, b, heads, k, v), -rand(t, b, heads, k) / 4), randn(b, heads, k, v)


def gated_delta(t=19, b=2, heads=3, k=7, v=19):
    def step(x, s):
        q, k, v, g, beta = x
        s = s * g.exp()[..., None, None]
        error = (v - (s * k[..., None]).sum(-2)) * beta[..., None]
        s = s + k[..., None] * error[..., None, :]
        return (s * q[..., None]).sum(-2), s

    xs = *queries_keys_values(t, b, heads, k, v), -rand(t, b, heads) / 4, rand(t, b, heads)
    return step, xs, randn(b, heads, k, v)


def delta_with_a_decay_for_each_key(t=19, b=2, heads=3, k=7, v=19):
    """S ← (I − β k kᵀ) diag(α) S + β k vᵀ, as it is printed."""

    def step(x, s):
        q, k, v, alpha, beta = x
        k, beta = k[..., None], beta[..., None, None]
        forget = torch.eye(k.shape[-2], device=k.device, dtype=k.dtype) - beta * (k @ k.mT)
        s = forget @ (alpha[..., None] * s) + (beta * k) @ v[..., None, :]
        return torch.einsum("bhk,bhkv->bhv", q, s), s

    xs = *queries_keys_values(t, b, heads, k, v), 1 - rand(t, b, heads, k) / 4, rand(t, b, heads)
    return step, xs, randn(b, heads, k, v)


def rwkv7(t=19, b=2, heads=3, k=7, v=19):
    """The values are the rows."""

    def step(x, s):
        r, k, v, w, removed, rate = x
        turn = -removed[..., :, None] @ (removed * rate)[..., None, :]
        s = s * torch.exp(-w.exp())[..., None, :] + s @ turn + v[..., :, None] @ k[..., None, :]
        return (s @ r[..., None])[..., 0], s

    more = randn(t, b, heads, k) - 2, F.normalize(randn(t, b, heads, k), dim=-1), rand(t, b, heads, k)
    return step, (*queries_keys_values(t, b, heads, k, v), *more), randn(b, heads, v, k)


def mlstm(t=19, b=2, heads=3, k=7, v=19):
    def step(x, state):
        (q, k, v, i, f), (c, n, m) = x, state
        kept = F.logsigmoid(f) + m
        m = torch.maximum(kept, i)
        i, f = (i - m).exp()[..., None], (kept - m).exp()[..., None]
        c = f[..., None] * c + torch.einsum("bhv,bhk->bhvk", v, i * k)
        n = f * n + i * k
        scale = torch.maximum((n * q).sum(-1).abs(), (-m).exp())
        return torch.bmm(c.flatten(0, 1), q.flatten(0, 1)[..., None]).view_as(v) / scale[..., None], (c, n, m)

    xs = *queries_keys_values(t, b, heads, k, v), randn(t, b, heads), randn(t, b, heads) + 2
    return step, xs, (randn(b, heads, v, k), randn(b, heads, k), randn(b, heads))


def tanh_on_the_state(t=19, b=2, heads=3, k=7, v=19):
    def step(x, s, gain):
        q, k, v = x
        s = torch.tanh(gain * s + k[..., None] * v[..., None, :])
        return torch.einsum("bhk,bhkv->bhv", q, s), s

    return step, queries_keys_values(t, b, heads, k, v), randn(b, heads, k, v), rand(heads, k, v)


class DeltaLayer(nn.Module):
    """A whole layer as one step: its projections, the rule, a norm of each head and the way out."""

    def __init__(self, width, heads, k, v):
        super().__init__()
        self.heads, self.sizes = heads, [k, k, v, 1]
        self.project, self.gate = nn.Linear(width, heads * sum(self.sizes)), nn.Linear(width, heads * v)
        self.norm, self.out = nn.LayerNorm(v, eps=1e-3), nn.Linear(heads * v, width)

    def forward(self, x, s):
        q, k, v, beta = self.project(x).view(x.shape[0], self.heads, -1).split(self.sizes, -1)
        k = F.normalize(F.silu(k), dim=-1)
        error = beta.sigmoid() * (v - torch.einsum("bhk,bhkv->bhv", k, s))
        s = s + torch.einsum("bhk,bhv->bhkv", k, error)
        y = self.norm(torch.einsum("bhk,bhkv->bhv", q, s)).flatten(1)
        return x + self.out(y * F.silu(self.gate(x))), s


def whole_layer(t=19, b=2, heads=3, k=7, v=19):
    return DeltaLayer(heads * v, heads, k, v), randn(t, b, heads * v), randn(b, heads, k, v)


MAKERS = (mamba, mamba2, gated_linear_attention, gated_delta, delta_with_a_decay_for_each_key, rwkv7, mlstm)
MATRIX_STEPS = {make.__name__: make for make in (*MAKERS, tanh_on_the_state, whole_layer)}
