"""Swapped layers under plain `torch.onnx.export`, whose exporters cannot translate the registered ops."""

from __future__ import annotations

import warnings

from torch import Tensor

from layerswap.backends.vmap import inside_formula
from layerswap.errors import ExportError
from layerswap.onnx.kind import op_of
from layerswap.programs.call import Call
from layerswap.runtime.overrides import overrides


def require(call: Call, synchronised: bool = False) -> None:
    """Refuse a call whose file could be wrong, since nothing checks it."""
    program, kind = call.program, call.program.kind
    if len(program.differentiable) > 1:
        why = "it would freeze the length of the sequence"
    elif program.trace is None:
        why = "it is outside the kernels' language"
    elif synchronised or not kind.commits_in_kernel(program):
        why = "in training mode it depends on other ranks or on earlier calls"
    elif overrides().interceptor:  # `export_onnx` must not lose its custom ops to a retry with Dynamo
        why = "it was traced before the export"
    else:
        return
    raise ExportError(
        f"torch.onnx.export cannot translate the formula {program.name}; "
        f"use layerswap.export_onnx(model, example_inputs, path) on the module instead ({why})"
    )


def output(call: Call, synchronised: bool = False) -> Tensor:
    """`y` in operations that the exporters know. No buffer moves, as a file has no state."""
    require(call, synchronised)
    from layerswap.onnx.replay import replay

    kind = call.program.kind
    # As within a formula, its calls of the stock functions must not be given the formula again.
    with inside_formula(), warnings.catch_warnings():
        # The tracer rightly takes the definition's constants, and the count of channels, as fixed.
        warnings.filterwarnings(
            "ignore", r"Converting a tensor to a Python|torch\.\w+ results are registered"
        )
        return replay(op_of(call.program)(kind.pure(call)))
