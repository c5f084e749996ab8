"""Carrying out a plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import fx, nn

from layerswap import layers
from layerswap.errors import RuleError, warn
from layerswap.find import Candidate, Site
from layerswap.fold.hosts import Host
from layerswap.layers.checkpoints import keep_off_meta
from layerswap.layers.classes import add_mixin
from layerswap.layers.extras import Exchange, template_of
from layerswap.layers.intercept import Intercepting
from layerswap.layers.site import CallSite, configure
from layerswap.rules.misses import inventory
from layerswap.rules.screenful import screenful
from layerswap.swap import factories, graph_folds, module_folds, nodes, optimizers, records, ties
from layerswap.swap.decisions import NO_LAYERS, Decision
from layerswap.swap.planning import decide, flattened
from layerswap.swap.tables import require_model, shown
from layerswap.swap.transaction import transaction
from layerswap.text import first_few, printable

Model = TypeVar("Model", bound=nn.Module)


def swap_layers(
    model: Model,
    rules: object,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    example_inputs: object = None,
    backend: str = "auto",
    strict: bool = False,
) -> Model:
    """Give the layers that `rules` match their formulas, in place, and return `model`.

    Either all of them are swapped, or an error or Ctrl-C leaves the model as it was. Parameters that a
    formula adds or resizes reach `optimizer`. `example_inputs` show what the code alone does not: functional
    calls in a `forward` that will not trace, and the shapes that a module factory needs.
    """
    require_model(model, "swap_layers")
    optimizers.require(optimizer)
    decisions = decide(model, rules, example_inputs, backend, strict)
    every = list(flattened(decisions))
    _raise_unless_sound(every)
    # Before any change, since warnings may be errors.
    for line in _grouped(
        (d, f"{'not swapped: ' * (d.action == 'skip')}{d.warning}") for d in every if d.warning
    ):
        warn(line)

    before = optimizers.parameter_names(model)
    with transaction([model, *factories.originals(model)], optimizer):
        exchanged = ties.keep(model, _carry_out(model, decisions))
        keep_off_meta(model)
        module_folds.release_hosts(model)
        optimizers.warn_of_others(optimizer, model, before, exchanged, "swap_layers")
        optimizers.exchange(optimizer, model, before, exchanged)
    return model


def _carry_out(model: nn.Module, decisions: list[Decision]) -> list[Exchange]:
    exchanged: list[Exchange] = []
    graphs: set[fx.GraphModule] = set()
    # Replacements last, since one undoes the fold that it takes a part of.
    for decision in sorted(decisions, key=lambda one: one.replacement is not None):
        if decision.replacement:
            graphs.update(graph_folds.release(model, decision.found.module))
            exchanged += factories.install(model, decision.found, decision.replacement)
            exchanged += _carry_out(decision.replacement.module, decision.inner)
        elif decision.settings:
            exchanged += _swap(model, decision, decision.settings, graphs)
    for graph in graphs:
        graph.recompile()
    return exchanged


def _raise_unless_sound(decisions: list[Decision]) -> None:
    if refused := [(d, str(d.reason)) for d in decisions if d.action == "refuse"]:
        match = "{name: " + repr(refused[0][0].found.name) + "}"
        cure = f"To leave a layer alone, put a rule for it first, as in `match: {match}` with `use: keep`."
        raise RuleError(
            "\n".join(["The rules match layers that cannot be swapped:", *_grouped(refused), cure])
        )
    if not any(d.action in ("swap", "replace") for d in decisions):
        lines = _grouped((d, str(d.row.reason)) for d in decisions)
        why = lines or [NO_LAYERS]
        if any(d.rule is None and d.action == "keep" for d in decisions):
            why.insert(0, f"The model's layers are: {inventory(d.found for d in decisions)}.")
        raise RuleError("\n".join(["The rules swap nothing in this model.", *why]))


def _grouped(reasons: Iterable[tuple[Decision, str]]) -> list[str]:
    """One line for each reason, with the first few layers that it holds for."""
    names = defaultdict(list)
    for decision, reason in reasons:
        names[reason].append(shown(decision.found.name))
    return screenful([printable(f"{first_few(some)}: {reason}") for reason, some in names.items()])


def _swap(
    model: nn.Module, decision: Decision, settings: layers.Settings, graphs: set[fx.GraphModule]
) -> list[Exchange]:
    found = decision.found
    layer = found.module
    graphs.update(graph_folds.unfold(model, layer))
    if found.site:
        layer = _open_site(found.site, graphs)
    elif found.lifted:
        graph, path, nodes = found.lifted
        settings.kind.graph_ops[nodes[0].target].call_layer(graph, path, nodes, layer)
        graphs.add(found.lifted[0])
    if decision.graph_fold:
        layer = graph_folds.apply(decision.graph_fold, layer)
        graphs.add(decision.graph_fold.graph)
    if isinstance(layer, CallSite):
        exchanged = configure(layer, settings, _like(model, found))
    else:
        exchanged = layers.convert(layer, settings, _like(model, found))
    for host in found.hosts:
        add_mixin(host, Intercepting)
    for host in decision.hosts or ():
        add_mixin(host, Host)
    records.note(model, found.name, layer, decision.warning)
    return exchanged


def _open_site(site: Site, graphs: set[fx.GraphModule]) -> CallSite:
    if isinstance(site.host, fx.GraphModule):
        layer = nodes.call_site(site.host, site.path, site.nodes)
        graphs.add(site.host)
    else:
        layer = CallSite().train(site.host.training)
        layer.function = None
        site.host.add_module(site.path, layer)
        add_mixin(site.host, Intercepting)
    layer.kind, layer.attributes = site.call.kind, site.call.attributes
    layer.anchors = site.call.origins or ()
    return layer


def _like(model: nn.Module, found: Candidate) -> torch.Tensor:
    """The nearest floating-point tensor to a layer or call site, which may have none of its own."""
    path = found.name
    while not (like := template_of(model.get_submodule(path))).numel() and path:
        path = path.rpartition(".")[0]
    return like
