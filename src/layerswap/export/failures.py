"""What a failure of torch's exporter means for the user."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from layerswap.errors import LayerSwapError

_DEBUGGING = r"\n(?:\n|Exception raised from)"  # where torch's messages turn to torch's own workings
_UNTRANSLATED = r"No ONNX function found for <OpOverload\(op='(\w+)\.(\w+)', overload='(\w+)'\)>"
_DEFINE = "give the module that calls it an onnx_definition method with the same maths in plain PyTorch"


def explained(error: BaseException, suspects: Iterable[str]) -> str:
    """The cause at the bottom of the exporter's errors, with its cure where one is known."""
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    hints = "".join(f"\nA likely cause: {reason}" for reason in suspects)
    if (op := re.search(_UNTRANSLATED, str(error))) and "complex-valued" not in str(error):
        return (
            f"the op {op[1]}::{op[2]} has no ONNX translation. Pass custom_translation_table="
            f"{{torch.ops.{'.'.join(op.groups())}: function}}, or {_DEFINE}{hints}"
        )
    named = "" if isinstance(error, LayerSwapError) else f"{type(error).__name__}: "
    said = named + re.split(_DEBUGGING, str(error).strip())[0]
    if "data-dependent" in said:
        hints += "\nforward must not read a tensor's values, as .tolist() or `if tensor:` do"
    if re.search(r"data pointer|triton_kernel_wrapper|\.numpy\(\)", said):
        hints += f"\nA kernel that is called directly cannot be translated; {_DEFINE}"
    return f"torch cannot export this model: {said}{hints}"
