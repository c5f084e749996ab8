"""A binding ties one swapped layer to its formula, options and back end, and counts its calls."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from layerswap import backends, torch_private
from layerswap.errors import BackendError, FormulaError
from layerswap.formula import Formula, Option
from layerswap.text import suggest
from layerswap.trace.program import Program, Source, source_of
from layerswap.trace.view import Signature

# Compiled graphs hold no Python objects, so they name their binding by its `site`. Dynamo keeps a float
# symbolic, so like blocks share one graph; what it must know of a binding, it learns from the `family`.
SITES: weakref.WeakValueDictionary[float, Binding] = weakref.WeakValueDictionary()
_numbers = itertools.count(2)
_families: weakref.WeakKeyDictionary[Source, str] = weakref.WeakKeyDictionary()


class Options(MutableMapping[str, Option]):
    """A layer's options. A change takes effect on the next call."""

    def __init__(self, source: Source, values: Mapping[str, object]) -> None:
        self.source = source
        self.current = dict(source.formula.defaults)
        self.stamp = ""  # changes whenever an option that specialises does
        self.update(values)  # type: ignore[arg-type]

    def __setitem__(self, name: str, value: object) -> None:
        self.current[name] = self.source.formula.option(name, value)
        self.restamp()

    def restamp(self) -> None:
        self.stamp = repr([value for name, value in self.current.items() if name not in self.source.runtime])

    def __getitem__(self, name: str) -> Option:
        return self.current[name]

    def __delitem__(self, name: str) -> None:
        raise FormulaError(f"the option {name!r} cannot be removed; assign its default instead")

    def __iter__(self) -> Iterator[str]:
        return iter(self.current)

    def __len__(self) -> int:
        return len(self.current)

    def __repr__(self) -> str:
        return repr(self.current)


class Binding:
    def __init__(
        self,
        formula: Formula | Source,
        options: Mapping[str, object] | None = None,
        backend: str = "auto",
        strict: bool = False,
    ) -> None:
        if backend not in backends.NAMES:
            names = ", ".join(backends.NAMES)
            raise BackendError(
                f"unknown back end {backend!r}; use one of {names}.{suggest(backend, backends.NAMES)}"
            )
        self.source = formula if isinstance(formula, Source) else source_of(formula)
        self.formula = self.source.formula
        self.options = Options(self.source, options or {})
        self.backend = backend
        self.strict = strict
        self.calls = 0
        self.last_backend: str | None = None
        self.reason: str | None = None
        self.site = float(next(_numbers))
        self.family = _families.setdefault(self.source, str(self.site)) + backend + str(strict)
        self._programs: dict[tuple[Any, ...], Program] = {}
        self.shortcuts: dict[Hashable, Callable[..., dict[str, torch.Tensor]]] = {}
        SITES[self.site] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # Saved models call the constructor with these arguments: keep their order.
        return Binding, (self.source, dict(self.options), self.backend, self.strict)

    @property
    def demands_kernel(self) -> bool:
        return self.backend != "eager" and (self.strict or self.backend != "auto")

    def program(
        self,
        training: bool,
        dtype: torch.dtype,
        names: tuple[str, ...],
        kernel_size: tuple[int, ...] = (),
    ) -> Program:
        """The program for a call whose operands have `names`."""
        program = self._programs.get((self.options.stamp, training, dtype, names, kernel_size))
        if program is None:
            formula = self.formula
            optional = {"bias", *formula.inputs}
            optional |= {"weight", "running_mean", "running_var"} if formula.kind == "batch_norm" else set()
            absent = frozenset(optional - set(names))
            program = self._program(training, dtype, absent, kernel_size, "weight_hr" in names)
            self._programs[self.options.stamp, training, dtype, names, kernel_size] = program
        return program

    def _program(
        self,
        training: bool,
        dtype: torch.dtype,
        absent: frozenset[str],
        size: tuple[int, ...],
        projected: bool,
    ) -> Program:
        compute = torch.float64 if dtype == torch.float64 else torch.float32
        program = self.source.program(Signature(training, compute, absent, size, projected), self.options)
        self.options.restamp()  # tracing may have found more options that specialise
        if program.reason and self.backend != "eager":
            self.fall_back(FormulaError(program.reason), "language")
        return program

    def scalars(self, program: Program, eps: float | None) -> dict[str, float]:
        scalars = {} if eps is None else {"eps": float(eps)}
        for name in program.runtime:
            scalars[f"option.{name}"] = self.options.current[name]  # type: ignore[assignment]
        return scalars

    def fall_back(self, error: FormulaError | BackendError, topic: str | None = None) -> None:
        """Accept that the formula runs eagerly because of `error`, or raise it if a kernel was demanded."""
        if self.demands_kernel:
            raise error
        self.reason = str(error)
        self.source.warn(
            f"{error}. {self.formula.name} runs eagerly instead, which is right but slow.", topic
        )

    def prepare(
        self,
        *,
        dtype: torch.dtype,
        absent: Iterable[str] = (),
        kernel_size: Iterable[int] = (),
        projected: bool = False,
        modes: Iterable[bool] = (True, False),
    ) -> None:
        """Trace now, so that errors come at swap time."""
        backends.require(self.backend)
        absent = frozenset({*absent, *self.formula.inputs})
        if "running_mean" in absent:
            modes = (True,)
        for training in modes:
            self._program(training, dtype, absent, tuple(kernel_size), projected)

    def reads(self, name: str, training: bool) -> bool:
        """Whether a cell's results depend on the noise `name`, so that it must be drawn."""
        if torch.compiler.is_dynamo_compiling():
            return _reads(self.family, self.options.stamp, name, training)
        program = self.program(training, torch.float32, ("bias", *self.formula.inputs))
        return program.trace is None or name in program.reads


def members_of(family: str, stamp: str) -> list[Binding]:
    """The bindings of `family` with these specialising options; they all have the same programs."""
    return [each for each in list(SITES.values()) if (each.family, each.options.stamp) == (family, stamp)]


@torch_private.constant_when_compiled
def _reads(family: str, stamp: str, name: str, training: bool) -> bool:
    return members_of(family, stamp)[0].reads(name, training)
