"""A step's random operations in terms of uniform and normal noise, drawn for the whole sequence at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerswap.torch_private.tracing import TorchDispatchMode
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling.batch import batch_multiple

aten = torch.ops.aten
Draw = Callable[[str, Any], Tensor]  # from "rand" or "randn", and a shape


class Noise(NamedTuple):
    """One draw of a step."""

    function: str  # "rand" or "randn"
    shape: tuple[int, ...]  # for one sample
    batch_dim: int  # where the step wants the batch axis, which may hold several rows of each sample

    def placed(self, drawn: Tensor, shape: Sequence[Any]) -> Tensor:
        return drawn.movedim(0, self.batch_dim).reshape(shape)


def noise_for(function: str, shape: Sequence[Any]) -> Noise:
    rows = [*map(batch_multiple, shape)]
    if sum(map(bool, rows)) != 1:
        raise Unsupported("it draws noise that the samples share; draw it outside the step")
    dim = rows.index(max(rows))
    sizes = (*shape[:dim], *[rows[dim]] * (rows[dim] > 1), *shape[dim + 1 :])
    return Noise(function, tuple(map(int, sizes)), dim)


def _exponential(draw: Draw, shape: Any) -> Tensor:
    uniform = draw("rand", shape)
    return -uniform.clamp(min=2.0**-25).log()  # `rand` may give 0, but never 1


def _multinomial(draw: Draw, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    if count != 1:
        raise Unsupported("it draws several classes at once; draw one at a time")
    # Of clocks that ring at these rates, each is the first with just its share of the weight.
    return (weights / _exponential(draw, weights.shape)).argmax(-1, keepdim=True)


def _dropout(draw: Draw, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = draw("rand", x.shape) < 1 - p  # as where torch draws it with bernoulli_
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _factory(name: str) -> Callable[..., Tensor]:
    def make(draw: Draw, like: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        noise = draw(name, like.shape if isinstance(like, Tensor) else like)
        return noise.to(dtype or getattr(like, "dtype", noise.dtype), copy=True)

    return make


def _normal(draw: Draw, mean: Any, std: Any = 1.0) -> Tensor:
    return draw("randn", torch.broadcast_shapes(*(getattr(t, "shape", ()) for t in (mean, std)))) * std + mean  # type: ignore[no-any-return]


_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.rand.default, aten.rand_like.default), _factory("rand")),
    **dict.fromkeys((aten.randn.default, aten.randn_like.default), _factory("randn")),
    **dict.fromkeys((aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor), _normal),
    **dict.fromkeys(
        (aten.bernoulli_.float, aten.bernoulli_.Tensor),
        lambda draw, x, p=0.5: x.copy_(draw("rand", x.shape) < p),
    ),
    aten.bernoulli.default: lambda draw, p: (draw("rand", p.shape) < p).to(p.dtype),
    aten.bernoulli.p: lambda draw, x, p: (draw("rand", x.shape) < p).to(x.dtype),
    aten.native_dropout.default: _dropout,
    aten.exponential_.default: lambda draw, x, lambd=1.0: x.copy_(_exponential(draw, x.shape) / lambd),
    aten.multinomial.default: _multinomial,
    aten.uniform_.default: lambda draw, x, low=0.0, high=1.0: x.copy_(
        draw("rand", x.shape) * (high - low) + low
    ),
    aten.normal_.default: lambda draw, x, mean=0.0, std=1.0: x.copy_(draw("randn", x.shape) * std + mean),
}


class Drawing(TorchDispatchMode):
    def __init__(self, draw: Draw) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draw = draw

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if kwargs.pop("generator", None) is not None:
            raise Unsupported("it draws from a generator of its own; draw the noise beforehand, as one of xs")
        if "attention" in func.__name__:  # which counts as random, for its dropout
            raise Unsupported("the kernels have no fused attention; write it with @ and softmax")
        if func not in _RULES:
            raise Unsupported(
                f"the kernels cannot draw {func.__name__}; draw the noise beforehand, as one of xs"
            )
        return _RULES[func](self.draw, *args, **kwargs)
