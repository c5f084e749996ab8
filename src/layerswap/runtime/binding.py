"""A binding ties one swapped layer to its formula, options and back end, and holds its plans."""

from __future__ import annotations

import weakref
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from layerswap import backends
from layerswap.backends.kind import KernelKind
from layerswap.errors import FormulaError
from layerswap.formula import Formula, Option
from layerswap.onnx.kind import OnnxKind
from layerswap.programs import stored
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaCall, FormulaProgram, Source, source_of
from layerswap.programs.packing import Data
from layerswap.runtime.options import Options, as_bits
from layerswap.runtime.runner import RUNNERS, Runner, graph_takes_inputs
from layerswap.torch_private.compiling import constant_when_compiled
from layerswap.trace.kind import TracedKind
from layerswap.trace.view import Side, Signature

# While it compiles a graph, Dynamo learns what it must know from any member of a `program_group`.
_groups: weakref.WeakKeyDictionary[Source, str] = weakref.WeakKeyDictionary()


class BoundKind(TracedKind, KernelKind[FormulaProgram], OnnxKind):
    """What a binding asks of its kind, to make a call from a layer's tensors."""

    @abstractmethod
    def geometry(self, binding: Binding, tensors: Tensors, *settings: Any) -> Any:
        """Check a call's operands, which the kernels index unchecked, and describe it in a named tuple."""

    @abstractmethod
    def check_shapes(self, formula: Formula, tensors: Tensors, geometry: Any) -> None:
        """The part of `geometry`'s checks that compares the operands with one another."""

    def check(self, call: FormulaCall) -> None:
        self.check_shapes(call.program.formula, call.tensors, call.geometry)

    def to_data(self, program: FormulaProgram) -> Data:
        return stored.to_data(program)

    def from_data(self, name: str, data: Data) -> FormulaProgram:
        return stored.from_data(self, name, data)

    def kernel_size(self, geometry: Any) -> tuple[int, ...]:
        return ()

    def sides(self, formula: Formula, tensors: Tensors, learning: Collection[str]) -> tuple[Side, ...]:
        """As in `Signature`. A kind that takes side inputs must list each that is `learning`."""
        return ()

    def shapes(self, formula: Formula, tensors: Tensors) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """As in `Signature`."""
        return ()

    def program(self, source: Source, signature: Signature, options: Mapping[str, Option]) -> Any:
        """The program that a layer's call runs."""
        return source.program(signature, options)

    def protected(self, binding: Binding, call: FormulaCall) -> FormulaCall:
        """A pure call on operands that will still be the same in its backward, and in a recomputation."""
        return call


class Binding(Runner):
    kind: BoundKind
    fold: Any = None  # a `Fold`, if the steps after the layer may run in its kernel
    visits = 0  # the calls that `calls` may lack: traced or uncounted

    def __init__(
        self,
        formula: Formula | Source,
        options: Mapping[str, object] | None = None,
        backend: str = "auto",
        strict: bool = False,
    ) -> None:
        self.source = formula if isinstance(formula, Source) else source_of(formula)
        self.formula = self.source.formula
        super().__init__(self.formula.name, backend, strict)
        self.is_stock = self.formula.is_stock
        self.kind = BoundKind.named(self.formula.kind)
        self.options = Options(self.source, options or {})
        self.program_group = _groups.setdefault(self.source, str(self.layer_id)) + backend + str(strict)
        self._programs: dict[tuple[Any, ...], FormulaProgram] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Saved models call the constructor with these arguments: keep their order.
        arguments = (self.source, dict(self.options), self.backend, self.strict)
        return Binding, arguments, self.fold and {"fold": self.fold}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["fold"].attach(self)

    def shown_name(self, training: bool) -> str:
        """The formula's, with the steps that are folded into it in this mode."""
        return str(self.fold.name(self, training)) if self.fold else self.formula.name

    def program(
        self,
        training: bool,
        dtype: torch.dtype,
        names: tuple[str, ...],
        kernel_size: tuple[int, ...] = (),
        sides: tuple[Side, ...] = (),
        shapes: tuple[Any, ...] = (),
    ) -> FormulaProgram:
        """The program for a call whose operands have `names`."""
        traits = training, dtype, names, kernel_size, sides, shapes
        program = self._programs.get((self.options.stamp, traits))
        if program is None:
            optional = {**self.kind.optional, **{name: name for name in self.formula.inputs}}
            absent = frozenset(name for name, operand in optional.items() if operand not in names)
            compute = torch.float64 if dtype == torch.float64 else torch.float32
            signature = Signature(training, compute, absent, kernel_size, "weight_hr" in names, sides, shapes)
            program = self.kind.program(self.source, signature, self.options)
            self.options.refresh()
            if program.reason and self.backend != "eager":
                self.fall_back(FormulaError(program.reason), "language")
            self._programs[self.options.stamp, traits] = program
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

    def warn(self, message: str, topic: str | None) -> None:
        self.source.warn(message, topic)

    def protected(self, call: FormulaCall) -> FormulaCall:
        return self.kind.protected(self, self.kind.pure(call))

    def option_bits(self, names: Sequence[str]) -> list[int]:
        if graph_takes_inputs():
            return [self.options.bits[name] for name in names]
        return [_constant_bits(self.layer_id, name) for name in names]


def binding_with(layer_id: int) -> Binding | None:
    """None if the layer is gone."""
    runner = RUNNERS.get(layer_id)
    return runner if isinstance(runner, Binding) else None


@constant_when_compiled
def _constant_bits(layer_id: int, name: str) -> int:
    binding = binding_with(layer_id)
    assert binding
    return as_bits(binding.options.floats[name])


def members_of(program_group: str, stamp: str) -> list[Binding]:
    """The bindings of a group that have these specialising options, and so the same programs."""
    bindings = [runner for runner in list(RUNNERS.values()) if isinstance(runner, Binding)]
    return [each for each in bindings if (each.program_group, each.options.stamp) == (program_group, stamp)]
