"""Which steps each layer will meet, found by tracing the very code that will run them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from layerswap import layers
from layerswap.find.calls import FunctionCall
from layerswap.find.trace import paths
from layerswap.fold.folds import Norm, Steps, norm_of
from layerswap.fold.formulas import is_pointwise
from layerswap.fold.hosts import folding_methods
from layerswap.fold.rewriting import FOLDER
from layerswap.fold.running import Folder, Held, runs_in_turn
from layerswap.fold.spellings import FoldStep
from layerswap.fold.watchers import is_hooked
from layerswap.layers.extras import template_of, tensors_present
from layerswap.layers.reach import reach_of, users_class
from layerswap.runtime import Binding


@dataclass
class Finding:
    """For one layer. `obstacle` says why a mode has no steps."""

    steps: dict[bool, set[Steps]] = field(default_factory=lambda: defaultdict(set))  # by `training`
    hosts: set[nn.Module] = field(default_factory=set)
    norm: Norm | None = None
    obstacle: str = ""


def find_folds(
    model: nn.Module, bindings: Mapping[Any, Binding], replaced: Container[nn.Module]
) -> dict[Any, Finding]:
    """`bindings` are those of the layers to fold, each under its module, or a call site's (host, origin)."""
    found = {key: Finding() for key in bindings}
    owners = {key[0] if isinstance(key, tuple) else key for key in bindings}
    for host in model.modules():
        if host in replaced or isinstance(host, fx.GraphModule) or owners.isdisjoint(host.modules()):
            continue
        cls = users_class(host)
        if not (runs_in_turn(cls) or reach_of(host).defined):
            continue
        copies, obstacle = folding_methods(cls), ""
        if "forward" in vars(host) and not layers.is_plain_forward(host, host.forward):
            obstacle = "was replaced"
        elif not copies:
            obstacle = "is wrapped, or its source cannot be read"
        for training in (True, False) if not obstacle else ():
            planner = _Planner(host, training, bindings, replaced, found)
            if runs_in_turn(cls):
                planner.done(planner.in_turn(host, fx.Proxy(fx.Graph().placeholder("input"))))
            elif not sum(one.finished for one in paths(host, training=training, adapt=planner.adapt)):
                obstacle = "does not trace"
        for layer in (host, *host.children()) if obstacle else ():
            if layer in found and not found[layer].obstacle:
                found[layer].obstacle = f"the forward of {cls.__name__} {obstacle}"
    return found


class _Planner(Folder):
    """Runs no module, and takes every value for a tensor that fits."""

    def __init__(
        self,
        host: nn.Module,
        training: bool,
        bindings: Mapping[Any, Binding],
        replaced: Container[nn.Module],
        found: dict[Any, Finding],
    ) -> None:
        super().__init__(None, False)
        self.host, self.training = host, training
        self.bindings, self.replaced, self.found = bindings, replaced, found
        self.originals: dict[nn.Module, nn.Module] = {}  # of the modules in the trace's replica
        self.sequences: list[nn.Module] = []  # those that have been entered and not left
        self.around: list[nn.Module] = []  # of those, the ones that hold the held layer and all its steps

    def adapt(self, replica: Any) -> Any:
        self.originals = {copy: self.host.get_submodule(name) for name, copy in replica.named_modules()}
        self.held, self.sequences = None, []
        cls = users_class(self.host)
        for name, copy in folding_methods(cls).items():
            vars(replica)[name] = partial(copy, replica, **{FOLDER: self})
        return replica.forward

    def in_turn(self, sequence: Any, x: Any) -> Any:
        self.sequences.append(sequence)
        x = super().in_turn(sequence, x)
        self.sequences.pop()
        return x

    def child(self, module: Any, x: Any) -> Any:
        if isinstance(module, nn.Module) and not isinstance(x, Held | fx.Proxy):
            return self._start(module, self.done(x), {})
        return super().child(
            self.originals.get(module, module) if isinstance(module, nn.Module) else module, x
        )

    def _start(self, module: Any, x: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(x, fx.Proxy):
            return module(x, **kwargs) if module in self.originals else x  # the model's own may not be called
        module = self.originals.get(module, module)
        binding = self._binding(module, type(module).forward)
        return self._hold(module, binding, (x,), kwargs) if binding and self._skips(module) else x

    def _hold(self, head: Any, binding: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Held:
        if binding is None:  # a stock function, whose weights tell its layer
            calls = args[0].tracer.watch.calls
            before, y = len(calls), head(*args, **kwargs)
            is_layer = len(calls) > before and not calls[-1].on_weights
            head = _layer_of(self.host, calls[-1]) if is_layer else None
            if (binding := self.bindings.get(head)) is None:
                return y  # type: ignore[no-any-return]
        self.around = [*self.sequences]
        return super()._hold(self.originals.get(head, head), binding, args, kwargs)

    def _extend(self, held: Held, step: FoldStep, link: Any) -> None:
        super()._extend(held, step, link)
        self.around = [sequence for sequence in self.around if sequence in self.sequences]

    def _binding(self, layer: Any, forward: Any) -> Any:
        layer = self.originals.get(layer, layer) if isinstance(layer, nn.Module) else None
        is_stock = forward.__name__ == "forward" and forward.__module__.startswith(
            ("torch.nn.", "layerswap.")
        )
        return self.bindings.get(layer) if is_stock and not _has_own_code(layer, forward) else None

    def _skips(self, module: nn.Module, step: FoldStep | None = None) -> bool:
        if is_hooked(module):
            for layer in (module, self.held and self.held.head):
                self.found.get(layer, Finding()).obstacle = "a hook reads the value between"
        return not (is_hooked(module) or module in self.replaced)

    def _enters(self, sequence: nn.Module) -> bool:
        return runs_in_turn(users_class(sequence)) and self._skips(sequence)

    def _is_data(self, x: Any) -> bool:
        return isinstance(x, fx.Proxy)

    def _is_frozen(self, module: nn.Module) -> bool:
        return isinstance(module, _BatchNorm) and not self.training and module.running_var is not None

    def _follows(self, norm: Any, held: Held) -> bool:
        return not isinstance(held.head, tuple) and is_pointwise(self._norm(norm).program())

    def _fits(self, other: Any, x: Any, leads: bool) -> bool:
        return isinstance(other, fx.Proxy)

    def _compute(self, held: Held) -> Any:
        self._note(held.head, held.steps)
        if held.steps and held.steps[0].is_norm:
            self.found[held.head].norm = self._norm(held.operand)
            self._note(held.operand, held.steps[1:])
        return held.args[0]

    def _note(self, layer: Any, steps: Steps) -> None:
        if steps:
            self.found[layer].steps[self.training].add(steps)
            self.found[layer].hosts.add(self.around[-1] if self.around else self.host)

    def _norm(self, layer: Any) -> Norm:
        binding = self.bindings[layer]
        names = tensors_present(layer, binding.kind.optional.values())
        return norm_of(binding, names, template_of(layer).dtype, layer.eps)


def _layer_of(host: nn.Module, call: FunctionCall) -> Any:
    for origin in call.origins or [""]:
        if layers.kind_of(owner := host.get_submodule(origin.rpartition(".")[0])) == call.kind:
            return owner
    return host, (call.origins or [""])[0]


def _has_own_code(layer: Any, forward: Any) -> bool:
    """A convolution's stock `forward` may lead to a subclass's `_conv_forward`."""
    inner = getattr(layer, "_conv_forward", forward)
    return not inner.__module__.startswith(("torch.nn.", "layerswap."))
