"""`ls.ssm` and `ls.delta_rule`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import overload

from layerswap.formula import Formula, Maths, Param, define


@overload
def ssm(fn: Maths, /) -> Formula: ...
@overload
def ssm(*, params: Mapping[str, Param] | None = None) -> Callable[[Maths], Formula]: ...
def ssm(
    fn: Maths | None = None, /, *, params: Mapping[str, Param] | None = None
) -> Formula | Callable[[Maths], Formula]:
    """Define the recurrence of Mamba or Mamba-2: `fn(u, h, layer)` takes one channel through one step.

    `u` and `layer.dt` are numbers. The state `h`, `layer.A`, `layer.B` and `layer.C` are `[N]`. It returns
    the output and the new state:

        @ls.ssm
        def bounded(u, h, layer):
            h = torch.tanh(torch.exp(layer.dt * layer.A) * h + layer.dt * u * layer.B)
            return (h * layer.C).sum(), h
    """
    return define("ssm", fn, {"params": params})  # type: ignore[no-any-return]


@overload
def delta_rule(fn: Maths, /) -> Formula: ...
@overload
def delta_rule(*, params: Mapping[str, Param] | None = None) -> Callable[[Maths], Formula]: ...
def delta_rule(
    fn: Maths | None = None, /, *, params: Mapping[str, Param] | None = None
) -> Formula | Callable[[Maths], Formula]:
    """Define the recurrence of gated DeltaNet: `fn(v, S, layer)` takes one head through one step.

    `v` is `[V]`, the state `S` is `[K, V]`, and `layer.q` and `layer.k` are `[K]`. `layer.beta` is a number,
    and `layer.decay` a number or `[K, 1]`. It returns the output and the new state:

        @ls.delta_rule
        def linear_attention(v, S, layer):
            S = layer.decay * S + torch.outer(layer.k, layer.beta * v)
            return layer.q @ S, S
    """
    return define("delta_rule", fn, {"params": params})  # type: ignore[no-any-return]
