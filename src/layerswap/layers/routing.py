"""How a class's `forward` gets to a formula, read from its code alone, where there is no model to trace."""

from __future__ import annotations

from layerswap.errors import RuleError
from layerswap.layers.kind import LayerKind
from layerswap.layers.reach import method_reach


def needs_interception(cls: type, kind: LayerKind) -> bool:
    """Whether `cls` works on its weights itself. Raises if its `forward` cannot get to a formula at all."""
    reach = method_reach(cls, "forward", "_conv_forward")
    calls = kind.name in reach.kinds
    delegates = bool({"super", "forward"} & reach.names) or ("_conv_forward",) in reach.attributes
    if not (kind.functions if calls else delegates or not reach.defined):
        raise RuleError(
            f"the forward of {cls.__name__} goes around the stock layer's, so no formula would run; "
            "have it call super().forward"
        )
    reads = any(path[0].startswith(("weight", "running_")) for path in reach.attributes)
    return kind.functions is not None and (calls or reads)
