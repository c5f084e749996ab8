"""One forward on example inputs, to see what no trace can: shapes, and the path that the code takes."""

from __future__ import annotations

import copy
import random
from collections import defaultdict
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from layerswap import runtime
from layerswap.errors import LayerSwapError
from layerswap.find.calls import FunctionCall, Watch, named_tensors
from layerswap.inputs import as_call, preserved
from layerswap.layers.calls import tensors_in
from layerswap.loading import describe


@dataclass
class Visit:
    """One call of a module."""

    input: torch.Tensor | None  # its first tensor, on the meta device
    device: torch.device | None
    callers: list[tuple[str, int]]  # outermost first: each module's name, and which of its calls this was


@dataclass
class Trial:
    """By module name. The origins of the calls are names in the whole model."""

    visits: dict[str, list[Visit]] = field(default_factory=lambda: defaultdict(list))
    calls: dict[str, list[FunctionCall]] = field(default_factory=lambda: defaultdict(list))
    used: set[Hashable] = field(default_factory=set)  # the names of the tensors that took part


def run_trial(model: nn.Module, example_inputs: object) -> Trial:
    """Run in the model's own mode, or in eval mode if that fails: a detector in training wants targets."""
    args, kwargs = as_call(example_inputs)
    try:
        try:
            return _run(_stand_in(model), args, kwargs, evaluate=False)
        except Exception:
            if not model.training:
                raise
            return _run(_stand_in(model), args, kwargs, evaluate=True)
    except Exception as error:
        raise LayerSwapError(f"the model does not run on example_inputs: {describe(error)}") from error


def _stand_in(model: nn.Module) -> nn.Module:
    """A copy that shares the weights, so that the forward's side effects fall elsewhere."""
    buffers = set(model.buffers())
    memo: dict[int, Any] = {}
    for _, tensor in named_tensors(model):
        if nn.parameter.is_lazy(tensor):
            lazy: Any = type(tensor)  # these cannot be copied
            memo[id(tensor)] = lazy(tensor.requires_grad, tensor.device, tensor.dtype)
        elif tensor not in buffers:
            memo[id(tensor)] = tensor
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:  # it holds a lock or a process group; `preserved` must do
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise LayerSwapError("it would initialise the lazy modules; run one forward first") from error
        return model


def _run(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, evaluate: bool) -> Trial:
    watch = Watch(model)
    trial = Trial(used=watch.lineage.used)
    stack: list[tuple[str, int]] = []
    numbers = count()

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        x = next(iter(tensors_in([*args, *kwargs.values()])), None)
        outline = None if x is None else torch.empty(x.shape, dtype=x.dtype, device="meta")
        trial.visits[name].append(Visit(outline, None if x is None else x.device, list(stack)))
        stack.append((name, next(numbers)))
        watch.calls = trial.calls[name]

    def leave(*_: object) -> None:
        stack.pop()
        watch.calls = trial.calls[stack[-1][0]] if stack else []

    with ExitStack() as undo:
        undo.enter_context(preserved(model))
        undo.callback(random.setstate, random.getstate())
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
                undo.enter_context(module.register_forward_hook(leave))
        if evaluate:
            model.eval()
        args = tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in args)  # it may work in place
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), runtime.uncounted(), watch:
            model(*args, **kwargs)
    return trial
