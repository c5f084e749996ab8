"""A formula's maths without layerswap's kernels: in eager PyTorch, and under `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.instancenorm import _InstanceNorm

from layerswap import runtime
from layerswap.backends import eager
from layerswap.checks.samples import Sample
from layerswap.checks.steps import within
from layerswap.runtime.call import Call, Tensors

Forward = Callable[[], object]
Transform = Callable[[Callable[..., Any]], Callable[..., Any]]


def plain(sample: Sample, x: Tensor, compiled: bool) -> tuple[nn.Module, Forward]:
    """A layer that holds the weights, and its training forward on `x`. A cell is compiled for one step."""
    layer = sample.swapped(x.device, "eager")
    transform: Transform = partial(torch.compile, dynamic=False) if compiled else lambda fn: fn
    if written := BY_HAND.get(sample.formula.name):
        return layer, partial(whole_layer(transform(written), layer), x)
    if compiled:
        return layer, within(partial(runtime.intercepted, _Compiled(transform)), partial(layer, x))
    return layer, partial(layer, x)


# The eager back end maps a formula over channels and taps. Nobody would write a whole layer that way, so the
# formulas that have speed targets are measured against the code that a user would write instead.
def l1_norm(layer: Any, x: Tensor) -> Tensor:
    rows, shape = x, (-1, *[1] * (x.ndim - 2))
    dims = (0, *range(2, x.ndim))[isinstance(layer, _InstanceNorm) :]
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        dims, shape = (-1,), (-1,)
    elif isinstance(layer, nn.GroupNorm):
        rows, dims = x.unflatten(1, (layer.num_groups, -1)), tuple(range(2, x.ndim + 1))
        shape = (layer.num_groups, *shape)
    centred = rows - rows.mean(dims, keepdim=True)
    spread = 1.2533 * centred.abs().mean(dims, keepdim=True) + layer.eps
    y = centred * (layer.weight.view(shape) / spread)
    return (y + layer.bias.view(shape) if hasattr(layer, "bias") else y).reshape(x.shape)  # type: ignore[no-any-return]


def funnel(layer: Any, x: Tensor) -> Tensor:
    y = torch.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding, groups=layer.groups)
    return torch.maximum(x[..., :: layer.stride[0], :: layer.stride[1]], y)


def choice_lstm(layer: Any, from_input: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o, k = torch.addmm(from_input, h, layer.weight_hh_l0.T).chunk(5, 1)
    q = torch.round(k.sigmoid())
    c = f.sigmoid() * c + i.sigmoid() * (q * g.tanh() + (1 - q) * g.relu())
    return o.sigmoid() * c.tanh(), c


BY_HAND: dict[str, Callable[..., Any]] = {"l1_norm": l1_norm, "funnel": funnel, "choice_lstm": choice_lstm}


def whole_layer(maths: Callable[..., Any], layer: Any) -> Callable[[Tensor], Tensor]:
    """`maths` with the weights of `layer`. A cell runs in a loop, after the input's product."""

    def loop(x: Tensor) -> Tensor:
        h, c = (x.new_zeros(x.shape[1], layer.hidden_size).requires_grad_() for _ in "hc")
        ys = []
        for from_input in nn.functional.linear(x, layer.weight_ih_l0, layer.bias_ih_l0 + layer.bias_hh_l0):
            h, c = maths(layer, from_input, h, c)
            ys.append(h)
        return torch.stack(ys)

    return loop if isinstance(layer, nn.LSTM) else partial(maths, layer)


class _Compiled:
    """Serves one layer's calls from a compiled graph of what the eager back end does."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform
        self.graph: Callable[[Tensors], Tensors] | None = None

    def __call__(self, binding: runtime.Binding, call: Call) -> Tensors:
        call = binding.kind.pure(call)
        formula, tensors = call.program.formula, call.tensors
        if not binding.kind.states(formula):
            return self._run(call)
        per_step = [name for name, noise in formula.noise.items() if noise.per == "step"]
        rows = {
            n: tensors[n].split(len(tensors["h"])) for n in ("x", *per_step, *formula.inputs) if n in tensors
        }
        # Like the later states, the first needs a gradient, or it would have a graph of its own.
        state = {name: tensors[name].detach().requires_grad_() for name in call.program.outputs[1:]}
        ys = []
        for step in zip(*rows.values(), strict=True):
            state = self._run(call.with_tensors(state | dict(zip(rows, step, strict=True))))
            ys.append(state.pop("y"))
        return {"y": torch.cat(ys), **state}

    def _run(self, call: Call) -> Tensors:
        if self.graph is None:
            traced = make_fx(lambda tensors: eager.run(call.with_tensors(tensors)))(call.tensors)
            self.graph = self.transform(traced)
        return self.graph(call.tensors)
