"""A warm fold in an `nn.Sequential`, without a call of any of its modules.

At batch 1 the Python of a layer, of a pending tensor and of an activation takes longer than the kernel.
Where all that code is torch's or ours, its outcome is known for as long as the modules stay as they are.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from layerswap.backends.plan import CallPlan
from layerswap.fold.scopes import Finished, Scope
from layerswap.layers import settings_of
from layerswap.layers.reach import users_class
from layerswap.runtime.dispatch import warm_plan
from layerswap.runtime.overrides import overrides
from layerswap.torch_private.modes import dispatch_modes, forward_ad_active
from layerswap.torch_private.modules import global_module_hooks

_TABLES = ("_parameters", "_buffers")


class Shortcut:
    """It keeps no tensor, and looks each up by name on every call."""

    def __init__(self, members: list[nn.Module], done: Finished, plan: CallPlan) -> None:
        self.members, self.types, self.plan = members, [*map(type, members)], plan
        self.binding, tensors = done.call.binding, done.call.tensors
        self.numbers = (*done.call.numbers, *self.binding.options.floats.values())
        self.layers = [(layer.fold, layer) for layer in done.layers if layer.fold]
        self.hooks = [
            *global_module_hooks(),
            *(table for one in members for table in _hooks(one)),
        ]
        self.live = [*map(vars, members), *(one.options.current for one in (self.binding, *done.layers))]
        self.before = [dict(table) for table in self.live]
        self.device = tensors["x"].device.type
        self.modes = self._modes()
        slots = [(own, table, key) for own in map(vars, members) for table in _TABLES for key in own[table]]
        self.absent = [(own, table, key) for own, table, key in slots if own[table][key] is None]
        places = {id(own[table][key]): (own, table, key) for own, table, key in slots}
        self.operands = [places[id(tensor)] for name, tensor in tensors.items() if name != "x"]

    def _modes(self) -> tuple[Any, ...]:
        return (
            torch.is_grad_enabled(),
            torch.get_autocast_dtype(self.device),
            overrides(),
            forward_ad_active(),
            dispatch_modes(),
        )

    def __call__(self, x: Any, members: list[Any]) -> Tensor | None:
        """None if anything has changed."""
        try:
            if (
                members != self.members
                or any(self.hooks)
                or self.live != self.before
                or [*map(type, members)] != self.types
                or self._modes() != self.modes
            ):
                return None
            for own, table, key in self.absent:
                if own[table][key] is not None:
                    return None
            operands = [x]
            for own, table, key in self.operands:
                operands.append(own[table][key])
        except (KeyError, RuntimeError, ValueError):  # a tensor has gone, or an attribute has become one
            return None
        if type(x) is not Tensor or not self.plan.guard(*operands):
            return None
        y = self.plan.run(operands, self.numbers)[0]
        for fold, layer in self.layers:
            fold.count(layer, self.binding)
        return y


_shortcuts: weakref.WeakKeyDictionary[nn.Module, dict[int, Shortcut]] = weakref.WeakKeyDictionary()


def runs_in_turn(cls: Any) -> bool:
    return cls.forward is nn.Sequential.forward and cls.__iter__ is nn.Sequential.__iter__


def forward(host: nn.Module, scope: Scope, x: Any) -> Any:
    """`nn.Sequential.forward`."""
    shortcuts = _shortcuts.get(host)
    if shortcuts is None:
        shortcuts = _shortcuts[host] = {}
    finished = scope.finished = []
    children: list[Any] = [*host._modules.values()]
    resume, given = 0, None
    for at, child in enumerate(children):
        if at < resume:
            continue
        if shortcut := shortcuts.get(at):
            end = at + len(shortcut.members)
            if (y := shortcut(x, children[at:end])) is not None:
                x, resume = y, end
                continue
            shortcuts.pop(at, None)
        if type(x) is Tensor:
            given = x
        x = child(x)
        if finished:
            _remember(host, shortcuts, finished.pop(), given)
    return x


def _remember(host: Any, shortcuts: dict[int, Shortcut], done: Finished, given: Any) -> None:
    route, call = done.route, done.call
    if call.tensors["x"] is not given or call.binding.formula.inputs:
        return
    names = list(host._modules)
    first = names.index(route.layer[0])
    if [stop.path for stop in route.stops] != [(name,) for name in names[first:][: len(route.stops)]]:
        return
    members = [host._modules[stop.path[0]] for stop in route.stops]
    if any(
        one._forward_pre_hooks or one._modules or not _is_torchs(one) or _may_sync(one) for one in members
    ):
        return
    own = [id(t) for one in members for t in (*one._parameters.values(), *one._buffers.values())]
    # A tensor in two places would not say which of them an operand is.
    if all(own.count(id(tensor)) == 1 for name, tensor in call.tensors.items() if name != "x") and (
        plan := warm_plan(*call[:4])
    ):
        shortcuts[first] = Shortcut(members, done, plan)


def _is_torchs(module: nn.Module) -> bool:
    """A subclass may compute an attribute anew on each call."""
    return str(users_class(module).__module__).startswith("torch.nn.modules.")


def _may_sync(module: nn.Module) -> bool:
    """Whether it does depends on the process group, and not on the module alone."""
    settings = settings_of(module)
    return module.training and (isinstance(module, nn.SyncBatchNorm) or bool(settings and settings.sync))


def _hooks(module: nn.Module) -> tuple[Any, ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
