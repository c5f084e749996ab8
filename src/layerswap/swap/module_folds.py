"""Planning and making the folds of a model that is not a graph."""

from __future__ import annotations

from typing import Any

from torch import nn

from layerswap import layers
from layerswap.fold.folds import Fold, Steps
from layerswap.fold.hosts import Host
from layerswap.fold.planning import Finding, find_folds
from layerswap.layers.classes import remove_mixin
from layerswap.layers.site import CallSite
from layerswap.swap.decisions import Decision


def prepare(model: nn.Module, decisions: list[Decision], replaced: set[nn.Module]) -> None:
    """Give a `Fold` and a line for the plan to each of `decisions`."""
    bindings = [(_key(model, one), one.settings.binding) for one in decisions if one.settings]
    fused = {key: binding for key, binding in bindings if binding.reason is None}
    found = find_folds(model, fused, replaced) if fused else {}
    for decision, (key, binding) in zip(decisions, bindings, strict=True):
        finding = found.get(key) or Finding(obstacle="the formula runs eagerly")
        seen = {
            mode: sorted(runs, key=lambda steps: (len(steps), repr(steps)))
            for mode, runs in finding.steps.items()
        }
        routes = {mode: runs.pop() for mode, runs in seen.items()}
        Fold(routes, [steps for runs in seen.values() for steps in runs], finding.norm).attach(binding)
        decision.hosts = finding.hosts
        training, evaluating = (_said(routes.get(mode), finding.obstacle) for mode in (True, False))
        line = training if training == evaluating else f"in training, {training}; in eval mode, {evaluating}"
        decision.reason = "; ".join(filter(None, (decision.reason, line)))


def _key(model: nn.Module, decision: Decision) -> Any:
    found = decision.found
    if found.site:
        return found.site.host, (found.site.call.origins or [""])[0]
    if isinstance(found.module, CallSite):
        return model.get_submodule(found.name.rpartition(".")[0]), (found.module.anchors or [""])[0]
    return found.module


def _said(steps: Steps | None, obstacle: str) -> str:
    if not steps:
        return f"not folded: {obstacle or 'no activation or sum comes next as the only reader of its result'}"
    names = ["norm" if step.is_norm else step.name for step in steps]
    return f"with the {' and '.join(names)} that follow{'s' * (len(names) == 1)}"


def release_hosts(model: nn.Module) -> None:
    """Give its own class back to each module that no longer holds a folded layer.

    So too if it has become a state-space layer, whose methods are other copies: a fold would go around them.
    """
    for host in [module for module in model.modules() if isinstance(module, Host)]:
        folds = [settings.binding.fold for settings in map(layers.settings_of, host.modules()) if settings]
        own = layers.settings_of(host)
        if not any(fold and fold.routes for fold in folds) or (own and own.kind.keeps_forward):
            remove_mixin(host, Host)
