"""Recurrences of state-space layers and delta rules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layerswap.formula import Param
from layerswap.kinds.scan.decorator import delta_rule, ssm


@ssm
def stock_ssm(u: Tensor, h: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """The selective scan of Mamba and Mamba-2."""
    h = torch.exp(layer.dt * layer.A) * h + layer.dt * u * layer.B
    return (h * layer.C).sum(), h


@ssm
def zoh_ssm(u: Tensor, h: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """The exact zero-order hold of the Mamba paper, which its code approximates (Gu and Dao, 2023)."""
    change = torch.expm1(layer.dt * layer.A)
    h = h + change * (h + u * layer.B / layer.A)
    return (h * layer.C).sum(), h


@delta_rule
def stock_delta_rule(v: Tensor, S: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """The gated delta rule, with a decay for each head or each key."""
    S = layer.decay * S
    S = S + torch.outer(layer.k, layer.beta * (v - layer.k @ S))
    return layer.q @ S, S


@delta_rule(params={"feedback": Param(init=1.0), "correction": Param()})
def comba(v: Tensor, S: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """Closed-loop control: a learned feedback of the state, and a corrected query (Hu et al., 2025)."""
    probe = layer.feedback.sigmoid() * layer.k
    S = layer.decay * S + torch.outer(layer.k, layer.beta * (v - probe @ S))
    return (layer.q - layer.correction * layer.k) @ S, S
