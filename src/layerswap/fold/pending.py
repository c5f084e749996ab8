"""A layer's call that has been put off, and the tensor that stands for its result meanwhile."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from layerswap import runtime
from layerswap.backends.plan import PLAIN
from layerswap.errors import LayerSwapError, warn
from layerswap.fold.routes import Route
from layerswap.fold.scopes import Finished, LayerCall, Scope
from layerswap.fold.spellings import FoldStep, step_of
from layerswap.layers.calls import tensors_in
from layerswap.programs.call import Tensors
from layerswap.programs.layout import Spec
from layerswap.runtime.overrides import overrides
from layerswap.torch_private.folding import as_subclass, become, in_autograd_function, within_autograd_context
from layerswap.torch_private.modes import version_of
from layerswap.torch_private.recomputing import AutogradContext, autograd_context

# What code that goes around `__torch_function__` would get. It cannot be mistaken for data.
_NOTHING = torch.empty(0, device="meta")


class Composing(Protocol):
    """What a put-off call needs of its layer's `Fold`."""

    def note(self, remark: str | None) -> None: ...
    def compose(self, call: LayerCall, steps: tuple[FoldStep, ...], operand: Any) -> LayerCall: ...


class Residual(NamedTuple):
    """A binary step's other operand."""

    tensor: Tensor
    version: int


class Snapshot:
    """Tensors and options that a call reads, and that must stay as they are until it runs."""

    __slots__ = ("before", "options", "tensors")

    def __init__(self, call: LayerCall, names: Sequence[str]) -> None:
        self.tensors, self.options = [call.tensors[name] for name in names], call.binding.options.current
        self.before = [*map(version_of, self.tensors)], self.options.copy()

    def is_stale(self) -> bool:
        return ([*map(version_of, self.tensors)], self.options) != self.before


@dataclass(eq=False, slots=True)
class Work:
    """The call, which the pending tensors along its route share."""

    fold: Composing
    scope: Scope
    route: Route
    call: LayerCall
    context: AutogradContext
    spec: Spec  # of the result
    norm: runtime.Binding | None  # of the layer that is the first step
    before: Tensors  # the buffers that the call both reads and moves, as it will find them
    snapshots: list[Snapshot]

    def __post_init__(self) -> None:
        self.scope.waiting[self] = None

    def pending(self, taken: int = 0, operand: Any = None) -> Pending:
        found: Pending = as_subclass(Pending, _NOTHING, self.context[0])
        found.work, found.taken, found.operand = self, taken, operand
        self.scope.made.append(weakref.ref(found))
        return found

    def compute(self, taken: int, operand: Any, remark: str | None = None) -> Tensor:
        """The result after `taken` steps. The caller is in the layer's own autograd context."""
        call, scope, steps = self.call, self.scope, self.route.steps[:taken]
        if any(map(Snapshot.is_stale, self.snapshots)) or (
            type(operand) is Residual and version_of(operand.tensor) != operand.version
        ):
            raise LayerSwapError(self.unforeseen("had an input, a weight or an option changed in place"))
        if self not in scope.waiting:
            self.fold.note(f"computed twice: {remark or 'more than one node reads its result'}")
            return self._compute_again(steps, operand)
        del scope.waiting[self]
        composed = self.fold.compose(call, steps, operand) if steps else call
        y = runtime.run(*composed, defers=False)[0]
        if not steps:
            self.fold.note(f"not folded: {remark}")
            return y
        layers = (call.binding, operand.binding) if type(operand) is LayerCall else (call.binding,)
        if overrides().counting:
            for layer in layers:
                assert layer.fold
                layer.fold.count(layer, composed.binding, remark and f"folded in part: {remark}")
        if scope.finished is not None and remark is None:
            scope.finished.append(Finished(self.route, composed, layers))
        return y

    def _compute_again(self, steps: tuple[FoldStep, ...], operand: Any) -> Tensor:
        """The buffers have moved once, so now copies of them do."""
        given = self.call.tensors | self.before
        call = self.call._replace(
            tensors={name: t if t.requires_grad or name == "x" else t.clone() for name, t in given.items()}
        )
        with runtime.uncounted():
            y = runtime.run(*(self.fold.compose(call, steps, operand) if steps else call), defers=False)[0]
        if y.requires_grad and overrides().counting:
            warn(self.unforeseen("ran twice, so a hook on its result would see only a part of the gradient"))
        return y

    def unforeseen(self, what: str) -> str:
        return (
            f"a folded layer with {self.call.binding.formula.name} {what}, on a path through "
            f"{self.route.host}.forward that the plan did not see. Swap that layer again, without fold."
        )


class Pending(Tensor):
    """The result of a layer and of the first `taken` steps of its route. Once read, it is a plain tensor."""

    work: Work
    taken: int
    operand: Residual | LayerCall | None  # of the binary step or the norm among those

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if found := step_of(func, args, kwargs):
            step, in_place = found
            is_binary = step.is_binary
            for at in (0, 1) if is_binary and not in_place else (0,):
                one = args[at]
                if type(one) is not Pending or one.work.route.steps[one.taken] != step:
                    continue
                if autograd_context() != one.work.context:
                    one.settle("what follows it is in a checkpoint or in another gradient mode")
                elif not is_binary:
                    return one.advance(one.operand, in_place)
                elif residual := one.as_residual(args[1 - at], leads=at == 0):
                    return one.advance(residual, in_place)
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "a function")
        for one in tensors_in([*args, *kwargs.values()]):
            if type(one) is Pending:
                one.settle(f"{name} reads the value between")
        return func(*args, **kwargs)

    def as_residual(self, other: Any, leads: bool) -> Residual | None:
        if type(other) is Pending:
            other.settle("its result is the other operand of a fold")
        if type(self) is not Pending:  # it was both operands
            return None
        spec, device = self.work.spec, self.work.call.tensors["x"].device
        # The stock operation broadcasts, promotes, and lays its result out as its first operand.
        if (
            type(other) in PLAIN
            and not other.is_nested
            and (other.layout, other.shape, other.dtype, other.device) == (torch.strided, *spec[:2], device)
            and (leads or other.is_contiguous(memory_format=spec.format))
        ):
            return Residual(other, version_of(other))
        self.settle("the other operand differs in shape, dtype or layout")
        return None

    def advance(self, operand: Any, in_place: bool) -> Tensor:
        work, taken = self.work, self.taken + 1
        if taken == len(work.route.steps):
            value = work.compute(taken, operand)
            return self._become(value) if in_place else value
        if not in_place:
            return work.pending(taken, operand)
        self.taken, self.operand = taken, operand
        return self

    def settle(self, reason: str) -> None:
        """Compute what has been taken so far, as the layer would have where it was called."""
        work = self.work
        if work.context[0] and in_autograd_function():  # which has noted its inputs already
            raise LayerSwapError(work.unforeseen("handed its result to an autograd.Function"))
        with within_autograd_context(work.context):
            value = work.compute(self.taken, self.operand, reason)
        self._become(value)

    def _become(self, value: Tensor) -> Tensor:
        del self.work, self.taken, self.operand
        become(self, value)
        return self

    # A norm checks these before it joins the convolution's kernel.

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self.work.spec.shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return self.shape.numel()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]
