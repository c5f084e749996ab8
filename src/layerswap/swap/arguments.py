"""The arguments of a replacement's constructor, and which of them the old layer can give."""

from __future__ import annotations

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from layerswap.errors import LayerSwapError, RuleError
from layerswap.layers.reach import users_class
from layerswap.loading import describe

_OLD_LAYER = ("module", "layer", "old")
_FROM_INPUT = ("channels", "num_channels", "num_features", "in_channels", "shape", "ndim")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass
class Arguments:
    known: dict[str, Any]
    chosen: set[str]  # those that the user gave, in `with:` or in a `functools.partial`
    from_input: list[str] = field(default_factory=list)
    passed_on: set[str] = field(default_factory=set)  # meant for a base class, through `**kwargs`


def class_of(layer: nn.Module) -> type:
    """The class that the user built, before any swap or parametrization."""
    cls = users_class(layer)
    return type_before_parametrizations(layer) if cls is type(layer) else cls


def name_of_factory(factory: Any) -> str:
    target = _unwrapped(factory)
    return str(getattr(target, "__name__", type(target).__name__))


def is_subclass(factory: Any, old: nn.Module) -> bool:
    target = _unwrapped(factory)
    return isinstance(target, type) and issubclass(target, class_of(old))


def _unwrapped(factory: Any) -> Any:
    return _unwrapped(factory.func) if isinstance(factory, partial) else factory


def parameters_of(factory: Callable[..., Any]) -> dict[str, Parameter]:
    """Its named parameters, and those of the base classes to which its `**kwargs` lead."""
    cls, signatures = _unwrapped(factory), [inspect.signature(factory)]
    for base in cls.__mro__ if isinstance(cls, type) and issubclass(cls, nn.Module) else ():
        if base is nn.Module or not _takes_any_keyword(signatures[-1]):
            break
        if init := vars(base).get("__init__"):
            # torch's recurrent layers take `*args, **kwargs`, and declare the truth in an overload.
            declared = typing.get_overloads(init) if inspect.isfunction(init) else ()
            signatures.append(inspect.signature(partial(next(iter(declared), init), None)))
    found: dict[str, Parameter] = {}
    for signature in signatures:
        found = {name: p for name, p in signature.parameters.items() if p.kind not in _VARIADIC} | found
    return found


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(p.kind is Parameter.VAR_KEYWORD for p in signature.parameters.values())


def has_setting(layer: nn.Module, name: str) -> bool:
    """Whether `name` is an attribute of this layer, and not one of every module, such as `type`."""
    return _is_computed(layer, name) or (not hasattr(nn.Module, name) and hasattr(layer, name))


def _is_computed(layer: nn.Module, name: str) -> bool:
    return name in getattr(layer, "parametrizations", ())  # reading it could advance a spectral norm


def setting(layer: nn.Module, parameter: Parameter) -> Any:
    """The layer's attribute as the constructor takes it: `bias` is a tensor, but is asked for as a flag."""
    if not (isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")):
        return getattr(layer, parameter.name)
    value = _is_computed(layer, parameter.name) or getattr(layer, parameter.name)
    is_part = isinstance(value, Tensor | nn.Module) or parameter.name in layer._parameters
    return value is not None if is_part else value


def fill(factory: Callable[..., Any], old: nn.Module, options: Mapping[str, Any], inherit: bool) -> Arguments:
    """The factory's arguments that are known now, and those that must come from an input."""
    arguments = Arguments(dict(options), {*options, *getattr(factory, "keywords", ())})
    own = inspect.signature(factory).parameters
    for name, parameter in parameters_of(factory).items():
        if name in arguments.chosen:
            continue
        if name not in own or parameter.default is not parameter.empty:
            if inherit and has_setting(old, name):
                arguments.known[name] = setting(old, parameter)
                arguments.passed_on |= {name} - own.keys()
        elif name in _OLD_LAYER:
            arguments.known[name] = old
        elif hasattr(old, name):
            arguments.known[name] = setting(old, parameter)
        elif name in _FROM_INPUT:
            arguments.from_input.append(name)
        else:
            raise RuleError(
                f"the factory needs {name!r}; give it in with:, or name it `module` for the old layer, "
                "`channels`, `ndim` or `shape` for its input, or as one of the old layer's attributes"
            )
    return arguments


def construct(factory: Callable[..., Any], arguments: Arguments, more: Mapping[str, Any]) -> nn.Module | None:
    name = name_of_factory(factory)
    try:
        module = factory(**arguments.known, **more)
    except LayerSwapError:
        raise
    except Exception as error:
        # Only the call can show which of its base's arguments a subclass gives by itself.
        twice = re.search(r"multiple values for (?:keyword )?argument '(\w+)'", str(error))
        if isinstance(error, TypeError) and twice and twice[1] in arguments.passed_on:
            arguments.passed_on.remove(twice[1])
            del arguments.known[twice[1]]
            return construct(factory, arguments, more)
        raise RuleError(f"{name} failed: {describe(error)}") from error
    if not isinstance(module, nn.Module | None):
        raise RuleError(f"{name} gives a {type(module).__name__}, not a torch.nn.Module")
    return module
