"""CUDA's current device and stream, as plain numbers."""

from __future__ import annotations

from collections.abc import Callable

import torch


def cuda_stream_reader() -> Callable[[int], int]:
    """A function from a device's index to its current stream, as a plain number."""
    return torch._C._cuda_getCurrentRawStream


def cuda_device_switches() -> tuple[Callable[[int], int], Callable[[int], int]]:
    """What `torch.cuda.device` calls on entry and on exit. Each takes an index and returns the old one."""
    return torch._C._cuda_exchangeDevice, torch._C._cuda_maybeExchangeDevice


def cuda_sleep(cycles: int) -> None:
    """Keep the current stream busy."""
    torch.cuda._sleep(cycles)
