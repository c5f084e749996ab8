"""What the tracer asks of a kind."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from layerswap.formula import Formula, FormulaKind
from layerswap.ir import Ref, Role, Trace
from layerswap.trace.view import Signature, View


@dataclass(frozen=True)
class Operand:
    """One input of a formula's trace."""

    name: str
    lead: tuple[int, ...] = ()  # the static axes, which are unrolled
    axes: str = ""  # the others that the formula sees as dimensions
    unseen: str = ""  # and those that it is mapped over, if the IR needs to know of them
    learns: bool = True
    role: Role = Role.OPERAND
    repeated: str = ""  # those of `axes` along which its values are all the same

    @property
    def ref(self) -> Ref:
        return Ref(self.name, 0, self.role)


class TracedKind(FormulaKind):
    sums_parameter_terms: ClassVar[bool] = True  # a kernel sums terms that autograd would sum first

    @abstractmethod
    def operands(self, formula: Formula) -> list[Operand]:
        """What the formula is given, then the gradients of what it may return."""

    @abstractmethod
    def apply(self, view: View) -> dict[str, Tensor]:
        """Call the formula, and return its checked outputs."""

    def trace(self, formula: Formula, signature: Signature, attempt: Callable[..., Trace]) -> Trace:
        """`attempt(operands, read)` traces, and adds to `read` what the formula reads from `layer`."""
        return attempt(self.operands(formula), set())

    def with_sums(self, operands: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The eager back end's operands, with any sum of them that a trace takes as an input."""
        return operands

    def buffers(self, formula: Formula) -> tuple[str, ...]:
        return ()

    def states(self, formula: Formula) -> tuple[str, ...]:
        return ()

    def learns(self, formula: Formula, trace: Trace) -> frozenset[str]:
        """The operands that get a gradient."""
        return frozenset(ref.name for ref in trace.grads)

    def without_gradient(self, formula: Formula, alive: Collection[Ref]) -> list[str]:
        """What never learns, besides parameters, if only the gradients in `alive` can be other than zero."""
        return []
