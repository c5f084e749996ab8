"""Replacing any module by what a class or a factory builds."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from layerswap import layers, runtime
from layerswap.errors import LayerSwapError, RuleError
from layerswap.find import Candidate, Trial
from layerswap.find.trial import Visit
from layerswap.layers.extras import Exchange, template_of
from layerswap.layers.per_call import PerCall
from layerswap.rules import Rule
from layerswap.rules.naming import name_of
from layerswap.swap import arguments, counting, dropped, inheriting, records
from layerswap.swap.recipes import Recipe, RuleData, fingerprint, is_data
from layerswap.text import first_few

_REPLACED = "_layerswap_replaced"
_RECIPE = "_layerswap_rule"


class NeverCalledError(RuleError):
    """The factory needs shapes, and the example does not reach the layer."""


@dataclass
class Replacement:
    name: str
    module: nn.Module
    rule: RuleData  # all but the `match` of a rule that builds it again
    scope: str | None = None  # the module whose forward makes all the calls, if there are several
    note: str | None = None
    warning: str | None = None  # what it drops


def build(
    model: nn.Module, found: Candidate, rule: Rule, trial: Trial | None, backend: str, strict: bool
) -> Replacement | None:
    """What takes the place of `found`. None if the factory leaves it alone."""
    factory: Any = rule.use
    name, old = arguments.name_of_factory(factory), found.module
    if found.site or found.lifted or old is None:
        raise RuleError("it is a function call, and only a module can be replaced by a module")
    if not found.name:
        raise RuleError("the model itself cannot be replaced in place; wrap it in nn.Sequential")
    inherit = arguments.is_subclass(factory, old) if rule.inherit is None else rule.inherit
    if inherit and any(map(nn.parameter.is_lazy, inheriting.tensors_of(old).values())):
        raise RuleError("it is lazy and has no sizes to inherit yet; run one forward first")
    given = arguments.fill(factory, old, rule.options, inherit)
    like = template_of(old if template_of(old).numel() else model)
    scope, device = None, None
    calls: list[dict[str, Any]] = [{}]
    if given.from_input:
        if trial is None:
            raise RuleError(
                f"{name} takes {given.from_input[0]!r} from the layer's input; give example_inputs"
            )
        if not (visits := trial.visits.get(found.name)):
            raise NeverCalledError("it is not called on example_inputs, so its shapes are unknown")
        (scope, calls), device = _calls(visits, given.from_input), visits[0].device
    made = [arguments.construct(factory, given, call) for call in calls]
    modules = [old if module is None else module for module in made]
    if not (built := [module for module in modules if module is not old]):
        return None

    new = PerCall(modules) if len(modules) > 1 else modules[0]
    # What it wraps is still the model's, and must not change while planning.
    wrapped, own = set(old.modules()), set(inheriting.tensors_of(old).values())
    if inherit:
        inheriting.move(new, torch.empty(0, device=device or like.device, dtype=like.dtype), own)
    elif not set(new.parameters()) & own:
        new.to(device or like.device, like.dtype)
    for module in new.modules():
        if module not in wrapped:
            module.training = old.training
            _bind(module, backend, strict)
    for module in built if inherit else ():
        inheriting.carry(old, module)
    notes = ["inherits"] * inherit + [f"one for each of its {len(calls)} calls"] * (len(calls) > 1)
    warning = dropped.warning(old, built[0], rule, given, inherit)
    again = _rule(rule, old, given, inherit, calls[0] if len(calls) == 1 else {})
    return Replacement(name, new, again, scope, ", ".join(notes) or None, warning)


def _rule(rule: Rule, old: nn.Module, given: arguments.Arguments, inherit: bool, sizes: RuleData) -> RuleData:
    options = {**rule.options, **sizes}  # with which it needs no example_inputs
    if replaced(old):  # a stock layer would not give the same values
        options |= {name: value for name, value in given.known.items() if is_data(value)}
    return {
        "use": name_of(rule.use) or rule.use,
        **({"with": options} if options else {}),
        "inherit": inherit,
    }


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


def _bind(layer: nn.Module, backend: str, strict: bool) -> None:
    """Hand the call's back end on to a swapped layer that the factory made."""
    if (backend != "auto" or strict) and (old := layers.settings_of(layer)) and layers.kind_of(layer):
        binding = runtime.Binding(old.binding.formula, old.binding.options, backend=backend, strict=strict)
        if old.binding.fold:
            copy.copy(old.binding.fold).attach(binding)
        settings = layers.Settings(binding, old.restart_states, old.sync, old.keep_cuda_kernel)
        layers.check(layer, settings)
        layers.convert(layer, settings)


def install(model: nn.Module, found: Candidate, replacement: Replacement) -> list[Exchange]:
    old, new = found.module, replacement.module
    original, carried = old, inheriting.shared(old, new)
    if was := replaced(old):
        original, earlier = was[0], _carried(old)
        inheriting.hand_back(old, original, earlier)
        carried = {name: earlier[former] for name, former in carried.items() if former in earlier}
    kept, wrapped = set(new.modules()), set(old.modules())
    built_with = {
        name: fingerprint(module)
        for name, module in new.named_modules()
        if layers.settings_of(module) and module not in wrapped
    }
    vars(new)[_REPLACED] = (original, replacement.name)  # in a tuple, so that it is no child
    vars(new)[_RECIPE] = Recipe(replacement.rule, carried, built_with)
    counting.start(new)
    if isinstance(new, PerCall):
        model.get_submodule(replacement.scope or "").register_forward_pre_hook(new.restart)
    exchanged = put(model, [found.name, *found.aliases], old, new)
    for module in wrapped - kept:
        records.forget(module)
    records.note_replacement(model, found.name, new, replacement.name, replacement.warning)
    return exchanged


def uninstall(model: nn.Module, names: list[str], module: nn.Module) -> list[Exchange]:
    """Put the original back in the place of `module`, which has these `names`."""
    original = update_original(vars(module)[_REPLACED][0], module, model)
    empty = [name for name, tensor in inheriting.tensors_of(original).items() if tensor.is_meta]
    if empty and not template_of(module if template_of(module).numel() else model).is_meta:
        raise LayerSwapError(
            f"the layer that {names[0]} replaced has no values for {first_few(empty)}, since the model was "
            "built on the meta device, as from_pretrained does. It cannot be restored; load the stock model."
        )
    exchanged = put(model, names, module, original)
    records.forget(module)
    counting.stop(module)
    for key in (_REPLACED, _RECIPE):  # a factory may have returned a part of the original
        vars(module).pop(key, None)
    return exchanged


def replaced(module: nn.Module) -> tuple[nn.Module, str] | None:
    """The module whose place `module` took, and the name of the factory."""
    return vars(module).get(_REPLACED)


def originals(model: nn.Module) -> list[nn.Module]:
    """The replaced layers that `model` keeps for `restore`."""
    found = [was[0] for module in model.modules() if (was := replaced(module))]
    for original in found:  # which may hold earlier replacements
        inner = (was[0] for module in original.modules() if (was := replaced(module)))
        found += [one for one in inner if one not in found]
    return found


def recipe_of(module: nn.Module) -> Recipe | None:
    return vars(module).get(_RECIPE)


def _carried(module: nn.Module) -> dict[str, str]:
    recipe = recipe_of(module)
    return recipe.carried if recipe else {}


def update_original(original: nn.Module, module: nn.Module, model: nn.Module) -> nn.Module:
    """Give the layer that `module` replaced, or a copy of it, their shared tensors as they are now.

    Its other tensors have not moved with the model, and do so here.
    """
    inheriting.hand_back(module, original, _carried(module))
    like = template_of(module if template_of(module).numel() else model)
    if like.numel() and not like.is_meta:
        tensors = inheriting.tensors_of(original)
        staying = {tensors[name] for name in _carried(module).values() if name in tensors}
        inheriting.move(original, like, {*model.parameters(), *model.buffers(), *staying})
    if original.training != module.training:
        original.train(module.training)
    return original


def adapt_stock_state(module: nn.Module, prefix: str, state: dict[str, Any]) -> None:
    """Make the entries of replaced layers fit their replacements. What they lack keeps its present value."""
    if was := replaced(module):
        _adapt_children(was[0], prefix, state)  # which may have been replaced before it
        own = module.state_dict(prefix=prefix)
        later = tuple(f"{prefix}{name}." for name, one in module.named_modules() if name and replaced(one))
        names = {
            prefix + name: prefix + former
            for name, former in (inheriting.shared(was[0], module) | _carried(module)).items()
        }
        carried = {
            key: state[former]
            for key, former in names.items()
            if former in state and (key in own or key.startswith(later))
        }
        for key in was[0].state_dict(prefix=prefix).keys() - own.keys():
            state.pop(key, None)
        state.update({key: value for key, value in own.items() if key not in state} | carried)
    _adapt_children(module, prefix, state)


def _adapt_children(module: nn.Module, prefix: str, state: dict[str, Any]) -> None:
    for name, child in module._modules.items():
        if child is not None:
            adapt_stock_state(child, f"{prefix}{name}.", state)


def put(model: nn.Module, names: list[str], old: nn.Module, new: nn.Module) -> list[Exchange]:
    """Register `new` in the place of `old` under each name."""
    for name in names:
        parent, _, child = name.rpartition(".")
        model.get_submodule(parent)._modules[child] = new
    if isinstance(old, PerCall):
        for module in model.modules():
            counting.remove_pre_hooks(module, lambda hook: getattr(hook, "__self__", None) is old)
    had, has = dict.fromkeys(old.parameters()), dict.fromkeys(new.parameters())
    return [*((p, None) for p in had if p not in has), *((None, p) for p in has if p not in had)]
