"""What the Triton launch code of every family shares."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerswap import torch_private
from layerswap.ir import Ref
from layerswap.runtime.stages import LaunchRefused, Stages, Value

NARROW_LIMIT = 2**30


class Variant(ABC):
    """One way to run a program, as a `Kernel`."""

    name: str
    last_resort = False  # it is not timed, and serves only if all before it fail
    refused = False  # the device would not launch it

    @property
    @abstractmethod
    def source(self) -> str: ...

    @abstractmethod
    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]: ...

    @abstractmethod
    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]: ...


class Limits(NamedTuple):
    sms: int
    shared: int  # bytes of shared memory for one program
    arch: int  # 90 for sm_90; 0 on ROCm


def limits(x: Tensor) -> Limits:
    """Those of the device that runs kernels on `x`."""
    # Triton's interpreter runs one program at a time, so none may wait for another.
    return (
        _limits(x.device.index)
        if x.is_cuda and not triton.knobs.runtime.interpret
        else Limits(1, 101_376, 80)
    )


@cache
def _limits(index: int) -> Limits:
    driver = triton.runtime.driver.active
    with torch.cuda.device(index):
        found, target = driver.utils.get_device_properties(index), driver.get_current_target()
    return Limits(
        found["multiprocessor_count"], found["max_shared_mem"], target.arch if target.backend == "cuda" else 0
    )


def most_registers(warps: int) -> int:
    """For each thread of a program that has an SM to itself."""
    return min(255, 65_536 // (32 * warps))


class Launch:
    """Launches one kernel, on arguments that all specialise alike.

    Triton's own front end takes ten times as long as a launch, so it serves only the first, and finds or
    compiles the kernel for the rest.
    """

    def __init__(self, variant: Variant, kernel: Any, x: Tensor, **options: Any) -> None:
        self.is_nvidia = bool(limits(x).arch)
        if not self.is_nvidia:
            options.pop("maxnreg", None)
        self.variant, self.kernel, self.options = variant, kernel, options
        self.device, self.compiled = x.get_device(), None

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        try:
            if self.compiled is None or self.current_device() != self.device:
                self._through_triton(grid, arguments)
            else:
                stream = self.current_stream(self.device)
                self.run(*grid, stream, self.function, self.metadata, None, None, None, *arguments)
        except RuntimeError as error:
            if "cooperative" not in str(error):
                raise
            self.variant.refused = True
            raise LaunchRefused(str(error)) from error

    def _through_triton(self, grid: tuple[int, int, int], arguments: tuple[Any, ...]) -> None:
        with torch.cuda.device(self.device):  # Triton launches on the current one, wherever its arguments are
            if self.is_nvidia and "maxnreg" not in self.options and self._spills(grid, arguments):
                # Left to choose, ptxas spills a few values to fit one more program on an SM.
                self.options["maxnreg"] = most_registers(self.options["num_warps"])
            compiled = self.kernel[grid](*arguments, **self.options)
        if compiled is not None:  # as it is in the interpreter
            self.run, self.function, self.metadata = compiled.run, compiled.function, compiled.packed_metadata
            self.current_device, self.current_stream = torch_private.cuda_accessors()
            self.compiled = compiled

    def _spills(self, grid: tuple[int, int, int], arguments: tuple[Any, ...]) -> bool:
        compiled = self.kernel.warmup(*arguments, grid=grid, **self.options)
        return bool(compiled and compiled.run and compiled.n_spills)  # `run` loads it, which counts them

    def stage(self, stages: Stages, grid: tuple[int, ...], **arguments: Any) -> None:
        stages.add(self.__call__, (*grid, 1, 1)[:3], *[arguments[name] for name in self.kernel.arg_names])


def number(stages: Stages, ref: Ref) -> Value:
    """A run-time number as the argument of `number` in templates/maths.py."""
    return stages.add(
        float if stages.call.program.signature.dtype == torch.float32 else halves, stages.inputs[ref]
    )


def halves(value: float) -> tuple[int, ...]:
    """A float64's bits. Each half is odd and wider than 32 bits, so Triton cannot specialise on it."""
    return tuple(1 << 40 | half << 1 | 1 for half in struct.unpack(">II", struct.pack(">d", value)))


def index_type(*sizes: int) -> Any:
    """The type of offsets into tensors with these numbers of elements. The margin is for masked lanes."""
    return tl.int32 if max(sizes) < NARROW_LIMIT else tl.int64
