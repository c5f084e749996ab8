"""Join a step's products into few and large ones."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

from layerswap.engine.step import (
    Step,
    Term,
    dependents,
    is_arriving,
    is_carry,
    length,
    terms,
)
from layerswap.ir import Node, walk


def sum_products(step: Step) -> Step:
    """Make one product of those that are only ever added together, unless one can run earlier."""
    graph, nodes = step.graph, walk(step.roots)
    uses = Counter([*step.roots, *(arg for node in nodes for arg in node.args)])
    sources = (is_arriving, is_carry, lambda buffer: is_arriving(buffer) and is_carry(buffer))
    classes = [dependents(nodes, source) for source in sources]
    inner = {arg for node in nodes if node.op == "add" for arg in node.args if uses[arg] == 1}

    def change(root: Node, done: Mapping[Node, Node]) -> Node:
        if root.op != "add" or root in inner:
            return graph.rebuild(root, done)
        alike, rest, stack = defaultdict[Any, list[Node]](list), [], [*root.args]
        while stack:
            node = stack.pop()
            if node.op == "add" and node in inner:
                stack += node.args
            elif node.op == "product" and node in inner:
                alike[node.axes, *(node in each for each in classes)].append(done[node])
            else:
                rest.append(done[node])
        if all(len(products) == 1 for products in alike.values()):
            return graph.rebuild(root, done)
        sums = [
            graph.product(_stacked(t for one in products for t in terms(one))) for products in alike.values()
        ]
        return reduce(partial(graph, "add"), [*sums, *rest])

    return step.rewritten(change)


def _stacked(summed: Iterable[Term]) -> list[Term]:
    """Terms whose weights lie one below the other become one."""
    found: list[Term] = []
    for operand, weight in sorted(summed, key=lambda term: term.weight):
        above = found[-1].weight if found else None
        if above and above.rows(above.depth, weight.depth) == weight:
            found[-1] = Term(found[-1].operand + operand, above.rows(0, above.depth + weight.depth))
        else:
            found.append(Term(operand, weight))
    return found


class Merged(NamedTuple):
    """One product whose columns hold those of several nodes."""

    terms: list[Term]
    members: dict[Node, int]  # the first column of each

    @property
    def width(self) -> int:
        return self.terms[0].weight.width


def side_by_side(products: Iterable[Node]) -> list[Merged]:
    """Products of the same vectors become one where their weights touch or overlap."""
    found: dict[Any, list[Merged]] = defaultdict(list)
    for node in sorted(products, key=lambda node: terms(node)[0].weight):
        own = terms(node)
        alike = found[tuple(operand for operand, _ in own)]
        for at, (wide, members) in enumerate(alike):
            first = wide[0].weight
            column = (own[0].weight.start - first.start) // first.across
            shifted = [Term(operand, weight.columns(column, length(node))) for operand, weight in wide]
            if 0 <= column <= first.width and shifted == own:
                width = max(first.width, column + length(node))
                wider = [Term(operand, weight.columns(0, width)) for operand, weight in wide]
                alike[at] = Merged(wider, members | {node: column})
                break
        else:
            alike.append(Merged(own, {node: 0}))
    return [merged for alike in found.values() for merged in alike]
