"""What a folded layer holds: the steps that the plan saw after it, and a binding for each run of them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from layerswap.fold import formulas
from layerswap.fold.formulas import NORM, OPERAND
from layerswap.fold.spellings import FoldStep
from layerswap.layers.extras import for_each_unit
from layerswap.programs.call import Tensors
from layerswap.runtime import Binding

Steps = tuple[FoldStep, ...]
_STATISTICS = ("running_mean", "running_var")


# Saved models hold this class: keep the order of its fields.
class Norm(NamedTuple):
    """A batch norm in eval mode, as far as it decides the kernel of the convolution that it joins."""

    binding: Binding
    names: tuple[str, ...]  # of the stock tensors that it has
    dtype: torch.dtype
    eps: float

    def program(self) -> Any:
        return self.binding.program(False, self.dtype, self.names)


# Saved models name this class: keep its name, module and arguments.
class Fold:
    def __init__(
        self, routes: Mapping[bool, Steps], others: Iterable[Steps] = (), norm: Norm | None = None
    ) -> None:
        self.routes = dict(routes)  # the longest run of steps, by the layer's `training`
        self.others, self.norm = tuple(others), norm
        self.bindings: dict[Steps, Composed] = {}
        self.replays: dict[Steps, Any] = {}  # of the last call with those steps
        self.folded_calls = 0  # the layer's `calls` after the last one that was folded

    def __reduce__(self) -> tuple[Any, ...]:
        return Fold, (self.routes, self.others, self.norm)

    def attach(self, own: Binding) -> None:
        """Make the bindings now, as compiled code cannot. They trace nothing until they are called."""
        own.fold = self
        for planned in (*self.routes.values(), *self.others):
            if self.norm or not planned[0].is_norm:
                runs = {planned[: last + 1] for last in range(len(planned))}
                self.bindings |= {steps: self._composed(own, steps) for steps in runs}

    def _composed(self, own: Binding, steps: Steps) -> Composed:
        return Composed(own, steps, self.norm, is_whole=steps in (*self.routes.values(), *self.others))

    def name(self, binding: Binding, training: bool) -> str:
        return formulas.name_of(binding.formula, self.routes.get(training, ()))

    def remark(self, binding: Binding) -> str | None:
        if len(self.routes) < 2 or binding.calls == self.folded_calls:
            return None
        return "not folded in its last call, or only in part: it was hooked, traced or synchronised"

    def kernel(
        self, own: Binding, steps: Steps, tensors: Tensors, operand: Any
    ) -> tuple[Binding, Tensors] | None:
        """The binding and the operands for a call with `steps` after it, if the plan saw those."""
        if steps[0].is_norm:
            return self._with_norm(own, steps, tensors, operand)
        if (binding := self.bindings.get(steps)) is None:
            return None
        if not binding.has_operand:
            return binding, tensors
        x = tensors["x"]  # which autocast may have cast, or an instance norm given a batch axis
        if operand.dtype != x.dtype or operand.dim() != x.dim() or operand.device != x.device:
            return None
        return binding, {**tensors, OPERAND: operand}

    def _with_norm(
        self, own: Binding, steps: Steps, tensors: Tensors, layer: Any
    ) -> tuple[Binding, Tensors] | None:
        theirs = layer._layerswap.binding
        names = ("weight", "bias", *_STATISTICS, *theirs.formula.params, *theirs.formula.buffers)
        given: dict[str, Tensor] = {name: one for name in names if (one := getattr(layer, name)) is not None}
        norm = norm_of(theirs, given, tensors["x"].dtype, layer.eps)
        binding = self.bindings.get(steps)
        if binding is None or not binding.serves(norm):
            is_planned = any(one[: len(steps)] == steps for one in (*self.routes.values(), *self.others))
            if is_dynamo_compiling() or not (
                is_planned and norm.eps > 0 and formulas.is_pointwise(norm.program())
            ):
                return None
            self.norm = norm
            binding = self.bindings[steps] = self._composed(own, steps)
        for name, param in theirs.formula.params.items():
            given[name] = for_each_unit(given[name], param, tensors["weight"].shape[0])
        read = {NORM + name: given[name] for name in binding.norm_reads}
        if torch.is_grad_enabled():  # a training call may move the buffers before this one's backward runs
            read |= {name: read[name].clone() for name in binding.norm_buffers}
        return binding, tensors | read


def norm_of(binding: Binding, names: Iterable[str], dtype: torch.dtype, eps: float) -> Norm:
    stock = tuple([name for name in ("weight", "bias", *_STATISTICS) if name in names])
    return Norm(binding, stock, dtype if dtype == torch.float64 else torch.float32, eps)


class Composed(Binding):
    """A layer's formula with steps after it. It takes its options from the layers, and counts for them."""

    def __init__(self, own: Binding, steps: Steps, norm: Norm | None, is_whole: bool) -> None:
        self.is_whole = is_whole  # or it has only the first of the steps that the plan saw
        self.norm = norm if steps[0].is_norm else None
        program = self.norm.program() if self.norm else None
        self._layers: list[Any] = []
        super().__init__(formulas.composed(own.source, steps, program), None, own.backend, own.strict)
        self._layers.append(weakref.ref(own))
        self.has_operand = OPERAND in self.formula.inputs
        own.options.lead(self.options, "")
        if self.norm and program:
            self._layers.append(weakref.ref(self.norm.binding))
            self.norm_stamp = self.norm.binding.options.stamp
            self.norm_reads = [
                name.removeprefix(NORM) for name in self.formula.params if name.startswith(NORM)
            ]
            self.norm_buffers = [NORM + name for name in program.buffers if name in self.norm_reads]
            self.norm.binding.options.lead(self.options, NORM)
            self.options[NORM + "eps"] = self.norm.eps

    def serves(self, norm: Norm) -> bool:
        mine = self.norm
        if mine is None or mine.binding is not norm.binding or self.norm_stamp != norm.binding.options.stamp:
            return False
        return mine[1:] == norm[1:]

    def count(self, backend: str, calls: int) -> None:
        for reference in self._layers:
            if (layer := reference()) is not None:
                layer.calls += calls
                if self.is_whole:
                    layer.fold.folded_calls = layer.calls
                layer.last_backend, layer.reason = backend, self.reason
