"""A formula's maths without layerswap's kernels: in eager PyTorch, and under `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from layerswap import runtime
from layerswap.backends import eager
from layerswap.checks.samples import Sample
from layerswap.checks.steps import within
from layerswap.programs.call import Call, Tensors
from layerswap.programs.formulas import FormulaCall


def plain(sample: Sample, x: Tensor, compiled: bool) -> tuple[nn.Module, Callable[[], object]]:
    """A layer that holds the weights, and its training forward on `x`. A cell is compiled for one step."""
    layer = sample.swapped(x.device, "eager")
    forward = partial(layer, x)
    return layer, within(partial(runtime.intercepted, _Compiled()), forward) if compiled else forward


class _Compiled:
    """Serves one layer's calls from a compiled graph of what the eager back end does."""

    def __init__(self) -> None:
        self.graph: Callable[[Tensors], Tensors] | None = None

    def __call__(self, runner: runtime.Runner, call: FormulaCall) -> Tensors:
        call = runner.kind.pure(call)
        formula, tensors = call.program.formula, call.tensors
        if len(call.program.differentiable) == 1:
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
            self.graph = torch.compile(traced, dynamic=False)
        return self.graph(call.tensors)
