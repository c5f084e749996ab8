"""The CUDA back end: hand-written Triton templates around generated maths.

The module of each kind offers `variants(call)`, best first, and `variant_key(call)`, which holds all that the
choice among them depends on.
"""

from __future__ import annotations

import importlib
from functools import cache
from types import ModuleType

from layerswap.backends.call import Call, Kernel
from layerswap.backends.triton import first_use

_MODULES = {"batch_norm": "norm", "depthwise_conv": "depthwise", "lstm": "lstm"}


@cache
def module_for(kind: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_MODULES[kind]}")


def kernel_for(call: Call) -> Kernel:
    module = module_for(call.program.formula.kind)
    return first_use.choose(call, module.variant_key(call), lambda: module.variants(call))  # type: ignore[no-any-return]


def source(call: Call) -> str:
    """The complete source of the variant that `call` tries first."""
    return module_for(call.program.formula.kind).variants(call)[0].source  # type: ignore[no-any-return]
