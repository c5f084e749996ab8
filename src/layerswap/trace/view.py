"""Call a formula on named tensors, and check what it returns. Tracing and the eager back end both do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layerswap.errors import FormulaError
from layerswap.formula import Formula, Option
from layerswap.text import suggest
from layerswap.trace.shapes import is_about_shapes, what_it_sees

Side = tuple[str, str, bool]  # a side input's name, its form in the kind's own terms, and whether it learns


@dataclass(frozen=True)
class Signature:
    """All that a trace depends on, besides the formula and its options."""

    training: bool
    dtype: torch.dtype  # what the maths is done in: float32 or float64
    absent: frozenset[str]  # the tensors that the layer lacks, and the side inputs that were not fed
    kernel_size: tuple[int, ...] = ()
    projected: bool = False
    sides: tuple[Side, ...] = ()  # the side inputs that learn, or have another form than the kind's usual one
    shapes: tuple[
        tuple[str, tuple[int, ...]], ...
    ] = ()  # of the operands, if a kernel is for one set of them


class Layer:
    """The `layer` argument of a formula."""

    def __init__(self, values: Mapping[str, Any], read: set[str]) -> None:
        vars(self).update(__values__=values, __read__=read)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("__values__", {})
        if name not in values:
            raise AttributeError(
                f"layer has no {name!r}; it offers {', '.join(values)}.{suggest(name, values)}"
            )
        self.__read__.add(name)
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"layer.{name} cannot be assigned to; a buffer changes through layer.track")


class View:
    """One call of a formula, for one channel, one sample or one output element. Its kind fills it in."""

    def __init__(
        self,
        formula: Formula,
        signature: Signature,
        operands: Mapping[str, Any],
        options: Mapping[str, Option | Tensor],
        read: set[str] | None = None,
    ) -> None:
        """`read` gains the names that the formula reads from `layer`."""
        self.formula, self.signature, self.options = formula, signature, options
        self.values = dict(operands)  # what `layer` offers
        self.outputs: dict[str, Any] = {}
        self._args: tuple[Any, ...] = ()
        self._read = set() if read is None else read

    def fill_absent(self, like: Tensor, side_shape: Sequence[int] = ()) -> None:
        """A missing weight is 1, a missing bias 0, and a side input that was not fed has its default."""
        for name in self.signature.absent & {"weight", "bias"}:
            self.values[name] = like.new_full((), float(name == "weight"))
        for name in self.signature.absent & self.formula.inputs.keys():
            default = self.formula.inputs[name]
            self.values[name] = torch.full_like(like, default) if side_shape else like.new_full((), default)

    def call(self, *args: Any) -> Any:
        formula = self.formula
        layer = Layer(self.values | {"training": self.signature.training}, self._read)
        own = "chunk_size" if formula.chunk_size else None  # which the decorator added
        self._args = args
        try:
            return formula.fn(
                *args, layer, **{name: value for name, value in self.options.items() if name != own}
            )
        except Exception as error:
            if is_about_shapes(error):
                self._explain(error)
            raise

    def _explain(self, error: Exception) -> None:
        read = {name: value for name, value in self.values.items() if name in self._read}
        error.add_note(what_it_sees(self.formula, self._args, read))

    def checked(self, shapes: Mapping[str, Sequence[int]], dtype: torch.dtype) -> dict[str, Tensor]:
        try:
            for name, value in self.outputs.items():
                _check(self.formula, name, value, shapes[name])
        except FormulaError as error:
            self._explain(error)
            raise
        return {name: value.to(dtype) for name, value in self.outputs.items()}


def _check(formula: Formula, name: str, value: object, shape: Sequence[int]) -> None:
    if isinstance(value, Tensor) and value.shape == shape:
        return
    what = "its result" if name == "y" else repr(name)
    got = type(value).__name__ if not isinstance(value, Tensor) else f"the shape {list(value.shape)}"
    wanted = f"a tensor of the shape {list(shape)}" if shape else "one number (a tensor with no dimensions)"
    raise FormulaError(f"{formula.where}: {formula.name} gives {got} for {what}, which must be {wanted}")
