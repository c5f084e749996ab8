"""What the forward saves for the backward, which recomputes the rest."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from layerswap.engine.step import (
    Buffer,
    Per,
    Piece,
    Slice,
    Step,
    Use,
    Vector,
    dependents,
    is_arriving,
    is_carry,
    length,
    nodes_of,
    placed,
)
from layerswap.ir import REDUCTIONS, Node, walk


class Saved(NamedTuple):
    buffers: dict[Buffer, Vector]
    places: dict[Node, Slice]  # where the backward finds each value of the forward


def choose_saved(step: Step, narrow_states: frozenset[str]) -> Saved:
    """The old states, and one value for each product or reduction: the last that all its uses go through."""
    forward, roots = set(walk(nodes_of(step.forward.values()))), step.backward_roots
    everything = walk(roots)
    backward = dependents(everything, is_arriving)
    cut = {node for node in everything if node not in backward and node.op in ("product", *REDUCTIONS)}
    while True:
        needed, users = walk(roots, stop=cut), defaultdict[Node, set[Node | None]](set)
        for node in needed:
            for arg in () if node in cut else node.args:
                users[arg].add(node)
        for node in roots:
            users[node].add(None)
        further = {
            user
            for node in cut
            if len(users[node]) == 1
            for user in users[node]
            if user in forward and user.axes == node.axes and not user.boolean
        }
        if not further:
            break
        cut |= further

    buffers, places = dict[Buffer, Vector](), dict[Node, Slice]()
    kept = sorted(cut.intersection(needed), key=lambda node: node.id)
    # Single numbers lie apart, or the vectors of each row would be misaligned.
    # No state has a space in its name.
    for name, nodes in (
        ("all vectors", [n for n in kept if n.axes]),
        ("all numbers", [n for n in kept if not n.axes]),
    ):
        if vector := tuple(Piece(node, length(node)) for node in nodes):
            buffers[buffer := Buffer(Use.SAVED, name, sum(map(length, nodes)), Per.ROW)] = vector
            places |= {node: Slice(buffer, start, width) for start, (node, width) in placed(vector)}
    for node in needed:
        if node.op == "input" and node not in backward and is_carry(state := node.attr.buffer):
            buffer = Buffer(Use.SAVED, state.name, state.width, Per.ROW, state.name in narrow_states)
            buffers[buffer] = (Piece(step.graph.read(state), state.width),)
            places[node] = node.attr._replace(buffer=buffer)
    return Saved(buffers, places)
