"""One call of a rewritten method, or of an `nn.Sequential`.

A folded layer is held until the next call shows whether it is a step. Since no other code runs meanwhile
(see `rewriting.py`), nothing that the layer reads can change, and nothing can miss what it writes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from layerswap import runtime
from layerswap.backends.plan import PLAIN
from layerswap.fold.replays import replay_of
from layerswap.fold.spellings import ADD, RELU, FoldStep, is_patched, step_of, step_of_module
from layerswap.fold.watchers import is_hooked
from layerswap.layers.calls import STOCK_FUNCTIONS
from layerswap.layers.intercept import call_with_run
from layerswap.programs.call import Tensors
from layerswap.programs.layout import format_of
from layerswap.runtime import Binding

_CALL, _IN_TURN, _IDENTITY = nn.Module.__call__, nn.Sequential.forward, nn.Identity.forward
_INERT = (bool, int, float, str, type(None), nn.Module)  # a test of these reads no tensor
Link = tuple[Any, tuple[Any, ...], tuple[Any, ...], dict[str, Any]]  # f(*before, y, *after, **kwargs)


def runs_in_turn(cls: Any) -> bool:
    return cls.forward is _IN_TURN and cls.__iter__ is nn.Sequential.__iter__


class Held:
    """A call of a layer or of a stock function, the steps that have followed it, and at last their result."""

    steps: tuple[FoldStep, ...] = ()
    links: tuple[Link, ...] = ()  # each step as the user wrote it
    operand: Any = None  # the other tensor of a binary step, or the layer that is a norm step
    taken = 0  # the steps that the kernel did
    made: Any = None  # the arguments with which it ran
    value: Any = None
    is_private = True  # whether no code of the user's has seen the value

    def __init__(self, head: Any, binding: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.head, self.binding, self.args, self.kwargs = head, binding, args, kwargs

    def run(self, binding: Binding, tensors: Tensors, *arguments: Any) -> tuple[Tensor, ...]:
        """`runtime.run`, with as many of the steps as the layer has a kernel for."""
        for taken in range(len(self.steps) if binding.fold else 0, 0, -1):
            if found := binding.fold.kernel(binding, self.steps[:taken], tensors, self.operand):
                self.taken, (binding, tensors) = taken, found
                break
        self.made = (binding, tensors, *arguments)
        return runtime.run(*self.made)


class Folder:
    """`decide` is from `watchers.decider`. If it `replays`, no mode, override or compiler is at work."""

    held: Held | None = None

    def __init__(self, decide: Callable[[Hashable, bool], bool] | None, replays: bool) -> None:
        self.decide, self.replays = decide, replays

    def settle(self) -> None:
        """Run the layer that is held, if any."""
        if (held := self.held) is not None:
            self.held = None
            held.value = self._compute(held)
            held.args, held.links, held.operand, held.made = (), (), None, None  # so that they can be freed

    def read(self, value: Any) -> Any:
        if type(value) is not Held:
            return value
        if value is self.held:
            self.settle()
        value.is_private = False
        return value.value

    def done(self, value: Any) -> Any:
        if self.held is not None:
            self.settle()
        return self.read(value) if type(value) is Held else value

    def tested(self, value: Any) -> Any:
        return value if isinstance(value, _INERT) else self.done(value)

    def in_turn(self, sequence: Any, x: Any) -> Any:
        for module in sequence:
            x = self.child(module, x)
        return x

    def add(self, left: Any, right: Any, function: Any = operator.add) -> Any:
        if self.held is not None and self._combines(ADD, function, left, right, function is operator.iadd):
            return self.held
        return function(self.done(left), self.read(right))

    def iadd(self, left: Any, right: Any) -> Any:
        return self.add(left, right, operator.iadd)

    def method(self, name: str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.held is not None and self._joins(getattr(Tensor, name, None), (x, *args), kwargs):
            return self.held
        return getattr(self.done(x), name)(*map(self.read, args), **kwargs)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(callee, nn.Module) and len(args) == 1:
            return self._start(callee, self.done(args[0]), kwargs) if kwargs else self.child(callee, args[0])
        is_function = isinstance(callee, (FunctionType, BuiltinFunctionType))
        if is_function and self.held is not None and self._joins(callee, args, kwargs):
            return self.held
        self.settle()
        args = tuple([self.read(one) for one in args])
        if args and self._is_data(args[0]):
            if is_function and callee in STOCK_FUNCTIONS:
                return self._hold(callee, None, args, kwargs)
            if type(callee) is MethodType and (binding := self._binding(callee.__self__, callee.__func__)):
                return self._hold(callee.__self__, binding, args, kwargs)  # `super().forward(x)`
        return callee(*args, **kwargs)

    def child(self, module: Any, x: Any) -> Any:
        """`call`, for the usual case of a module and one argument."""
        if not isinstance(module, nn.Module):
            return self.call(module, x)
        if isinstance(module, nn.Sequential) and self._enters(module):
            return self.in_turn(module, x)
        if (held := self.held) is not None:
            step = (step_of_module(module) or self._norm_step(module, held)) if x is held else None
            if step and self._takes(held, step) and self._skips(module, step):
                self._extend(held, step, (module.forward, (), (), {}))
                held.operand = module if step.is_norm else held.operand
                return held
            if type(module).forward is _IDENTITY and self._skips(module):
                return x if x is held else self.read(x)  # as a shortcut, it leaves the other branch held
            self.settle()
        return self._start(module, self.read(x) if type(x) is Held else x, {})

    def _hold(self, head: Any, binding: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Held:
        self.held = Held(head, binding, args, kwargs)
        return self.held

    def _joins(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Add a function's call to the steps of the held layer, if it can be one."""
        held, found = self.held, step_of(function, args, kwargs)
        if held is None or found is None:
            return False
        step, in_place = found
        if step.is_binary:
            return self._combines(step, function, args[0], args[1], in_place)
        if args[0] is not held or not self._takes(held, step) or is_patched(step):
            return False
        self._extend(held, step, (function, (), args[1:], kwargs))
        return True

    def _combines(self, step: FoldStep, function: Any, left: Any, right: Any, in_place: bool) -> bool:
        """As `_joins`, for a binary step."""
        held: Any = self.held
        leads = left is held
        # `left += held` changes `left`, which matters unless nothing else can know of that tensor.
        if not leads and (right is not held or (in_place and not (type(left) is Held and left.is_private))):
            return False
        other = right if leads else left
        other = other.value if type(other) is Held else other
        if not (self._takes(held, step) and self._fits(other, held.args[0], leads)):
            return False
        held.operand = other
        self._extend(held, step, (function, (), (other,), {}) if leads else (function, (other,), (), {}))
        return True

    def _extend(self, held: Held, step: FoldStep, link: Link) -> None:
        held.steps += (step,)
        held.links += (link,)

    def _takes(self, held: Held, step: FoldStep) -> bool:
        if held.operand is None:
            return not (step.is_binary and held.binding and not held.binding.kind.takes_residual)
        if held.steps[0].is_norm:
            return not step.is_binary
        # Any other step would make the kernel save the sum's operand, which may yet be changed in place.
        return held.steps[-1] == ADD and step == RELU

    def _norm_step(self, module: Any, held: Held) -> FoldStep | None:
        if held.steps or not (held.binding and held.binding.kind.absorbs_norm and self._is_frozen(module)):
            return None
        binding = self._binding(module, type(module).forward)
        return FoldStep(binding.formula.name, (), True) if binding and self._follows(module, held) else None

    # What follows needs real tensors and swapped layers. The planner has neither, and overrides it.

    def _start(self, module: Any, x: Any, kwargs: dict[str, Any]) -> Any:
        """Hold a folded layer, and call any other module."""
        binding = "_layerswap" in module.__dict__ and self._binding(module, type(module).forward)
        if binding and self._is_data(x) and self._skips(module):
            return self._hold(module, binding, (x,), kwargs)
        return module(x, **kwargs)

    def _binding(self, layer: Any, forward: Any) -> Any:
        """That of a folded layer, if `forward` does nothing but call its formula."""
        settings = getattr(layer, "__dict__", {}).get("_layerswap")
        if settings is None or settings.binding.fold is None:
            return None
        return settings.binding if settings.binding.kind.is_direct(type(layer), forward) else None

    def _skips(self, module: nn.Module, step: FoldStep | None = None) -> bool:
        """Go around `module.__call__`, unless anything could tell."""
        is_plain = type(module).__call__ is _CALL and not (is_hooked(module) or (step and is_patched(step)))
        skips = is_plain if self.decide is None else self.decide(module, is_plain)
        if skips and is_plain and (ours := module.__dict__["_forward_pre_hooks"]):
            for hook in ours.values():  # these count calls
                hook(module, ())
        return skips

    def _enters(self, sequence: nn.Module) -> bool:
        cls = type(sequence)
        return runs_in_turn(getattr(cls, "_layerswap_sequence", cls)) and self._skips(sequence)

    def _is_data(self, x: Any) -> bool:
        return type(x) is Tensor and not x.is_nested

    def _is_frozen(self, module: nn.Module) -> bool:
        return isinstance(module, _BatchNorm) and not module.training and module.running_var is not None

    def _follows(self, norm: Any, held: Held) -> bool:
        """Whether the norm's channels are those of the convolution, which may take an unbatched input."""
        norm._check_input_dim(held.args[0])
        return bool(held.args[0].dim() == len(held.head.kernel_size) + 2)

    def _fits(self, other: Any, x: Any, leads: bool) -> bool:
        """The stock operation broadcasts, and lays its result out as its first operand."""
        if type(other) not in PLAIN or other.is_nested or other.layout != torch.strided:
            return False
        if 0 in other.stride():  # it may be an expanded buffer, which the layer is about to move
            return False
        return bool(other.shape == x.shape and (leads or other.is_contiguous(memory_format=format_of(x))))

    def _compute(self, held: Held) -> Any:
        may_replay = self.replays and held.binding is not None and len(held.args) == 1 and not held.kwargs
        replay = held.binding.fold.replays.get(held.steps) if may_replay else None
        if replay is not None and (y := replay(held.head, held.args[0], held.operand)) is not None:
            return y
        if held.binding is not None:
            y = held.binding.kind.run_layer(held.head, held.run, *held.args, **held.kwargs)
        else:
            y = call_with_run(held.run, held.head, held.args, held.kwargs)
        if held.taken == len(held.links):
            if may_replay and held.made:
                layers = [held.head, held.operand] if isinstance(held.operand, nn.Module) else [held.head]
                held.binding.fold.replays[held.steps] = replay_of(layers, held.args[0], *held.made)
            return y
        if not held.taken and held.steps[0].is_norm:  # the norm has a kernel of its own for the rest
            rest = Held(held.operand, held.operand._layerswap.binding, (y,), {})
            rest.steps, rest.links = held.steps[1:], held.links[1:]
            return self._compute(rest)
        for function, before, after, kwargs in held.links[held.taken :]:
            y = function(*before, y, *after, **kwargs)
        return y
