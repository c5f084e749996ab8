"""The short way through a registered op, for a call like an earlier one of the same layer.

A compiled graph passes plain arguments. Making a call of those, and choosing its kernel, takes several times
as long as a small layer runs.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from layerswap.backends.plan import Replay, remembered
from layerswap.errors import BackendError
from layerswap.runtime.options import from_bits
from layerswap.runtime.overrides import NO_OVERRIDES, overrides
from layerswap.runtime.runner import PLANS, RUNNERS, Runner


class WarmOp(NamedTuple):
    replay: Replay
    read: Sequence[int]  # which of a backward's further tensors it takes
    backend: str = ""
    calls: int = 0  # that it counts as

    def tensors(self, operation: Any, more: Sequence[Tensor]) -> list[Tensor]:
        return [*operation.tensors, *map(more.__getitem__, self.read)]

    def guard(self, *tensors: Tensor) -> bool:
        return self.replay.guard(*tensors)


def _key(operation: Any, job: Hashable) -> Hashable:
    return job, operation.program, operation.names, operation.tensors[0].shape, *operation.geometry


def run(operation: Any, job: Hashable, more: Sequence[Tensor] = ()) -> list[Tensor] | None:
    """None unless the call is warm. `job` tells a forward from each of the backwards."""
    runner = RUNNERS.get(operation.layer_id)
    if runner is None or overrides() is not NO_OVERRIDES:
        return None
    for warm in runner.warm_ops.get(_key(operation, job), ()):
        if warm.guard(*(tensors := warm.tensors(operation, more))):
            try:
                results = warm.replay.run(*tensors, *operation.numbers, *map(from_bits, operation.options))
            except BackendError:  # its kernel has been withdrawn, so choose again
                runner.warm_ops.clear()
                return None
            if warm.calls:
                runner.count(warm.backend, warm.calls)
            return list(results)
    return None


def keep(
    runner: Runner | None, operation: Any, job: Hashable, warm: WarmOp, more: Sequence[Tensor] = ()
) -> None:
    if runner is not None and overrides() is NO_OVERRIDES:
        remembered(runner.warm_ops, _key(operation, job), warm.tensors(operation, more), lambda: warm, PLANS)
