"""The torch calls that one step makes, recorded on fake tensors with a symbolic batch size.

A tape holds none of the step's modules or tensors. It can be replayed in any dtype and on any device, and
since it keeps each `autograd.Function` whole, its derivatives of any order are the step's own.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

from layerswap import torch_private
from layerswap.errors import FormulaError
from layerswap.frames import is_users
from layerswap.kinds.recurrent.unroll.batch import batch_multiple
from layerswap.kinds.recurrent.unroll.functions import Applications
from layerswap.kinds.recurrent.unroll.nests import leaves
from layerswap.kinds.recurrent.unroll.noise import Drawing
from layerswap.kinds.recurrent.unroll.stock import SPELLED_OUT
from layerswap.trace.arrays import Unsupported

_READS_VALUE = {
    "item",
    "tolist",
    "numpy",
    "__float__",
    "__int__",
    "__index__",
    "__array__",
    "data_ptr",
    "equal",
}
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}
_TAKE_SIZES = {"view", "reshape", "expand", "zeros", "ones", "full", "empty", "rand", "randn"}

# Each entry has its own gradient mode, and a replay its own dtype.
_SWITCHES = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast"}


class Forbidden(FormulaError):
    """What a step may not do at any size."""


@dataclass(frozen=True)
class _Slot:
    index: int


@dataclass(frozen=True)
class _Batch:
    times: int


class _Entry(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    results: list[int | None]
    grad_enabled: bool
    where: str


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*map(change, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: _mapped(change, item) for key, item in value.items()}
    if type(value) in (tuple, list, torch.Size):
        return (list if type(value) is list else tuple)(_mapped(change, item) for item in value)
    return change(value)


@dataclass(frozen=True, eq=False)
class Tape:
    inputs: Sequence[int]
    entries: Sequence[_Entry]
    outputs: Sequence[int]
    floats: Collection[torch.dtype]  # those that a replay replaces with its own
    draws: bool

    @property
    def uses_autograd(self) -> bool:
        """Whether it can be replayed only on tensors that need a gradient."""
        return any(entry.function in (torch.autograd.grad, Tensor.register_hook) for entry in self.entries)

    @property
    def objects(self) -> list[Any]:
        """What it holds of the step's after all: a Function's arguments, and those of a hook."""
        found = leaves([(entry.args, entry.kwargs) for entry in self.entries])
        for one in found:
            if isinstance(one, FunctionType):
                cells = [cell.cell_contents for cell in one.__closure__ or () if cell != CellType()]
                found += [
                    part
                    for part in leaves((cells, one.__defaults__))
                    if all(part is not known for known in found)
                ]
            elif isinstance(one, MethodType | partial):
                found += [one.__self__] if isinstance(one, MethodType) else leaves((one.args, one.keywords))
        return found

    def replay(
        self, inputs: Sequence[Tensor], noise: Sequence[Tensor], dtype: torch.dtype, marking: bool = False
    ) -> list[Tensor]:
        """The first input has the batch axis. `marking` gives each traced operation the user's line."""
        values, first, drawn = dict(zip(self.inputs, inputs, strict=True)), inputs[0], iter(noise)

        def actual(value: Any) -> Any:
            if isinstance(value, _Slot | _Batch):
                return values[value.index] if isinstance(value, _Slot) else value.times * first.shape[0]
            if isinstance(value, torch.dtype | torch.device):
                return (
                    first.device
                    if isinstance(value, torch.device)
                    else dtype
                    if value in self.floats
                    else value
                )
            return value

        with Drawing(lambda _, shape: next(drawn).view(shape)) if self.draws else nullcontext():
            for function, args, kwargs, results, grad_enabled, where in self.entries:
                if marking:
                    fx_traceback.set_stack_trace([where])
                with nullcontext() if grad_enabled else torch.no_grad():
                    found = leaves(function(*_mapped(actual, args), **_mapped(actual, kwargs)))
                for slot, value in zip(results, found, strict=True):
                    if slot is not None:
                        values[slot] = value.to(first.device, actual(value.dtype))
        return [values[slot] for slot in self.outputs]


class Recorder(TorchFunctionMode):
    """Each real tensor that the step uses gets a fake one in its place, which `stand_in` makes.

    With `fixed_batch`, a shape that starts with that number is taken to start with the batch size.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        stand_in: Callable[[Tensor], Tensor],
        who: str,
        fixed_batch: int | None,
    ) -> None:
        super().__init__()
        self.stand_in, self.fixed_batch, self.batch = stand_in, fixed_batch, inputs[0].shape[0]
        self.where, _, self.name = who.partition(": ")
        self.fakes, self.inputs = list(inputs), list(inputs)
        self.slots = {id(fake): at for at, fake in enumerate(inputs)}
        self.captured: dict[int, tuple[Tensor, Tensor]] = {}  # each real tensor and its stand-in, by its id
        self.entries: list[_Entry] = []
        self.noise: list[tuple[str, tuple[int, ...]]] = []
        self.leaves_autocast = False
        self.backward_on_weights = False  # whether a Function or a hook takes a tensor without a batch axis
        self.on_event = Applications(self._function_started, self._function_ended).on_event
        self._device, self._inside = inputs[0].device, False
        self._applying: Any = None
        self._views: list[tuple[Tensor, Tensor]] = []  # results of Functions that the step has not used yet
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}
        self._autocast = torch.amp.is_autocast_available(self._device.type) and torch.is_autocast_enabled(
            self._device.type
        )

    def run(self, step: Callable[[], Any]) -> Any:
        with torch_private.modes_restored(), Drawing(self._draw), self:
            return step()

    def finished(self, outputs: Sequence[Tensor], floats: Collection[torch.dtype]) -> Tape:
        slots = [self._noted(self.fake(output)).index for output in outputs]
        inputs = [self.slots[id(fake)] for fake in self._given()]
        return Tape(inputs, self.entries, slots, floats, bool(self.noise))

    def _given(self) -> list[Tensor]:
        return [*self.inputs, *(fake for _, fake in self.captured.values())]

    def fake(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or id(value) in self.slots:
            return value
        if id(value) not in self.captured and id(value) not in self._aliases:
            with torch_private.without_function_modes():
                views = [
                    at for at, (base, _) in enumerate(self._views) if base is torch_private.base_of(value)
                ]
                if len(views) == 1 and torch_private.is_fake(value):  # with several, it could be any
                    self._aliases[id(value)] = value, self._views.pop(views[0])[1]
                else:
                    self.captured[id(value)] = value, self.stand_in(value)
                    self._slot(self.captured[id(value)][1])
        return (self.captured.get(id(value)) or self._aliases[id(value)])[1]

    def _slot(self, fake: Tensor) -> int:
        if id(fake) not in self.slots:
            self.slots[id(fake)] = len(self.fakes)
            self.fakes.append(fake)  # or another might get its id
        return self.slots[id(fake)]

    def _noted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return _Slot(self.slots[id(value)])
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return _Batch(batch_multiple(value)) if batch_multiple(value) else int(value)
        return value.copy() if isinstance(value, np.ndarray) else value

    def _draw(self, distribution: str, shape: Sequence[Any]) -> Tensor:
        if [batch_multiple(size) for size in shape] != [1] + [0] * (len(shape) - 1):
            raise Unsupported("it draws noise that the samples share; draw it outside the step")
        self.noise.append((distribution, tuple(map(int, shape[1:]))))
        return torch.empty(shape, device=self._device)

    def _function_started(self, function: Any, args: Any, kwargs: Any) -> None:
        if self._inside:
            return
        if function.__module__.startswith("torch.nn.modules"):
            raise Unsupported("a module in it has a backward hook, which would run once and not at each step")
        self._locate()
        self._inside, self._applying = True, (function, args, _mapped(self.fake, (args, kwargs)))

    def _function_ended(self, result: Any) -> None:
        if self._applying:
            (function, given, (args, kwargs)), self._applying = self._applying, None
            found = list(result) if isinstance(result, tuple) else [result]
            for at, one in enumerate(found):
                if isinstance(one, Tensor) and any(
                    one is arg for arg in given
                ):  # autograd hands out a view of it
                    found[at] = self.fake(one).view_as(self.fake(one))
                    self._views.append((torch_private.base_of(self.fake(one)), found[at]))
            self._note(torch_private.reusable_apply(function), args, kwargs, found, own_backward=True)
            self._inside = False

    def _locate(self) -> None:
        frames = ((frame, line) for frame, line in traceback.walk_stack(sys._getframe(2)) if is_users(frame))
        self.where = next((f"{frame.f_code.co_filename}:{line}" for frame, line in frames), self.where)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._inside:
            args, kwargs = _mapped(
                lambda one: self.captured.get(id(one), (one, one))[1], (args, kwargs or {})
            )
            return func(*args, **kwargs)
        self._locate()
        name, (args, kwargs) = getattr(func, "__name__", ""), _mapped(self.fake, (args, kwargs or {}))
        attribute = (
            getattr(getattr(func, "__self__", None), "__name__", "") if name in ("__get__", "__set__") else ""
        )
        if name in ("__bool__", "is_nonzero"):
            raise Forbidden(f"{self.where}: {self.name} branches on the values of a tensor; use torch.where")
        if name in _READS_VALUE:
            raise Unsupported("it turns a tensor into a Python number; keep it a tensor")
        if name in ("__set__", "backward", "retain_grad") or attribute in ("grad", "grad_fn"):
            raise Unsupported(f"it uses .{attribute or name} of a tensor")
        if name.startswith("as_strided"):
            raise Unsupported("it uses as_strided, which depends on how a tensor lies in memory; use unfold")
        if name == "register_hook" and any(args[0] is given for given in self._given()):
            raise Unsupported(
                "it hooks a tensor that it was given, whose gradient also comes from outside the step; "
                "hook one that it computes"
            )
        if name == "__format__":  # so that print works while tracing
            return repr(args[0])
        if attribute == "data":
            func = Tensor.detach  # the same, but changes through it are seen
        elif name in _CASTS:
            func, args = Tensor.to, (args[0], _CASTS[name])
        elif name in ("cuda", "cpu") or (name == "to" and any(isinstance(arg, str) for arg in args)):
            moved = func(*args, **kwargs)
            func, args, kwargs = Tensor.to, (args[0], moved.device, moved.dtype), {}
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device(kwargs["device"])
        if self.fixed_batch and name.removeprefix("new_") in _TAKE_SIZES:
            args = self._with_batch(name, args)
        self._inside, function = True, SPELLED_OUT.get(func, func)
        try:
            # CUDA's fused cells take no fake tensors, and under autocast give nothing but 16 bits.
            is_fused = function is not func and name.endswith("_cell") and args[0].is_cuda
            result = (function if is_fused else func)(*args, **kwargs)
            if is_fused and self._autocast:
                result = _mapped(lambda one: one.to(torch.get_autocast_dtype("cuda")), result)
            if name not in _SWITCHES:
                self._note(function, args, kwargs, leaves(result), own_backward=name == "register_hook")
            return result
        finally:
            self._inside = False

    def _with_batch(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        at = int(bool(args) and isinstance(args[0], Tensor))
        if at == len(args) or (name in ("view", "reshape") and not any(map(batch_multiple, args[0].shape))):
            return args
        first, *rest = args[at] if isinstance(args[at], tuple | list) and args[at] else [args[at]]
        if type(first) is not int or not self.fixed_batch or first < 1 or first % self.fixed_batch:
            return args
        first = first // self.fixed_batch * self.batch
        return (*args[:at], (first, *rest) if isinstance(args[at], tuple | list) else first, *args[at + 1 :])

    def _note(self, function: Any, args: Any, kwargs: Any, found: list[Any], own_backward: bool) -> None:
        if own_backward or any(one is None or isinstance(one, Tensor) for one in found):
            tensors = [one for one in leaves((args, kwargs)) if isinstance(one, Tensor)]
            self.backward_on_weights |= own_backward and not all(
                any(map(batch_multiple, t.shape)) for t in tensors
            )
            self.leaves_autocast |= self._autocast and not torch.is_autocast_enabled(self._device.type)
            args, kwargs = _mapped(self._noted, (args, kwargs))
            slots = [self._slot(one) if isinstance(one, Tensor) else None for one in found]
            self.entries.append(_Entry(function, args, kwargs, slots, torch.is_grad_enabled(), self.where))
        if any(torch_private.version(fake) for _, fake in self.captured.values()):
            raise Forbidden(
                f"{self.where}: {self.name} changes a parameter, buffer or constant in place; "
                "keep what changes in the state"
            )
        if any(map(torch_private.version, self.inputs)):
            raise Unsupported("it changes its input or its state in place; compute a new tensor")
