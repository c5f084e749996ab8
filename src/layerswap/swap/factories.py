"""Replacing any module by what a class or a factory builds."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from layerswap import layers, ops
from layerswap.errors import LayerSwapError, RuleError
from layerswap.find import Candidate, Trial
from layerswap.find.trial import Visit
from layerswap.layers.extras import Exchange, template_of
from layerswap.layers.per_call import PerCall
from layerswap.loading import describe
from layerswap.rules import Rule

_WIDTHS = ("channels", "num_channels", "num_features", "in_channels")
_REPLACED = "_layerswap_replaced"


@dataclass
class Replacement:
    name: str
    module: nn.Module
    scope: str | None = None  # the module whose forward makes all the calls, if there are several
    note: str | None = None


def build(
    model: nn.Module, found: Candidate, rule: Rule, trial: Trial | None, backend: str, strict: bool
) -> Replacement | None:
    """What takes the place of `found`. None if it needs shapes, and the example never calls it."""
    factory: Any = rule.use
    name = getattr(factory, "__name__", type(factory).__name__)
    if found.site or found.lifted or found.module is None:
        raise RuleError("it is a function call, and only a module can be replaced by a module")
    if not found.name:
        raise RuleError("the model itself cannot be replaced in place; wrap it in nn.Sequential")
    known, from_input = _arguments(factory, found.module, rule)
    if not from_input:
        replacement = Replacement(name, _make(factory, name, known))
        device = None
    elif trial is None:
        raise RuleError(f"{name} takes {from_input[0]!r} from the layer's input; give example_inputs")
    elif not (visits := trial.visits.get(found.name)):
        return None
    else:
        scope, calls = _calls(visits, from_input)
        modules = [_make(factory, name, known | call) for call in calls]
        replacement = Replacement(name, modules[0])
        if len(modules) > 1:
            replacement = Replacement(
                name, PerCall(modules), scope, f"one for each of its {len(calls)} calls"
            )
        device = visits[0].device
    like = template_of(found.module if template_of(found.module).numel() else model)
    if not set(replacement.module.parameters()) & set(found.module.parameters()):
        replacement.module.to(device or like.device, like.dtype)
    replacement.module.train(found.module.training)
    _bind(replacement.module, backend, strict)
    return replacement


def _arguments(factory: Callable[..., Any], old: nn.Module, rule: Rule) -> tuple[dict[str, Any], list[str]]:
    """The factory's arguments that are known now, and those that must come from an input."""
    known, from_input = dict(rule.options), []
    for name, parameter in inspect.signature(factory).parameters.items():
        if name in known or parameter.default is not parameter.empty:
            continue
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in ("module", "layer", "old"):
            known[name] = old
        elif hasattr(old, name):
            known[name] = getattr(old, name)
        elif name in (*_WIDTHS, "shape"):
            from_input.append(name)
        else:
            raise RuleError(
                f"the factory needs {name!r}; give it in with:, or name it `module` for the old layer, "
                "`channels` or `shape` for its input, or as one of the old layer's attributes"
            )
    return known, from_input


def _calls(visits: list[Visit], names: list[str]) -> tuple[str, list[dict[str, Any]]]:
    """The innermost module around all the calls, and the arguments for each call in one of its forwards."""
    depth = 0
    while all(
        len(v.callers) > depth + 1 and v.callers[depth + 1][0] == visits[0].callers[depth + 1][0]
        for v in visits
    ):
        depth += 1
    forwards: dict[int, list[dict[str, Any]]] = {}
    for visit in visits:
        if visit.input is None or visit.input.dim() < 2:
            raise RuleError("its input is not a tensor with channels")
        shape = tuple(visit.input.shape)
        call = {name: shape if name == "shape" else shape[1] for name in names}
        forwards.setdefault(visit.callers[depth][1], []).append(call)
    first, *others = forwards.values()
    if any(other != first for other in others):
        raise RuleError("the module around it is called several times, with different shapes")
    return visits[0].callers[depth][0], first


def _make(factory: Callable[..., Any], name: str, arguments: dict[str, Any]) -> nn.Module:
    try:
        module = factory(**arguments)
    except LayerSwapError:
        raise
    except Exception as error:
        raise RuleError(f"{name} failed: {describe(error)}") from error
    if not isinstance(module, nn.Module):
        raise RuleError(f"{name} gives a {type(module).__name__}, not a torch.nn.Module")
    return module


def _bind(module: nn.Module, backend: str, strict: bool) -> None:
    """Hand the call's back end on to the swapped layers that the factory made."""
    for layer in module.modules() if backend != "auto" or strict else ():
        if (old := layers.settings_of(layer)) and layers.kind_of(layer):
            binding = ops.Binding(old.binding.formula, old.binding.options, backend=backend, strict=strict)
            settings = layers.Settings(binding, old.restart_states, old.sync)
            layers.check(layer, settings)
            layers.convert(layer, settings)


def install(model: nn.Module, found: Candidate, replacement: Replacement) -> list[Exchange]:
    new = replacement.module
    if new is found.module:
        return []
    original, _ = replaced(found.module) or (found.module, "")
    vars(new)[_REPLACED] = (original, replacement.name)  # in a tuple, so that it is no child
    if isinstance(new, PerCall):
        model.get_submodule(replacement.scope or "").register_forward_pre_hook(new.restart)
    return put(model, [found.name, *found.aliases], found.module, new)


def replaced(module: nn.Module) -> tuple[nn.Module, str] | None:
    """The module whose place `module` took, and the name of the factory."""
    return vars(module).get(_REPLACED)


def put(model: nn.Module, names: list[str], old: nn.Module, new: nn.Module) -> list[Exchange]:
    """Register `new` in the place of `old` under each name."""
    for name in names:
        parent, _, child = name.rpartition(".")
        model.get_submodule(parent)._modules[child] = new
    if isinstance(old, PerCall):
        for module in model.modules():
            hooks = module._forward_pre_hooks
            for key in [key for key, hook in hooks.items() if getattr(hook, "__self__", None) is old]:
                del hooks[key]
    had, has = dict.fromkeys(old.parameters()), dict.fromkeys(new.parameters())
    return [*((p, None) for p in had if p not in has), *((None, p) for p in has if p not in had)]
