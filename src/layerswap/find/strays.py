"""Modules that a model holds in plain lists, dicts and objects, where torch does not see them."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from layerswap import layers
from layerswap.devices.walk import attributes, held, join
from layerswap.find.candidate import Candidate
from layerswap.find.inventory import Inventory


class Strays:
    def __init__(self, inventory: Inventory) -> None:
        self.neighbours = inventory.neighbours
        self.known = set(inventory.modules)  # a list may be a mere view of registered layers
        self.containers: dict[int, object] = {}

    def held_by(self, host: Candidate) -> Iterator[Candidate]:
        pending = [(host.name, host.module)]
        for path, module in pending:
            for root_name, root, container in self._modules_in(path, module):
                for name, stray in root.named_modules(self.known, root_name):
                    pending.append((name, stray))
                    found = Candidate(
                        name, layers.kind_of(stray), stray, type(stray).__name__, self.neighbours
                    )
                    found.holder, found.doubt = host.module, _reason(container)
                    found.harmless = layers.settings_of(stray) is not None  # it was swapped on its own
                    yield found

    def _modules_in(self, path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, object]]:
        for key, value in attributes(module):
            for name, item, container in held(join(path, key), value, self.containers):
                if isinstance(item, nn.Module):
                    yield name, item, container


def _reason(container: object) -> str:
    where = "attribute" if container is None else type(container).__name__
    cure = "hold it in an nn.ModuleDict" if isinstance(container, dict) else "hold it in an nn.ModuleList"
    return f"it is in a plain {where}, so it is not one of the model's modules; {cure}, or swap it on its own"
