"""Time several ways of doing one thing, fairly, and find their peak memory."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from time import perf_counter

import torch

_WARM_UPS = 3
_FEWEST_TURNS = 5
_TURNS = 20  # aimed at: enough for a median, and few enough that a turn holds many quick runs


def in_turns(
    runs: Mapping[str, Callable[[], object]], *, seconds: float, device: torch.device | str = "cpu"
) -> dict[str, float]:
    """The median seconds that each run takes, measured for about `seconds` in all after a warm-up.

    The runs take turns, so that a busy or a throttled machine slows all of them alike. A turn repeats its run
    back to back, as a training loop would, and waits for a CUDA device only at its ends.
    """
    device = torch.device(device)

    def turn(run: Callable[[], object], repeats: int) -> float:
        _wait(device)
        start = perf_counter()
        for _ in range(repeats):
            run()
        _wait(device)
        return (perf_counter() - start) / repeats

    if not runs:
        return {}
    share = seconds / (_TURNS * len(runs))
    repeats = {}
    for name, run in runs.items():
        quickest = min(turn(run, 1) for _ in range(_WARM_UPS))
        repeats[name] = max(1, int(share / max(quickest, 1e-7)))
    names = list(runs)
    times: dict[str, list[float]] = {name: [] for name in names}
    end = perf_counter() + seconds
    while len(times[names[0]]) < _FEWEST_TURNS or perf_counter() < end:
        for name in names:
            times[name].append(turn(runs[name], repeats[name]))
        names.append(names.pop(0))  # no run is always the first
    return {name: statistics.median(found) for name, found in times.items()}


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_bytes(run: Callable[[], object], device: torch.device | str = "cpu") -> int:
    """The most memory that tensors made during `run` take at any one time."""
    device = torch.device(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with _silenced(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


@contextmanager
def _silenced() -> Iterator[None]:
    """The profiler's C++ logs each start and stop straight to the process's stderr."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
