"""A forward on fake tensors, for `placement`."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from layerswap.torch_private.tracing import TorchDispatchMode


def static_fake_mode() -> Any:
    """A mode in which tensors have fixed shapes and no data."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def expose_device(fake: torch.Tensor) -> None:
    """Let a function mode see reads of `fake.device`, which FakeTensor answers in Python."""
    if type(fake) is torch._subclasses.FakeTensor:
        fake.__class__ = _with_plain_device(type(fake))


@cache
def _with_plain_device(kind: type) -> type:
    return type("StandIn", (kind,), {"device": torch.Tensor.device})


@contextmanager
def simulating() -> Iterator[None]:
    """Keep swapped layers on their registered ops, as any dispatch mode does, and mute fake tensors."""

    class PassThrough(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **(kwargs or {}))

    log = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, log.disabled = log.disabled, True
    try:
        with PassThrough():  # type: ignore[no-untyped-call]
            yield
    finally:
        log.disabled = disabled
