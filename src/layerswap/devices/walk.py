"""Walk what a model holds in plain attributes, which `named_parameters` and `.to()` never see."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

_BOOKKEEPING = frozenset(vars(nn.Module()))
_SEQUENCES = (list, tuple, set, frozenset, deque)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# Their objects (optimizers, trainers, process groups) point at tensors that are not the model's to move.
_FRAMEWORKS = sys.stdlib_module_names | {"torch", "accelerate", "lightning", "pytorch_lightning", "layerswap"}
_HOLDERS = ("types.SimpleNamespace", "argparse.Namespace", "torch.distributions.")
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "torch.jit.")


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def attributes(module: nn.Module) -> list[tuple[str, object]]:
    """A module's own plain attributes, without numbers, strings, and torch's and our bookkeeping."""
    if type(module).__module__.startswith(_WRAPPERS):
        return []
    # A recurrent layer's list of its own weights is renewed by each forward, whatever it holds now.
    own = _BOOKKEEPING | {"_flat_weights"} if isinstance(module, nn.RNNBase) else _BOOKKEEPING
    return [
        (name, value)
        for name, value in vars(module).items()
        if not (name in own or name.startswith("_layerswap") or type(value) in _ATOMS)
    ]


def held(path: str, value: object, seen: dict[int, object]) -> Iterator[tuple[str, object, object]]:
    """Each tensor and module at any depth of `value`: its path, itself, and the container it is in.

    `seen` holds the containers already entered, so that cycles end.
    """
    stack: list[tuple[str, object, object]] = [(path, value, None)]
    while stack:
        path, value, holder = stack.pop()
        if isinstance(value, torch.Tensor | nn.Module):
            yield path, value, holder
        elif id(value) not in seen:
            seen[id(value)] = value
            stack.extend(reversed([(path + step, child, value) for step, child in _children(value)]))


def _children(value: Any) -> list[tuple[str, object]]:
    pairs: Iterable[tuple[object, object]]
    if isinstance(value, dict):
        form, pairs = "[{!r}]", value.items()
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        form, pairs = ".{}", zip(value._fields, value, strict=False)
    elif isinstance(value, _SEQUENCES):
        form, pairs = "[{}]", enumerate(value)
    elif isinstance(value, Mapping) and isinstance(getattr(value, "data", None), dict):  # UserDict
        form, pairs = "[{!r}]", value.data.items()  # type: ignore[attr-defined]
    elif _is_holder(type(value)):
        slots = [(name, getattr(value, name, None)) for name in getattr(type(value), "__slots__", ())]
        form, pairs = ".{}", [*getattr(value, "__dict__", {}).items(), *slots]
    else:
        return []
    return [(form.format(key), child) for key, child in pairs if type(child) not in _ATOMS]


def _is_holder(kind: type) -> bool:
    if issubclass(kind, type | Dataset | torch.optim.Optimizer):
        return False
    name = f"{kind.__module__}.{kind.__qualname__}"
    return name.startswith(_HOLDERS) or name.partition(".")[0] not in _FRAMEWORKS


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """On leaving, undo every assignment to the model's attributes and to the containers they hold."""
    saved: list[tuple[Any, Any]] = []
    seen: dict[int, object] = {}
    stack: list[object] = [model]
    while stack:
        value = stack.pop()
        if id(value) in seen or isinstance(value, torch.Tensor):
            continue
        seen[id(value)] = value
        if isinstance(value, dict):
            saved.append((value, dict(value)))
        elif isinstance(value, list | set | deque):
            saved.append((value, list(value)))
        if isinstance(value, nn.Module) or (_is_holder(type(value)) and hasattr(value, "__dict__")):
            stack.append(vars(value))
        if isinstance(value, nn.Module) and (settings := vars(value).get("_layerswap")):
            counts = vars(settings.binding)
            saved.append((counts, dict(counts)))
        if isinstance(value, nn.Module) and (count := vars(value).get("_layerswap_count")):
            saved.append((vars(count), dict(vars(count))))
        stack.extend(child for _, child in _children(value))
    try:
        yield
    finally:
        for container, content in saved:
            if not _holds(container, content):
                with suppress(TypeError):  # a frozen dict cannot have changed
                    container.clear()
                    (container.extend if isinstance(container, list | deque) else container.update)(content)


def _holds(container: Any, content: Any) -> bool:
    if isinstance(container, dict):
        container, content = [*container, *container.values()], [*content, *content.values()]
    return list(map(id, container)) == list(map(id, content))
