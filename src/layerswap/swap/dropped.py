"""What a layer has that its replacement lacks."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from layerswap import layers
from layerswap.layers.checkpoints import marker_of
from layerswap.rules import Rule
from layerswap.swap import inheriting
from layerswap.swap.arguments import Arguments, class_of, has_setting, name_of_factory, parameters_of, setting
from layerswap.swap.counting import users_hooks
from layerswap.text import first_few

_NAMED = 6
_NO_MATHS = ("inplace", "device", "dtype")


def warning(old: nn.Module, new: nn.Module, rule: Rule, arguments: Arguments, inherit: bool) -> str | None:
    """One line on all that is dropped when `new`, built by `rule`, takes the place of `old`."""
    kept = set(new.modules())
    gone = [module for module in old.modules() if module not in kept]
    tensors, settings = _tensors(old, new), [] if old in kept else _settings(old, new, arguments)
    formulas = sorted(_formulas(gone) - _formulas(list(kept)))
    lists = {"tensor": tensors, "setting": settings, "formula": formulas}
    parts = [
        f"the {noun}{'s' * (len(items) > 1)} {first_few(items, _NAMED)}"
        for noun, items in lists.items()
        if items
    ]
    parts += ["the forward"] * (old not in kept and _loses_forward(old, new, rule))
    parts += ["the hooks"] * any(map(users_hooks, gone))
    if not parts:
        return None
    cure = ""
    if (tensors or settings) and not inherit:
        cure = "; `inherit: true` keeps those that it has by name"
    elif settings:
        cure = "; give the constructor what it lacks in `with:`"
    return f"{name_of_factory(rule.use)} drops {', and '.join(parts)} of {class_of(old).__name__}{cure}"


def _loses_forward(old: nn.Module, new: nn.Module, rule: Rule) -> bool:
    """A rule for `BatchNorm2d` also matches a subclass whose `forward` adds an activation."""
    owner = next(cls for cls in class_of(old).__mro__ if "forward" in vars(cls))
    meant = next(filter(rule.match.names_class, class_of(old).__mro__), owner)
    return not (isinstance(new, owner) or issubclass(meant, owner) or meant.forward is nn.Module.forward)  # type: ignore[attr-defined]


def _formulas(modules: list[nn.Module]) -> set[str]:
    return {settings.binding.formula.name for settings in map(layers.settings_of, modules) if settings}


def _tensors(old: nn.Module, new: nn.Module) -> list[str]:
    had, has = inheriting.tensors_of(old), inheriting.tensors_of(new)
    carried = {had[name] for name in inheriting.shared(old, new).values()}
    return [
        name
        for name, tensor in had.items()
        if not (tensor in carried or nn.parameter.is_lazy(tensor) or _is_derived(old, name))
        and not any(_is_copy(name, tensor, *other) for other in has.items())
    ]


def _is_derived(module: nn.Module, name: str) -> bool:
    """A buffer that no checkpoint holds is not trained, and neither is a formula's marker."""
    path, _, leaf = name.rpartition(".")
    holder = module.get_submodule(path)
    return leaf in holder._non_persistent_buffers_set or leaf == marker_of(holder)


def _is_copy(name: str, tensor: Tensor, other_name: str, other: Tensor) -> bool:
    if nn.parameter.is_lazy(other) or tensor.is_meta or other.is_meta or tensor.numel() != other.numel():
        return False
    if tensor.layout != torch.strided or other.layout != torch.strided:
        return False
    values = tensor.detach().flatten()
    if not torch.equal(values, other.detach().flatten().to(values)):
        return False
    # Under another name, all zeros or all ones are alike by chance.
    return name.rpartition(".")[2] == other_name.rpartition(".")[2] or bool((values != values[:1]).any())


def _settings(old: nn.Module, new: nn.Module, arguments: Arguments) -> list[str]:
    found = dict(_arguments(old, new, arguments))
    if set(class_of(old).__mro__) & set(type(new).__mro__) - set(nn.Module.__mro__):
        found |= {
            name: text for name, text in _attributes(old, new) if name not in {*found, *arguments.chosen}
        }
    return [f"{name}={text}" for name, text in found.items()]


def _attributes(old: nn.Module, new: nn.Module, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Where related modules differ. A constructor may keep an argument under another name, or as a child."""
    for name, value in vars(old).items():
        if name.startswith("_") or name in (*_NO_MATHS, "training") or name not in vars(new):
            continue
        before, after = _comparable(value), _comparable(vars(new)[name])
        if _is_plain(before) and not _same(before, after):
            yield prefix + name, _change(before, after)
    for name, child in old.named_children():
        if (other := new._modules.get(name)) is child or name == "parametrizations":
            continue
        if other is not None and isinstance(other, class_of(child)):
            yield from _attributes(child, other, f"{prefix}{name}.")
        elif other is not None or not isinstance(child, nn.Identity):
            now = None if other is None else class_of(other).__name__
            yield prefix + name, f"{class_of(child).__name__} (now {now})"


def _comparable(value: object) -> object:
    """A function by its name, since each instance may make its own."""
    return value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else value


def _change(before: object, after: object) -> str:
    return f"{reprlib.repr(before)} (now {reprlib.repr(after)})"


def _arguments(old: nn.Module, new: nn.Module, arguments: Arguments) -> Iterator[tuple[str, str]]:
    """The arguments of the old layer's constructor that `new` has otherwise, or not at all."""
    was_handed_over = any(value is old for value in arguments.known.values())
    has_tensors = bool(inheriting.tensors_of(old))
    for name, parameter in parameters_of(class_of(old)).items():
        if name in _NO_MATHS or name in arguments.chosen or not has_setting(old, name):
            continue
        if not _is_plain(value := setting(old, parameter)):
            continue
        values = [setting(module, parameter) for module in new.modules() if has_setting(module, name)]
        if has_setting(new, name) and _is_plain(values[0]):
            if not _same(value, values[0]):
                yield name, _change(value, values[0])
        elif not (was_handed_over or name in arguments.known or any(_same(value, one) for one in values)):
            # A default says nothing of this layer, and its sizes go with its tensors.
            is_required = parameter.default is Parameter.empty
            if not (has_tensors if is_required else _same(value, parameter.default)):
                yield name, reprlib.repr(value)


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def _same(one: Any, other: Any) -> bool:
    """A size of `3` is `(3, 3)`."""
    if not (_is_plain(one) and _is_plain(other)):
        return False
    ones, others = ([*v] if isinstance(v, list | tuple) else None for v in (one, other))
    if ones is None and others is None:
        return bool(one == other)
    return (ones or [one] * len(others or ())) == (others or [other] * len(ones or ()))
