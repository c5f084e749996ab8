"""The published scan functions, from the papers' equations and the packages' signatures.

Loaded under the name `mamba_ssm` or `fla`, this file stands in for that package. `CHANGES` makes the
functions do a changed formula's maths.
"""

import torch
import torch.nn.functional as F

CALLS = []
CHANGES = {}


def _ssm_step(h, u, dt, a, into, out):
    """Each has the state's axes, or ones that broadcast to them."""
    gain = ((dt * a).exp() - 1) / a if CHANGES.get("zoh") else dt
    h = (dt * a).exp() * h + gain * into * u
    return (h * out).sum(-1), h


def _finished(y, u, skip, z):
    y = y if skip is None else y + skip * u
    return y if z is None else y * F.silu(z)


def selective_scan_fn(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False
):
    CALLS.append("selective_scan_fn")
    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = F.softplus(delta) if delta_softplus else delta
    B, C = (one[:, None] if one.dim() == 3 else one for one in (B, C))
    B, C = (one.repeat_interleave(len(A) // one.shape[1], 1) for one in (B, C))
    h, ys = 0, []
    for t in range(u.shape[2]):
        y, h = _ssm_step(h, u[..., t, None], delta[..., t, None], A, B[..., t], C[..., t])
        ys.append(y)
    y = _finished(torch.stack(ys, 2), u, None if D is None else D[:, None], z)
    return (y, h) if return_last_state else y


def selective_state_update(
    state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, state_batch_indices=None
):
    CALLS.append("selective_state_update")
    dt = dt if dt_bias is None else dt + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    if state.dim() == 4:
        B, C = (one.repeat_interleave(len(A) // one.shape[1], 1) for one in (B, C))
    rows = slice(None) if state_batch_indices is None else state_batch_indices
    y, state[rows] = _ssm_step(
        state[rows].clone(), x[..., None], dt[..., None], A, B[..., None, :], C[..., None, :]
    )
    return _finished(y, x, D, z)


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None,
    cu_seqlens=None, dt_softplus=False, dt_limit=(0.0, float("inf")), return_final_states=False,
    return_varlen_states=False,
):  # fmt: skip
    CALLS.append("mamba_chunk_scan_combined")
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)[..., None, None]
    B, C = (one.repeat_interleave(len(A) // one.shape[2], 2)[..., None, :] for one in (B, C))
    h, ys = 0 if initial_states is None else initial_states, []
    for t in range(x.shape[1]):
        if t and seq_idx is not None:
            h = h * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None]
        y, h = _ssm_step(h, x[:, t, ..., None], dt[:, t], A[:, None, None], B[:, t], C[:, t])
        ys.append(y)
    y = _finished(torch.stack(ys, 1), x, None if D is None else D.view(len(A), -1), z)
    return (y, h) if return_final_states else y


def _causal(x, weight, bias, seq_idx=None):
    """`x` is `[B, T, D]`."""
    y, taps = 0 if bias is None else bias, weight.flatten(1).flip(1)
    for back in range(taps.shape[1]):
        is_known = torch.arange(x.shape[1], device=x.device) >= back
        is_known = is_known if seq_idx is None else is_known & (seq_idx.roll(back, 1) == seq_idx)
        y = y + x.roll(back, 1) * is_known[..., None] * taps[:, back]
    return F.silu(y)


def mamba_inner_fn(
    xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight, out_proj_bias, A,
    B=None, C=None, D=None, delta_bias=None, B_proj_bias=None, C_proj_bias=None, delta_softplus=True,
    checkpoint_lvl=1, b_rms_weight=None, c_rms_weight=None, dt_rms_weight=None, b_c_dt_rms_eps=1e-6,
):  # fmt: skip
    CALLS.append("mamba_inner_fn")
    x, width = _causal(xz[:, : len(A)].mT, conv1d_weight, conv1d_bias), A.shape[1]
    parts = F.linear(x, x_proj_weight)
    delta = F.linear(parts[..., : -2 * width], delta_proj_weight)
    B, C = parts[..., -2 * width : -width].mT, parts[..., -width:].mT
    y = selective_scan_fn(x.mT, delta.mT, A, B, C, D, xz[:, len(A) :], delta_bias, delta_softplus)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)


def mamba_split_conv1d_scan_combined(
    zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size, initial_states=None, seq_idx=None,
    dt_limit=(0.0, float("inf")), return_final_states=False, activation="silu", rmsnorm_weight=None,
    rmsnorm_eps=1e-6, outproj_weight=None, outproj_bias=None, headdim=None, ngroups=1, norm_before_gate=True,
):  # fmt: skip
    CALLS.append("mamba_split_conv1d_scan_combined")
    lead, channels = zxbcdt.shape[:2], len(A) * headdim
    z, dt = zxbcdt[..., :channels], zxbcdt[..., -len(A) :]
    mixed = _causal(zxbcdt[..., channels : -len(A)], conv1d_weight, conv1d_bias, seq_idx)
    B, C = mixed[..., channels:].reshape(*lead, 2, ngroups, -1).unbind(2)
    x = mixed[..., :channels].reshape(*lead, len(A), headdim)
    how = {"dt_bias": dt_bias, "seq_idx": seq_idx, "dt_softplus": True, "dt_limit": dt_limit}
    y = mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D, **how).flatten(2)
    y = (y if norm_before_gate else y * F.silu(z)).view(*lead, ngroups, -1)
    y = F.rms_norm(y, y.shape[-1:], eps=rmsnorm_eps).flatten(2) * rmsnorm_weight
    return F.linear(y * F.silu(z) if norm_before_gate else y, outproj_weight, outproj_bias)


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
    use_qk_l2norm_in_kernel=False, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False,
    state_v_first=False, cu_seqlens=None, **kwargs,
):  # fmt: skip
    CALLS.append("chunk_gated_delta_rule")
    if use_qk_l2norm_in_kernel:
        q, k = (one / (one.square().sum(-1, keepdim=True) + 1e-6).sqrt() for one in (q, k))
    q, k = (one.repeat_interleave(v.shape[2] // one.shape[2], 2) for one in (q, k))
    g = g if g.dim() == 4 else g[..., None]
    if kwargs.get("use_gate_in_kernel"):
        rate, raw = kwargs["A_log"].exp()[:, None], g + kwargs["dt_bias"].view(g.shape[2:])
        bound = kwargs.get("lower_bound")
        g = bound * torch.sigmoid(rate * raw) if bound else -rate * F.softplus(raw)
    beta = beta.sigmoid() * (1 + allow_neg_eigval) if use_beta_sigmoid_in_kernel else beta
    bounds = [0, v.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    feedback, correction = CHANGES.get("comba", (None, 0))
    q, ys, lasts = q * (scale or q.shape[-1] ** -0.5) - correction * k, [], []
    for at in range(len(bounds) - 1):
        s = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
        if initial_state is not None:
            s = initial_state if cu_seqlens is None else initial_state[at, None]
            s = s.mT if state_v_first else s
        for t in range(bounds[at], bounds[at + 1]):
            key, step, decayed = k[:, t, ..., None], beta[:, t, :, None, None], g[:, t, ..., None].exp() * s
            recalled = key.mT @ (decayed if feedback is None else feedback[..., None] * s)
            s = decayed - step * key @ recalled + step * key @ v[:, t, :, None]
            ys.append((q[:, t, :, None] @ s)[:, :, 0])
        lasts.append(s.mT if state_v_first else s)
    return torch.stack(ys, 1), torch.cat(lasts) if output_final_state else None
