"""Deciding what a swap would do, and checking all of it, before anything changes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from layerswap import layers, runtime
from layerswap.errors import RuleError
from layerswap.find import Candidate, Trial, find, run_trial
from layerswap.find.neighbours import Neighbour
from layerswap.formula import Formula
from layerswap.kind import FIRST_KINDS
from layerswap.layers.calls import CALLABLE
from layerswap.layers.extras import check_extras
from layerswap.layers.padding import check_padding, minds_padding
from layerswap.layers.site import CallSite, site_extras
from layerswap.rules import KEEP, Rule, load_rules, nearest_misses
from layerswap.rules.screenful import screenful
from layerswap.swap import factories, graph_folds, module_folds, ties
from layerswap.swap.decisions import Action, Decision, Plan
from layerswap.swap.tables import require_model

_EXPLAINED = 8  # more would not fit a screen
_PADS = re.compile(r"\b(pad|constant_pad_nd|_\w+PadNd)\b")  # torch's functions, and the bases of its modules


def flattened(decisions: list[Decision], prefix: str = "") -> Iterator[Decision]:
    """Those within replacements too, under their names in the whole model. They are only for showing."""
    for decision in decisions:
        name = ".".join(filter(None, (prefix, decision.found.name)))
        yield replace(decision, found=replace(decision.found, name=name)) if prefix else decision
        yield from flattened(decision.inner, name)


def plan(model: nn.Module, rules: object, *, example_inputs: object = None) -> Plan:
    """What `swap_layers` would swap, what not, and why. Changes nothing.

    A bad rule raises, as it does there. A layer that cannot be swapped is a row with the reason.
    """
    require_model(model, "plan")
    # Factories draw their first weights, and a plan must not move the generator.
    with torch.random.fork_rng(devices=[]):
        return Plan(decision.row for decision in flattened(decide(model, rules, example_inputs)))


@runtime.read_once()
def decide(
    model: nn.Module, rules: object, example_inputs: object, backend: str = "auto", strict: bool = False
) -> list[Decision]:
    loaded = load_rules(rules)
    trial = None if example_inputs is None else run_trial(model, example_inputs)
    candidates = find(model, trial)
    decisions: list[Decision] = []
    matched: set[int] = set()
    replaced: set[nn.Module] = set()
    for found in candidates:
        index = next((i for i, rule in enumerate(loaded) if _matches(rule, found)), None)
        if index is not None:
            matched.add(index)
        if replaced & {found.holder, found.site.host if found.site else found.module}:
            if found.kind:
                decisions.append(Decision(found, "keep", reason="a module around it is replaced"))
        elif index is not None:
            decisions.append(_decide(model, found, loaded[index], trial, backend, strict))
            if decisions[-1].replacement:
                replaced.update(found.module.modules())
        elif found.kind:
            action: Action = "skip" if found.doubt else "keep"
            decisions.append(Decision(found, action, reason=found.doubt or _no_rule(found, loaded)))
    unmatched = [rule for i, rule in enumerate(loaded) if i not in matched and not rule.optional]
    if unmatched:
        explained = [nearest_misses(rule, candidates) for rule in unmatched[:_EXPLAINED]]
        raise RuleError("\n\n".join(screenful(explained, len(unmatched))))
    swaps = {d.found.module: d for d in decisions if d.settings and not (d.found.site or d.found.lifted)}
    for layer, reason in ties.broken(
        model, {layer: d.settings.binding for layer, d in swaps.items() if d.settings}
    ):
        swaps[layer].action, swaps[layer].reason, swaps[layer].settings = "refuse", reason, None
    module_folds.prepare(model, [d for d in decisions if d.settings and d.hosts is not None], replaced)
    # A rule that keeps `*` matches every container too, and they need no row.
    return [d for d in decisions if d.found.kind or (d.rule and d.rule.use is not KEEP)]


def _matches(rule: Rule, found: Candidate) -> bool:
    """A version 1 rule that replaces `type: LayerNorm` does not match a call of `F.layer_norm`."""
    is_call = found.site or found.module is None
    replaces = not (rule.use is KEEP or rule.match.kind)
    return not (is_call and replaces and found.kind not in FIRST_KINDS) and rule.match.miss(found) is None


def _no_rule(found: Candidate, rules: Sequence[Rule]) -> str:
    misses = (rule.match.miss(found) for rule in rules if rule.match.kind == found.kind)
    return "no rule matches" + next((f": {miss}" for miss in misses), "")


def _decide(
    model: nn.Module, found: Candidate, rule: Rule, trial: Trial | None, backend: str, strict: bool
) -> Decision:
    if rule.use is KEEP:
        return Decision(found, "keep", rule, "the rule says so")
    try:
        if found.doubt and (found.holder is not None or isinstance(rule.use, Formula)):
            return Decision(found, "skip", rule, found.doubt, None if found.harmless else found.doubt)
        if not isinstance(rule.use, Formula):
            replacement = factories.build(model, found, rule, trial, backend, strict)
            if replacement is None:
                return Decision(found, "keep", rule, "the factory leaves it alone")
            inner = decide(replacement.module, rule.then, None, backend, strict) if rule.then else []
            note, warning = replacement.note, replacement.warning
            return Decision(found, "replace", rule, note, warning, replacement=replacement, inner=inner)
        if found.refusal:
            raise RuleError(found.refusal)
        if minds_padding(rule.use):
            _check_padding(model, found, rule.use)
        decision = Decision(found, "swap", rule, _route(found))
        formula = rule.use
        if rule.fold and not graph_folds.is_in_graph(model, found):
            decision.hosts = set()
        elif rule.fold:
            decision.graph_fold, decision.reason = graph_folds.prepare(model, found, formula)
            formula = decision.graph_fold.formula if decision.graph_fold else formula
        binding = runtime.Binding(formula, rule.options, backend=backend, strict=strict)
        decision.settings = layers.Settings(binding, rule.restart_states, rule.sync, rule.keep_cuda_kernel)
        _check(found, decision.settings)
        if not found.site:
            decision.warning = layers.overwritten(found.module, decision.settings, rule.options)
    except factories.NeverCalledError as error:
        return Decision(found, "skip", rule, warning=str(error))
    except RuleError as error:
        return Decision(found, "refuse", rule, str(error))
    return decision


def _route(found: Candidate) -> str | None:
    parents = sorted({type(host).__name__ for host in found.hosts if host is not found.module})
    return f"also where {' and '.join(parents)} passes its weights to a stock function" if parents else None


def _check_padding(model: nn.Module, found: Candidate, formula: Formula) -> None:
    parent = model.get_submodule(found.name.rpartition(".")[0])
    code = [found.site.host] if found.site else [found.module, parent, *found.hosts]
    try:
        own = found.attribute("padding")
    except AttributeError:
        own = ()
    modules = dict(model.named_modules())
    code += [modules[step.name] for step in found.after if step.node is None and step.name in modules]
    pads = [step for step in found.after if _PADS.search(" ".join(step.types))]
    check_padding(formula, own, code, [_fill(model, step) for step in pads])


def _fill(model: nn.Module, pad: Neighbour) -> float | None:
    """The value with which `pad` fills, or None if it repeats the data."""
    if pad.node is None:
        return getattr(model.get_submodule(pad.name), "value", None)
    names = ("input", "pad", "value") if "constant_pad_nd" in pad.types else ("input", "pad", "mode", "value")
    arguments: Any = dict(zip(names, pad.node.args, strict=False)) | dict(pad.node.kwargs)
    return (arguments.get("value") or 0.0) if arguments.get("mode", "constant") == "constant" else None


def _check(found: Candidate, settings: layers.Settings) -> None:
    if not (found.site or isinstance(found.module, CallSite)):
        layers.check(found.module, settings)
        return
    attributes = found.site.call.attributes if found.site else found.module.attributes
    formula = settings.binding.formula
    extras = site_extras(attributes, formula)
    if any(extra.shape[0] == 0 for extra in extras):
        raise RuleError(
            f"{formula.name} adds tensors, but the number of channels is unknown; give example_inputs"
        )
    if found.site:
        holder = dict(found.site.host.named_modules()).get(found.site.path, nn.Module())
        check_extras(holder, formula, extras, ())
    else:
        check_extras(found.module, formula, extras, found.module._own_extras())
    CALLABLE[formula.kind].prepare(settings.binding, attributes)
