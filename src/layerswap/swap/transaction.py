"""All or nothing: undoing a swap or a restore that Ctrl-C or an error cut short."""

from __future__ import annotations

import copy
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import fx, nn


@contextmanager
def transaction(roots: Iterable[nn.Module], optimizer: Any) -> Iterator[None]:
    """If the block raises, put back the classes, attributes and graphs in `roots`, and `optimizer`.

    The block may exchange tensors, but must not write to them.
    """
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    classes = [(module, type(module)) for module in modules]
    graphs = [(m, copy.deepcopy(m.graph)) for m in modules if isinstance(m, fx.GraphModule)]
    contents = [pair for module in modules for pair in _contents(vars(module), depth=2)]
    if optimizer is not None:
        contents += _contents(optimizer.param_groups, depth=2)
        contents += _contents(getattr(optimizer, "state", None), depth=0)
    try:
        yield
    except BaseException:
        with _uninterrupted():
            for module, cls in classes:
                if type(module) is not cls:
                    module.__class__ = cls
            for container, content in contents:
                if _identities(container) != _identities(content):
                    container.clear()
                    (container.extend if isinstance(container, list) else container.update)(content)
            for module, graph in graphs:
                module.graph = graph
        raise


def _contents(value: object, depth: int) -> Iterator[tuple[Any, Any]]:
    """Each container down to `depth`, with a copy of what it holds."""
    if isinstance(value, dict | list | set):
        yield value, dict(value) if isinstance(value, dict) else list(value)
        for item in (value.values() if isinstance(value, dict) else value) if depth else ():
            if isinstance(item, dict | list | set):
                yield from _contents(item, depth - 1)


def _identities(container: Any) -> list[int]:
    return [*map(id, container), *map(id, container.values() if isinstance(container, dict) else ())]


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not stop the undoing. Only the main thread gets signals."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
