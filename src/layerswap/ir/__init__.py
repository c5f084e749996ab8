"""The small typed IR that formulas are traced to, and the passes that every back end shares."""

from layerswap.ir.graph import (
    POINTWISE,
    REDUCTIONS,
    Graph,
    Node,
    Ref,
    Role,
    Trace,
    gradient,
    option,
    saved,
    walk,
)

__all__ = [
    "POINTWISE",
    "REDUCTIONS",
    "Graph",
    "Node",
    "Ref",
    "Role",
    "Trace",
    "gradient",
    "option",
    "saved",
    "walk",
]
