"""Which modules a search for folds looks into, and the ways through their `forward`s."""

from __future__ import annotations

from collections.abc import Container, Iterable

import torch
from torch import fx, nn

from layerswap import layers
from layerswap.find.trace import Trace, paths
from layerswap.fold.sequences import runs_in_turn
from layerswap.fold.spellings import ACTIVATIONS
from layerswap.layers.reach import reach_of, users_class
from layerswap.layers.site import CallSite

_LOOKED_INTO: tuple[type, ...] = (nn.Identity, *(module for module, _ in ACTIVATIONS.values()))


class Traces:
    """The ways through each module's `forward`. None, for one that is taken whole."""

    def __init__(self, whole: Container[nn.Module]) -> None:
        self._whole = whole
        self._known: dict[tuple[nn.Module, bool | None], list[Trace] | None] = {}
        self.most = 1  # ways through any one module so far

    def of(self, module: nn.Module, training: bool) -> list[Trace] | None:
        reach = reach_of(module)
        has_modes = "training" in reach.names or any("training" in path for path in reach.attributes)
        key = (module, training if has_modes else None)
        if key not in self._known:
            self._known[key] = found = self._trace(module, training, reach.defined)
            self.most = max(self.most, len(found or ()))
        return self._known[key]

    def _trace(self, module: nn.Module, training: bool, has_code: bool) -> list[Trace] | None:
        if module in self._whole or isinstance(module, fx.GraphModule | torch.jit.ScriptModule | CallSite):
            return None
        if "forward" in vars(module) and not layers.is_plain_forward(module, module.forward):
            return []
        if runs_in_turn(users_class(module)):
            return [_in_turn(module._modules)]
        has_children = module._modules.keys() - {"parametrizations"}
        if not (has_code or has_children or isinstance(module, _LOOKED_INTO)):
            return None
        return [trace for trace in paths(module, training=training) if trace.finished]


def _in_turn(children: Iterable[str]) -> Trace:
    graph = fx.Graph()
    node = graph.placeholder("input")
    for name in children:
        node = graph.call_module(name, (node,))
    graph.output(node)
    return Trace(graph, [], finished=True, guessed=False)
