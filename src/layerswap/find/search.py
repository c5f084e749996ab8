"""The pass over a model, one module at a time."""

from __future__ import annotations

import gc
from functools import partial
from types import CellType, FunctionType, MethodType

import torch
from torch import fx, nn

from layerswap.find import forwards, graphs, lookalikes, parents
from layerswap.find.candidate import Candidate
from layerswap.find.inventory import Inventory
from layerswap.find.strays import Strays
from layerswap.find.trial import Trial
from layerswap.layers import is_plain_forward
from layerswap.layers.kind import LayerKind
from layerswap.layers.site import CallSite


def find(model: nn.Module, trial: Trial | None = None) -> list[Candidate]:
    """Every module of `model` and every functional call site, in the model's order. Changes nothing."""
    inventory = Inventory(model, trial)
    for module, host in inventory.modules.items():
        if isinstance(module, fx.GraphModule):
            graphs.search(inventory, host)
        elif host.refusal and lookalikes.is_quantised(module):
            for inner in module.modules():  # a fused layer's maths counts on its parts being stock
                inventory.modules[inner].refusal = host.refusal
        elif not (host.refusal or isinstance(module, torch.jit.ScriptModule | CallSite)):
            parents.search(inventory, host)
            forwards.search(inventory, host)

    found, strays = [], Strays(inventory)
    for module, host in inventory.modules.items():
        parents.refuse_if_bypassed(inventory, host)
        calls = inventory.calls[module]
        explained = calls or any(isinstance(child, CallSite) for child in module.children())
        doubt = None if host.kind else lookalikes.resembles_a_layer(module)
        if doubt and (LayerKind.named(doubt[0]).keeps_forward or not explained):
            host.kind, host.doubt = doubt
        found += calls if host.claimed else [host, *calls]
        found += strays.held_by(host)
    _refuse_stale_forwards(inventory, found)
    return found


def _refuse_stale_forwards(inventory: Inventory, found: list[Candidate]) -> None:
    """A `forward` that was bound before the swap would still be that of the old class."""
    kept = {
        owner
        for module in inventory.modules
        for name, value in vars(module).items()
        if not (name == "forward" and is_plain_forward(module, value))  # the swap drops it
        for owner in _owners_of_forwards(value)
    }
    for one in found:
        if not one.kind or one.refusal or one.doubt:
            continue
        for module in (one.site.host,) if one.site else (one.module, *one.hosts):
            if "forward" in vars(module) and not is_plain_forward(module, module.forward):
                cause = "was replaced on the instance"
            elif module in kept:
                cause = "is kept in an attribute"
            else:
                continue
            one.refusal = f"the forward of {type(module).__name__} {cause}; swap before that is done"


def _owners_of_forwards(value: object, depth: int = 5) -> list[object]:
    """The modules whose bound `forward` is `value`, or lies within its containers, partials and closures."""
    if isinstance(value, MethodType):
        return (
            [value.__self__] if value.__name__ == "forward" and isinstance(value.__self__, nn.Module) else []
        )
    if isinstance(value, FunctionType):
        value = value.__closure__
    if not (depth and isinstance(value, partial | CellType | list | tuple | dict)):
        return []
    return [owner for inner in gc.get_referents(value) for owner in _owners_of_forwards(inner, depth - 1)]
