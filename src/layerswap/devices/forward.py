"""Run a forward on stand-ins, up to the first operation that mixes devices."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from layerswap.devices.blame import Forward, blame, enter, frames, where
from layerswap.devices.mixing import (
    FACTORIES,
    PACKING,
    is_packed,
    must_agree,
    read_on_host,
    tensors_in,
    writes_first,
)
from layerswap.devices.rows import OFFLOADED, UNREGISTERED, device_name, parse_device
from layerswap.devices.scan import Scan
from layerswap.devices.standins import Label, StandIns, has_values, is_small
from layerswap.devices.walk import join, restored
from layerswap.errors import PlacementError
from layerswap.inputs import preserved
from layerswap.loading import describe
from layerswap.torch_private.simulating import simulating
from layerswap.torch_private.tracing import needs_real_data
from layerswap.torch_private.trees import map_tensors

_MOST_GUESSES = 1000  # a loop that waits for a value would never end
_MOVES = ("to", "cpu", "cuda", "xpu", "type", "type_as")


class _Stop(BaseException):
    """Not an Exception, so that no `except Exception` in the model swallows it."""


def fake_forward(
    model: nn.Module, scan: Scan, args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None
) -> Forward:
    if any(row.note == "lazy" for row in scan.rows):
        return Forward(stopped="the model has lazy layers, which a forward would build; run it once first")
    if any(row.note == OFFLOADED for row in scan.rows):
        return Forward(stopped="the model has offloaded weights, which a forward would fetch")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return Forward(stopped="the operations inside TorchScript cannot be followed")

    planned = _plan(scan, (*args, *kwargs.values()), target)
    tracker = _Tracker(StandIns(planned), scan.modules)
    with (
        preserved(model),
        restored(model),
        warnings.catch_warnings(),
        torch.compiler.set_stance("force_eager"),
    ):
        warnings.simplefilter("ignore")
        for path, module in model.named_modules():
            _part_buffers(path, module, planned, target)
            if isinstance(module, nn.RNNBase):  # it would call cuDNN
                vars(module)["flatten_parameters"] = lambda: None
        try:
            with simulating(), tracker:
                enter(model, args, kwargs)
        except _Stop as stop:
            found: Forward = stop.args[0]
            return found
        except PlacementError as error:  # a swapped layer compares devices itself
            stack = list(traceback.walk_tb(error.__traceback__))[:0:-1]
            problem = f"mixes devices: {str(error).partition(': ')[2]}"
            return blame(stack, scan.modules, "a swapped layer", problem, "move both with .to(x.device)")
        except Exception as error:
            if tracker.guessed is None:
                raise PlacementError(f"the fake forward failed on these inputs: {describe(error)}") from error
            return Forward(stopped=f"{describe(error)}, after zero stood in for a value at {tracker.guessed}")
    return Forward(guessed=tracker.guessed)


def _plan(scan: Scan, inputs: tuple[Any, ...], target: str | None) -> dict[int, Label]:
    """The label of each tensor that exists before the forward, by id."""
    planned = {}
    host = [value.batch_sizes for value in inputs if isinstance(value, PackedSequence)]
    for tensor in tensors_in(inputs):
        device = target if target and not any(tensor is sizes for sizes in host) else str(tensor.device)
        planned[id(tensor)] = Label(device, "comes from the inputs", "move the inputs to the model's device")
    for tensor, row in zip(scan.tensors, scan.rows, strict=True):
        stray = row.role in UNREGISTERED
        fix = f"register {row.name}, so that .to() moves it" if stray else f"move {row.name} with the rest"
        planned[id(tensor)] = Label(str(row.device), f"comes from {row.name}", fix, registered=not stray)
    return planned


def _part_buffers(path: str, module: nn.Module, planned: dict[int, Label], target: str | None) -> None:
    """Give a buffer that has an alias a new tensor, as a real move does, so that the alias stays behind."""
    for name, buffer in list(module._buffers.items()):
        if buffer is not None and not planned[id(buffer)].registered:
            module._buffers[name] = moved = buffer.detach()
            planned[id(moved)] = Label(
                target or str(buffer.device), f"comes from {join(path, name)}", "", True
            )


class _Tracker(TorchFunctionMode):
    """Runs each operation on stand-ins, and follows the devices that the real one would use."""

    def __init__(self, stand_ins: StandIns, modules: Mapping[int, str]) -> None:
        super().__init__()
        self.guessed: str | None = None
        self._guesses = 0
        self._stand_ins = stand_ins
        self._modules = modules

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", str(func))
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        given = args
        args, kwargs = map_tensors(self._stand_ins.of, (args, kwargs or {}))
        first = self._stand_ins.label(args[0]) if args and isinstance(args[0], torch.Tensor) else None
        if first and (answer := _ask_device(name, torch.device(first.device))) is not None:
            return answer
        if first and first.device != "cpu" and name in ("numpy", "__array__") and not kwargs.get("force"):
            self._stop(name, f"needs a CPU tensor, but gets one on {first.device}", "call .cpu() first")
        if name in _MOVES and first and func is getattr(torch.Tensor, name):
            result = self._move(name, func, args, kwargs, first)
        else:
            result = self._operate(name, func, args, kwargs)
        return given[0] if args and result is args[0] else result

    def _move(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any, label: Label) -> Any:
        tensor, *rest = args
        device, dtype = label.device, None
        if name == "type" and not (rest or kwargs):
            return tensor.type().replace(
                "torch.", "torch." if device == "cpu" else f"torch.{device.split(':')[0]}."
            )
        if name in ("cpu", "cuda", "xpu") and not device.startswith(name):
            device = device_name(torch.device(name))
        for value in (*rest, *kwargs.values()):
            if isinstance(value, torch.Tensor):
                device, dtype = (self._stand_ins.label(value) or label).device, value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif name == "type" and not isinstance(value, bool):  # torch.FloatTensor, or its name
                spelling = value if isinstance(value, str) else f"{value.__module__}.{value.__name__}"
                device = "cpu" if ".cuda." not in spelling else device if "cuda" in device else "cuda:0"
                dtype = getattr(torch, spelling.rpartition(".")[2]).dtype
            elif isinstance(value, torch.device | str) or type(value) is int:
                device = device_name(parse_device(value))
        copy = device != label.device or bool(kwargs.get("copy"))
        layout = kwargs.get("memory_format", torch.preserve_format)
        result = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
        if device != label.device:
            label = Label(device, f"was moved there at {where()}", "move it with .to(x.device) instead")
        return self._stand_ins.mark(result, label)

    def _operate(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        labels = {id(t): label for t in tensors_in(args, kwargs) if (label := self._stand_ins.label(t))}
        if (host := labels.get(id(read_on_host(name, args)))) and host.device != "cpu":
            what = "indices" if name == "tensor_split" else "lengths"
            problem = f"needs its {what} on the CPU, but the tensor on {host.device} {host.origin}"
            self._stop(name.lstrip("_"), problem, f"pass {what}.cpu()")
        operands = must_agree(name, args, kwargs, {key: label.device for key, label in labels.items()})
        agreed = [labels[id(tensor)] for tensor in operands if id(tensor) in labels]
        if _is_custom(func):  # it may want some operands on the CPU, but hardly its weights
            agreed = agreed[:1] + [label for label in agreed[1:] if label.registered]
        if len({label.device for label in agreed}) > 1:
            self._stop_at_mix(name, agreed)

        label = agreed[0]._replace(registered=False) if agreed else None
        if kwargs.get("device") is not None:
            fix = "pass device=x.device rather than a fixed device"
            label = Label(device_name(parse_device(kwargs["device"])), f"was made at {where()}", fix)
            kwargs = {**kwargs, "device": "cpu"}
        elif not operands:
            fix = f"give torch.{name} the device of a tensor at hand: device=x.device"
            label = Label("cpu", f"was made by torch.{name} at {where()}", fix)

        result = self._run(name, func, args, kwargs)
        if name in PACKING:
            self._stand_ins.mark(result[1], Label("cpu", "is the lengths of a packed sequence", "move it"))
        for tensor in tensors_in(result):
            if label and label.device != (labels.get(id(tensor)) or label).device and "device" in kwargs:
                return self._stand_ins.mark(tensor.clone(), label)  # as_tensor handed its operand back
            self._stand_ins.mark(tensor, label)
        return result

    def _run(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        fake, operands = self._stand_ins.fake, tensors_in(args, kwargs)
        if is_packed(name, args):
            first, *rest = _on_zeros(func, args, kwargs)
            return (fake(first), *(rest if name in PACKING else map(fake, rest)))
        if (host := read_on_host(name, args)) is not None and has_values(host):
            args = (args[0], host.tolist(), *args[2:])  # made fake, it could not be read
        known = all(map(has_values, operands)) and not _is_custom(func)
        if known and (operands or name not in FACTORIES):
            result = func(*args, **kwargs)
            large = isinstance(result, torch.Tensor) and not is_small(result)
            return fake(result) if large else result

        fake_args, fake_kwargs = map_tensors(fake, (args, kwargs))
        if writes_first(name) and args and isinstance(args[0], torch.Tensor) and fake_args[0] is not args[0]:
            self._stand_ins.replace(args[0], fake_args[0])
        try:
            if name in ("numpy", "__array__", "tolist"):
                return self._guess(func, args, kwargs)
            with self._stand_ins.fake_mode:
                result = func(*fake_args, **fake_kwargs)
        except Exception as error:
            if not needs_real_data(error):
                raise
            if _is_custom(func):
                raise _Stop(Forward(stopped=f"{name} at {where()} cannot run on fake tensors")) from None
            return self._guess(func, args, kwargs)
        return func(*args, **kwargs) if known and is_small(result) else result

    def _guess(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._guesses += 1
        self.guessed = self.guessed or where()
        if self._guesses > _MOST_GUESSES:
            raise _Stop(Forward(stopped=f"it keeps reading values, as at {where()}"))
        return map_tensors(self._stand_ins.fake, _on_zeros(func, args, kwargs))

    def _stop_at_mix(self, name: str, labels: list[Label]) -> NoReturn:
        # Blame what the model's own weights disagree with; failing that, whatever is on the CPU.
        usual = next((label for label in labels if label.registered and label.device != "cpu"), None)
        usual = usual or next(label for label in labels if label.device != "cpu")
        odd = next(label for label in labels if label.device != usual.device)
        self._stop(
            name, f"mixes {usual.device} and {odd.device}; the tensor on {odd.device} {odd.origin}", odd.fix
        )

    def _stop(self, name: str, problem: str, fix: str) -> NoReturn:
        operation = name.strip("_") if name.startswith("__") else name
        raise _Stop(blame(frames(), self._modules, operation, problem, fix))


def _ask_device(name: str, device: torch.device) -> object:
    """The answer, if `name` asks a tensor where it is."""
    if name in ("is_cpu", "is_cuda", "is_mps", "is_xpu", "is_meta"):
        return name == f"is_{device.type}"
    return {"device": device, "get_device": -1 if device.index is None else device.index}.get(name)


def _is_custom(func: object) -> bool:
    """Whether this is an operator from outside torch, as the op of a swapped layer is."""
    name = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", "aten::")
    return not name.startswith(("aten::", "profiler::"))


def _on_zeros(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def filled(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if has_values(tensor) else torch.zeros(tensor.shape, dtype=tensor.dtype)

    args, kwargs = map_tensors(filled, (args, kwargs))
    return func(*args, **kwargs)
