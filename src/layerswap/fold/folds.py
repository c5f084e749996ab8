"""What a folded layer holds: its route in each mode, and the bindings of its composed formulas."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerswap.backends.plan import PLAIN
from layerswap.fold import formulas, hosts
from layerswap.fold.formulas import NORM, OPERAND
from layerswap.fold.pending import Pending, Residual, Snapshot, Work
from layerswap.fold.routes import Route, binding_at
from layerswap.fold.scopes import LayerCall, Scope
from layerswap.fold.spellings import FoldStep
from layerswap.programs.call import Call, Tensors
from layerswap.programs.formulas import FormulaProgram
from layerswap.programs.layout import Spec
from layerswap.runtime import Binding
from layerswap.runtime.library import traits
from layerswap.runtime.overrides import overrides
from layerswap.runtime.recall import note, recall
from layerswap.torch_private.modes import is_traced_or_transformed
from layerswap.torch_private.recomputing import (
    AutogradContext,
    autograd_context,
    checkpoint_region,
    checkpoints,
)

_OUTLINES = 64  # remembered for each layer
_SUM = (FoldStep("add"),)
_WORTH_A_SUM = 1 << 18  # elements, whose pass over memory takes as long as the Python of a pending tensor


class _Outline(NamedTuple):
    """What is known of a call before it runs."""

    spec: Spec | None  # of its result; None if it has no kernel
    moving: list[str]  # the buffers that it both reads and moves
    steady: list[str]  # the operands that no call of the layer changes
    is_synchronised: bool


# Saved models name this class: keep its name, module and argument.
class Fold:
    def __init__(self, routes: dict[bool, Route]) -> None:
        self.routes = routes  # by the host's `training`
        self.bindings: dict[Any, Binding] = {}
        self._options: dict[Binding, Any] = {}  # the layers' own, when each binding last took them
        self._outlines: dict[Any, _Outline] = {}
        self._remark: str | None = None
        self._calls = 0  # the layer's, with the last one that came here

    def __reduce__(self) -> tuple[Any, ...]:
        return Fold, (self.routes,)

    def name(self, binding: Binding, training: bool) -> str:
        route = self.routes.get(training)
        return formulas.name_of(binding.formula, route.steps if route else ())

    def remark(self, binding: Binding) -> str | None:
        """Why the last call was not folded as planned."""
        is_compiled = self.routes and binding.calls > self._calls
        return "not folded: it is compiled or exported" if is_compiled else self._remark

    def note(self, remark: str | None) -> None:
        if overrides().counting:
            self._remark = remark

    def count(self, own: Binding, composed: Binding, remark: str | None = None) -> None:
        """A call of `composed` is one of the layer."""
        self._remark = remark
        self._calls = own.calls = own.calls + 1
        own.last_backend, own.reason = composed.last_backend, composed.reason

    def defer(self, arguments: Any) -> Tensor | None:
        """Given the arguments of `runtime.run`, what stands for its result. None if it is to run now."""
        call = LayerCall(*arguments)
        binding, x = call.binding, call.tensors["x"]
        if overrides().counting:
            self._remark, self._calls = None, binding.calls + 1
        if type(x) is Pending:
            if x.work.norm is binding and not x.taken and _joins(call, x.work):
                x.work.snapshots.append(Snapshot(call, [name for name in call.tensors if name != "x"]))
                return x.advance(call, False)
            x.settle("the layer after it cannot join its kernel")
        scope = hosts.innermost() if self.routes else None
        while scope is not None:
            route = self.routes.get(scope.host.training)
            if route is not None and binding_at(scope.host, route.layer) is binding:
                return self._defer(call, scope, route)
            scope = scope.outer
        if len(self.routes) == 2:
            self.note(f"not folded: it was called outside {self.routes[True].host}.forward")
        return None

    def _defer(self, call: LayerCall, scope: Scope, route: Route) -> Tensor | None:
        context = autograd_context()
        if not context[0] and route.steps == _SUM and call.tensors["x"].numel() < _WORTH_A_SUM:
            self.note("not folded: without gradients, so small a sum is faster on its own")
            return None
        found = self._admit(call, scope, route, context)
        # A recomputation must save what its forward did, though a hook may have been removed since.
        if checkpoint_region(context)[0] is not None:
            around = checkpoints()
            found = recall(around, self) or found
            for checkpoint in around.running:
                note(checkpoint, self, found if isinstance(found, str) else None)
        if isinstance(found, str):
            self.note(f"not folded: {found}")
            return None
        assert found.spec
        norm = None if route.norm is None else binding_at(scope.host, route.norm)
        before = {name: call.tensors[name].clone() for name in found.moving}
        snapshots = [Snapshot(call, found.steady)]
        return Work(self, scope, route, call, context, found.spec, norm, before, snapshots).pending()

    def _admit(self, call: LayerCall, scope: Scope, route: Route, context: AutogradContext) -> _Outline | str:
        """The call's outline, or why it must run now."""
        x = call.tensors["x"]
        if type(x) not in PLAIN or x.is_meta or is_traced_or_transformed():
            return "it is traced or transformed"
        if context != scope.context and checkpoint_region(context) != checkpoint_region(scope.context):
            return f"a checkpoint holds only a part of {route.host}.forward"
        if obstacle := route.obstacle(scope.host):
            return obstacle
        if torch.is_inference_mode_enabled() and not route.is_certain(scope.host):
            return f"in inference mode, a branch of {route.host}.forward could change its input unseen"
        outline = self._outline(call)
        if outline.spec is None:
            return "the formula runs eagerly"
        if outline.is_synchronised:  # a rank with a hook, say, would send its sums in another order
            return "it is synchronised, and all ranks must run the same kernel"
        return outline

    def _outline(self, call: LayerCall) -> _Outline:
        binding, tensors, training, settings, _ = call
        x = tensors["x"]
        key = (
            training,
            settings,
            binding.options.stamp,
            x.dtype,
            x.stride(),
            *tensors,
            *map(Tensor.size, tensors.values()),
        )
        if (found := self._outlines.get(key)) is None:
            if len(self._outlines) >= _OUTLINES:
                self._outlines.clear()
            kind = binding.kind
            geometry = kind.geometry(binding, tensors, *settings)
            program = binding.program(*traits(binding, training, tensors, geometry))
            stay = not training or (program.trace and kind.commits_in_kernel(program))
            spec = kind.outputs(Call(program, tensors, {}, geometry))["y"] if program.trace else None
            buffers = kind.buffers(binding.formula)
            found = self._outlines[key] = _Outline(
                spec and spec._replace(shape=torch.Size(spec.shape)),
                [name for name in buffers if name in tensors and not stay],
                [name for name in tensors if not (training and name in (*buffers, *kind.on_host))],
                kind.local(geometry) is not geometry,
            )
        return found

    def compose(self, call: LayerCall, steps: tuple[FoldStep, ...], operand: Any) -> LayerCall:
        """The layer's call with `steps` after it. `operand` is that of the binary step or norm among them."""
        own, tensors = call[:2]
        norm: FormulaProgram | None = None
        options: Any = own.options.current
        if type(operand) is Residual:
            tensors = {**tensors, OPERAND: operand.tensor}
        elif operand is not None:
            norm = _program(operand)
            options = (options, operand.binding.options.current, operand.numbers)
            tensors = tensors | _norm_tensors(operand, norm)
        binding = self.bindings.get((steps, norm))
        if binding is None:
            source = formulas.composed(own.source, steps, norm)
            binding = self.bindings[steps, norm] = Binding(source, None, own.backend, own.strict)
        if self._options.get(binding) != options:
            self._take_options(binding, own, operand if norm else None)
        return LayerCall(binding, tensors, *call[2:])

    def _take_options(self, binding: Binding, own: Binding, norm: Any) -> None:
        taken: Any = dict(own.options.current)
        binding.options.update(taken)
        if norm:
            theirs = dict(norm.binding.options.current)
            numbers = theirs | dict(zip(norm.binding.kind.numbers, norm.numbers, strict=True))
            binding.options.update({NORM + n: v for n, v in numbers.items() if NORM + n in binding.options})
            taken = (taken, theirs, norm.numbers)
        self._options[binding] = taken


def _program(norm: LayerCall) -> FormulaProgram:
    x = norm.tensors["x"]
    dtype = x.work.call.tensors["x"].dtype if type(x) is Pending else x.dtype
    return norm.binding.program(norm.training, dtype, tuple(norm.tensors))


def _joins(norm: LayerCall, work: Work) -> bool:
    if norm.training or autograd_context() != work.context:
        return False
    return formulas.is_pointwise(_program(norm))


def _norm_tensors(norm: LayerCall, program: FormulaProgram) -> Tensors:
    found = {NORM + name: t for name, t in norm.tensors.items() if name != "x" and name in program.reads}
    if torch.is_grad_enabled():  # a training call may move the buffers before this one's backward runs
        moving = (NORM + name for name in program.buffers)
        found |= {name: found[name].clone() for name in moving if name in found}
    return found
