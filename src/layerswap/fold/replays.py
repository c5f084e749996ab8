"""A warm fold, straight from the layer's tensors to its plan.

At batch 1 the Python of a layer takes longer than its kernel. Where all that code is torch's or ours, its
outcome is known for as long as the layer's attributes stay as they are.
"""

from __future__ import annotations

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from layerswap.backends.plan import CallPlan
from layerswap.fold.formulas import OPERAND
from layerswap.layers.reach import users_class
from layerswap.programs.call import Tensors
from layerswap.runtime import Binding
from layerswap.runtime.dispatch import warm_plan

_TABLES = ("_parameters", "_buffers")


class Replay:
    """It keeps no layer and no tensor. `layers` are the folded one, and the norm that joins it, if any."""

    def __init__(
        self,
        layers: list[Any],
        binding: Binding,
        plan: CallPlan,
        tensors: Tensors,
        numbers: tuple[float, ...],
    ) -> None:
        self.binding, self.plan, self.device = binding, plan, tensors["x"].device.type
        self.numbers = (*numbers, *binding.options.floats.values())
        self.reads = [_Reads(layer) for layer in layers]
        self.modes = torch.is_grad_enabled(), torch.get_autocast_dtype(self.device)
        given = [tensors["x"], tensors.get(OPERAND)]
        given += [
            tensor for reads, layer in zip(self.reads, layers, strict=True) for tensor in reads(layer) or ()
        ]
        places = {id(tensor): at for at, tensor in enumerate(given)}
        # An operand may be a copy, and a tensor in two places would not say which of them an operand is.
        self.is_sound = all(sum(one is tensor for one in given) == 1 for tensor in tensors.values())
        self.operands = [places.get(id(tensor), 0) for tensor in tensors.values()]

    def __call__(self, layer: nn.Module, x: Tensor, other: Any) -> Tensor | None:
        """`other` is the operand of a binary step, or the norm. None if anything has changed."""
        first = self.reads[0](layer)
        second = self.reads[1](other) if len(self.reads) > 1 else ()
        if first is None or second is None:
            return None
        operands = [*map([x, other, *first, *second].__getitem__, self.operands)]
        modes = torch.is_grad_enabled(), torch.get_autocast_dtype(self.device)
        if modes != self.modes or not self.plan.guard(*operands):
            return None
        y = self.plan.run(operands, self.numbers)[0]
        self.binding.count(self.plan.backend, self.plan.calls)
        return y


class _Reads:
    """What a layer's `forward` reads of it."""

    def __init__(self, layer: Any) -> None:
        own = vars(layer)
        names = [name for name, value in own.items() if name[0] != "_" and not isinstance(value, Tensor)]
        self.attributes = itemgetter(*names)
        # Setting any option makes a new `floats`.
        self.before, self.floats = (
            (type(layer), self.attributes(own)),
            layer._layerswap.binding.options.floats,
        )
        slots = [(table, name, tensor) for table in _TABLES for name, tensor in own[table].items()]
        self.present = [(table, name) for table, name, tensor in slots if tensor is not None]
        self.absent = [(table, name) for table, name, tensor in slots if tensor is None]

    def __call__(self, layer: nn.Module) -> list[Tensor] | None:
        """Its tensors, unless anything else has changed."""
        own = layer.__dict__
        try:
            if (type(layer), self.attributes(own)) != self.before:
                return None
            for table, name in self.absent:
                if own[table][name] is not None:
                    return None
            tensors = [own[table][name] for table, name in self.present]
        except (KeyError, RuntimeError, ValueError):  # a tensor has gone, or an attribute has become one
            return None
        return tensors if own["_layerswap"].binding.options.floats is self.floats else None


def replay_of(
    layers: list[Any], x: Tensor, binding: Binding, tensors: Tensors, *arguments: Any
) -> Replay | None:
    """Given the arguments of the `runtime.run` that `layers` have just made for `x`."""
    training, settings, numbers = arguments
    if tensors["x"] is not x or binding.formula.inputs.keys() - {OPERAND} or not all(map(_is_steady, layers)):
        return None
    plan = warm_plan(binding, tensors, training, settings)
    replay = plan and Replay(layers, binding, plan, tensors, numbers)
    return replay if replay and replay.is_sound else None


def _is_steady(layer: Any) -> bool:
    """A subclass may compute an attribute anew, a list may change unseen, and a process group may start."""
    may_sync = layer.training and (isinstance(layer, nn.SyncBatchNorm) or layer._layerswap.sync)
    has_list = any(isinstance(value, list) for value in vars(layer).values())
    return users_class(layer).__module__.startswith("torch.nn.modules.") and not (may_sync or has_list)
