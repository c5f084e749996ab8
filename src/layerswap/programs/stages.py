"""Record one pass of a call as stages, and turn them into a straight-line function.

Launch code runs once, when a call is planned. It sees the operands' sizes, strides and dtypes, and says what
to allocate and launch. Only pointers and run-time numbers are left open, as `Value`s.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from copy import copy
from functools import lru_cache
from operator import itemgetter
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from layerswap.ir import Ref
from layerswap.programs.call import Call
from layerswap.programs.layout import Spec
from layerswap.torch_private.cuda import cuda_device_switches
from layerswap.torch_private.plans import is_zero_without_memory, raw_empty

_NESTING = (tuple, list, dict)


class LaunchRefused(Exception):
    """A kernel could not or may not start, and has since given way to another. Nothing was changed."""


class Value:
    """What a stage will return, or an input, as a variable of the function."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


class Stage(NamedTuple):
    """A kernel's sweeps, a matrix product, an allocation or a conversion. It reads its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Value


class Stages:
    """`call` and `examples` hold the first call's tensors, which no stage may keep."""

    def __init__(self, call: Call[Any], examples: Mapping[Ref, Any]) -> None:
        self.call, self.examples = call, examples
        self.inputs = {ref: Value(f"input{at}") for at, ref in enumerate(examples)}
        self.stages: list[Stage] = []
        self.switches: dict[Callable[[], Hashable], Hashable] = {}
        # A back end that compiles as it goes asks this before a binary's first launch. False skips it.
        self.admit: Callable[..., bool] = lambda *launch: True
        self._read: dict[tuple[Any, ...], Value] = {}

    def part(self, call: Call, examples: Mapping[Ref, Any], inputs: dict[Ref, Value]) -> Stages:
        """Records into these same stages, for a smaller `call` whose `inputs` are values of theirs."""
        part = copy(self)
        part.call, part.examples, part.inputs, part._read = call, examples, inputs, {}
        return part

    def add(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        """Values may lie in tuples, lists and dicts. All else is a constant of the plan."""
        self.stages.append(Stage(function, args, kwargs, Value(f"value{len(self.stages)}")))
        return self.stages[-1].result

    def unpack(self, sequence: Value, count: int) -> list[Value]:
        return [self.add(itemgetter(at), sequence) for at in range(count)]

    def switch(self, read: Callable[[], Any]) -> Any:
        """A global setting that the stages depend on. The plan holds only while it stays the same."""
        return self.switches.setdefault(read, read())

    def read(
        self,
        ref: Ref | str,
        dtype: torch.dtype | None = None,
        format: torch.memory_format = torch.contiguous_format,
    ) -> Value:
        """An input tensor as plain memory without gaps: the tensor itself if it is that already."""
        ref = Ref(ref) if isinstance(ref, str) else ref
        if self.is_ready(ref, dtype, format):
            return self.inputs[ref]
        if (key := (ref, dtype, format)) not in self._read:
            plain = self.empty(Spec(self.examples[ref].shape, dtype or self.examples[ref].dtype, format))
            self._read[key] = self.add(Tensor.copy_, plain, self.inputs[ref])
        return self._read[key]

    def once(self, key: tuple[Any, ...], record: Callable[[], Value]) -> Value:
        """What `record` returns, which runs only the first time that this pass asks for `key`."""
        return self._read.get(key) or self._read.setdefault(key, record())

    def is_ready(
        self,
        ref: Ref,
        dtype: torch.dtype | None = None,
        format: torch.memory_format = torch.contiguous_format,
    ) -> bool:
        tensor = self.examples[ref]
        lazy = tensor.is_neg() or is_zero_without_memory(tensor)
        dense = tensor.is_contiguous(memory_format=format) and not lazy
        return dtype in (None, tensor.dtype) and dense and self.is_aligned(ref)

    def is_aligned(self, ref: Ref) -> bool:
        """Triton compiles anew for each pointer that is no multiple of 16. A copy costs less."""
        tensor: Tensor = self.examples[ref]
        return tensor.is_cpu or tensor.data_ptr() % 16 == 0

    def empty(self, spec: Spec) -> Value:
        allocate = raw_empty(self.call.x.device.type)
        return self.add(allocate, tuple(spec.shape), spec.strides(), spec.dtype)

    def zeros(self, spec: Spec) -> Value:
        return self.add(Tensor.new_zeros, self.inputs[Ref("x")], spec.shape, dtype=spec.dtype)

    def live_call(self) -> Value:
        """The call as it is when the plan runs, for a stage that does rare work in plain PyTorch."""
        tensors = {name: self.inputs[Ref(name)] for name in self.call.tensors}
        numbers = {ref: self.inputs[ref] for ref in self.call.numbers}
        return self.add(Call, self.call.program, tensors, numbers, self.call.geometry)

    def compile(self, results: Any, when_refused: Callable[..., Any]) -> Callable[..., Any]:
        """A function from the inputs to `results`. Its text holds no size, so plans share their code."""
        constants: list[Any] = []
        lines = []
        for function, args, kwargs, result in self.stages:
            arguments = _texts((function, *args, *kwargs.values()), constants)
            for at, name in enumerate(kwargs, 1 + len(args)):
                arguments[at] = f"{name}={arguments[at]}"
            lines.append(f"{result.name} = {arguments[0]}({', '.join(arguments[1:])})")
        lines.append(f"return {_texts([results], constants)[0]}")
        inputs = ", ".join([value.name for value in self.inputs.values()])
        # As default arguments the constants are one object for the garbage collector, not one each.
        code = _code(inputs, tuple(lines), len(constants))
        replay = FunctionType(code, globals(), argdefs=(when_refused, *constants))
        return _on_device(self.call.x.get_device(), replay) if self.call.x.is_cuda else replay


def _on_device(index: int, replay: Callable[..., Any]) -> Callable[..., Any]:
    """Allocations, Triton and cuBLAS all use the current device, wherever their arguments lie."""
    enter, leave = cuda_device_switches()

    def on_device(*inputs: Any) -> Any:
        previous = enter(index)
        try:
            return replay(*inputs)
        finally:
            leave(previous)

    return on_device


def _texts(values: Iterable[Any], constants: list[Any]) -> list[str]:
    """An expression for each of `values`. What holds no `Value` joins `constants`."""
    found = []
    for value in values:
        if type(value) is Value:
            found.append(value.name)
        elif not (isinstance(value, _NESTING) and _has_values(value)):
            found.append(f"constant{len(constants)}")
            constants.append(value)
        elif isinstance(value, dict):
            pairs = zip(_texts(value, constants), _texts(value.values(), constants), strict=True)
            found.append(f"{{{', '.join(map(': '.join, pairs))}}}")
        else:
            named = _texts([type(value)], constants)[0] if hasattr(value, "_fields") else ""
            found.append(f"{named}({', '.join(_texts(value, constants))},)")
    return found


def _has_values(nest: Any) -> bool:
    items = nest.values() if isinstance(nest, dict) else nest
    return any(type(item) is Value or (isinstance(item, _NESTING) and _has_values(item)) for item in items)


@lru_cache(maxsize=1024)
def _code(inputs: str, lines: tuple[str, ...], constants: int) -> CodeType:
    source = [
        f"def replay({inputs}, when_refused, {', '.join(f'constant{at}' for at in range(constants))}):",
        "  try:",
        *(f"    {line}" for line in lines),
        "  except LaunchRefused:",
        f"    return when_refused({inputs})",
    ]
    module = compile("\n".join(source), "<layerswap plan>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))


class Kernel(Protocol):
    """One program on one back end. Any two kernels of a back end can finish each other's forward."""

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        """The kind's `outputs`, less those that it commits itself, and its `saved` if `save`."""

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        """The gradient of each operand in `needs`, in its shape and any float dtype.

        The inputs include what was saved, which stays intact, and the gradients that arrive.
        """
