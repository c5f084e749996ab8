"""Blocks in which the checks and the exporter change what swapped layers do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from layerswap.programs.call import Call, Tensors
from layerswap.runtime.runner import Runner

Interceptor = Callable[[Runner, Call[Any]], Tensors]


class Overrides(NamedTuple):
    counting: bool = True
    backend: str | None = None
    interceptor: Interceptor | None = None


NO_OVERRIDES = Overrides()
_overrides = ContextVar("overrides", default=NO_OVERRIDES)
overrides = _overrides.get


@contextmanager
def _overriding(**fields: Any) -> Iterator[None]:
    token = _overrides.set(overrides()._replace(**fields))
    try:
        yield
    finally:
        _overrides.reset(token)


def uncounted() -> AbstractContextManager[None]:
    """Leave the calls in this block out of `report`."""
    return _overriding(counting=False)


def forced(backend: str | None) -> AbstractContextManager[None]:
    """Run every swapped layer in this block on `backend`."""
    return _overriding(backend=backend)


def intercepted(handler: Interceptor | None) -> AbstractContextManager[None]:
    """Hand every call in this block to `handler`, which returns the outputs of its pure form."""
    return _overriding(interceptor=handler)


def count(runner: Runner | None, backend: str, calls: int = 1) -> None:
    if runner and overrides().counting:
        runner.count(backend, calls)
