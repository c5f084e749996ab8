"""Where a formula standardises its input as the stock layers do, which runtimes have an op for."""

from __future__ import annotations

from functools import partial, reduce

from layerswap.ir import Graph, Node, Ref


class Standardising:
    """Finds (x − mean) / sqrt(variance + eps) among a product's factors, over all of `axes`."""

    def __init__(self, graph: Graph, axes: str) -> None:
        def mean(node: Node) -> Node:
            return graph("div", graph.reduce("sum", node, axes), graph.size(axes))

        x = graph.input(Ref("x"), axes)
        self.graph, self.centred = graph, graph("sub", x, mean(x))
        squares = graph("mul", self.centred, self.centred)
        # `var` keeps its count from going below zero.
        clamped = graph("div", graph.reduce("sum", squares, axes), graph("max", graph.size(axes), 0.0))
        spreads = [graph("add", variance, graph.input(Ref("eps"))) for variance in (mean(squares), clamped)]
        self.inverses = {(graph("rsqrt", s), 1) for s in spreads} | {(graph("sqrt", s), -1) for s in spreads}

    def scale(self, node: Node) -> Node | None:
        """What `node` multiplies the standardised input by, if it is such a product."""
        factors = _factors(node, 1)
        inverse = next((factor for factor in factors if factor in self.inverses), None)
        if inverse is None or (self.centred, 1) not in factors:
            return None
        factors.remove(inverse)
        factors.remove((self.centred, 1))
        above, below = ([factor for factor, power in factors if power == wanted] for wanted in (1, -1))
        product = reduce(partial(self.graph, "mul"), above, self.graph.const(1))
        return reduce(partial(self.graph, "div"), below, product)


def _factors(node: Node, power: int) -> list[tuple[Node, int]]:
    if node.op not in ("mul", "div"):
        return [(node, power)]
    return _factors(node.args[0], power) + _factors(node.args[1], power if node.op == "mul" else -power)
