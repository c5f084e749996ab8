"""One call of a swapped layer, from which the scan functions within it learn their layer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from layerswap.backends import STOCK
from layerswap.errors import FormulaError, LayerSwapError
from layerswap.kinds.scan.operands import OPTION, STATE, NotTakenOver
from layerswap.kinds.scan.redirect import Target
from layerswap.kinds.scan.table import PACKING
from layerswap.layers.extras import WidthError
from layerswap.programs.call import Tensors
from layerswap.runtime.dispatch import run
from layerswap.runtime.overrides import count
from layerswap.torch_private.compiling import with_side_effects
from layerswap.torch_private.recomputing import recomputed_region

_SIGNS_OF_PACKING = (*PACKING, "cu_seq_lens_q")
_CURE = "Turn that path off, or leave the layer stock with `use: keep`."


class Visit:
    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.scanned = False
        self.kept_apart = False  # whether a scan was told where packed sequences begin
        self.done = 0  # units, if the layer scans them a few at a time
        has_params = layer._layerswap.binding.formula.params
        self.region = recomputed_region() if has_params and not is_dynamo_compiling() else None

    def scan(self, operands: Tensors) -> tuple[Tensor, Tensor]:
        binding, x = self.layer._layerswap.binding, operands["x"]
        if x.shape[0] == 0:
            return x, operands[STATE]
        if binding.formula.params:
            operands = {**operands, **self._params(binding.formula, x.shape[2 : 2 + binding.kind.units])}
        for name, value in binding.options.floats.items():
            operands = {**operands, OPTION + name: x.new_full((), value)}
        y, last = run(binding, operands, self.layer.training)
        return y, last

    def _params(self, formula: Any, units: torch.Size) -> Tensors:
        found, width = {}, units.numel()
        for name, param in formula.params.items():
            tensor = getattr(self.layer, name)
            if param.shared:
                found[name] = tensor.view(*[1] * len(units), *param.lead)
                continue
            if len(tensor) % width:
                raise WidthError(
                    f"{name!r}, which {formula.name} adds to the layer, is {len(tensor)} wide, "
                    f"but the layer's scan is {width} wide"
                )
            is_part = width < len(tensor) and not is_dynamo_compiling()
            if is_part and self.region not in (None, recomputed_region()):
                raise LayerSwapError(
                    f"{formula.name} scans a part of the layer's channels within a checkpoint, which could "
                    f"not tell which part of {name!r} to recompute with. Checkpoint the whole layer."
                )
            start = self.done % len(tensor)
            found[name] = tensor[start : start + width].unflatten(0, units)
        self.done += width
        return found

    def audit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        binding, name = self.layer._layerswap.binding, type(self.layer)._layerswap_name
        if not self.scanned and _insists(self.layer):
            inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            if not inputs or inputs[0].numel():
                raise FormulaError(
                    f"{binding.formula.name} did not run in {name}, which took a path without the scan "
                    f"functions that layerswap knows, such as a fused kernel or a loop of its own. {_CURE}"
                )
        if self.scanned and not self.kept_apart:
            for sign in _SIGNS_OF_PACKING:
                if kwargs.get(sign) is not None:
                    raise LayerSwapError(
                        f"{name} was given {sign}, but does not pass it to its scan, so the packed sequences "
                        "would share one state. Pad them instead."
                    )


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.visits: list[Visit] = []  # from the outermost. Dynamo loses assignments to a thread's attributes


_own = _OfThread()


def visiting(layer: Any, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call `function` within a visit of `layer`, and raise if that went around the formula."""
    visits = _own.visits
    if visits and visits[-1].layer is layer:
        return function(*args, **kwargs)
    visit = Visit(layer)
    with_side_effects(visits.append, visit)
    try:
        result = function(*args, **kwargs)
    finally:
        with_side_effects(visits.pop)
    visit.audit(args, kwargs)
    return result


def stand_in(target: Target) -> Callable[..., Any]:
    """What the copies call in the place of a scan function."""
    outer, function, has_kernel = target
    adapter = function.form.adapter

    def scan_with_formula(*args: Any, **kwargs: Any) -> Any:
        if not _own.visits:
            raise LayerSwapError(
                f"{function.name} runs after the call of its swapped layer has ended, as under a checkpoint "
                "within that layer. Checkpoint the whole layer instead."
            )
        visit = _own.visits[-1]
        settings = visit.layer._layerswap
        if (
            settings.keep_cuda_kernel
            and _on_cuda(args, kwargs)
            and (has_kernel or _is_from_hub(visit.layer, target))
        ):
            return _as_before(visit, outer, args, kwargs)
        if function.declines:
            return None
        try:
            arguments = function.arguments(args, kwargs)
            result = adapter(visit.scan, **arguments)
        except NotTakenOver as why:
            if _insists(visit.layer):
                name = settings.binding.formula.name
                raise FormulaError(
                    f"{name} cannot take over this call of {function.name}: {why}. {_CURE}"
                ) from None
            return _as_before(visit, outer, args, kwargs)
        visit.scanned = True
        visit.kept_apart = visit.kept_apart or any(arguments.get(name) is not None for name in PACKING)
        return result

    return outer if function.trouble else scan_with_formula


def _as_before(visit: Visit, outer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    visit.scanned = visit.kept_apart = True
    result = outer(*args, **kwargs)
    if result is not None and not is_dynamo_compiling():
        count(visit.layer._layerswap.binding, STOCK)
    return result


def _insists(layer: Any) -> bool:
    """With the stock maths, the layer's own code is right too."""
    settings = layer._layerswap
    return settings.binding.strict or not settings.binding.is_stock


def _on_cuda(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return any(isinstance(x, Tensor) and x.is_cuda for x in (*args, *kwargs.values()))


def _is_from_hub(layer: Any, target: Target) -> bool:
    """transformers' `use_kernels=True` gives the layer's own wrapper of the function another `forward`."""
    wrappers = getattr(layer, "_kernel_funcs", {}).values()
    return any(type(one) is type(target.outer) and "forward" in vars(one) for one in wrappers)
