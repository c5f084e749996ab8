"""Order one pass of a step into loops over a tile, for a CPU, which cannot hold the tile in registers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from layerswap.ir import REDUCTIONS, Node, walk

Space = frozenset[str]  # some of a tile's axes


class Store(NamedTuple):
    """A value that a sweep leaves in an array. Later sweeps can load it, unless it has a `target`."""

    node: Node
    space: Space  # of the array
    target: Any = None


@dataclass
class Sweep:
    """One nest of loops. Its other pointwise values are computed anew."""

    space: Space
    reductions: list[Node] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)


def reduces(node: Node, tile: Space) -> bool:
    """A sum along an axis of which a tile has one entry is its one term."""
    return node.op in REDUCTIONS and bool(node.attr & tile)


def schedule(wanted: Collection[Store], known: Collection[Node], tile: Space, matrix: Space) -> list[Sweep]:
    """As few sweeps over the `matrix` as its reductions allow."""
    nodes = [node for node in walk((store.node for store in wanted), stop=known) if node not in known]

    def space_of(node: Node) -> Space:
        return (node.args[0] if reduces(node, tile) else node).axes & tile

    # A value with fewer axes than its user is computed once, outside the user's loops.
    outer = {arg for node in nodes for arg in node.args if arg.axes & tile < space_of(node) and arg.args}
    depths: dict[Node, int] = dict.fromkeys(known, 0)  # how many reductions of the matrix lie before each
    for node in nodes:
        waits = (
            depths[arg] + (reduces(arg, tile) and space_of(arg) >= matrix and arg not in known)
            for arg in node.args
        )
        depths[node] = max(waits, default=0)

    tasks: list[Node | Store] = []
    for node in nodes:
        own = [store for store in wanted if store.node is node]
        is_kept = any(store.space == node.axes & tile and store.target is None for store in own)
        tasks += (
            [node] if reduces(node, tile) else [Store(node, space_of(node))] * (node in outer and not is_kept)
        )
        tasks += own
    tasks += [store for store in wanted if store.node in known]

    def order(task: Node | Store) -> tuple[int, bool]:
        if isinstance(task, Node):
            return depths[task], space_of(task) >= matrix
        follows = reduces(task.node, tile) and space_of(task.node) >= matrix and task.node not in known
        return depths[task.node] + follows, task.space >= matrix

    sweeps, ready = list[Sweep](), dict.fromkeys(known, 0)  # the first sweep that can load each value
    for task in sorted(tasks, key=order):
        root, space = (task.args[0], space_of(task)) if isinstance(task, Node) else task[:2]
        start = _earliest(root, space, ready, tile)
        at = next((at for at in range(start, len(sweeps)) if sweeps[at].space == space), len(sweeps))
        sweeps += [Sweep(space)] * (at == len(sweeps))
        if isinstance(task, Node):
            sweeps[at].reductions.append(task)
            ready[task] = at + 1
        else:
            sweeps[at].stores.append(task)
            if task.target is None:
                ready.setdefault(task.node, at + 1)
    return sweeps


def _earliest(root: Node, space: Space, ready: Mapping[Node, int], tile: Space) -> int:
    def is_loaded(node: Node) -> bool:
        return node in ready and (reduces(node, tile) or node.axes & tile < space or not ready[node])

    return max((ready[node] for node in walk([root], stop=is_loaded) if is_loaded(node)), default=0)
