"""Keeping an optimizer in step with the parameters that a swap adds, resizes or removes."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch import nn

from layerswap.errors import LayerSwapError, warn
from layerswap.layers.extras import Exchange
from layerswap.text import first_few, printable


def require(optimizer: object) -> None:
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise LayerSwapError(f"optimizer= takes one torch.optim.Optimizer, not a {type(optimizer).__name__}")


def parameter_names(model: nn.Module) -> dict[nn.Parameter, str]:
    return {parameter: name for name, parameter in model.named_parameters()}


def warn_of_others(
    optimizer: Any, model: nn.Module, before: dict[nn.Parameter, str], exchanged: list[Exchange], call: str
) -> None:
    """Warn if an optimizer that was not passed trained this model, and will now miss some of it."""
    names = parameter_names(model)
    passed = _trained_by(optimizer) if optimizer is not None else set()
    # For each new parameter that `optimizer` does not get, the old ones that it should be trained with.
    orphans = {
        new: {old} if old is not None else _neighbours(names[new], before)
        for old, new in exchanged
        if new in names and new.requires_grad and (optimizer is None if old is None else old not in passed)
    }
    if not (orphans and _missed(orphans)):
        return
    gc.collect()  # an optimizer that the user has let go of may linger in a cycle
    if missed := [(names[parameter], kind) for parameter, kind in _missed(orphans).items()]:
        some = first_few(name for name, _ in missed)
        message = (
            f"{some}: new or resized, so the {missed[0][1]} optimizer that was built earlier will not "
            f"train them. Pass it to {call} as optimizer=, or build it afterwards."
        )
        warn(printable(message))


def _neighbours(name: str, before: dict[nn.Parameter, str]) -> set[nn.Parameter]:
    """The former parameters of the nearest module around `name` that had any."""
    while name := name.rpartition(".")[0]:
        if found := {p for p, former in before.items() if former.startswith(f"{name}.")}:
            return found
    return set(before)


def _missed(orphans: dict[nn.Parameter, set[nn.Parameter]]) -> dict[nn.Parameter, str]:
    """Those whose neighbours a live optimizer trains, with its class. No parameter knows its optimizer."""
    classes = _subclasses(torch.optim.Optimizer)
    live = [(type(o).__name__, _trained_by(o)) for o in gc.get_objects() if type(o) in classes]
    held = set().union(*(trained for _, trained in live))  # `restore` brings back parameters that they have
    return {
        new: kind
        for new, olds in orphans.items()
        for kind, trained in live
        if olds & trained and new not in held
    }


def _subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


def _trained_by(optimizer: Any) -> set[nn.Parameter]:
    return {parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}


def exchange(
    optimizer: Any, model: nn.Module, before: dict[nn.Parameter, str], exchanged: list[Exchange]
) -> None:
    """New parameters start with fresh state, in the group of their layer's other or former parameters."""
    if optimizer is None or not exchanged:
        return
    names = parameter_names(model)
    gone = {old: new for old, new in exchanged if old is not None and old not in names}
    for old in gone:
        optimizer.state.pop(old, None)
    groups = {p: at for at, group in enumerate(optimizer.param_groups) for p in group["params"]}
    members: list[dict[Any, str]] = []  # for each group, its parameters and their names
    for group in optimizer.param_groups:
        labels = group.get("param_names", [""] * len(group["params"]))
        pairs = zip((gone.get(old, old) for old in group["params"]), labels, strict=True)
        members.append({parameter: label for parameter, label in pairs if parameter is not None})

    added = {new for old, new in exchanged if old is None}
    order = {parameter: index for index, parameter in enumerate(names)}
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        home = next((group for p in own for group in members if p in group), None)
        for parameter in own:
            if parameter in added and not any(parameter in group for group in members):
                name = names[parameter]
                _insert(home or members[_former_group(name, before, groups)], parameter, name, order)
    for group, parameters in zip(optimizer.param_groups, members, strict=True):
        group["params"][:] = parameters
        if "param_names" in group:
            group["param_names"][:] = parameters.values()


def _former_group(name: str, before: dict[nn.Parameter, str], groups: dict[nn.Parameter, int]) -> int:
    """That of the parameter that had this name, or else the first that trained a neighbour."""
    near = _neighbours(name, before) & groups.keys()
    return min((groups[p] for p in [p for p in near if before[p] == name] or near), default=0)


def _insert(group: dict[Any, str], parameter: nn.Parameter, name: str, order: dict[Any, int]) -> None:
    """In the model's order: saved optimizer state goes by position, and must fit one built after the swap."""
    first = next((i for i, p in enumerate(group) if order.get(p, -1) > order[parameter]), len(group))
    tail = {p: group.pop(p) for p in list(group)[first:]}
    group |= {parameter: name, **tail}
