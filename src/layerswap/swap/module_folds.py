"""Planning and making the folds of a model that is not a graph."""

from __future__ import annotations

from typing import Any

from torch import nn

from layerswap import layers
from layerswap.fold.chains import Finding, Head, find_routes
from layerswap.fold.folds import Fold
from layerswap.fold.formulas import is_pointwise
from layerswap.fold.hosts import Host
from layerswap.fold.routes import binding_at
from layerswap.fold.spellings import FoldStep
from layerswap.layers.classes import remove_mixin
from layerswap.layers.extras import template_of, tensors_present
from layerswap.layers.site import CallSite
from layerswap.runtime import Binding
from layerswap.swap.decisions import Decision

_UNSEEN = Finding(None, None, "no trace shows a call of it")


def prepare(model: nn.Module, decisions: list[Decision], replaced: set[nn.Module]) -> None:
    """Give a `Fold` and a line for the plan to each of `decisions`."""
    heads = {}
    for decision in decisions:
        assert decision.settings
        binding = decision.settings.binding
        if binding.reason is None:
            key = _key(model, decision)
            site = decision.found.name.rpartition(".")[2] if isinstance(key, tuple) else ""
            heads[key] = Head(decision.settings.kind, _as_norm(decision, binding), site)
    found = find_routes(model, heads, replaced) if heads else {}
    for decision in decisions:
        assert decision.settings
        modes = found.get(_key(model, decision))
        findings = {mode: (modes or {}).get(mode, _UNSEEN) for mode in (True, False)}
        decision.settings.binding.fold = Fold(
            {mode: one.route for mode, one in findings.items() if one.route}
        )
        decision.hosts = {one.host for one in findings.values() if one.host is not None}
        line = "not folded: the formula runs eagerly" if modes is None else _line(findings)
        decision.reason = "; ".join(filter(None, (decision.reason, line)))


def _key(model: nn.Module, decision: Decision) -> Any:
    found = decision.found
    if found.site:
        return found.site.host, (found.site.call.origins or [""])[0]
    if isinstance(found.module, CallSite):
        return model.get_submodule(found.name.rpartition(".")[0]), (found.module.anchors or [""])[0]
    return found.module


def _as_norm(decision: Decision, binding: Binding) -> FoldStep | None:
    layer = decision.found.module
    if decision.found.site or getattr(layer, "running_mean", None) is None:
        return None
    names = tensors_present(layer, list(binding.kind.optional.values()))
    program = binding.program(False, template_of(layer).dtype, tuple(names))
    return FoldStep(binding.formula.name, is_norm=True) if is_pointwise(program) else None


def _line(findings: dict[bool, Finding]) -> str:
    training, evaluating = (_said(findings[mode]) for mode in (True, False))
    if training == evaluating or not (findings[True].route or findings[False].route):
        return evaluating
    return f"in training, {training}; in eval mode, {evaluating}"


def _said(finding: Finding) -> str:
    if finding.route is None:
        return f"not folded: {finding.obstacle}"
    names = ["norm" if step.is_norm else step.name for step in finding.route.steps]
    return f"with the {' and '.join(names)} that follow{'s' * (len(names) == 1)}"


def release_hosts(model: nn.Module) -> None:
    """Give its own class back to each module that no route starts from any longer."""
    for host in [module for module in model.modules() if isinstance(module, Host)]:
        bindings = [settings.binding for settings in map(layers.settings_of, host.modules()) if settings]
        routes = [(one, route) for one in bindings if one.fold for route in one.fold.routes.values()]
        if not any(binding_at(host, route.layer) is binding for binding, route in routes):
            remove_mixin(host, Host)
