"""Back to stock: the layers, or a checkpoint that was saved from them."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import fx, nn

from layerswap import layers
from layerswap.errors import LayerSwapError
from layerswap.layers.checkpoints import mark
from layerswap.layers.classes import remove_mixin
from layerswap.layers.conversion import check_revert
from layerswap.layers.extras import Exchange, remove_extras
from layerswap.layers.intercept import Intercepting
from layerswap.layers.site import FUNCTIONS, CallSite
from layerswap.rules.screenful import screenful
from layerswap.swap import factories, graph_folds, inheriting, module_folds, nodes, optimizers, records, ties
from layerswap.swap.tables import require_model
from layerswap.swap.transaction import transaction

Model = TypeVar("Model", bound=nn.Module)
_SITE_STATE = ("_layerswap", "kind", "attributes", "anchors", "function")


def restore(model: Model, *, optimizer: torch.optim.Optimizer | None = None) -> Model:
    """Make every layer stock again, in place, and return `model`.

    Trained stock weights are kept and added tensors are removed, from `optimizer` too. An error or Ctrl-C
    leaves the model as it was.
    """
    require_model(model, "restore")
    optimizers.require(optimizer)
    for module in model.modules():
        if layers.settings_of(module) and not isinstance(module, CallSite):
            check_revert(module)
        stands_alone = isinstance(module, CallSite) or graph_folds.is_folded(module)
        if stands_alone and not _is_reachable(model, module):
            raise LayerSwapError("part of this swap lies in the module around it; restore the whole model")

    before = optimizers.parameter_names(model)
    with transaction([model, *factories.originals(model)], optimizer):
        exchanged = _chained(ties.keep(model, _make_stock(model)))
        optimizers.warn_of_others(optimizer, model, before, exchanged, "restore")
        optimizers.exchange(optimizer, model, before, exchanged)
    return model


def _make_stock(model: nn.Module) -> list[Exchange]:
    exchanged: list[Exchange] = []
    while any(map(factories.replaced, list(model.modules())[1:])):  # an original may hold replacements too
        # Weights can be handed back only between layers with the same gates.
        exchanged += ties.keep(model, _revert_gates(model))
        for original in factories.originals(model):
            _revert_gates(original)
        exchanged += _put_originals_back(model)
    for name, module in list(model.named_modules()):
        graph_folds.unfold(model, module)
        records.forget(module)
        records.forget_below(module)
        if isinstance(module, CallSite):
            exchanged += _close_site(model, name, module)
        else:
            remove_mixin(module, Intercepting)
            exchanged += layers.revert(module)
    module_folds.release_hosts(model)
    for module in model.modules():
        if isinstance(module, fx.GraphModule):
            module.recompile()
    return exchanged


def _revert_gates(model: nn.Module) -> list[Exchange]:
    return [pair for layer in model.modules() if inheriting.regated(layer) for pair in layers.revert(layer)]


def _chained(exchanged: list[Exchange]) -> list[Exchange]:
    """A parameter that came and went again is left out."""
    found: list[Exchange] = []
    for old, new in exchanged:
        at = next((at for at, pair in enumerate(found) if old is not None and pair[1] is old), None)
        found.append((old if at is None else found.pop(at)[0], new))
    return found


def _is_reachable(model: nn.Module, layer: nn.Module) -> bool:
    if isinstance(layer, CallSite) and layer.function is None:
        return layer is not model
    return any(nodes.callers(model, layer))


def _put_originals_back(model: nn.Module) -> list[Exchange]:
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if name and factories.replaced(module):
            names[module].append(name)
    exchanged = []
    for module, places in reversed(names.items()):  # the innermost first
        exchanged += factories.uninstall(model, places, module)
    return exchanged


def _close_site(model: nn.Module, name: str, site: CallSite) -> list[Exchange]:
    exchanged = remove_extras(site, site._own_extras())
    mark(site, None)
    if site.function is not None:
        for _, node in list(nodes.callers(model, site)):
            nodes.retarget(node, "call_function", FUNCTIONS[site.function])
    for key in _SITE_STATE:
        del vars(site)[key]
    site.__class__ = nn.Module  # type: ignore[assignment]
    if not (
        site._parameters or site._buffers or site._modules or any(map(torch.is_tensor, vars(site).values()))
    ):
        parent, _, child = name.rpartition(".")
        delattr(model.get_submodule(parent), child)
    return exchanged


def load_stock_state(model: nn.Module, state_dict: Mapping[str, Any]) -> Any:
    """Load a checkpoint from before the swap. Tensors and gates that it lacks keep their present values.

    Any other missing or unexpected key, or a wrong shape, is an error that leaves the model as it was.
    """
    require_model(model, "load_stock_state")
    if not isinstance(state_dict, Mapping):
        raise LayerSwapError(f"ls.load_stock_state takes a state dict, not a {type(state_dict).__name__}")
    state: Any = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
    factories.adapt_stock_state(model, "", state)
    for name, module in model.named_modules(remove_duplicate=False):
        layers.adapt_stock_state(module, f"{name}." if name else "", state)
    before = copy.deepcopy(model.state_dict())
    try:
        return model.load_state_dict(state)
    except RuntimeError as error:  # by now it has loaded whatever did fit
        model.load_state_dict(before)
        problems = "\n".join(screenful(str(error).splitlines()))
        raise LayerSwapError(f"the checkpoint does not fit the stock model. {problems}") from None
