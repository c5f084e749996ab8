"""The swapped layer: its own class's code, with the formula in the place of the scan functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache, partial, wraps
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from layerswap.errors import LayerSwapError, RuleError
from layerswap.formula import Formula
from layerswap.kinds.scan.redirect import Reached, wraps_a_function
from layerswap.kinds.scan.strays import stray_behind, stray_in_attributes, stray_in_code
from layerswap.kinds.scan.table import FORMS
from layerswap.kinds.scan.visits import stand_in, visiting
from layerswap.layers.base import Swapped
from layerswap.layers.extras import Extra, extras_for
from layerswap.layers.reach import users_class
from layerswap.torch_private.compiling import constant_when_compiled

# The attributes by which layers tell their number of channels, or of heads.
_WIDTHS = {"ssm": ("d_ssm", "d_inner", "intermediate_size"), "delta_rule": ("num_v_heads", "num_heads")}
_REDIRECTED: list[_Redirected] = []


class Finding(NamedTuple):
    kind: str
    trouble: str | None  # why it cannot be swapped


def finding(module: nn.Module) -> Finding | None:
    """None unless its `forward` reaches a scan function."""
    if wraps_a_function(module):
        return None
    found, names = _class_finding(users_class(module))
    if stray := stray_in_attributes(module, names, is_layer=found is not None):
        return Finding(FORMS[stray.scan].kind, stray.why)
    return found


@lru_cache(maxsize=4096)
def _class_finding(cls: type) -> tuple[Finding | None, set[str]]:
    """With the names of all globals and attributes in the code that `forward` reaches."""
    waiting, seen, methods = ["forward"], {"forward"}, list[Reached]()
    while waiting:
        name = waiting.pop()
        for member in (vars(base)[name] for base in _own_classes(cls) if name in vars(base)):
            function = _function(member)
            if function is None or function.__name__ in FORMS:
                if stray := stray_behind(member, seen, f"its class attribute {name!r}"):
                    return Finding(FORMS[stray.scan].kind, stray.why), seen
                continue
            methods.append(reached := Reached(function))
            waiting += reached.names - seen
            seen |= reached.names
            if reached.names.isdisjoint({"super", name}):
                break
    kinds = {target.function.form.kind for reached in methods for target in reached.targets.values()}
    kinds |= {
        FORMS[name].kind for reached in methods if reached.troubles for name in reached.names & FORMS.keys()
    }
    if not kinds:
        return None, seen
    troubles = [trouble for reached in methods for trouble in reached.troubles]
    troubles += ["it runs both a selective scan and a delta rule; give each a module"] * (len(kinds) > 1)
    # Other code may call any method, as a decoder calls `step`.
    for name, member in (pair for base in _own_classes(cls) for pair in vars(base).items()):
        if name.startswith("__") and name != "__call__":
            continue
        function = _function(member)
        if function is None or function.__name__ in FORMS or name == "__call__":
            stray = stray_behind(member, seen, f"its class attribute {name!r}")
        else:
            stray = stray_in_code(reached := Reached(function))
            troubles, seen = troubles + reached.troubles, seen | reached.names
        troubles += [stray.why] if stray else []
    return Finding(min(kinds), next(iter(troubles), None)), seen


def _own_classes(cls: type) -> list[type]:
    """Those among its bases that may have code which reaches a scan."""
    homes = ("torch.nn.modules.", "builtins")
    return [
        base
        for base in cls.__mro__
        if "_layerswap_parts" in vars(base) or not base.__module__.startswith(homes)
    ]


def _function(member: object) -> FunctionType | None:
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    return function if isinstance(function, FunctionType) else None


class _Redirected:
    """The copy of a method, made again whenever a global that it reads has been replaced."""

    def __init__(self, reached: Reached) -> None:
        self.method, self.number = reached.method, len(_REDIRECTED)
        self._take(reached)
        _REDIRECTED.append(self)

    def _take(self, reached: Reached) -> None:
        self.copy = reached.copy(stand_in) if reached.targets else self.method
        self.read = reached.globals_read() or self.read

    def refresh(self) -> None:
        for scope, name, value in self.read:
            if scope.get(name) is not value:
                self.read = [(scope, name, scope.get(name)) for scope, name, _ in self.read]
                return self._take(Reached(self.method))

    read: list[tuple[dict[str, Any], str, Any]] = []


@constant_when_compiled
def _refresh(number: int) -> None:
    _REDIRECTED[number].refresh()


def _entry(redirected: _Redirected, has_self: bool) -> Callable[..., Any]:
    @wraps(redirected.method)
    def entry(*args: Any, **kwargs: Any) -> Any:
        _refresh(redirected.number)
        if not has_self:
            return redirected.copy(*args, **kwargs)
        return visiting(args[0], partial(redirected.copy, args[0]), args[1:], kwargs)

    return entry


@cache
def _overriding(cls: type) -> type | None:
    """A subclass that overrides each of the methods of `cls` itself that reach a scan, if it has any."""
    namespace: dict[str, Any] = {}
    for name, member in vars(cls).items():
        function = _function(member)
        if function and not name.startswith("__") and (reached := Reached(function)).targets:
            entry = _entry(_Redirected(reached), has_self=member is function)
            namespace[name] = entry if member is function else type(member)(entry)
    return type(cls.__name__, (cls,), {**namespace, "__module__": __name__}) if namespace else None


# Saved models name this class: keep its name and module.
class SwappedScan(Swapped):
    _layerswap_name: str

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        base, mixin = vars(cls).get("_layerswap_parts", (None, None))
        if mixin is SwappedScan:
            cls._layerswap_name = base.__name__

    @staticmethod
    def _bases_for(base: type) -> tuple[type, ...]:
        """Each class's copies go just above it, so that `super().forward` in a subclass finds them too."""
        above = [_overriding(cls) for cls in _own_classes(base)]
        return (SwappedScan, above[0] or base, *filter(None, above[1:]))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The visit starts here, since a tool may put a kernel in the place of this instance's `forward`.
        return visiting(self, super().__call__, args, kwargs)

    @staticmethod
    def _extras(layer: Any, formula: Formula) -> list[Extra]:
        widths = (getattr(layer, name, None) for name in _WIDTHS[formula.kind])
        width = next((one for one in widths if isinstance(one, int)), 0)
        extras = extras_for(formula, width)
        if any(0 in extra.shape for extra in extras):
            raise RuleError(
                f"{formula.name} adds tensors, but the layer does not say how wide it is; "
                f"give it the attribute {_WIDTHS[formula.kind][-1]}"
            )
        return extras

    def reset_parameters(self) -> None:
        getattr(super(Swapped, self), "reset_parameters", tuple)()
        self._reset_added()

    def extra_repr(self) -> str:
        return super().extra_repr().removeprefix(", ")

    def __prepare_scriptable__(self) -> None:
        raise LayerSwapError(
            f"torch.jit.script would compile the stock maths into {type(self).__name__}; "
            "use torch.compile or torch.export"
        )
