"""Formulas for `FlopCounterMode`. An op counts as the stock layer's products, whatever its maths."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from layerswap.backends.kind import kernels_of
from layerswap.programs.call import Call


def register(names: Collection[str], call_of: Callable[..., Call], flop_counter: Any) -> None:
    """Give formulas to the ops `<name>_forward` and `<name>_backward`, whose arguments `call_of` reads."""

    def forward(*arguments: Any, out_val: Any = None) -> Any:
        call = call_of(*arguments)
        return kernels_of(call.program).flops().forward(call)

    def backward(saved: Any, arriving: Any, needed: str, *arguments: Any, out_val: Any = None) -> Any:
        call = call_of(*arguments)
        return kernels_of(call.program).flops().backward(call, needed.split(","))

    for formula in (forward, backward):
        ops = [getattr(torch.ops.layerswap, f"{name}_{formula.__name__}") for name in names]
        flop_counter.register_flop_formula(ops, get_raw=True)(formula)
