"""`ls.depthwise_conv`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Literal, overload

from layerswap.errors import FormulaError
from layerswap.formula import Formula, Maths, Param, define, is_number


@overload
def depthwise_conv(fn: Maths, /) -> Formula: ...
@overload
def depthwise_conv(
    *,
    params: Mapping[str, Param] | None = None,
    pad_value: float = 0.0,
    padding: Literal["causal"] | None = None,
) -> Callable[[Maths], Formula]: ...
def depthwise_conv(
    fn: Maths | None = None,
    /,
    *,
    params: Mapping[str, Param] | None = None,
    pad_value: float = 0.0,
    padding: Literal["causal"] | None = None,
) -> Formula | Callable[[Maths], Formula]:
    """Define a depthwise convolution: `fn(x, layer)` maps the taps under one output, `[K]`, to a number.

    `layer.weight` is `[K]` too, and `pad_value` fills the layer's padding:

        @ls.depthwise_conv(pad_value=float("-inf"))
        def dilation(x, layer):
            return (x + layer.weight).amax() + layer.bias
    """
    if padding not in (None, "causal"):
        raise FormulaError(f"padding= takes 'causal' or None (the layer's own), not {padding!r}")
    if not is_number(pad_value) or math.isnan(pad_value):
        raise FormulaError(f"pad_value is a number, not {pad_value!r}")
    settings = {"pad_value": float(pad_value), "padding": padding}
    return define("depthwise_conv", fn, {"params": params}, **settings)  # type: ignore[no-any-return]
