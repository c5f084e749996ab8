"""What the rest of layerswap asks of a kind of layer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from layerswap.ir import Ref, Role, Trace

if TYPE_CHECKING:
    from torch import Tensor, nn

    from layerswap.formula import Formula
    from layerswap.layers.extras import Exchange
    from layerswap.runtime import Binding
    from layerswap.runtime.call import Call, Spec, Tensors
    from layerswap.runtime.stages import Kernel
    from layerswap.trace.program import Program
    from layerswap.trace.view import Side, Signature, View

Arguments = Mapping[str, Any]  # of a stock function, by name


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


class Kind(ABC):
    """The heavier parts are modules beside the family's `kind.py`, which `part` imports when needed:

    eager      run(call, tensors, formula)
    cpp        specialisation(call); source(program, ...) and Kernel(library, program, ...), which take it
    triton     variant_key(call) and variants(call)
    onnx       Op(call), a `CustomOp`
    flops      forward(call) and backward(call, needs)
    samples    SAMPLES, a `Samples` by the name of each kind
    """

    name: ClassVar[str]

    def part(self, name: str) -> Any:
        return import_module(f"{type(self).__module__.rpartition('.')[0]}.{name}")

    # What a formula sees.

    arguments: ClassVar[tuple[str, ...]]  # the function's positional ones
    sees: ClassVar[str] = ""  # for messages: the part of the data that one call of a formula gets
    otherwise: ClassVar[str] = ""  # for messages: the way to run code that no formula of this kind can hold
    reserved: ClassVar[tuple[str, ...]]  # names that it cannot declare
    optional: ClassVar[Mapping[str, str]]  # what a layer may lack, and the operand that shows it is there
    sums_parameter_terms: ClassVar[bool] = True  # a kernel sums terms that autograd would sum first

    def takes(self, formula: Formula) -> bool:
        """Whether a formula that was written for another kind serves this one too."""
        return False

    @abstractmethod
    def operands(self, formula: Formula) -> list[Operand]:
        """What the formula is given, then the gradients of what it may return."""

    @abstractmethod
    def apply(self, view: View) -> Tensors:
        """Call the formula, and return its checked outputs."""

    def trace(self, formula: Formula, signature: Signature, attempt: Callable[..., Trace]) -> Trace:
        """`attempt(operands, read)` traces, and adds to `read` what the formula reads from `layer`."""
        return attempt(self.operands(formula), set())

    def buffers(self, formula: Formula) -> tuple[str, ...]:
        return ()

    def states(self, formula: Formula) -> tuple[str, ...]:
        return ()

    def learns(self, program: Program) -> frozenset[str]:
        return frozenset(ref.name for ref in program.ir.grads)

    def without_gradient(self, formula: Formula, alive: Collection[Ref]) -> list[str]:
        """What never learns, besides parameters, if only the gradients in `alive` can be other than zero."""
        return []

    # One call.

    numbers: ClassVar[tuple[str, ...]] = ()  # the run-time numbers that a layer passes
    on_host: ClassVar[tuple[str, ...]] = ()  # operands that may lie on the CPU

    @abstractmethod
    def geometry(self, binding: Binding, tensors: Tensors, *settings: Any) -> Any:
        """Check a call's operands, which the kernels index unchecked, and describe it in a named tuple."""

    def flatten(self, geometry: Any) -> list[int]:
        return [int(field) for field in geometry]

    @abstractmethod
    def unflatten(self, fields: Sequence[int]) -> Any: ...

    def kernel_size(self, geometry: Any) -> tuple[int, ...]:
        return ()

    def sides(self, formula: Formula, tensors: Tensors, learning: Collection[str]) -> tuple[Side, ...]:
        """As in `Signature`. A kind that takes side inputs must list each that is `learning`."""
        return ()

    def local(self, geometry: Any) -> Any:
        """The same call with no other process taking part: `geometry` itself, if none does."""
        return geometry

    def counts_as(self, call: Call) -> int:
        """For how many calls it stands in `report` and `verify`."""
        return 1

    def fuses(self, call: Call) -> bool:
        return True

    def unfused(self, call: Call) -> Kernel | None:
        """Stages of plain PyTorch, if the user's own function cannot stand in for a kernel."""
        return None

    @abstractmethod
    def outputs(self, call: Call) -> dict[str, Spec]:
        """In the order of `program.outputs`."""

    def saved(self, call: Call) -> dict[Ref, Spec]:
        """What every kernel's forward hands to the backward. One with an operand's name takes its place."""
        return {}

    def pure(self, call: Call) -> Call:
        """The same call, but changing no operand. `commit` then makes those changes from its outputs."""
        return call

    def commit(self, call: Call, outputs: Tensors) -> None:  # noqa: B027
        pass

    def protected(self, binding: Binding, call: Call) -> Call:
        """A pure call on operands that will still be the same in its backward, and in a recomputation."""
        return call

    def commits_in_kernel(self, program: Program) -> bool:
        """Whether a kernel can take the call as it stands, without `protected`."""
        return True

    # Finding and swapping layers.

    layers: ClassVar[Mapping[type[nn.Module], type[nn.Module]]]  # each stock class, and its mixin
    spellings: ClassVar[tuple[str, ...]]  # of the kind in a rule, in lower case and without separators
    switches: ClassVar[tuple[str, ...]]  # the rule keys that do something for it
    function_names: ClassVar[tuple[str, ...]]  # torch's functions that do its maths
    functions: ClassVar[StockFunctions | None] = None  # if calls of those can take a formula
    graph_ops: ClassVar[
        tuple[Any, ...]
    ] = ()  # or else, the nodes that its module `graphs` makes layers again
    hooks_forward: ClassVar[bool] = (
        True  # so that calling the stock class's `forward` goes around the formula
    )
    absorbs_norm: ClassVar[bool] = False  # deployment tools fuse a batch norm into the layer before it
    takes_residual: ClassVar[bool] = False  # a side input may have the shape of its input

    requirement: ClassVar[str] = ""  # what `accepts` asks of a layer, besides its class

    def accepts(self, module: nn.Module) -> bool:
        return isinstance(module, tuple(self.layers))

    def mixin_for(self, cls: type) -> Any:
        return next(mixin for stock, mixin in self.layers.items() if issubclass(cls, stock))

    def is_conversion(self, old: nn.Module, new: nn.Module) -> bool:
        """Whether `new` is `old` in another of the stock classes, so that it should get its formula."""
        return False

    @abstractmethod
    def is_named(self, class_names: str, module: nn.Module) -> bool:
        """Whether a scripted, quantised or lazy module with these class names is of this kind."""

    def resemblance(self, module: nn.Module) -> str | None:
        """If `module` holds such a layer's tensors and is not one, why not."""
        return None

    @abstractmethod
    def prepare(self, binding: Binding, module: Any) -> None:
        """Trace for `module` now, so that errors come at swap time."""

    def resized(self, module: nn.Module, formula: Formula | None) -> list[str]:
        """The stock parameters that `formula`, or the stock maths, needs in another shape or order."""
        return []

    def convert(self, module: nn.Module, formula: Formula | None) -> list[Exchange]:
        """Fit the stock parameters of `module`, which still has its old formula, to the new one."""
        return []

    def adapt_stock_state(self, module: nn.Module, prefix: str, state: MutableMapping[str, Tensor]) -> None:  # noqa: B027
        """Make a stock layer's entries fit the swapped `module`."""


class StockFunctions(ABC):
    """The functional forms of a kind's layers."""

    label: ClassVar[str]  # for a call whose function is not known
    positional: ClassVar[Mapping[Any, tuple[str, ...]]]  # each function, and the names of its arguments
    defaults: ClassVar[Arguments]
    may_lack_tensors: ClassVar[bool] = False  # a call may have none but its input

    def anchor(self, arguments: Arguments) -> Any:
        """The tensor by which a call is recognised, if it has one."""
        for name in ("weight", "running_mean", "bias"):
            if arguments.get(name) is not None:
                return arguments[name]
        return None

    def may_be_layer(self, arguments: Arguments) -> bool:
        return True

    @abstractmethod
    def attributes(self, arguments: Arguments) -> dict[str, Any]:
        """What a rule can test, named as on the stock layer."""

    def lacks_shapes(self, attributes: Arguments) -> bool:
        """Whether too little is known of a call to tell that it is a layer."""
        return False

    @abstractmethod
    def stock_class(self, arguments: Arguments) -> type[nn.Module] | None:
        """The class that the call resembles."""

    @abstractmethod
    def prepare(self, binding: Binding, attributes: Arguments) -> None:
        """As `Kind.prepare`."""

    @abstractmethod
    def run(self, owner: Any, arguments: Arguments) -> Tensor:
        """What the function would return if it did the maths of `owner`'s formula."""
