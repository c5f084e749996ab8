"""The stock recurrences as Python loops, to try published functions against and for the checks' layers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from layerswap.kinds.scan.delta import delta_rule
from layerswap.kinds.scan.operands import STATE
from layerswap.kinds.scan.selective import selective_scan
from layerswap.programs.call import Tensors


def ssm_loop(operands: Tensors) -> tuple[Tensor, Tensor]:
    h, ys = operands[STATE], []
    for x, dt, into, out in zip(*(operands[name] for name in ("x", "dt", "B", "C")), strict=True):
        h = (dt[..., None] * operands["A"]).exp() * h + (dt * x)[..., None] * into
        ys.append((h * out).sum(-1))
    return torch.stack(ys), h


def delta_loop(operands: Tensors) -> tuple[Tensor, Tensor]:
    s, ys = operands[STATE], []
    for v, q, k, beta, decay in zip(*(operands[n] for n in ("x", "q", "k", "beta", "decay")), strict=True):
        s = s * (decay[..., None] if decay.dim() == v.dim() else decay[..., None, None])
        s = s + k[..., None] * (beta[..., None] * (v - (k[..., None] * s).sum(-2)))[..., None, :]
        ys.append((q[..., None] * s).sum(-2))
    return torch.stack(ys), s


def selective_scan_fn(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, delta_softplus: bool
) -> Tensor:
    return selective_scan(ssm_loop, u, delta, A, B, C, delta_softplus=delta_softplus)  # type: ignore[no-any-return]


def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool
) -> tuple[Tensor, Tensor | None]:
    return delta_rule(delta_loop, q, k, v, g, beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)


class SelectiveLayer(nn.Module):
    """Takes `[B, T, D]`."""

    def __init__(self, channels: int, width: int = 16) -> None:
        super().__init__()
        self.d_inner, self.project = channels, nn.Linear(channels, 2 * width)
        self.A_log = nn.Parameter(torch.rand(channels, width))

    def forward(self, x: Tensor) -> Tensor:
        into, out = self.project(x).mT.chunk(2, 1)
        return selective_scan_fn(x.mT, x.mT - 2, -self.A_log.exp(), into, out, True).mT


class DeltaLayer(nn.Module):
    """Takes `[B, T, D]`. Each head has `D` keys and `D` values."""

    def __init__(self, width: int, heads: int = 3) -> None:
        super().__init__()
        self.num_heads, self.project = heads, nn.Linear(width, heads * (3 * width + 2))

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(x).unflatten(2, (self.num_heads, -1))
        q, k, v = parts[..., 2:].chunk(3, -1)
        return chunk_gated_delta_rule(q, k, v, -parts[..., 0].sigmoid(), parts[..., 1].sigmoid(), True)[0]
