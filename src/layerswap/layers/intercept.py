"""Give the formula to code that calls a stock function itself.

A subclass's `forward` that calls `F.batch_norm`, a parent that convolves with a child's weight, and a module
that keeps its weights in plain parameters are one case: while their code runs, a call of a stock function
with the weights of a swapped layer goes to that layer's formula. Every other call is left alone.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from layerswap import torch_private
from layerswap.errors import LayerSwapError, LayerSwapWarning
from layerswap.layers.base import Swapped
from layerswap.layers.calls import STOCK_FUNCTIONS, Lineage, anchor, name_arguments, tensors_in
from layerswap.layers.reach import methods_that_call
from layerswap.layers.site import CallSite, run_call
from layerswap.ops.execute import _counting

_UNSWAPPED = -1  # the label of tensors that belong to no swapped layer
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
        under_fx = any(isinstance(value, fx.Proxy) for value in tensors_in([*args, *kwargs.values()]))
        interceptor = _Interceptor(self, under_fx)
        with interceptor:
            result = method(self, *args, **kwargs)
        if audit and not torch.compiler.is_compiling():
            interceptor.warn_of_bypasses()
        return result

    return intercepted


class _Interceptor(TorchFunctionMode):
    def __init__(self, host: nn.Module, under_fx: bool) -> None:
        super().__init__()
        self.host = host
        self.lineage = Lineage()
        self.layers: list[Any] = []
        self.ran: list[int] = []
        self.weightless: int | None = None  # the layer that takes the norms called with no tensors at all
        self.under_fx = under_fx
        self._enrol(host, None)
        if not torch.compiler.is_compiling():
            self.counts = [layer._layerswap.binding.calls for layer in self.layers]
            self.region = torch_private.recomputed_region() if torch.is_grad_enabled() else None

    def _enrol(self, module: nn.Module, parent: nn.Module | None, label: int = _UNSWAPPED) -> None:
        """Label the tensors of `module`. This is done on every call, since weights get replaced."""
        is_layer = isinstance(module, Swapped)
        tensors = [*module._parameters.values(), *module._buffers.values()]
        if self.under_fx:  # it hands out proxies for attributes
            tensors = [getattr(module, name) for name in (*module._parameters, *module._buffers)]
        if isinstance(module, CallSite):
            if parent is not self.host or module.function is not None:
                return
            tensors += [_lookup(self.host, path) for path in module.anchors]
            if not module.anchors:
                self.weightless = len(self.layers)
        elif is_layer:
            # Pruning, FSDP and DataParallel keep weights in plain attributes.
            tensors += [module.__dict__[name] for name in _WEIGHTS if name in module.__dict__]
            if parent is None and not getattr(module, "affine", True):
                self.weightless = len(self.layers)
        if is_layer:
            label = len(self.layers)
            self.layers.append(module)
        for tensor in tensors:
            self.lineage.add(tensor, label)
        for name, child in module._modules.items():
            if child is not None:
                self._enrol(
                    child, module, label if name == "parametrizations" or not is_layer else _UNSWAPPED
                )

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in STOCK_FUNCTIONS:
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
        origins, own = self.lineage.origins, anchor(arguments)
        groups = arguments.get("groups", 0)
        if arguments.get("transposed") or (not isinstance(groups, fx.Proxy) and groups == 1):
            return None
        if origins(arguments["input"]):  # it works on a weight, as weight standardisation does
            return None
        labels: Any = (self.weightless,) if own is None else origins(own) or ()
        for label in labels:
            if label not in (None, _UNSWAPPED) and self.layers[label]._layerswap.binding.formula.kind == kind:
                return label  # type: ignore[no-any-return]
        return None

    def _refuse_recomputation(self, func: Any) -> None:
        # A compiled graph holds the formula for its recomputation too.
        if torch.compiler.is_compiling() or self.region in (None, torch_private.recomputed_region()):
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
            idle = (
                label in self.lineage.used and label not in self.ran and binding.calls == self.counts[label]
            )
            if idle and _counting.get() and self._is_real():
                name = next(name for name, module in self.host.named_modules() if module is layer)
                warnings.warn(
                    f"{type(self.host).__name__} used the weights of {name or 'its own layer'}, but "
                    f"{binding.formula.name} did not run: they went to code other than the layer and the "
                    "stock function, such as a fused extension. Turn that path off.",
                    LayerSwapWarning,
                    stacklevel=2,
                )

    def _is_real(self) -> bool:
        if self.under_fx or torch_private.dispatch_modes():
            return False
        return not any(tensor.is_meta for tensor in self.lineage.given)


def _lookup(module: nn.Module, path: str) -> Any:
    value: Any = module
    for name in path.split("."):
        value = getattr(value, name, None)
    return value
