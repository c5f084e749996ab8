"""Time several ways of doing one thing, fairly."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from layerswap.torch_private.cuda import cuda_sleep

Runs = Mapping[str, Callable[[], object]]

_WARM_UPS = 3
_FEWEST_TURNS = 5
_TURNS = 20  # aimed at: enough for a median, and few enough that a turn holds many quick runs
_ENOUGH_TURNS = 10  # for quartiles that chance seldom moves to one side of 1
_HEAD_START = 500_000  # GPU cycles, about 0.3 ms, in which the host can queue a small layer's launches


def turns(
    runs: Runs, *, seconds: float, device: torch.device | str = "cpu", on_device: bool = False
) -> dict[str, list[float]]:
    """The seconds that each run took in each round, measured for about `seconds` in all after a warm-up.

    The runs take turns, so that a busy or a throttled machine slows all of them alike. A turn repeats its run
    back to back, as a training loop would, and waits for a CUDA device only at its ends. `on_device` takes
    the GPU's clock, which leaves out the host's time unless the host falls behind.
    """
    device = torch.device(device)

    def by_host(run: Callable[[], object], repeats: int) -> float:
        _wait(device)
        start = perf_counter()
        for _ in range(repeats):
            run()
        _wait(device)
        return (perf_counter() - start) / repeats

    def by_device(run: Callable[[], object], repeats: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.device(device):
            cuda_sleep(_HEAD_START)
            start.record()
            for _ in range(repeats):
                run()
            end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / repeats

    turn, repeats = by_device if on_device else by_host, {}
    for name, run in runs.items():
        quickest = min(turn(run, 1) for _ in range(_WARM_UPS))
        repeats[name] = max(1, int(seconds / (_TURNS * len(runs)) / max(quickest, 1e-7)))
    names = list(runs)
    times: dict[str, list[float]] = {name: [] for name in names}
    end = perf_counter() + seconds
    while names and (len(times[names[0]]) < _FEWEST_TURNS or perf_counter() < end):
        for name in names:
            times[name].append(turn(runs[name], repeats[name]))
        names.append(names.pop(0))  # no run is always the first
    return times


def in_turns(runs: Runs, **how: Any) -> dict[str, float]:
    """The median of each run's `turns`."""
    return {name: statistics.median(found) for name, found in turns(runs, **how).items()}


@dataclass(frozen=True)
class Ratio:
    """The median of the ratios within each round, with their quartiles. Unless `distinct`, it may be 1."""

    median: float
    low: float
    high: float
    rounds: int
    distinct: bool

    @staticmethod
    def of(times: Sequence[float], baseline: Sequence[float]) -> Ratio:
        ratios = [a / b for a, b in zip(times, baseline, strict=True)]
        low, median, high = statistics.quantiles(ratios)
        least, most = (low, high) if len(ratios) >= _ENOUGH_TURNS else (min(ratios), max(ratios))
        return Ratio(median, low, high, len(ratios), not round(least, 2) <= 1 <= round(most, 2))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}–{self.high:.2f})"


def ratio(times: Sequence[float], baseline: Sequence[float]) -> str:
    return str(Ratio.of(times, baseline))


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
