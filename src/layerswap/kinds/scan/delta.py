"""What the delta rules do around their recurrence, under flash-linear-attention's names."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from layerswap.kinds.scan.operands import STARTS, STATE, NotTakenOver, Scan, real_dtype, rows_of, starts_of
from layerswap.programs.call import Tensors


def delta_rule(
    scan: Scan, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, beta: Tensor | None = None,
    scale: float | None = None, initial_state: Tensor | None = None, output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False, use_gate_in_kernel: bool = False, A_log: Tensor | None = None,
    dt_bias: Tensor | None = None, lower_bound: float | None = None, use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False, state_v_first: bool = False, cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`q` and `k` are `[B, T, groups, K]`, and `v` is `[B, T, heads, V]`.

    `g` is the logarithm of the decay, for each head or each of its keys.
    """
    if beta is not None and beta.dim() != 3:
        raise NotTakenOver("it has a beta for each value")
    real, units, width = real_dtype(v), (q.shape[2], -1), q.shape[3]
    x, q, k = rows_of(v, 1, real), rows_of(q, 1, real), rows_of(k, 1, real)
    if use_qk_l2norm_in_kernel:
        q, k = _unit(q), _unit(k)
    beta = x.new_ones(x.shape[:3]) if beta is None else rows_of(beta, 1, real)
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    # The views hand back a contiguous gradient: compilers misjudge the strides of softplus's otherwise.
    g = x.new_zeros(x.shape[:3]) if g is None else rows_of(g.flatten().view(g.shape), 1, real)
    g = _gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g
    rows = {
        "x": x.unflatten(2, units),
        "q": (q * (width**-0.5 if scale is None else scale))[:, :, :, None],
        "k": k[:, :, :, None],
        "beta": beta.unflatten(2, units),
        "decay": g.exp().unflatten(2, units),
    }
    if initial_state is None:
        count = x.shape[1] if cu_seqlens is None or not output_final_state else len(cu_seqlens) - 1
        first = x.new_zeros(count, x.shape[2], width, x.shape[3])
    else:
        first = (initial_state.mT if state_v_first else initial_state).to(real)
    first = first.unflatten(1, units)
    if cu_seqlens is None:
        y, last = scan({**rows, STATE: first})
    elif initial_state is None and not output_final_state:
        steps = torch.arange(x.shape[0], device=x.device)
        sequences = (steps[:, None] >= cu_seqlens.to(x.device)).sum(1).expand(x.shape[1], -1)
        y, last = scan({**rows, STARTS: starts_of(sequences, x, 2), STATE: first})
    else:
        y, last = _one_by_one(scan, rows, first, cu_seqlens.tolist())
    y, last = y.flatten(2, 3).transpose(0, 1).to(v.dtype).contiguous(), last.flatten(1, 2)
    return y, (last.mT.contiguous() if state_v_first else last) if output_final_state else None


def _unit(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt()


def _gate(raw: Tensor, A_log: Tensor | None, bias: Tensor | None, lower_bound: float | None) -> Tensor:
    raw = raw if bias is None else raw + bias.to(raw.dtype).view(raw.shape[2:])
    rate = 1.0 if A_log is None else A_log.to(raw.dtype).exp().view(-1, *[1] * (raw.dim() - 3))
    return -rate * F.softplus(raw) if lower_bound is None else lower_bound * (rate * raw).sigmoid()


def _one_by_one(scan: Scan, rows: Tensors, first: Tensor, bounds: list[int]) -> tuple[Tensor, Tensor]:
    """Packed sequences that each have a state of their own, before or after."""
    if rows["x"].shape[1] != 1 or len(first) != len(bounds) - 1:
        raise NotTakenOver("its cu_seqlens does not describe one row of sequences with a state for each")
    ys, lasts = [], []
    for state, (start, end) in zip(first.split(1), pairwise(bounds), strict=True):
        y, last = scan({**{name: row[start:end] for name, row in rows.items()}, STATE: state})
        ys.append(y)
        lasts.append(last)
    return torch.cat(ys), torch.cat(lasts)
