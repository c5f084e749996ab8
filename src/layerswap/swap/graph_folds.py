"""Folding the activation that follows a layer into its formula, where the graph is ours to rewrite."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from layerswap.errors import LayerSwapError
from layerswap.find import Candidate
from layerswap.fold.spellings import SPELLINGS, FoldStep, activate, step_of, step_of_module
from layerswap.fold.watchers import is_hooked
from layerswap.formula import Formula, without_fold
from layerswap.layers.site import CallSite
from layerswap.rules.naming import name_of
from layerswap.runtime import Binding
from layerswap.runtime.overrides import overrides
from layerswap.swap import nodes, records
from layerswap.swap.counting import users_hooks

_USE = "_layerswap_use"


# Saved models name this class: keep its name and module.
class Folded(nn.Module):
    """Stands where an activation was, and remembers it for `restore`."""

    watched: tuple[nn.Module | None, ...] = ()

    def __init__(self, op: str, target: str, module: nn.Module | None, layer: nn.Module) -> None:
        super().__init__()
        self.was, self.watched = (op, target, module), (layer, module)

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        # The hooks of a trial run, whose calls are not counted, are ours.
        is_users = not torch.compiler.is_compiling() and overrides().counting
        if is_users and any(map(_is_watched, self.watched, (False, True))):
            raise LayerSwapError(
                f"{self.was[1]} is folded into the layer before it in this graph, so a hook on that layer "
                "would see the value after it, and a hook on the activation would not be called. Swap again, "
                "which leaves a hooked layer unfolded."
            )
        return x


def _is_watched(module: nn.Module | None, entered: bool) -> bool:
    return module is not None and is_hooked(module, entered)


@dataclass
class GraphFold:
    graph: fx.GraphModule
    path: str  # of the layer, in the graph
    formula: Formula


def _calls(model: nn.Module, found: Candidate) -> list[Any]:
    if found.site:
        return [(found.site.host, node) for node in found.site.nodes]
    return list(nodes.callers(model, found.module))


def is_in_graph(model: nn.Module, found: Candidate) -> bool:
    """Whether a graph on the way down to the layer calls it."""
    names = found.name.split(".")
    above = (model.get_submodule(".".join(names[:depth])) for depth in range(len(names)))
    return any(isinstance(module, fx.GraphModule) for module in above) and bool(_calls(model, found))


def prepare(model: nn.Module, found: Candidate, formula: Formula) -> tuple[GraphFold | None, str]:
    """How to fold the activation after a layer, if that is safe, and a line for the plan."""
    calls = _calls(model, found)
    graph, node = calls[0]
    if len(calls) > 1 or found.hosts or (found.aliases and not found.site):
        return None, "not folded: the layer is used more than once"
    if not found.site and not type(found.module).forward.__module__.startswith(("torch.nn.", "layerswap.")):
        return None, "not folded: the layer has a forward of its own"
    follower = _follower(node)
    if follower is None:
        return None, "not folded: more than one node reads its result"
    module = graph.get_submodule(follower.target) if follower.op == "call_module" else None
    activation = _activation(follower, module)
    if activation is None:
        return None, "not folded: no activation follows"
    if users_hooks(found.module) or users_hooks(module.was[2] if isinstance(module, Folded) else module):
        return None, "not folded: a hook reads the value between"
    path = found.site.path if found.site else node.target
    return GraphFold(graph, path, _composed(formula, activation)), f"with the {activation.name} that follows"


def _follower(node: fx.Node) -> Any:
    """The one node that reads a layer's result."""
    users = list(node.users)
    if "native_batch_norm" in node.name:  # the result is the first of several
        return next((_follower(user) for user in users if user.args[1] == 0), None)
    return users[0] if len(users) == 1 else None


def _activation(node: fx.Node, module: nn.Module | None) -> FoldStep | None:
    op, target = node.op, node.target
    if isinstance(module, Folded):
        op, target, module = module.was
        target = _FUNCTIONS[target] if op == "call_function" else target
    if module is not None:
        return step_of_module(module)
    function = getattr(torch.Tensor, str(target), None) if op == "call_method" else target
    step, _ = step_of(function, node.args, node.kwargs) or (None, False)
    return None if step is None or step.is_binary else step


def _spelling(function: Any) -> str:
    """A name that can be pickled."""
    return f"{getattr(function, '__module__', 'Tensor')}:{function.__name__.partition('.')[0]}"


_FUNCTIONS = {_spelling(function): function for function in SPELLINGS}


@functools.lru_cache(maxsize=256)
def _composed(formula: Formula, activation: FoldStep) -> Formula:
    @functools.wraps(formula.fn)
    def composed(x: Any, layer: Any, **options: Any) -> Any:
        return activate(activation, formula(x, layer, **options))

    vars(composed)[_USE] = name_of(formula)  # a saved model holds only a copy of the formula
    return replace(formula, fn=composed, name=f"{formula.name}+{activation.name}", folded_from=formula.name)


def unfolded(formula: Formula) -> str | Formula:
    """The formula from which a folded one was composed, by name if it has one."""
    plain = without_fold(formula)
    return name_of(plain) or vars(formula.fn).get(_USE) or plain


def apply(fold: GraphFold, layer: nn.Module) -> nn.Module:
    """Take the activation out of the graph. Returns the layer that is to get the composed formula."""
    graph = fold.graph
    if not isinstance(layer, CallSite):
        # A traced graph shares its layers with the model, whose forward still applies the activation.
        layer = copy.copy(layer)
        vars(layer).update({k: copy.copy(v) for k, v in vars(layer).items() if isinstance(v, dict | set)})
        graph.set_submodule(fold.path, layer)
    node = _follower(next(node for _, node in nodes.callers(graph, layer)))
    module = graph.get_submodule(node.target) if node.op == "call_module" else None
    target = _spelling(node.target) if node.op == "call_function" else node.target
    name = f"folded_{node.name}"
    while hasattr(graph, name):
        name += "_"
    graph.add_module(name, Folded(node.op, target, module, layer))
    nodes.retarget(node, "call_module", name)
    return layer


def unfold(model: nn.Module, layer: nn.Module) -> list[fx.GraphModule]:
    """Put back the activation that was folded into `layer`, if any. Returns the graphs to recompile."""
    changed = []
    for graph, call in list(nodes.callers(model, layer)) if is_folded(layer) else ():
        node = _follower(call)
        if (
            node
            and node.op == "call_module"
            and isinstance(folded := graph.get_submodule(node.target), Folded)
        ):
            op, target, module = folded.was
            delattr(graph, node.target)
            if module is not None:  # a copy of the graph drops the modules that it does not call
                graph.add_submodule(target, module)
            nodes.retarget(node, op, _FUNCTIONS[target] if op == "call_function" else target)
            changed.append(graph)
    return changed


def release(model: nn.Module, replaced: nn.Module) -> list[fx.GraphModule]:
    """Undo each fold whose layer or activation lies in `replaced`. Returns the graphs to recompile."""
    inside, changed = set(replaced.modules()), []
    for folded in [one for one in model.modules() if isinstance(one, Folded) and one not in inside]:
        for graph, node in list(nodes.callers(model, folded)):
            source = node.all_input_nodes[0]
            source = source if source.op == "call_module" else source.all_input_nodes[0]  # one of its results
            layer: Any = graph.get_submodule(str(source.target))
            if inside & {layer, folded.was[2]}:
                changed += unfold(model, layer)
                old = layer._layerswap.binding
                binding = Binding(without_fold(old.formula), old.options, old.backend, old.strict)
                vars(layer)["_layerswap"] = replace(layer._layerswap, binding=binding)
                records.of(layer)["formula"] = binding.formula.name
    return changed


def is_folded(layer: Any) -> bool:
    settings = getattr(layer, "_layerswap", None)
    return settings is not None and settings.binding.formula.folded_from is not None
