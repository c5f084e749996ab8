"""Compile the binaries that some launches need side by side, where each would compile its own in turn."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch

from layerswap.backends.triton.launch import Launch
from layerswap.progress import compiling

Rehearsed = tuple[Launch, Sequence[Any]]  # with its arguments


def compile_together(formula: str, launches: Sequence[Rehearsed]) -> None:
    """Afterwards `Launch.binary` only looks each up. One that failed here is tried again there."""
    distinct = {_likeness(*launch): launch for launch in launches}
    # Triton's passes and ptxas, which are most of the work, run without the GIL.
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "layerswap-compile")
    try:
        finished = as_completed([pool.submit(_compile, *launch) for launch in distinct.values()])
        for at in range(len(distinct)):
            with compiling(formula, at, len(distinct)):
                next(finished)
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(launch: Launch, arguments: Sequence[Any]) -> None:
    with torch.cuda.device(launch.device):
        launch.binary(arguments)


def _likeness(launch: Launch, arguments: Sequence[Any]) -> Hashable:
    """Equal for launches of one binary."""
    kernel = launch.kernel
    given = [
        value if parameter.is_constexpr else _types(value)
        for parameter, value in zip(kernel.params, arguments, strict=True)
    ]
    # The key is computed here, not in the pool: it takes `ast.parse`, which can fail in two threads at once.
    return kernel.cache_key, repr(launch.options), *given


def _types(value: Any) -> object:
    return tuple(map(_types, value)) if isinstance(value, tuple) else getattr(value, "dtype", type(value))
