"""Keeping an optimizer in step with the parameters that a swap adds, resizes or removes."""

from __future__ import annotations

from typing import Any

from torch import nn

from layerswap.errors import LayerSwapError
from layerswap.layers.extras import Exchange


def require(optimizer: object) -> None:
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise LayerSwapError(f"optimizer= takes one torch.optim.Optimizer, not a {type(optimizer).__name__}")


def exchange(optimizer: Any, model: nn.Module, exchanged: list[Exchange]) -> None:
    """New parameters start with fresh state, in the group of their layer's other parameters."""
    if optimizer is None or not exchanged:
        return
    names = {parameter: name for name, parameter in model.named_parameters()}
    gone = {old: new for old, new in exchanged if old is not None and old not in names}
    for old in gone:
        optimizer.state.pop(old, None)
    members: list[dict[Any, str]] = []  # for each group, its parameters and their names
    for group in optimizer.param_groups:
        labels = group.get("param_names", [""] * len(group["params"]))
        pairs = zip((gone.get(old, old) for old in group["params"]), labels, strict=True)
        members.append({parameter: label for parameter, label in pairs if parameter is not None})

    added = {new for old, new in exchanged if old is None}
    order = {parameter: index for index, parameter in enumerate(names)}
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        home = next((group for p in own for group in members if p in group), members[0])
        for parameter in own:
            if parameter in added and not any(parameter in group for group in members):
                _insert(home, parameter, names[parameter], order)
    for group, parameters in zip(optimizer.param_groups, members, strict=True):
        group["params"][:] = parameters
        if "param_names" in group:
            group["param_names"][:] = parameters.values()


def _insert(group: dict[Any, str], parameter: nn.Parameter, name: str, order: dict[Any, int]) -> None:
    """In the model's order: saved optimizer state goes by position, and must fit one built after the swap."""
    first = next((i for i, p in enumerate(group) if order.get(p, -1) > order[parameter]), len(group))
    tail = {p: group.pop(p) for p in list(group)[first:]}
    group |= {parameter: name, **tail}
