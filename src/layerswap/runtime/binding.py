"""A binding ties one swapped layer to its formula, options and back end, and holds its plans."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from layerswap import backends, torch_private
from layerswap.errors import BackendError, FormulaError
from layerswap.formula import Formula
from layerswap.kinds import kind_named
from layerswap.runtime.options import Options
from layerswap.text import suggest
from layerswap.trace.program import Program, Source, source_of
from layerswap.trace.view import Side, Signature

if TYPE_CHECKING:
    from layerswap.fold.folds import Fold
    from layerswap.runtime.plan import CallPlan

# A compiled graph holds no Python objects. It takes a `layer_id` as an input, so that like blocks share one
# graph, and learns what it must know while compiling from any member of the `program_group`.
BINDINGS: weakref.WeakValueDictionary[int, Binding] = weakref.WeakValueDictionary()
_ids = itertools.count(2)  # compilers treat 0 and 1 as constants
_groups: weakref.WeakKeyDictionary[Source, str] = weakref.WeakKeyDictionary()


class Binding:
    fold: Fold | None = None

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
        self.kind = kind_named(self.formula.kind)
        self.options = Options(self.source, options or {})
        self.backend = backend
        self.strict = strict
        self.calls = 0
        self.last_backend: str | None = None
        self.reason: str | None = None
        self.layer_id = next(_ids)
        self.layer_id_input = torch_private.dynamic_int(self.layer_id)
        self.program_group = _groups.setdefault(self.source, str(self.layer_id)) + backend + str(strict)
        self.plans: dict[Hashable, list[CallPlan]] = {}
        self._programs: dict[tuple[Any, ...], Program] = {}
        BINDINGS[self.layer_id] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # Saved models call the constructor with these arguments: keep their order.
        arguments = (self.source, dict(self.options), self.backend, self.strict)
        return Binding, arguments, self.fold and {"fold": self.fold}

    def shown_name(self, training: bool) -> str:
        """The formula's, with the steps that are folded into it in this mode."""
        return self.fold.name(self, training) if self.fold else self.formula.name

    def program(
        self,
        training: bool,
        dtype: torch.dtype,
        names: tuple[str, ...],
        kernel_size: tuple[int, ...] = (),
        sides: tuple[Side, ...] = (),
    ) -> Program:
        """The program for a call whose operands have `names`."""
        program = self._programs.get((self.options.stamp, training, dtype, names, kernel_size, sides))
        if program is None:
            optional = {**self.kind.optional, **{name: name for name in self.formula.inputs}}
            absent = frozenset(name for name, operand in optional.items() if operand not in names)
            compute = torch.float64 if dtype == torch.float64 else torch.float32
            signature = Signature(training, compute, absent, kernel_size, "weight_hr" in names, sides)
            program = self.source.program(signature, self.options)
            self.options.refresh()
            if program.reason and self.backend != "eager":
                self.fall_back(FormulaError(program.reason), "language")
            self._programs[self.options.stamp, training, dtype, names, kernel_size, sides] = program
        return program

    def prepare(
        self,
        dtype: torch.dtype,
        names: Collection[str],
        kernel_size: tuple[int, ...] = (),
        modes: Collection[bool] = (True, False),
    ) -> None:
        """Trace for a layer with the stock operands `names`."""
        backends.require(self.backend)
        for training in modes:
            self.program(training, dtype, tuple(names), kernel_size)

    def fall_back(self, error: FormulaError | BackendError, topic: str | None = None) -> None:
        """Accept that the formula runs eagerly because of `error`, or raise it if a kernel was demanded."""
        if self.backend != "eager" and (self.strict or self.backend != "auto"):
            raise error
        self.reason = str(error)
        self.source.warn(
            f"{error}. {self.formula.name} runs eagerly instead, which is right but slow.", topic
        )


def members_of(program_group: str, stamp: str) -> list[Binding]:
    """The bindings of a group that have these specialising options, and so the same programs."""
    return [
        each
        for each in list(BINDINGS.values())
        if (each.program_group, each.options.stamp) == (program_group, stamp)
    ]
