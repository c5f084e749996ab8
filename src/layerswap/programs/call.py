"""A program, one call of it, and what a kind says about such calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Self

import torch
from torch import Tensor
from typing_extensions import TypeVar

from layerswap.errors import FormulaError, LayerSwapError, warn
from layerswap.formula import Option
from layerswap.ir import Ref, Role, Trace, option
from layerswap.kind import Kind
from layerswap.loading import describe
from layerswap.programs.layout import Spec
from layerswap.programs.packing import Data, Unstorable, key_in, packed, typed, unpacked

Tensors = dict[str, Tensor]
_PROGRAMS: dict[str, Program] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Program(ABC):
    """The traced maths of a formula, or of a step of `ls.unroll`, with what has been built from it."""

    name: str
    kind: CallKind[Any]
    dtype: torch.dtype  # of the maths
    trace: Trace | None
    reason: str | None = None  # why there is no trace: the maths is outside the kernels' language
    differentiable: tuple[str, ...]  # the outputs that a gradient arrives at: `y`, then the states
    buffers: tuple[str, ...] = ()  # the operands that a call may change
    side_inputs: tuple[str, ...] = ()
    noise: tuple[str, ...] = ()
    rectified: str | None = None  # as in `Formula`
    fixed: Mapping[str, Option] = field(default_factory=dict)  # the options that are constants of the trace
    runtime: tuple[str, ...] = ()  # and the float options that are inputs of it
    kernels: dict[Any, Any] = field(default_factory=dict)  # for the back ends to cache in
    derived: dict[Any, Any] = field(default_factory=dict)  # for `per_program`
    replays: dict[Any, Any] = field(default_factory=dict)  # for the registered ops

    @cached_property
    @abstractmethod
    def key(self) -> str:
        """Names the program in compiled and exported graphs. Equal keys mean equal maths."""

    @cached_property
    @abstractmethod
    def learns(self) -> frozenset[str]:
        """The operands that get a gradient."""

    @property
    @abstractmethod
    def frozen(self) -> frozenset[str]:
        """The operands that would get a gradient, had they needed one when it was traced."""

    @cached_property
    def with_maths(self) -> str:
        """Its key and its maths, from which `program_for` makes it again in any process."""
        try:
            return packed(self.key, {"kind": self.kind.name, "name": self.name, **self.kind.to_data(self)})
        except Unstorable as error:
            warn(
                f"the exported program cannot carry the maths of {self.name}: {error}. "
                "A process that loads it must first run a like model"
            )
            return self.key

    @abstractmethod
    def widened(self, dtype: torch.dtype) -> Self:
        """The same maths for the eager back end to do in `dtype`, as a check's reference."""

    @property
    def ir(self) -> Trace:
        if self.trace is None:
            raise FormulaError(self.reason)
        return self.trace

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """The differentiable ones, then the buffers that the maths moves."""
        moved = (ref.name for ref in self.ir.outputs if ref.name in self.buffers)
        return tuple(dict.fromkeys([*self.differentiable, *moved]))

    @cached_property
    def reads(self) -> frozenset[str]:
        """The operands that the maths reads."""
        return frozenset(ref.name for ref in self.ir.inputs if ref.role is Role.OPERAND)

    def register_with(self, operands: Sequence[str]) -> None:
        """Register the same maths with these names for its operands, if an earlier version named them so."""
        return


def register(program: Program) -> None:
    """An exported graph may ask for it, even after its layers are gone."""
    _PROGRAMS.setdefault(program.key, program)


def program_for(key: str, operands: Sequence[str] = ()) -> Program:
    """`operands` are the names that a stored graph gives them."""
    if key not in _PROGRAMS and (
        bare := key_in(key)
    ):  # its source, if it is here, has second derivatives too
        return _PROGRAMS.setdefault(key, _PROGRAMS.get(bare) or loaded(key))
    if key not in _PROGRAMS and operands:
        for known in [known for known in _PROGRAMS.values() if known.name == key.rpartition(".")[0]]:
            known.register_with(operands)
    if key not in _PROGRAMS:
        raise LayerSwapError(
            f"this graph calls the formula {key}, which this process does not know. First swap the same "
            "formula, with the same options, into a layer like the exported one; if the graph was exported "
            "under ls.feed, run that layer once under ls.feed too"
        )
    return _PROGRAMS[key]


def loaded(text: str) -> Program:
    """The program whose `with_maths` is `text`. It runs nothing that the text holds."""
    try:
        data = unpacked(text)
        # Under another name it has another key, and never takes the place of a program that has its source.
        program: Program = CallKind.named(data["kind"]).from_data(
            f"exported {typed(data['name'], str)}", data
        )
    except Exception as error:  # damaged data can raise nearly anything
        why = str(error) if isinstance(error, LayerSwapError) else describe(error)
        raise LayerSwapError(f"this graph's maths for {key_in(text)} cannot be loaded: {why}") from error
    register(program)
    return program


P = TypeVar("P", bound=Program, default=Program)
P_co = TypeVar("P_co", bound=Program, default=Program, covariant=True)


class Call(NamedTuple, Generic[P_co]):
    """`tensors` may have any strides, and parameters another float dtype than `x`, which comes first."""

    program: P_co
    tensors: Tensors
    numbers: dict[Ref, float]  # the kind's own, then the float options
    geometry: Any  # the family's named tuple

    @property
    def x(self) -> Tensor:
        return self.tensors["x"]

    @property
    def options(self) -> dict[str, Option]:
        return {**self.program.fixed, **{name: self.numbers[option(name)] for name in self.program.runtime}}

    @property
    def learning(self) -> list[str]:
        """The operands that can get a gradient."""
        return [name for name in self.tensors if name in self.program.learns]

    def per_channel(self, ref: Ref) -> Tensor | float:
        """A number, or a view of the entry `ref` of an operand that has its channels first."""
        if ref in self.numbers:
            return self.numbers[ref]
        tensor = self.tensors[ref.name]
        return tensor if tensor.ndim == 1 else tensor.flatten(1)[:, ref.at]

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Call[P_co]:
        return Call(self.program, {**self.tensors, **tensors}, self.numbers, self.geometry)


# From a call and the gradients that have arrived, to those of its operands.
Differentiate = Callable[[Call[Any], Tensors], Sequence[Tensor | None]]


class CallKind(Kind, Generic[P]):
    on_host: ClassVar[tuple[str, ...]] = ()  # operands that may lie on the CPU
    skips_unused_outputs: ClassVar[bool] = False  # whether it has a `backward_from`

    def flatten(self, geometry: Any) -> list[int]:
        return [int(field) for field in geometry]

    @abstractmethod
    def unflatten(self, fields: Sequence[int]) -> Any: ...

    @abstractmethod
    def check(self, call: Call[P]) -> None:
        """Raise if the shapes of the operands do not fit the program, or one another."""

    @abstractmethod
    def to_data(self, program: P) -> Data:
        """The program in terms of JSON. Raises `Unstorable`."""

    @abstractmethod
    def from_data(self, name: str, data: Data) -> P:
        """`data` comes from a file, and must be checked."""

    def local(self, geometry: Any) -> Any:
        """The same call with no other process taking part: `geometry` itself, if none does."""
        return geometry

    def counts_as(self, call: Call[P]) -> int:
        """For how many calls it stands in `report` and `verify`."""
        return 1

    @abstractmethod
    def outputs(self, call: Call[P]) -> dict[str, Spec]:
        """In the order of `program.outputs`."""

    def saved(self, call: Call[P]) -> dict[Ref, Spec]:
        """What every kernel's forward hands to the backward. One with an operand's name takes its place."""
        return {}

    def backward_from(
        self, program: P, arrived: Collection[str], needs: Sequence[str], backend: str
    ) -> Differentiate | None:
        """A backward from only the outputs `arrived`, if zeros for the others would not give the same."""
        return None

    def pure(self, call: Call[P]) -> Call[P]:
        """The same call, but changing no operand. `commit` then makes those changes from its outputs."""
        return call

    def lasting_copies(self, program: P, tensors: Tensors) -> Tensors:
        """Of the operands that `commit` changes before the backward. No compiler may drop them."""
        return {}

    def commit(self, call: Call[P], outputs: Tensors) -> None:
        pass

    def commits_in_kernel(self, program: P) -> bool:
        """Whether a kernel can take the call as it stands, while it changes its operands."""
        return True


def stacked(call: Call, columns: Mapping[Ref, Tensor], names: Sequence[str]) -> list[Tensor]:
    """Tensors shaped as the operands `names`, from a column for each entry, or one that holds all entries."""
    found = []
    for name in names:
        parts = [columns[ref] for ref in sorted(columns) if ref.name == name]
        # Stacking copies, or two parameters with one gradient would share its memory as their `.grad`.
        found.append(torch.stack(parts, 1).reshape(call.tensors[name].shape))
    return found
