"""What the Triton launch code of every family shares."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from layerswap.ir import Ref
from layerswap.programs.stages import LaunchRefused, Stages, Value
from layerswap.torch_private.cuda import cuda_stream_reader

NARROW_LIMIT = 2**30
_QUICK = 8 << 20  # bytes that a GPU sweeps in about the time of a launch


class Variant(ABC):
    """One way to run a program, as a `Kernel`."""

    name: str
    last_resort = False  # it is not timed, and serves only if all before it fail
    refused = ""  # why it has had to give way in this process, if it has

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

    @property
    def has_tensor_cores(self) -> bool:
        """That Triton uses. It has dropped those of the T4 and the V100."""
        return not 0 < self.arch < 80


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

    Triton's own front end takes ten times as long as a launch, so it only finds or compiles the binary.
    That starts once `stages.admit` has let it through, and there is no other way to the device.
    """

    def __init__(self, variant: Variant, kernel: Any, stages: Stages, **options: Any) -> None:
        self.is_nvidia = bool(limits(stages.call.x).arch)
        if not self.is_nvidia:
            options.pop("maxnreg", None)
        self.variant, self.kernel, self.options = variant, kernel, options
        self.device = stages.call.x.get_device()
        self.admit: Callable[..., bool] | None = stages.admit

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        if self.admit and not self._first_launch(self.admit, grid, arguments):
            return
        try:
            stream = self.current_stream(self.device)
            self.run(*grid, stream, self.function, self.metadata, None, None, None, *arguments)
        except RuntimeError as error:
            if "cooperative" not in str(error):
                raise
            self.variant.refused = "has more programs than the device will run at once"
            raise LaunchRefused(str(error)) from error

    def _first_launch(self, admit: Callable[..., bool], grid: Any, arguments: tuple[Any, ...]) -> bool:
        """Whether there is now a binary to run."""
        if triton.knobs.runtime.interpret:
            self.kernel[grid](*arguments, **self.options)
            return False
        if not admit(self, arguments):
            return False
        self.compiled = compiled = self.binary(arguments)  # it unloads itself when nothing holds it
        self.run, self.function, self.metadata = compiled.run, compiled.function, compiled.packed_metadata
        self.current_stream = cuda_stream_reader()
        self.admit = None  # it may hold the first call's tensors
        return True

    def binary(self, arguments: Sequence[Any]) -> Any:
        """The binary that is launched, compiled if Triton does not have it."""
        compiled = self.kernel.warmup(*arguments, grid=(1,), **self.options)
        # Left to choose, ptxas spills a few values to fit one more program on an SM. Loading counts them.
        if self.is_nvidia and "maxnreg" not in self.options and compiled.run and compiled.n_spills:
            self.options["maxnreg"] = most_registers(self.options["num_warps"])
            return self.binary(arguments)
        return compiled

    def stage(self, stages: Stages, grid: tuple[int, ...], **arguments: Any) -> None:
        stages.add(self.__call__, (*grid, 1, 1)[:3], *[arguments[name] for name in self.kernel.arg_names])


def number(stages: Stages, ref: Ref) -> Value:
    """A run-time number as the argument of `number` in templates/maths.py."""
    return stages.add(float if stages.call.program.dtype == torch.float32 else halves, stages.inputs[ref])


def halves(value: float) -> tuple[int, ...]:
    """A float64's bits. Each half is odd and wider than 32 bits, so Triton cannot specialise on it."""
    return tuple(1 << 40 | half << 1 | 1 for half in struct.unpack(">II", struct.pack(">d", value)))


def is_worth_tuning(x: Tensor) -> bool:
    """Whether a sweep over `x` outlasts its launch. If not, a rival variant cannot repay its compilation."""
    return x.nbytes >= _QUICK


def index_type(*sizes: int) -> Any:
    """The type of offsets into tensors with these numbers of elements. The margin is for masked lanes."""
    return tl.int32 if max(sizes) < NARROW_LIMIT else tl.int64
