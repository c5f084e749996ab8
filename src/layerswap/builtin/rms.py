"""A factory that puts `nn.RMSNorm` in the place of a hand-written one, such as those of transformers."""

from __future__ import annotations

import copy

import torch
from torch import nn

from layerswap.errors import RuleError

_EPS = ("eps", "variance_epsilon", "epsilon")


def as_rms_norm(module: nn.Module) -> nn.RMSNorm:
    """An `nn.RMSNorm` on the same weight. It is refused unless `module` computes the same."""
    name, weight = type(module).__name__, getattr(module, "weight", None)
    eps = next((getattr(module, key) for key in _EPS if hasattr(module, key)), None)
    if not isinstance(weight, nn.Parameter) or not isinstance(eps, float):
        raise RuleError(f"{name} needs a parameter `weight`, and a float in one of {', '.join(_EPS)}")
    norm = nn.RMSNorm(list(weight.shape), eps, device="meta")
    if not _agrees(module, copy.deepcopy(norm)):
        raise RuleError(
            f"{name} does not compute x / sqrt(mean(x²) + eps) * weight. Gemma's scales by 1 + weight."
        )
    norm.weight = weight
    return norm


@torch.no_grad()
def _agrees(module: nn.Module, norm: nn.RMSNorm) -> bool:
    generator = torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(
        (3, *norm.normalized_shape), generator=generator, dtype=torch.float32, device="cpu"
    )
    x = torch.stack([rows[0] + 1, rows[1] * (norm.eps or 1) ** 0.5])[None]  # eps counts in the second
    bare = copy.copy(module)
    bare._parameters = {"weight": nn.Parameter(weight)}
    norm.weight = nn.Parameter(weight)
    return torch.allclose(type(module).forward(bare, x), norm(x), rtol=1e-4, atol=1e-5)
