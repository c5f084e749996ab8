"""Time the variants that passed their check, on the user's device, once for each kind of layer."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence

import torch

from layerswap.backends.call import Call, Kernel
from layerswap.backends.triton import trial

RIVALS = 3  # each costs a compilation
_MARGIN = 0.95  # variants come best first, and a smaller gain than this is noise
_ROUNDS = 5
_ROWS = 8192  # enough for a cell's loop to outweigh its launches


def measure(call: Call, variants: Mapping[str, Kernel]) -> dict[str, float]:
    """The least seconds that forward plus backward took on each; nothing if there is no room to try."""
    try:
        workload = _workload(call)
        times: dict[str, list[float]] = {name: [] for name in variants}
        for _ in range(1 + _ROUNDS):  # in turns, so that a clock that speeds up favours none
            for name, variant in variants.items():
                times[name].append(_seconds(variant, workload))
    except torch.OutOfMemoryError:
        return {}
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def fastest(seconds: Sequence[float | None]) -> int:
    """The place of the variant to use, given each one's time if it has one."""
    best = 0
    for at, own in enumerate(seconds):
        lead = seconds[best]
        if own is not None and lead is not None and own < _MARGIN * lead:
            best = at
    return best


def _workload(call: Call) -> Call:
    """The user's own call, which kernels only read; for a cell, one of a fixed number of rows."""
    if call.program.formula.kind != "lstm" or not call.tensors["x"].is_cuda:
        return call
    batch = min(max(len(call.tensors["c"]), 16), 256)
    return trial.cell_sample(call, [batch] * (_ROWS // batch), reverse=False, seed=0)


def _seconds(variant: Kernel, call: Call) -> float:
    # By the host's clock, because the cost of launching is part of what the user waits for.
    device = call.tensors["x"].device
    _wait(device)
    start = time.perf_counter()
    try:
        outputs, saved = variant.forward(call, True)
        variant.backward(call, saved, {name: outputs[name] for name in trial.live(call)}, trial.needs(call))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # these sizes took another kernel or a larger grid than the check's
        return math.inf
    _wait(device)
    return time.perf_counter() - start


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
