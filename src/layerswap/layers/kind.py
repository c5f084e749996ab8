"""What the code that finds and swaps layers asks of a kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping
from typing import Any, ClassVar, Protocol

from torch import Tensor, fx, nn

from layerswap import runtime
from layerswap.formula import Formula
from layerswap.layers.extras import Exchange
from layerswap.runtime import Run
from layerswap.runtime.binding import Binding, BoundKind

Arguments = Mapping[str, Any]  # of a stock function, by name


class GraphLayers(Protocol):
    """A family's module `graphs`, which makes layers again from the nodes of an exported graph."""

    def is_training(self, node: fx.Node) -> bool: ...
    def lifted(self, host: fx.GraphModule, node: fx.Node) -> tuple[str, nn.Module] | None: ...
    def call_layer(
        self, graph: fx.GraphModule, path: str, nodes: list[fx.Node], layer: nn.Module
    ) -> None: ...


def is_container(host: nn.Module, path: str) -> bool:
    """Whether `path` names one of the bare modules in which a graph keeps the tensors of a former layer."""
    return bool(path) and type(host.get_submodule(path)) is nn.Module


class LayerKind(BoundKind):
    family: ClassVar[str]  # the kinds of one family are easily mistaken for each other in a rule
    layers: ClassVar[Mapping[type[nn.Module], type[nn.Module]]]  # each stock class, and its mixin
    spellings: ClassVar[tuple[str, ...]]  # of the kind in a rule, in lower case and without separators
    switches: ClassVar[tuple[str, ...]]  # the rule keys that do something for it
    function_names: ClassVar[tuple[str, ...]]  # torch's functions that do its maths
    functions: ClassVar[StockFunctions | None] = None  # if calls of those can take a formula
    graph_ops: ClassVar[Mapping[Any, GraphLayers]] = {}  # or else, its ATen ops and what lifts each
    hooks_forward: ClassVar[bool] = True  # so calling the stock class's `forward` goes around the formula
    keeps_forward: ClassVar[bool] = False  # a layer is any module whose own code calls certain functions
    absorbs_norm: ClassVar[bool] = False  # deployment tools fuse a batch norm into the layer before it
    takes_residual: ClassVar[bool] = False  # a side input may have the shape of its input

    requirement: ClassVar[str] = ""  # what `accepts` asks of a layer, besides its class

    def accepts(self, module: nn.Module) -> bool:
        return isinstance(module, tuple(self.layers))

    def mixin_for(self, cls: type) -> Any:
        return next(mixin for stock, mixin in self.layers.items() if issubclass(cls, stock))

    def is_direct(self, cls: Any, forward: Any) -> bool:
        """Whether `forward`, on a swapped layer of class `cls`, does just what `run_layer` does."""
        return bool(forward is cls._run)

    def run_layer(self, layer: Any, run: Run, /, *args: Any, **kwargs: Any) -> Any:
        """The layer's `forward`, with `run` in the place of `runtime.run`. For the kinds that fold."""
        return layer._run(*args, _run=run, **kwargs)

    def function_name(self, module: Any) -> str:
        """That of the function which the stock layer's `forward` calls."""
        return self.function_names[0]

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

    def adapt_stock_state(self, module: nn.Module, prefix: str, state: MutableMapping[str, Tensor]) -> None:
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
        """As `LayerKind.prepare`."""

    @abstractmethod
    def run(self, owner: Any, arguments: Arguments, run: Run = runtime.run) -> Tensor:
        """What the function would return if it did the maths of `owner`'s formula."""
