"""Give the formula to code that calls a stock function itself.

A subclass's `forward` that calls `F.batch_norm`, a parent that convolves with a child's weight, and a module
that keeps its weights in plain parameters are one case: while their code runs, a call of a stock function
with the weights of a swapped layer goes to that layer's formula. So does a subclass's call with weights that
belong to no module, such as its own times a mask. Every other call is left alone.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from layerswap.backends.vmap import in_formula
from layerswap.errors import FormulaError, FormulaLostWarning, LayerSwapError, warn
from layerswap.layers.base import Swapped
from layerswap.layers.calls import (
    CALLABLE,
    STOCK_FUNCTIONS,
    Lineage,
    is_weight,
    name_arguments,
    tensors_in,
)
from layerswap.layers.kind import LayerKind
from layerswap.layers.reach import methods_that_call
from layerswap.layers.site import CallSite, run_call
from layerswap.runtime.overrides import overrides
from layerswap.torch_private.compiling import constant_when_compiled
from layerswap.torch_private.modes import dispatch_modes
from layerswap.torch_private.recomputing import recomputed_region

_UNSWAPPED = -1  # the label of tensors that belong to no swapped layer
_STOCK_CLASSES = {kind.name: tuple(kind.layers) for kind in LayerKind.all()}
_WEIGHTS = ("weight", "bias", "running_mean", "running_var")


class Intercepting(nn.Module):
    """A mixin that runs each method which can reach a stock function under an `_Interceptor`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        base, mixin = vars(cls).get("_layerswap_parts", (None, None))
        if mixin is Intercepting:
            for name in {"forward", *methods_that_call(base)}:
                setattr(cls, name, _intercepted(getattr(base, name), audit=name == "forward"))

    def __prepare_scriptable__(self) -> None:
        raise LayerSwapError(
            f"torch.jit.script would compile the stock maths into {type(self).__name__}; "
            "use torch.compile or torch.export"
        )


def _intercepted(method: Callable[..., Any], audit: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def intercepted(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        inputs = tensors_in([*args, *kwargs.values()])
        proxies = [value for value in inputs if isinstance(value, fx.Proxy)]
        interceptor = _Interceptor(self, proxies[0].tracer if proxies else None)
        with interceptor:
            result = method(self, *args, **kwargs)
        if audit and not (proxies or torch.compiler.is_compiling()) and all(x.numel() for x in inputs):
            interceptor.warn_of_bypasses()
        return result

    return intercepted


class _Interceptor(TorchFunctionMode):
    def __init__(self, host: nn.Module, tracer: Any) -> None:
        super().__init__()
        self.host = host
        self.lineage = Lineage()
        self.layers: list[Any] = []
        self.ran: list[int] = []
        self.weightless: dict[str, int | None] = {}  # by kind, the layer that takes calls with no tensors
        self.tracer = tracer  # of torch.fx, if it is tracing
        self.followed = next(iter(reversed(tracer.graph.nodes))) if tracer else None
        self._enrol(host, None)
        if not torch.compiler.is_compiling():
            self.counts = [layer._layerswap.binding.calls for layer in self.layers]
            self.region = recomputed_region() if torch.is_grad_enabled() else None

    def _enrol(self, module: nn.Module, parent: nn.Module | None, label: int = _UNSWAPPED) -> None:
        """Label the tensors of `module`. This is done on every call, since weights get replaced."""
        is_layer = isinstance(module, Swapped)
        tensors = {**module._parameters, **module._buffers}
        if self.tracer:  # it hands out proxies for attributes
            tensors = {name: getattr(module, name) for name in tensors}
        if isinstance(module, CallSite):
            if parent is not self.host or module.function is not None:
                return
            for path in module.anchors:
                for tensor in _tensors_at(self.host, path):
                    self.lineage.add(_key(tensor), len(self.layers))
            if not module.anchors:
                self.weightless[module.kind] = len(self.layers)
        elif is_layer:
            # Pruning, FSDP and DataParallel keep weights in plain attributes.
            tensors.update({name: module.__dict__[name] for name in _WEIGHTS if name in module.__dict__})
            if parent is None:
                self.weightless[vars(module)["_layerswap"].binding.formula.kind] = len(self.layers)
        elif self.weightless and all(tensor is None for tensor in tensors.values()):
            for kind, classes in _STOCK_CLASSES.items():
                if isinstance(module, classes):
                    self.weightless[kind] = None  # its calls could not be told from the host's
        if is_layer:
            label = len(self.layers)
            self.layers.append(module)
        for name, tensor in tensors.items():
            self.lineage.add(_key(tensor), label, is_weight(module, name))
        for name, child in module._modules.items():
            if child is not None:
                inherits = name == "parametrizations" or not is_layer
                self._enrol(child, module, label if inherits else _UNSWAPPED)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in STOCK_FUNCTIONS and (torch.compiler.is_dynamo_compiling() or not in_formula()):
            kind, arguments = name_arguments(func, args, kwargs)
            label = self._label(kind, arguments)
            if label is not None:
                self._refuse_recomputation(func)
                self.ran.append(label)
                return run_call(self.layers[label], kind, arguments)
        result = func(*args, **kwargs)
        self.lineage.follow(func, args, kwargs, result)
        return result

    def _label(self, kind: str, arguments: Mapping[str, Any]) -> int | None:
        """Which layer a call belongs to."""
        if self.tracer:
            self._follow_graph()
        if not CALLABLE[kind].may_be_layer(arguments):
            return None
        own = CALLABLE[kind].anchor(arguments)
        labels: Any = (self.weightless.get(kind),) if own is None else self.lineage.origins(_key(own))
        kinds = [layer._layerswap.binding.formula.kind for layer in self.layers]
        # Weight standardisation normalises a weight, but not with a layer's tensors, as learned queries are.
        if _key(arguments["input"]) in self.lineage.weights and (own is None or not labels):
            return None
        if not labels and isinstance(self.host, Swapped) and kinds[0] == kind:
            return 0
        if not labels and kind in kinds:
            message = (
                f"a formula did not run in a {kind} call of {type(self.host).__name__}, since its weight is "
                "not computed from a layer's parameters and buffers alone, within this forward."
            )
            for at, layer in enumerate(self.layers):
                if kinds[at] == kind and layer._layerswap.binding.strict:
                    raise FormulaError(f"{message} strict=True forbids the stock maths there.")
            _warn_of_stray(message)
        for label in labels or ():
            if label not in (None, _UNSWAPPED) and kinds[label] == kind:
                return label  # type: ignore[no-any-return]
        return None

    def _follow_graph(self) -> None:
        """The methods of a proxy pass by this mode, so read from the graph what they did."""
        node: Any = self.followed
        while (node := node.next).op != "root":
            sources = node.args
            if node.op == "get_attr":
                sources = [_key(operator.attrgetter(node.target)(self.tracer.root))]
            self.lineage.follow(node.target, sources, node.kwargs, node)
            self.followed = node

    def _refuse_recomputation(self, func: Any) -> None:
        # A compiled graph holds the formula for its recomputation too.
        if torch.compiler.is_compiling() or self.region in (None, recomputed_region()):
            return
        raise LayerSwapError(
            f"{type(self.host).__name__} calls {func.__name__} inside a checkpoint or an autograd.Function, "
            "whose backward would run the stock maths. Checkpoint the whole module, or a method of it that "
            "reads the weights itself, as in checkpoint(self.block, x)."
        )

    def warn_of_bypasses(self) -> None:
        """Tell the user if a layer's weights were used while its formula did not run."""
        for label, layer in enumerate(self.layers):
            binding = layer._layerswap.binding
            idle = label not in self.ran and binding.calls == self.counts[label]
            if idle and label in self.lineage.used and overrides().counting and self._is_real():
                name = next(name for name, module in self.host.named_modules() if module is layer)
                message = (
                    f"{type(self.host).__name__} used the weights of {name or 'its own layer'}, but "
                    f"{binding.formula.name} did not run: they went to code other than the layer and the "
                    "stock function, such as a fused extension. Turn that path off."
                )
                if binding.strict:
                    raise FormulaError(message)
                warn(message, FormulaLostWarning)

    def _is_real(self) -> bool:
        return not (dispatch_modes() or any(tensor.is_meta for tensor in self.lineage.given))


@constant_when_compiled
def _warn_of_stray(message: str) -> None:
    if overrides().counting:
        warn(f"{message} The stock maths ran there.", FormulaLostWarning)


def _key(tensor: Any) -> Any:
    return tensor.node if isinstance(tensor, fx.Proxy) else tensor


def _tensors_at(module: nn.Module, path: str) -> list[Any]:
    """The tensor at `path`, or those from which a parametrization computes it."""
    value: Any = module
    for name in path.split("."):
        if name in getattr(value, "parametrizations", ()):
            return list(value.parametrizations[name].parameters())
        value = getattr(value, name, None)
    return [value]
