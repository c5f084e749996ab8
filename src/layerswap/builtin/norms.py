"""Built-in norms. `running_var` stays a variance in all of them, so stock checkpoints keep their meaning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerswap.errors import FormulaError
from layerswap.formula import Param
from layerswap.kinds.norm.decorator import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from layerswap.text import suggest

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "gelu": F.gelu,
    "silu": F.silu,
    "mish": F.mish,
    "hardswish": F.hardswish,
}


def _statistics(x: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """The mean and variance that the stock layer would use, tracked as it tracks them."""
    if not layer.training:
        return layer.running_mean, layer.running_var
    mean, var = x.mean(), x.var(correction=0)
    layer.track(running_mean=mean, running_var=_unbiased(var, torch.full_like(var, x.numel())))
    return mean, var


def _unbiased(var: Tensor, count: Tensor) -> Tensor:
    # A last chunk or a mask can leave a single value, which must not put NaN into the buffer.
    return var * count / (count - 1).clamp(min=1)


def _normalise(x: Tensor, layer: Any, mean: Tensor, var: Tensor) -> Any:
    return (x - mean) * (layer.weight * torch.rsqrt(var + layer.eps)) + layer.bias


@batch_norm
def stock_batch_norm(x: Tensor, layer: Any) -> Any:
    """BatchNorm with unchanged maths."""
    return _normalise(x, layer, *_statistics(x, layer))


@group_norm
def stock_group_norm(x: Tensor, layer: Any) -> Any:
    """GroupNorm with unchanged maths."""
    return stock_batch_norm(x, layer)


@instance_norm
def stock_instance_norm(x: Tensor, layer: Any) -> Any:
    """InstanceNorm with unchanged maths."""
    return stock_batch_norm(x, layer)


@layer_norm
def stock_layer_norm(x: Tensor, layer: Any) -> Any:
    """LayerNorm with unchanged maths."""
    return (x - x.mean()) * torch.rsqrt(x.var(correction=0) + layer.eps) * layer.weight + layer.bias


@rms_norm
def stock_rms_norm(x: Tensor, layer: Any) -> Any:
    """RMSNorm with unchanged maths."""
    return x * torch.rsqrt((x * x).mean() + layer.eps) * layer.weight + layer.bias


@batch_norm
def l1_norm(x: Tensor, layer: Any, *, scale: float = 1.2533) -> Any:
    """Divide by the mean absolute deviation instead of the standard deviation.

    The default `scale`, sqrt(π / 2), makes the two agree on Gaussian data.
    """
    if layer.training:
        mean = x.mean()
        spread = scale * (x - mean).abs().mean()
        layer.track(running_mean=mean, running_var=spread**2)
    else:
        mean, spread = layer.running_mean, layer.running_var.sqrt()
    return (x - mean) / (spread + layer.eps) * layer.weight + layer.bias


@batch_norm
def l1_or_stock(x: Tensor, layer: Any, *, l1: bool = True) -> Any:
    """`l1_norm`, or exactly the stock layer when `l1` is false."""
    return l1_norm(x, layer) if l1 else stock_batch_norm(x, layer)


@batch_norm
def batch_renorm(x: Tensor, layer: Any, *, r_max: float = 3.0, d_max: float = 5.0) -> Any:
    """Batch renormalisation: correct the batch's statistics toward the running ones.

    `r_max=1.0, d_max=0.0` is the stock layer. Both limits can be scheduled without recompiling.
    """
    mean, var = _statistics(x, layer)
    if not layer.training:
        return _normalise(x, layer, mean, var)
    std, running_std = torch.sqrt(var + layer.eps), torch.sqrt(layer.running_var + layer.eps)
    r = (std / running_std).detach().clamp(1 / r_max, r_max)
    d = ((mean - layer.running_mean) / running_std).detach().clamp(-d_max, d_max)
    return (x - mean) * (layer.weight * r / std) + (layer.weight * d + layer.bias)


@batch_norm(chunk_size=32)
def ghost_norm(x: Tensor, layer: Any) -> Any:
    """Ghost BatchNorm: the stock maths on each `chunk_size` samples apart."""
    return stock_batch_norm(x, layer)


@batch_norm(params={"v": Param(init=1.0)})
def evonorm_b0(x: Tensor, layer: Any) -> Any:
    """EvoNorm-B0, which stands for a norm and its activation together."""
    _, var = _statistics(x, layer)
    sample_std = torch.sqrt(x.var(dim=1, correction=0, keepdim=True) + layer.eps)
    divisor = torch.maximum(torch.sqrt(var + layer.eps), layer.v * x + sample_std)
    return x / divisor * layer.weight + layer.bias


@group_norm(params={"v": Param(init=1.0)})
def evonorm_s0(x: Tensor, layer: Any) -> Any:
    """EvoNorm-S0, which stands for a norm and its activation together; no sample depends on another."""
    _, var = _statistics(x, layer)
    return x * torch.sigmoid(layer.v * x) * (layer.weight * torch.rsqrt(var + layer.eps)) + layer.bias


@batch_norm(params={"alpha": Param(init=0.0)})
def dice(x: Tensor, layer: Any) -> Any:
    """Dice: a PReLU whose switch is the sigmoid of the normalised input."""
    p = torch.sigmoid(stock_batch_norm(x, layer))
    return x * (p + (1 - p) * layer.alpha)


@batch_norm(inputs={"gain": 1.0, "shift": 0.0})
def modulated_norm(x: Tensor, layer: Any) -> Any:
    """The stock maths times `gain` plus `shift`, as in FiLM, AdaIN, AdaLN and SPADE."""
    return stock_batch_norm(x, layer) * layer.gain + layer.shift


@batch_norm
def frozen_norm(x: Tensor, layer: Any) -> Any:
    """Use the running statistics in training too, and never update them."""
    return _normalise(x, layer, layer.running_mean, layer.running_var)


@batch_norm
def mean_only_norm(x: Tensor, layer: Any) -> Any:
    """Subtract the mean and divide by nothing."""
    if layer.training:
        mean = x.mean()
        layer.track(running_mean=mean)
    else:
        mean = layer.running_mean
    return (x - mean) * layer.weight + layer.bias


@batch_norm
def range_norm(x: Tensor, layer: Any, *, scale: float = 0.5402) -> Any:
    """Range BatchNorm: estimate the standard deviation of n values as scale · (max − min) / sqrt(2 ln n)."""
    if layer.training:
        mean = x.mean()
        spread = scale * (x.amax() - x.amin()) * torch.rsqrt(2 * torch.full_like(mean, x.numel()).log())
        layer.track(running_mean=mean, running_var=spread**2)
    else:
        mean, spread = layer.running_mean, layer.running_var.sqrt()
    return (x - mean) * (layer.weight / (spread + layer.eps)) + layer.bias


@batch_norm(params={"tau": Param(init=0.0)})
def filter_response_norm(x: Tensor, layer: Any) -> Any:
    """Filter response normalisation with its learned threshold; no sample depends on another."""
    gain = layer.weight * torch.rsqrt((x * x).mean(dim=1, keepdim=True) + layer.eps)
    return torch.maximum(x * gain + layer.bias, layer.tau)


@layer_norm(params={"alpha": Param(init=0.5, shared=True)})
def dynamic_tanh(x: Tensor, layer: Any) -> Any:
    """No statistics at all: a tanh whose one slope is learned (Zhu et al., 2025)."""
    return torch.tanh(layer.alpha * x) * layer.weight + layer.bias


@batch_norm(inputs={"mask": 1.0})
def masked_norm(x: Tensor, layer: Any) -> Any:
    """The stock maths over the positions where `mask` is not zero; the others come out as zero."""
    valid = layer.mask != 0
    x = torch.where(valid, x, 0.0)  # not a product, since padding may hold NaN
    if layer.training:
        count = valid.to(x.dtype).sum().clamp(min=1)
        mean = x.sum() / count
        var = torch.where(valid, (x - mean) ** 2, 0.0).sum() / count
        layer.track(running_mean=mean, running_var=_unbiased(var, count))
    else:
        mean, var = layer.running_mean, layer.running_var
    return torch.where(valid, _normalise(x, layer, mean, var), 0.0)


@batch_norm
def norm_act(x: Tensor, layer: Any, *, activation: str = "relu") -> Any:
    """The stock norm and an activation in one kernel."""
    if activation not in _ACTIVATIONS:
        raise FormulaError(
            f"norm_act has no activation {activation!r}; it has {', '.join(_ACTIVATIONS)}."
            f"{suggest(activation.lower(), _ACTIVATIONS)}"
        )
    return _ACTIVATIONS[activation](stock_batch_norm(x, layer))
