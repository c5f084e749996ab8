"""Made-up calls on which a kernel is checked and timed, and how exact it can be."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic

import torch
from torch import Tensor

from layerswap.programs.call import Call, P, Tensors
from layerswap.programs.layout import dense


class Draws:
    """Random numbers that leave the user's generators alone, and repeat no usual seed's."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(0x5EED_1A7E + seed)

    def normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def weight(self, like: Tensor) -> Tensor:
        return self.normal(like.shape).div_(like.shape[1:].numel() ** 0.5)

    def operands(self, call: Call, made: Tensors) -> Tensors:
        """The call's operands in their own dtypes: those in `made`, and values near 1 for the rest."""
        return {
            name: (made[name] if name in made else self.uniform(real.shape) + 0.5).to(real.dtype)
            for name, real in call.tensors.items()
            if name in made or name not in call.program.kind.on_host
        }

    def image(self, like: Tensor, least: Sequence[int], chunks: int = 1) -> Tensor:
        """A small input with the channels and layout of `like`. Of several chunks, the last is short."""
        # Sizes keep their remainders, which decide the width of the loads: up to 8 elements, at stride 2.
        periods = [8] * (like.ndim - 3) + [16] * min(1, like.ndim - 2)
        lengths = [
            min(length, (floor := max(low, 4)) + (length - floor) % period)
            for length, low, period in zip(like.shape[2:], least, periods, strict=True)
        ]
        samples = chunks * max(3, 32 // torch.Size(lengths).numel()) - (chunks > 1)
        return dense(self.normal((samples, like.shape[1], *lengths)) + 0.5, like)


class Probes(ABC, Generic[P]):
    roundings: ClassVar[int] = 1  # how much more error 16 bits bring than one rounding would

    @abstractmethod
    def probes(self, call: Call[P], draws: Draws) -> list[Call[P]]:
        """Small calls that take the same kernels as `call`, and read none of its data."""

    def full_size_probes(self, call: Call[P], draws: Draws) -> list[Call[P]]:
        """The same at the sizes of `call`, if sizes can decide which binaries run."""
        return []

    def workload(self, call: Call[P]) -> Call[P]:
        """What to time the variants for `call` on. It must change no operand."""
        return call.program.kind.pure(call)

    def precision(self, call: Call[P], backend: str) -> torch.dtype:
        """The coarsest rounding on the way to a result."""
        return call.program.dtype
