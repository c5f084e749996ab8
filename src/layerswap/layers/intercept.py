"""Give the formula to code that calls a stock function itself.

A subclass's `forward` that calls `F.batch_norm`, a parent that convolves with a child's weight, and a module
that keeps its weights in plain parameters are one case: while their code runs, a call of a stock function
with the weights of a swapped layer goes to that layer's formula. So does a subclass's call with weights that
belong to no module, such as its own times a mask. Every other call is left alone. Code that takes a layer's
weights and goes around its formula is an error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from layerswap import runtime
from layerswap.backends.vmap import in_formula
from layerswap.errors import FormulaError, LayerSwapError, warn
from layerswap.layers.base import Settings, Swapped
from layerswap.layers.calls import (
    CALLABLE,
    STOCK_FUNCTIONS,
    Lineage,
    is_weight,
    name_arguments,
    tensors_in,
)
from layerswap.layers.checkpoints import marker_of
from layerswap.layers.kind import LayerKind
from layerswap.layers.reach import methods_that_call
from layerswap.layers.site import CallSite, run_call
from layerswap.runtime.overrides import overrides
from layerswap.torch_private.compiling import current_trace, never_compiled
from layerswap.torch_private.modes import function_modes
from layerswap.torch_private.recomputing import entered_recomputed_region, recomputed_region

_UNKNOWN = "unknown"  # the region of a call that began in compiled code
_UNSWAPPED = -1  # the label of tensors that belong to no swapped layer
_STOCK_CLASSES = {kind.name: tuple(kind.layers) for kind in LayerKind.all()}
_WEIGHTS = ("weight", "bias", "running_mean", "running_var")
_OUR_OPS = {"exported", *(f"{name}_forward" for name in (*CALLABLE, "uncaptured"))}
_AUDITED: WeakKeyDictionary[Settings, int] = WeakKeyDictionary()
_STRAY = (
    "the weight of a {} call is not computed from a layer's parameters and buffers alone, within this "
    "forward. Call the layer"
)
_ELSEWHERE = (
    "its weights went to code other than the layer and the stock function, such as a fused extension. "
    "Turn that path off"
)


class Intercepting(nn.Module):
    """A mixin that runs each method which can reach a stock function under an `_Interceptor`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        base, mixin = vars(cls).get("_layerswap_parts", (None, None))
        if mixin is Intercepting:
            for name in {"forward", *methods_that_call(base)}:
                setattr(cls, name, intercepted(getattr(base, name), is_forward=name == "forward"))

    def __prepare_scriptable__(self) -> None:
        raise LayerSwapError(
            f"torch.jit.script would compile the stock maths into {type(self).__name__}; "
            "use torch.compile or torch.export"
        )


def intercepted(method: Callable[..., Any], is_forward: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def within(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        inputs = tensors_in([*args, *kwargs.values()])
        proxies = [value for value in inputs if isinstance(value, fx.Proxy)]
        interceptor = _Interceptor(self, proxies[0].tracer if proxies else None)
        trace = current_trace() if torch.compiler.is_dynamo_compiling() else None
        before = None if trace else [_visits(layer) for layer in interceptor.layers]
        with interceptor:
            result = method(self, *args, **kwargs)
        if proxies or all(x.numel() for x in inputs):
            if trace == (current_trace() if torch.compiler.is_dynamo_compiling() else None):
                interceptor.audit(is_forward, before)
            else:
                torch.compiler.disable(_audit_broken_graph)(interceptor, is_forward)
        return result

    return within


def is_interceptor(mode: object) -> bool:
    return type(mode) is _Interceptor


def call_with_run(run: runtime.Run, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a stock function. If that is a layer's call, `run` takes the place of `runtime.run`."""
    modes: list[Any] = function_modes()
    if modes and is_interceptor(modes[-1]):
        modes[-1].run = run
    return function(*args, **kwargs)


class _Interceptor(TorchFunctionMode):
    def __init__(self, host: nn.Module, tracer: Any) -> None:
        super().__init__()
        self.host = host
        self.lineage = Lineage()
        self.layers: list[Any] = []
        self.ran: list[Hashable] = []
        self.weightless: dict[str, int | None] = {}  # by kind, the layer that takes calls with no tensors
        self.strays: list[str] = []  # the kinds of the stock calls whose weights came from nowhere known
        self.run: runtime.Run | None = None  # for the next call alone
        self.tracer = tracer  # of torch.fx, if it is tracing
        self._enrol(host, None)
        self.lineage.watched = list(range(len(self.layers)))
        if tracer:
            self.followed = next(iter(reversed(tracer.graph.nodes)))
            for node in tracer.graph.find_nodes(op="get_attr"):  # it reads each parameter only once
                self._follow_node(node)
        self.region: object = None
        if torch.is_grad_enabled():
            self.region = _UNKNOWN if torch.compiler.is_compiling() else recomputed_region()

    def _enrol(self, module: nn.Module, parent: nn.Module | None, label: int = _UNSWAPPED) -> None:
        """Label the tensors of `module`. This is done on every call, since weights get replaced."""
        is_layer = isinstance(module, Swapped) and not hasattr(module, "_bases_for")  # which audits itself
        tensors = {**module._parameters, **module._buffers}
        if isinstance(module, CallSite):
            if parent is not self.host or module.function is not None:
                return
            for path in module.anchors:
                for tensor in _tensors_at(self.host, path):
                    self.lineage.add(tensor, len(self.layers))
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
            self.lineage.add(tensor, label, is_weight(module, name))
        for name, child in module._modules.items():
            if child is not None:
                inherits = name == "parametrizations" or not is_layer
                self._enrol(child, module, label if inherits else _UNSWAPPED)

    # Dynamo inlines this. After a graph break it would compile it alone, and mistake one `func` for another.
    @never_compiled
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, run = kwargs or {}, self.run
        if run is not None:
            self.run = None
        if func in STOCK_FUNCTIONS and (torch.compiler.is_dynamo_compiling() or not in_formula()):
            kind, arguments = name_arguments(func, args, kwargs)
            label = self._label(kind, arguments)
            if label is not None:
                self._refuse_recomputation(func)
                self.ran.append(label)
                if run is not None:
                    return CALLABLE[kind].run(self.layers[label], arguments, run)
                return run_call(self.layers[label], kind, arguments, func.__name__)
        result = func(*args, **kwargs)
        if getattr(func, "__name__", "") in _OUR_OPS:  # all that Dynamo shows of a layer's own call
            self.ran += [one for x in tensors_in(args) for one in self.lineage.origins(x) or ()]
        elif torch.compiler.is_dynamo_compiling() or not in_formula():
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
        if not labels and self.layers and self.layers[0] is self.host and kinds[0] == kind:
            return 0
        if not labels and kind in kinds:
            mixed = self.lineage.mixed.get(_key(own), ())
            for at, layer in enumerate(self.layers):
                if kinds[at] == kind and (at in mixed or layer._layerswap.binding.strict):
                    self._report(layer, _STRAY.format(kind))
            self.strays.append(kind)
        for label in labels or ():
            if label not in (None, _UNSWAPPED) and kinds[label] == kind:
                return label  # type: ignore[no-any-return]
        return None

    def _follow_graph(self) -> None:
        """The methods of a proxy pass by this mode, so read from the graph what they did."""
        node: Any = self.followed
        while (node := node.next).op != "root":
            self._follow_node(node)
            self.followed = node

    def _follow_node(self, node: Any) -> None:
        if node.op == "get_attr":
            for tensor in filter(torch.is_tensor, _tensors_at(self.tracer.root, node.target)):
                for label in self.lineage.origins(tensor) or ():
                    self.lineage.add(node, label, tensor in self.lineage.weights)
        elif node.op == "call_module" or node.target in ("_run", run_call):
            path = node.target if node.op == "call_module" else node.args[0].target
            inside = set(self.tracer.root.get_submodule(path).modules())
            self.ran += [label for label, layer in enumerate(self.layers) if layer in inside]
        if node.op != "get_attr" and node.target is not getattr:
            self.lineage.follow(node.target, node.args, node.kwargs, node)

    def _refuse_recomputation(self, func: Any) -> None:
        # A compiled graph holds the formula for its recomputation too.
        if torch.compiler.is_compiling() or self.region in (None, recomputed_region()):
            return
        if self.region == _UNKNOWN and not entered_recomputed_region(since="within"):
            return
        raise LayerSwapError(
            f"{type(self.host).__name__} calls {func.__name__} inside a checkpoint or an autograd.Function, "
            "whose backward would run the stock maths. Checkpoint the whole module, or a method of it that "
            "reads the weights itself, as in checkpoint(self.block, x)."
        )

    def audit(self, is_forward: bool, before: list[int] | None) -> None:
        """Report each layer that did not run, if other code seems to have done its work.

        `before` has the layers' earlier counts of visits. Dynamo needs none, since it shows every op.
        """
        if self.tracer:
            self._follow_graph()
        for result, labels in self.lineage.mixed.items():
            if isinstance(result, torch.Tensor) and not result.numel():  # a layer's own, for an empty batch
                self.ran += labels
        for label, layer in enumerate(self.layers):
            kind = layer._layerswap.binding.formula.kind
            if label in self.ran or (before is not None and _visits(layer) != before[label]):
                continue
            if kind in self.strays:
                self._report(layer, _STRAY.format(kind))
            elif is_forward and label in self.lineage.used:
                self._report(layer, _ELSEWHERE)

    def _report(self, layer: Any, why: str) -> None:
        """With the stock maths the results are right all the same."""
        binding = layer._layerswap.binding
        name = next(name for name, module in self.host.named_modules() if module is layer)
        message = (
            f"{binding.formula.name} did not run for {name or 'its own layer'} in "
            f"{type(self.host).__name__}: {why}, or leave that layer stock with `use: keep`."
        )
        if binding.strict or marker_of(layer):
            raise FormulaError(message)
        if not torch.compiler.is_compiling() and overrides().counting:
            warn(message)


def _audit_broken_graph(interceptor: _Interceptor, is_forward: bool) -> None:
    """A layer may have run in the break, unseen. The counts of the last such audit stand in for those that
    the compiled start of the call could not read.
    """
    interceptor.audit(is_forward, [_AUDITED.get(layer._layerswap, 0) for layer in interceptor.layers])
    _AUDITED.update({layer._layerswap: _visits(layer) for layer in interceptor.layers})


def _visits(layer: Any) -> int:
    binding = layer._layerswap.binding
    composed = binding.fold.bindings.values() if binding.fold else ()
    return binding.calls + binding.visits + sum(one.visits for one in composed)  # type: ignore[no-any-return]


def _key(tensor: Any) -> Any:
    return tensor.node if isinstance(tensor, fx.Proxy) else tensor


def _tensors_at(module: nn.Module, path: str) -> list[Any]:
    """The tensor at `path`, or those from which a parametrization computes it. Never an fx proxy."""
    value: Any = module
    for name in path.split("."):
        if name in getattr(value, "parametrizations", ()):
            return list(value.parametrizations[name].parameters())
        own = getattr(value, "_parameters", {})
        value = own[name] if name in own else getattr(value, name, None)
    return [value]
