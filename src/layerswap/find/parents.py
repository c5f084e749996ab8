"""Parents that take a layer's weights for themselves, as Mamba does with its convolution.

This is read from the code and not from a trace, since no trace covers every path.
"""

from __future__ import annotations

from torch import nn

from layerswap.find.calls import join
from layerswap.find.candidate import Candidate
from layerswap.find.inventory import Inventory
from layerswap.layers.calls import CALLABLE
from layerswap.layers.reach import method_reach, methods, reach_of, users_class
from layerswap.layers.site import CallSite

_ABOUT_A_TENSOR = {"dtype", "device", "shape", "size", "ndim", "dim", "requires_grad", "is_cuda"}
_FORWARDS = ("forward", "_conv_forward")
_BYPASS = "reads its weights but never calls it, nor the stock function; have it call the layer"

Path = tuple[str, ...]


def search(inventory: Inventory, host: Candidate) -> None:
    """Mark the layers whose weights `host` may hand to a stock function, and refuse those it goes around."""
    module, cls = host.module, users_class(host.module)
    if not module._modules:
        return
    forward = reach_of(module)
    has_layers = any(inventory.modules[child].kind for child in module.children())
    reaches = [forward, *(method_reach(cls, name) for name in (methods(cls) if has_layers else ()))]
    for reach in reaches:
        for path in reach.attributes if reach.kinds else ():
            for layer in _layers_at(inventory, module, path):
                if layer.kind in reach.kinds & CALLABLE.keys():
                    layer.hosts.add(module)

    # A local name may stand for any child, and a lambda or a partial may hold any child's weights.
    kinds = CALLABLE.keys() if "weight" in forward.names else forward.held_kinds & CALLABLE.keys()
    for layer in (inventory.modules[child] for child in module.children()):
        if layer.kind in kinds and not isinstance(layer.module, CallSite):
            layer.hosts.add(module)

    named = {path for reach in reaches for path in reach.attributes}
    for path in filter(None, map(_holder_of_weight, forward.attributes)):
        uses = [path[:depth] for depth in range(1, len(path) + 1)] + [(*path, name) for name in _FORWARDS]
        for layer in _layers_at(inventory, module, path):
            if not (named.intersection(uses) or layer.hosts or layer.aliases or inventory.was_visited(layer)):
                layer.refusal = f"{host.label} {_BYPASS}, or give example_inputs if it does"
            elif layer.kind in CALLABLE:  # it may get to a stock function in a way that cannot be read
                layer.hosts.add(module)


def _holder_of_weight(path: Path) -> Path:
    """`("conv",)` for `self.conv.weight`; empty if no weight's values are read."""
    for depth, name in enumerate(path):
        if name.startswith(("weight", "running_")):
            return () if _ABOUT_A_TENSOR.intersection(path[depth + 1 : depth + 2]) else path[:depth]
    return ()


def _layers_at(inventory: Inventory, parent: nn.Module, path: Path) -> list[Candidate]:
    """The layer that an attribute path passes through, or those in the list at which it ends."""
    module, inside = parent, [parent]
    for name in path:
        if (child := module._modules.get(name)) is None:
            inside = [module]
            break
        module = child
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        inside = list(module.modules()) if is_list else [module]
    return [inventory.modules[one] for one in inside if one is not parent and inventory.modules[one].kind]


def refuse_if_bypassed(inventory: Inventory, found: Candidate) -> None:
    """Refuse a layer whose weights took part in the trial while it was never called."""
    trial = inventory.trial
    if trial is None or not found.kind or found.hosts or found.refusal or isinstance(found.module, CallSite):
        return
    used = any(join(found.name, name) in trial.used for name in found.module._parameters)
    if used and not inventory.was_visited(found):
        parent, _, name = found.name.rpartition(".")
        reach = reach_of(inventory.model.get_submodule(parent))
        # `layer.forward(x)` runs the formula, but passes the hooks by which the trial sees a call.
        if not any(method in reach.names or (name, method) in reach.attributes for method in _FORWARDS):
            found.refusal = f"the model {_BYPASS}"
