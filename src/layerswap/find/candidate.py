"""What finding yields: something that a rule might match."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from layerswap.find.calls import FunctionCall
from layerswap.find.neighbours import Neighbour, Neighbours
from layerswap.layers import shown_options
from layerswap.layers.site import CallSite


@dataclass
class Site:
    """Functional calls that share their weights, and so count as one layer."""

    host: nn.Module  # whose forward makes them
    path: str  # where in the host their `CallSite` goes
    call: FunctionCall
    nodes: list[fx.Node] = field(default_factory=list)  # if the host is a GraphModule


@dataclass(eq=False)
class Candidate:
    """A module, or a functional call site."""

    name: str
    kind: str | None
    module: Any  # for a site, an empty stock layer of the class that it resembles, or None
    label: str  # its class or function, for tables
    neighbours: Neighbours
    aliases: list[str] = field(default_factory=list)
    site: Site | None = None
    # For a layer that a graph holds as nodes: the graph, the path of its parameters, and the nodes.
    lifted: tuple[fx.GraphModule, str, list[fx.Node]] | None = None
    claimed: bool = False  # it only holds the tensors of a graph's node, which is another candidate
    # The modules whose own code calls a stock function with this layer's weights.
    hosts: set[nn.Module] = field(default_factory=set)
    refusal: str | None = None  # why this layer cannot be swapped, and the cure
    doubt: str | None = None  # why something that looks like a layer is not taken for one
    holder: nn.Module | None = None  # the module that keeps it in a plain container, unregistered
    harmless: bool = False  # nobody would expect it to be swapped

    @property
    def after(self) -> list[Neighbour]:
        return self.neighbours.after(self._keys)

    @property
    def before(self) -> list[Neighbour]:
        return self.neighbours.before(self._keys)

    @property
    def _keys(self) -> list[object]:
        if self.site:
            return [*self.site.nodes, *((self.site.host, name) for name in self.site.call.origins or [""])]
        return [*self.lifted[2]] if self.lifted else [self.module]

    def attribute(self, key: str) -> Any:
        holder = self.site.call if self.site else self.module
        if isinstance(holder, FunctionCall | CallSite) and key in holder.attributes:
            return holder.attributes[key]
        if key == "dtype" and isinstance(self.module, nn.Module):
            for tensor in (*self.module.parameters(), *self.module.buffers()):
                if tensor.is_floating_point():
                    return tensor.dtype
        if key in getattr(self.module, "parametrizations", ()):
            return True  # computing it could advance a spectral norm
        if key in shown_options(self.module):  # a rule tests the layer, not its formula
            raise AttributeError(key)
        return getattr(self.module, key)
