"""What the selective scans of Mamba and Mamba-2 do around their recurrence, under `mamba_ssm`'s names."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerswap.kinds.scan.operands import STARTS, STATE, NotTakenOver, Scan, real_dtype, rows_of, starts_of

_NO_LIMIT = (0.0, math.inf)


def _step_size(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return F.softplus(dt) if softplus else dt


def _skipped_and_gated(y: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None) -> Tensor:
    y = y if D is None else torch.addcmul(y, x, D)
    return _cast(y if z is None else y * F.silu(z), x.dtype)


def selective_scan(
    scan: Scan, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    z: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:  # fmt: skip
    """`u` is `[B, D, T]`. `B` and `C` are `[B, N, T]`, or `[B, groups, N, T]`."""
    if A.is_complex() or min(B.dim(), C.dim()) < 3:
        raise NotTakenOver("its A is complex, or its B or C is the same at all steps")
    real, (batch, channels, steps), width = real_dtype(u), u.shape, A.shape[-1]
    units = (B.shape[1] if B.dim() == 4 else 1, 1, -1)
    x, dt = rows_of(u, 2, real), _step_size(rows_of(delta, 2, real), delta_bias, delta_softplus)
    y, last = scan(
        {
            "x": x.unflatten(2, units),
            "dt": dt.to(real).unflatten(2, units),
            "B": rows_of(B, -1, real).view(steps, batch, units[0], 1, 1, width),
            "C": rows_of(C, -1, real).view(steps, batch, units[0], 1, 1, width),
            STATE: x.new_zeros(batch, channels, width).unflatten(1, units),
            "A": A.to(real).unflatten(0, units),
        }
    )
    y = _skipped_and_gated(y.flatten(2), x, D, None if z is None else z.movedim(2, 0))
    y = y.movedim(0, 2).to(u.dtype)
    return (y, last.flatten(1, 3)) if return_last_state else y


def chunk_scan(
    scan: Scan, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    z: Tensor | None = None, dt_bias: Tensor | None = None, initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None, dt_softplus: bool = False, dt_limit: tuple[float, float] = _NO_LIMIT,
    return_final_states: bool = False, cu_seqlens: Tensor | None = None,
) -> Any:  # fmt: skip
    """`x` is `[B, T, heads, P]`, `dt` is `[B, T, heads]`, and `B` and `C` are `[B, T, groups, N]`."""
    if cu_seqlens is not None and seq_idx is None:
        raise NotTakenOver("it gives cu_seqlens without seq_idx, so packed sequences would share a state")
    real, units = real_dtype(x), (B.shape[2], -1)
    dt = _step_size(rows_of(dt, 1, real), dt_bias, dt_softplus).clamp(*dt_limit).to(real)
    rows = rows_of(x, 1, real)
    first = rows.new_zeros(*rows.shape[1:], B.shape[3]) if initial_states is None else initial_states
    y, last = scan(
        {
            "x": rows.unflatten(2, units),
            "dt": dt.unflatten(2, units)[..., None],
            "B": rows_of(B, 1, real)[:, :, :, None, None],
            "C": rows_of(C, 1, real)[:, :, :, None, None],
            **({} if seq_idx is None else {STARTS: starts_of(seq_idx, rows, 3)}),
            STATE: first.to(real).unflatten(1, units),
            "A": A.to(real).unflatten(0, units)[..., None, None],
        }
    )
    skip = D[:, None] if D is not None and D.dim() == 1 else D
    y = _skipped_and_gated(y.flatten(2, 3), rows, skip, None if z is None else z.transpose(0, 1))
    y = y.transpose(0, 1).to(x.dtype).contiguous()
    return (y, last.flatten(1, 2)) if return_final_states else y


def state_update(
    scan: Scan, state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None = None, z: Tensor | None = None, dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:  # fmt: skip
    """One step, which changes `state` in place. That is `[B, D, N]`, or `[B, heads, P, N]`."""
    real, batch, width = real_dtype(x), x.shape[0], state.shape[-1]
    groups, channels = B.shape[1] if B.dim() == 3 else 1, x.shape[-1]
    units = (groups, x.shape[1] // groups if x.dim() == 3 else 1)
    dt = _step_size(_cast(_unexpanded(dt, 1), real), _unexpanded(dt_bias, 1), dt_softplus)
    A, old = _unexpanded(A, 2), state.clone() if torch.is_grad_enabled() else state
    operands = {
        "x": x.reshape(1, batch, *units, channels),
        "dt": dt.reshape(1, batch, *units, dt.shape[-1]),
        "B": B.reshape(1, batch, groups, 1, 1, width),
        "C": C.reshape(1, batch, groups, 1, 1, width),
        STATE: old.reshape(batch, *units, channels, width),
        "A": A.reshape(*units, *A.shape[-2:]),
    }
    y, last = scan({name: _cast(tensor, real) for name, tensor in operands.items()})
    state.copy_(last.view_as(state))
    return _skipped_and_gated(y.view_as(x), x, D, z)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A token takes microseconds, so even a `to` that does nothing counts."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _unexpanded(tensor: Any, axes: int) -> Any:
    """Mamba-2 expands each head's number for a step. Without that, the prompt's kernel serves again."""
    if tensor is None or any(tensor.stride()[-axes:]):
        return tensor
    return tensor[(..., *[slice(1)] * axes)]


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, sequences: Tensor | None = None) -> Tensor:
    """A causal convolution of `[B, D, T]`, whose taps stay within each of the packed `sequences`."""
    weight, steps, taps = weight.flatten(1), x.shape[-1], weight.shape[-1]
    if sequences is None:
        return F.conv1d(x, weight[:, None], bias, padding=taps - 1, groups=len(weight))[..., :steps]
    padded, earlier = F.pad(x, (taps - 1, 0)), F.pad(sequences, (taps - 1, 0), value=-1)
    within = earlier.unfold(1, taps, 1) == sequences[..., None]
    y = (padded.unfold(2, taps, 1).where(within[:, None], 0) * weight[:, None]).sum(-1)
    return y if bias is None else y + bias[:, None]


def whole_mamba(
    scan: Scan, xz: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, x_proj_weight: Tensor,
    delta_proj_weight: Tensor, out_proj_weight: Tensor, out_proj_bias: Tensor | None, A: Tensor,
    D: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = True,
) -> Tensor:  # fmt: skip
    """All of a Mamba layer but its first projection."""
    x, z = xz.chunk(2, 1)
    x, sizes = (
        F.silu(_convolved(x, conv1d_weight, conv1d_bias)),
        [delta_proj_weight.shape[1], *[A.shape[1]] * 2],
    )
    rank, B, C = (x_proj_weight @ x).split(sizes, 1)
    y = selective_scan(scan, x, delta_proj_weight @ rank, A, B, C, D, z, delta_bias, delta_softplus)
    return F.linear(y.mT, out_proj_weight, None if out_proj_bias is None else out_proj_bias.to(y.dtype))


def whole_mamba2(
    scan: Scan, zxbcdt: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, dt_bias: Tensor, A: Tensor,
    D: Tensor, initial_states: Tensor | None = None, seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = _NO_LIMIT, return_final_states: bool = False,
    activation: str | None = "silu", rmsnorm_weight: Tensor | None = None, rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None, outproj_bias: Tensor | None = None, headdim: int | None = None,
    ngroups: int = 1, norm_before_gate: bool = True,
) -> Any:  # fmt: skip
    """All of a Mamba-2 layer but its first projection. Any channels to spare are those of a gated MLP."""
    heads, mixed = len(A), len(conv1d_weight)
    channels = heads * (headdim or D.shape[1])
    spare = (zxbcdt.shape[-1] - channels - mixed - heads) // 2
    mlp_gate, mlp, z, xbc, dt = zxbcdt.split([spare, spare, channels, mixed, heads], -1)
    xbc = _convolved(xbc.mT, conv1d_weight, conv1d_bias, seq_idx).mT
    x, B, C = (F.silu(xbc) if activation else xbc).split([channels, *[(mixed - channels) // 2] * 2], -1)
    x, B, C = x.unflatten(2, (heads, -1)), B.unflatten(2, (ngroups, -1)), C.unflatten(2, (ngroups, -1))
    y, last = chunk_scan(
        scan, x, dt, A, B, C, D, None, dt_bias, initial_states, seq_idx, True, dt_limit, True
    )
    y, gate = y.flatten(2).to(real_dtype(y)), F.silu(z.to(real_dtype(y)))
    if rmsnorm_weight is None:
        y = y * gate
    else:
        y = (y if norm_before_gate else y * gate).unflatten(2, (ngroups, -1))
        y = (y * (y.square().mean(-1, keepdim=True) + rmsnorm_eps).rsqrt()).flatten(2) * rmsnorm_weight
        y = y * gate if norm_before_gate else y
    y = torch.cat([F.silu(mlp_gate) * mlp, y.to(z.dtype)], -1)
    y = y if outproj_weight is None else F.linear(y, outproj_weight, outproj_bias)
    return (y, last) if return_final_states else y
