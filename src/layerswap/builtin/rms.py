"""A factory that puts `nn.RMSNorm` in the place of a hand-written one, such as those of transformers."""

from __future__ import annotations

import copy
import inspect

import torch
from torch import nn

from layerswap.errors import RuleError
from layerswap.kinds.norm.offset import OffsetRMSNorm

_EPS = ("eps", "variance_epsilon", "epsilon")


def as_rms_norm(module: nn.Module) -> nn.RMSNorm:
    """An `nn.RMSNorm` on the same weight, which scales by `1 + weight` if `module` does, as Gemma's.

    It is refused unless `module` computes the same.
    """
    name, weight = type(module).__name__, getattr(module, "weight", None)
    eps = next((getattr(module, key) for key in _EPS if hasattr(module, key)), None)
    if not isinstance(weight, nn.Parameter) or not isinstance(eps, float):
        raise RuleError(f"{name} needs a parameter `weight`, and a float in one of {', '.join(_EPS)}")
    if len(inspect.signature(module.forward).parameters) != 1:
        raise RuleError(f"{name}.forward takes more than its input, and nn.RMSNorm does not")
    candidates = (cls(list(weight.shape), eps, device="meta") for cls in (nn.RMSNorm, OffsetRMSNorm))
    norm = next((one for one in candidates if _agrees(module, copy.deepcopy(one))), None)
    if norm is None:
        raise RuleError(
            f"{name} does not compute x / sqrt(mean(x²) + eps) over the last axes, times weight or 1 + weight"
        )
    if weight.element_size() == 2 and _result(module, weight.dtype).dtype == weight.dtype:
        raise RuleError(
            f"{name} casts float32 input to its {weight.dtype} weight, as T5's does, and nn.RMSNorm does "
            "not; keep the model in float32 and use autocast"
        )
    norm.weight = weight
    return norm


def _result(module: nn.Module, dtype: torch.dtype) -> torch.Tensor:
    bare, ones = copy.copy(module), torch.ones(module.get_parameter("weight").shape, device="cpu")
    bare._parameters = {"weight": nn.Parameter(ones.to(dtype))}
    return type(module).forward(bare, ones.float()[None])  # type: ignore[no-any-return]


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
    try:
        torch.testing.assert_close(type(module).forward(bare, x), norm(x), rtol=1e-4, atol=1e-5)
    except (AssertionError, RuntimeError):  # one over an image's channels does not take rows
        return False
    return True
