"""Replacing any module by what a class or a factory builds."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from layerswap import layers, runtime
from layerswap.errors import LayerSwapError, RuleError
from layerswap.find import Candidate, Trial
from layerswap.find.trial import Visit
from layerswap.layers.extras import Exchange, template_of
from layerswap.layers.per_call import PerCall
from layerswap.loading import describe
from layerswap.rules import Rule

_WIDTHS = ("channels", "num_channels", "num_features", "in_channels")
_REPLACED = "_layerswap_replaced"


class NeverCalledError(RuleError):
    """The factory needs shapes, and the example does not reach the layer."""


@dataclass
class Replacement:
    name: str
    module: nn.Module
    scope: str | None = None  # the module whose forward makes all the calls, if there are several
    note: str | None = None


def build(
    model: nn.Module, found: Candidate, rule: Rule, trial: Trial | None, backend: str, strict: bool
) -> Replacement | None:
    """What takes the place of `found`. None if the factory leaves it alone."""
    factory: Any = rule.use
    name = getattr(factory, "__name__", type(factory).__name__)
    if found.site or found.lifted or found.module is None:
        raise RuleError("it is a function call, and only a module can be replaced by a module")
    if not found.name:
        raise RuleError("the model itself cannot be replaced in place; wrap it in nn.Sequential")
    known, from_input = _arguments(factory, found.module, rule)
    scope, device = None, None
    calls: list[dict[str, Any]] = [{}]
    if from_input:
        if trial is None:
            raise RuleError(f"{name} takes {from_input[0]!r} from the layer's input; give example_inputs")
        if not (visits := trial.visits.get(found.name)):
            raise NeverCalledError("it is not called on example_inputs, so its shapes are unknown")
        (scope, calls), device = _calls(visits, from_input), visits[0].device
    made = [_make(factory, name, known | call) for call in calls]
    modules = [found.module if module is None else module for module in made]
    if all(module is found.module for module in modules):
        return None

    new = PerCall(modules) if len(modules) > 1 else modules[0]
    like = template_of(found.module if template_of(found.module).numel() else model)
    if not set(new.parameters()) & set(found.module.parameters()):
        new.to(device or like.device, like.dtype)
    # What it wraps is still the model's, and must not change while planning.
    fresh = [module for module in new.modules() if module not in set(found.module.modules())]
    for module in fresh:
        module.training = found.module.training
        _bind(module, backend, strict)
    return Replacement(
        name, new, scope, f"one for each of its {len(calls)} calls" if len(calls) > 1 else None
    )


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
        elif name in (*_WIDTHS, "shape", "ndim"):
            from_input.append(name)
        else:
            raise RuleError(
                f"the factory needs {name!r}; give it in with:, or name it `module` for the old layer, "
                "`channels`, `ndim` or `shape` for its input, or as one of the old layer's attributes"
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
        call = {name: {"shape": shape, "ndim": len(shape)}.get(name, shape[1]) for name in names}
        forwards.setdefault(visit.callers[depth][1], []).append(call)
    first, *others = forwards.values()
    if any(other != first for other in others):
        raise RuleError("the module around it is called several times, with different shapes")
    return visits[0].callers[depth][0], first


def _make(factory: Callable[..., Any], name: str, arguments: dict[str, Any]) -> nn.Module | None:
    try:
        module = factory(**arguments)
    except LayerSwapError:
        raise
    except Exception as error:
        raise RuleError(f"{name} failed: {describe(error)}") from error
    if not isinstance(module, nn.Module | None):
        raise RuleError(f"{name} gives a {type(module).__name__}, not a torch.nn.Module")
    return module


def _bind(layer: nn.Module, backend: str, strict: bool) -> None:
    """Hand the call's back end on to a swapped layer that the factory made."""
    if (backend != "auto" or strict) and (old := layers.settings_of(layer)) and layers.kind_of(layer):
        binding = runtime.Binding(old.binding.formula, old.binding.options, backend=backend, strict=strict)
        settings = layers.Settings(binding, old.restart_states, old.sync)
        layers.check(layer, settings)
        layers.convert(layer, settings)


def install(model: nn.Module, found: Candidate, replacement: Replacement) -> list[Exchange]:
    new = replacement.module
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
