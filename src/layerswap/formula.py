"""Formulas: the maths of one layer, and what it declares."""

from __future__ import annotations

import inspect
import keyword
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import import_module
from typing import Any, ClassVar, Literal
from weakref import WeakSet, WeakValueDictionary

import cloudpickle
import torch

from layerswap.errors import FormulaError
from layerswap.kind import Kind
from layerswap.text import suggest

Option = bool | int | float | str
Maths = Callable[..., Any]


class FormulaKind(Kind):
    """What a formula of this kind sees."""

    arguments: ClassVar[tuple[str, ...]]  # the function's positional ones
    sees: ClassVar[str] = ""  # for messages: the part of the data that one call of a formula gets
    otherwise: ClassVar[str] = ""  # for messages: the way to run code that no formula of this kind can hold
    reserved: ClassVar[tuple[str, ...]]  # names that it cannot declare
    optional: ClassVar[Mapping[str, str]]  # what a layer may lack, and the operand that shows it is there

    def takes(self, formula: Formula) -> bool:
        """Whether a formula that was written for another kind serves this one too."""
        return False


class Param:
    """An extra parameter or buffer, of shape `lead` for each channel or hidden unit.

    `init` is a number, a nested list of shape `lead`, or a function that fills the stored tensor in
    place, such as `torch.nn.init.normal_`. A `shared` parameter has one value for the whole layer:

        @ls.layer_norm(params={"alpha": ls.Param(init=0.5, shared=True)})
        def dynamic_tanh(x, layer):
            return torch.tanh(layer.alpha * x) * layer.weight + layer.bias
    """

    shared = False  # for those in models that were saved without it

    def __init__(
        self,
        *lead: int,
        init: float | Sequence[Any] | Callable[[torch.Tensor], Any] = 0.0,
        shared: bool = False,
    ) -> None:
        if not isinstance(shared, bool):
            raise FormulaError(f"Param's shared= is True or False, not {shared!r}")
        if not all(is_count(size) for size in lead):
            raise FormulaError(f"Param takes positive whole sizes, not {lead}; give the start value as init=")
        if not callable(init):
            try:
                torch.tensor(init, dtype=torch.float64, device="cpu").expand(lead)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                raise FormulaError(
                    f"Param's init={init!r} is not a number or a list of shape {lead}"
                ) from None
        self.lead = lead
        self.init = init
        self.shared = shared

    def __repr__(self) -> str:
        words = [*map(str, self.lead), f"init={self.init!r}", *["shared=True"] * self.shared]
        return f"Param({', '.join(words)})"

    def stored_width(self, width: int) -> int:
        """How many values a layer of that many channels or units keeps, for each entry of `lead`."""
        return 1 if self.shared else width  # with an axis, since FSDP shards no scalars


@dataclass(frozen=True)
class Noise:
    """Random values for each hidden unit and sample, drawn anew for each step or once for each sequence."""

    distribution: Literal["uniform", "normal"] = "uniform"
    per: Literal["step", "sequence"] = "step"

    def __post_init__(self) -> None:
        if self.distribution not in ("uniform", "normal"):
            raise FormulaError(f"Noise is 'uniform' or 'normal', not {self.distribution!r}")
        if self.per not in ("step", "sequence"):
            raise FormulaError(f"Noise is drawn per 'step' or per 'sequence', not {self.per!r}")


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """What a decorator such as `batch_norm` returns. Calling it calls the function it wraps."""

    kind: str
    fn: Maths
    name: str
    defaults: Mapping[str, Option]
    params: Mapping[str, Param] = field(default_factory=dict)
    buffers: Mapping[str, Param] = field(default_factory=dict)
    inputs: Mapping[str, float] = field(default_factory=dict)
    states: Mapping[str, float] = field(default_factory=dict)
    noise: Mapping[str, Noise] = field(default_factory=dict)
    gates: tuple[str, ...] = ()
    chunk_size: int | None = None
    pad_value: float = 0.0
    padding: Literal["causal"] | None = None
    # A side input that is added just before a final ReLU. The backward gets the result in its place.
    rectified: str | None = None
    origin: Formula | None = None  # if this is that formula, for another kind
    folded_from: str | None = None  # the name of the formula to which this adds the steps after its layer

    def __post_init__(self) -> None:
        FormulaKind.named(self.kind)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self.kind} formula {self.name}>"

    @property
    def where(self) -> str:
        """The file and line of the definition."""
        return _where(self.fn)

    @property
    def summary(self) -> str:
        """The first line of the docstring."""
        return (self.fn.__doc__ or "").strip().partition("\n")[0]

    @property
    def importable(self) -> bool:
        """Whether another process can import it by name, so that it need not be pickled by value."""
        if self.origin and self.origin.fn is self.fn:
            return self.origin.importable
        module = getattr(self.fn, "__module__", None) or "__main__"
        return module != "__main__" and getattr(sys.modules.get(module), self.name, None) is self

    @property
    def is_stock(self) -> bool:
        """Whether it is the built-in with the stock maths, and not merely named like it."""
        is_builtin = self.importable and self.fn.__module__.startswith("layerswap.builtin.")
        return is_builtin and self.name == f"stock_{self.kind}"

    def option(self, name: str, value: object) -> Option:
        """`value` as the type of the option's default, or a `FormulaError` that says why it is not one."""
        if name not in self.defaults:
            known = f"its options are {', '.join(self.defaults)}" if self.defaults else "it has none"
            raise FormulaError(f"{self.name} has no option {name!r}; {known}.{suggest(name, self.defaults)}")
        wanted = type(self.defaults[name])
        if getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar, as schedules tend to give
            value = value.item()  # type: ignore[attr-defined]
        if wanted is float and isinstance(value, int | float) and not isinstance(value, bool):
            if not is_number(value):
                raise FormulaError(f"option {name!r} of {self.name} is too large for a float")
            return float(value)
        if type(value) is not wanted:
            raise FormulaError(
                f"option {name!r} of {self.name} takes {wanted.__name__} values, not {value!r}"
            )
        if name == "chunk_size" and self.chunk_size and not is_count(value):
            raise FormulaError(f"option 'chunk_size' of {self.name} must be at least 1, not {value!r}")
        return value

    def __deepcopy__(self, memo: dict[int, Any]) -> Formula:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.origin and self.origin.fn is self.fn:
            return as_kind, (self.origin, self.kind)
        if self.importable:
            return _import_formula, (self.fn.__module__, self.name)
        state = {f.name: getattr(self, f.name) for f in fields(self)}
        return _load_formula, (cloudpickle.dumps(state),)


_DEFINED: WeakSet[Formula] = WeakSet()
_OTHER_KINDS: WeakValueDictionary[tuple[int, str], Formula] = WeakValueDictionary()


# Saved models name these three functions: keep their names and arguments.
def as_kind(formula: Formula, kind: str) -> Formula:
    """`formula` for another kind of layer, which must show it the same arguments."""
    formula = formula.origin if formula.origin and formula.origin.fn is formula.fn else formula
    if kind == formula.kind:
        return formula
    if not FormulaKind.named(kind).takes(formula):
        why = ", since it takes a batch in chunks" if formula.chunk_size else ""
        raise FormulaError(f"{formula.name} is for {formula.kind} and not for {kind}{why}")
    return _OTHER_KINDS.setdefault((id(formula), kind), replace(formula, kind=kind, origin=formula))


def _import_formula(module: str, name: str) -> Formula:
    formula = getattr(import_module(module), name, None)
    if not isinstance(formula, Formula):
        raise FormulaError(f"the saved model uses the formula {module}:{name}, which is no longer there")
    return formula


def _load_formula(payload: bytes) -> Formula:
    state = cloudpickle.loads(payload)
    if "+" in state["name"]:  # versions 1 and 2 said so in the name alone
        state.setdefault("folded_from", state["name"].partition("+")[0])
    return Formula(**state)


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def is_number(value: object) -> bool:
    """Whether `value` is a float, or an int that can become one."""
    return isinstance(value, float) or (isinstance(value, int) and abs(value) <= sys.float_info.max)


def _where(fn: Maths) -> str:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(fn)


def _read_options(kind: FormulaKind, fn: Maths) -> dict[str, Option]:
    parameters = inspect.signature(fn).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(positional) != len(kind.arguments):
        raise FormulaError(
            f"{_where(fn)}: a {kind.name} formula takes ({', '.join(kind.arguments)}), "
            f"then its options after a *{f'. {kind.otherwise}' if kind.otherwise else ''}"
        )
    options = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    for name, default in options.items():
        if isinstance(default, float):
            options[name] = float(default)
        elif type(default) not in (bool, int, str):
            raise FormulaError(
                f"{_where(fn)}: option {name!r} needs a bool, int, float or str as its default"
            )
    return options


def _check_declared(kind: FormulaKind, fn: Maths, tables: Mapping[str, Mapping[str, Any]]) -> None:
    types: dict[str, Any] = {"params": Param, "buffers": Param, "noise": Noise}
    taken = {*kind.reserved, "training", "x", "y", "batch_sizes"}
    for argument, table in tables.items():
        for name, value in table.items():
            if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
                raise FormulaError(f"{_where(fn)}: {name!r} in {argument}= cannot be read as layer.<name>")
            if name in taken:
                raise FormulaError(f"{_where(fn)}: the name {name!r} in {argument}= is taken; choose another")
            if not (isinstance(value, types[argument]) if argument in types else is_number(value)):
                wanted = f"an ls.{types[argument].__name__}" if argument in types else "a number"
                raise FormulaError(f"{_where(fn)}: {argument}[{name!r}] must be {wanted}, not {value!r}")
            if argument == "buffers" and value.shared:
                raise FormulaError(f"{_where(fn)}: each channel tracks its own {name!r}; remove shared=True")
            taken.add(name)


def _with_declarations_of(old: Formula, kind: str, tables: dict[str, Any]) -> dict[str, Any]:
    """A formula that is decorated again keeps each name that the new `tables` do not declare."""
    given, merged = {name for table in tables.values() for name in table}, dict(tables)
    for argument in ("params", "buffers", "inputs", "states", "noise"):
        kept = {name: one for name, one in getattr(old, argument).items() if name not in given}
        if argument in tables:
            merged[argument] = kept | tables[argument]
        elif kept:
            raise FormulaError(f"{old.where}: {old.name} declares {argument}=, which ls.{kind} does not take")
    return merged


def unfolded_name(formula: Formula) -> str:
    return formula.folded_from or formula.name


def without_fold(formula: Formula) -> Formula:
    """The formula from which that of a layer in a graph was composed, or else `formula` itself."""
    if formula.folded_from is None:
        return formula
    return inspect.getclosurevars(formula.fn).nonlocals["formula"]  # type: ignore[no-any-return]


def defined_formulas() -> list[Formula]:
    """Those that the decorators have made in this process, and that are still in use."""
    return list(_DEFINED)


def define(kind: str, fn: Maths | None, tables: dict[str, Any], **settings: Any) -> Any:
    """What a kind's decorator returns. `tables` are its arguments that declare tensors by name."""
    for argument, table in tables.items():
        if not isinstance(table, Mapping | None):
            raise FormulaError(f"{argument}= takes a dict from names to declarations, not {table!r}")

    def decorate(fn: Maths) -> Formula:
        declared: dict[str, Any] = {argument: dict(table or {}) for argument, table in tables.items()}
        if isinstance(fn, Formula):
            declared = _with_declarations_of(fn, kind, declared)
            fn = fn.fn
        if not callable(fn):
            raise FormulaError(f"ls.{kind} decorates a function, not {fn!r}; give its settings by keyword")
        _check_declared(FormulaKind.named(kind), fn, declared)
        defaults = _read_options(FormulaKind.named(kind), fn)
        if settings.get("chunk_size"):
            if "chunk_size" in defaults:
                raise FormulaError(f"{_where(fn)}: chunk_size= makes that option itself; read x.shape[0]")
            defaults["chunk_size"] = settings["chunk_size"]
        name = getattr(fn, "__name__", type(fn).__name__)
        _DEFINED.add(formula := Formula(kind, fn, name, defaults, **declared, **settings))
        return formula

    return decorate if fn is None else decorate(fn)
