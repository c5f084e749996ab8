"""The small typed IR that formulas are traced to, and the passes that every back end shares."""

from layerswap.ir.graph import FOLDS, POINTWISE, Graph, Node, Ref, Trace, walk

__all__ = ["FOLDS", "POINTWISE", "Graph", "Node", "Ref", "Trace", "walk"]
