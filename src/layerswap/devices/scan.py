"""List a live model's tensors, and find those that `.to()` misses."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from layerswap.devices.rows import OFFLOADED, Problem, Role, Storages, TensorRow
from layerswap.devices.walk import attributes, held, join, restored

_UNSEEN = "so .to() misses it, and it is neither trained nor saved"


class Scan:
    """`rows[i]` describes `tensors[i]`. `moved` holds the indices of those that `.to()` reaches."""

    def __init__(self, model: nn.Module, prefix: str = "", storages: Storages | None = None) -> None:
        self.rows: list[TensorRow] = []
        self.tensors: list[torch.Tensor] = []
        self.problems: list[Problem] = []
        self.modules: dict[int, str] = {}
        self.storages = storages or Storages()
        self._model = model
        self._registered: dict[int, TensorRow] = {}
        self._attributes: set[str] = set()
        self._containers: dict[int, object] = {}
        self._pending: deque[tuple[str, nn.Module]] = deque()

        # Everything registered comes first, so that a later sighting is known to be an alias.
        self._add_module(prefix, model, "parameter", "buffer")
        self.moved = set(range(len(self.rows)))
        while self._pending:
            self._add_attributes(*self._pending.popleft())

    def add(self, name: str, role: Role, tensor: torch.Tensor, note: str = "") -> TensorRow:
        row = self.storages.row(name, role, tensor, note)
        self.rows.append(row)
        self.tensors.append(tensor)
        return row

    def _add_module(self, path: str, root: nn.Module, parameter: Role, buffer: Role) -> None:
        stack = [(path, root, False)]
        while stack:
            path, module, offloaded = stack.pop()
            if id(module) in self.modules:
                continue
            self.modules[id(module)] = path
            self._pending.append((path, module))
            offloaded = offloaded or _offloads(module)
            for role, table in ((parameter, module._parameters), (buffer, module._buffers)):
                for name, tensor in table.items():
                    if tensor is not None:
                        note = OFFLOADED if offloaded and tensor.is_meta else ""
                        self._registered.setdefault(
                            id(tensor), self.add(join(path, name), role, tensor, note)
                        )
            children = [
                (join(path, name), m, offloaded) for name, m in module._modules.items() if m is not None
            ]
            stack.extend(reversed(children))

    def _add_attributes(self, path: str, module: nn.Module) -> None:
        found = [
            item
            for name, value in attributes(module)
            if name != "_hf_hook" and not (isinstance(value, torch.Tensor) and name in _recomputed(module))
            for item in held(join(path, name), value, self._containers)
        ]
        handled: set[int] | None = None
        for name, value, holder in found:
            start = len(self.rows)
            problem = self._add_stray(name, value, holder)
            if problem is None:
                continue
            if handled is None:
                handled = _moved_by_override(module, module is self._model)
            added = range(start, len(self.rows))
            self.moved.update(index for index in added if id(self.tensors[index]) in handled)
            # An override can move a stray parameter, but it still goes untrained.
            if not all(i in self.moved and self.rows[i].role == "attribute" for i in added):
                self.problems.append(problem)

    def _add_stray(self, name: str, value: Any, holder: object) -> Problem | None:
        where = f"in a plain {type(holder).__name__}" if holder is not None else "in a plain attribute"
        keyed, listed = isinstance(holder, dict), isinstance(holder, list | tuple | set | frozenset | deque)
        if isinstance(value, nn.Module):
            start = len(self.rows)
            self._add_module(name, value, "unregistered parameter", "unregistered buffer")
            if all(self._registered[id(t)].role in ("parameter", "buffer") for t in self.tensors[start:]):
                # A view over registered layers, or a layer without tensors: nothing is left behind.
                del self.rows[start:], self.tensors[start:]
                return None
            fix = f"hold it in an nn.Module{'Dict' if keyed else 'List'}"
            fix = fix if keyed or listed else "assign it to an attribute of a module"
            return Problem(name, f"this {type(value).__name__} is {where}, {_UNSEEN}", fix)

        known = self._registered.get(id(value))
        if known and known.role.endswith("parameter"):
            return None  # .to() keeps Parameter objects, so this reference follows
        if getattr(value._base, "_is_flat_param", False):
            return None  # FSDP makes these views afresh for each forward
        owner = known.name if known else self.storages.owner(value)
        if isinstance(value, nn.Parameter):
            self._registered[id(value)] = self.add(name, "unregistered parameter", value)
            fix = f"hold it in an nn.Parameter{'Dict' if keyed else 'List'}"
            fix = fix if keyed or listed else "assign it to an attribute of a module"
            return Problem(name, f"this parameter is {where}, {_UNSEEN}", fix)

        self.add(name, "attribute", value)
        self._attributes.add(name)
        if owner is not None and owner not in self._attributes:
            return Problem(
                name,
                f"this alias of {owner} goes stale: .to() moves the original and leaves the alias behind",
                f"read {owner} where it is needed, or make the alias a property",
            )
        computed = value.requires_grad and (value._base is not None or not value.is_leaf)
        if value.requires_grad and not computed:
            return Problem(
                name, f"this tensor wants gradients but is {where}, {_UNSEEN}", "make it an nn.Parameter"
            )
        fix = "register it with register_buffer (persistent=False keeps it out of checkpoints)"
        if computed:
            fix = "compute it in forward; if it is nn.Parameter(...).to(...), move the .to() inside"
        return Problem(name, f"this tensor is {where}, so .to() misses it", fix)


def _offloads(module: nn.Module) -> bool:
    """Whether accelerate keeps this module's weights elsewhere, and fetches them for each forward."""
    hook = vars(module).get("_hf_hook")
    return hook is not None and any(getattr(h, "offload", False) for h in getattr(hook, "hooks", (hook,)))


def _recomputed(module: nn.Module) -> Iterator[object]:
    """The attributes that pruning, `weight_norm` and `spectral_norm` set afresh before each forward."""
    for hook in module._forward_pre_hooks.values():
        yield getattr(hook, "_tensor_name", None) or getattr(hook, "name", None)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.Tensor.to:
            return func(*args, **(kwargs or {}))
        self.moved.add(id(args[0]))
        return args[0]


def _moved_by_override(module: nn.Module, is_root: bool) -> set[int]:
    """The ids of the tensors that a module's own `_apply` moves, or its own `to`, which no parent calls."""
    kind = type(module)
    if kind._apply is nn.Module._apply and (kind.to is nn.Module.to or not is_root):
        return set()
    shell = object.__new__(kind)
    vars(shell).update(vars(module), _parameters={}, _buffers={}, _modules={})
    recorder = _Recorder()
    with restored(shell), recorder, suppress(Exception):
        (kind.to if is_root else nn.Module.to)(shell, torch.device("cpu"))
    return recorder.moved
