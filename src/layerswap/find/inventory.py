"""The candidates that have been found so far."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx, nn

from layerswap import layers
from layerswap.find import lookalikes
from layerswap.find.calls import FunctionCall, join
from layerswap.find.candidate import Candidate, Site
from layerswap.find.neighbours import Neighbours
from layerswap.find.trial import Trial
from layerswap.layers.calls import CALLABLE
from layerswap.layers.reach import users_class
from layerswap.layers.site import CallSite


class Inventory:
    """Starts with a candidate for each module; the searches add those for calls."""

    def __init__(self, model: nn.Module, trial: Trial | None) -> None:
        self.model, self.trial, self.neighbours = model, trial, Neighbours(model)
        self.modules: dict[nn.Module, Candidate] = {}
        self.calls: dict[nn.Module, list[Candidate]] = {}  # by the module that makes them
        for name, module in model.named_modules(remove_duplicate=False):
            if module in self.modules:
                self.modules[module].aliases.append(name)
            else:
                self.modules[module] = self._describe(name, module)
                self.calls[module] = []

    def _describe(self, name: str, module: nn.Module) -> Candidate:
        is_script = isinstance(module, torch.jit.ScriptModule)
        label = str(getattr(module, "original_name", "")) if is_script else users_class(module).__name__
        found = Candidate(name, layers.kind_of(module), module, label, self.neighbours)
        if isinstance(module, CallSite):
            found.kind = module.kind
        elif unswappable := lookalikes.unswappable(module):
            found.kind, found.refusal = unswappable
        return found

    def was_visited(self, found: Candidate) -> bool:
        return self.trial is not None and found.name in self.trial.visits

    def owner(self, host: Candidate, origin: str) -> tuple[str, Candidate]:
        """The module that owns the tensor at `origin`, and its path. Both paths start at `host`."""
        parts = origin.split(".")
        path = ".".join(parts[: parts.index("parametrizations") if "parametrizations" in parts else -1])
        return path, self.modules[host.module.get_submodule(path)]

    def add_site(self, host: Candidate, call: FunctionCall, path: str | None = None) -> Candidate:
        path = path or self._free_name(host, call.function)
        found = Candidate(
            join(host.name, path), call.kind, _stock_twin(call), f"{call.function}()", self.neighbours
        )
        found.site = Site(host.module, path, call)
        if not isinstance(host.module, fx.GraphModule):
            found.aliases = [host.name, *host.aliases]
        self.calls[host.module].append(found)
        return found

    def add_doubt(self, host: Candidate, kind: str, function: str, reason: str) -> Candidate:
        """List a call that is not taken for a layer, once for each reason."""
        for found in self.calls[host.module]:
            if found.kind == kind and reason in (found.doubt, found.refusal):
                return found
        name = join(host.name, self._free_name(host, function))
        found = Candidate(name, kind, None, f"{function}()", self.neighbours, [host.name], doubt=reason)
        self.calls[host.module].append(found)
        return found

    def add_call_on_weights(self, host: Candidate, call: FunctionCall) -> None:
        reason = "it works on a weight, not on activations"
        self.add_doubt(host, call.kind, call.function, reason).harmless = True

    def _free_name(self, host: Candidate, function: str) -> str:
        taken = {one.name for one in self.calls[host.module]}
        name = first = f"{function.strip('_')}_call"
        number = 0
        while hasattr(host.module, name) or join(host.name, name) in taken:
            number += 1
            name = f"{first}_{number}"
        return name


def _stock_twin(call: FunctionCall) -> Any:
    """An empty stock layer of the class that a call resembles, for `type:` in a rule."""
    cls = CALLABLE[call.kind].stock_class(call.arguments)
    if cls is None:
        return None
    layer = object.__new__(cls)
    nn.Module.__init__(layer)
    return layer
