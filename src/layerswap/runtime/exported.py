"""The kernels of the op in exported_op.py."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerswap.backends.kind import kernels_of
from layerswap.exported_op import KERNELS
from layerswap.programs.call import program_for
from layerswap.runtime import library
from layerswap.runtime.library import Operation
from layerswap.runtime.steps import StepRunner
from layerswap.torch_private.exporting import below_autograd


def operation_of(
    text: str, names: str, tensors: list[Tensor], geometry: list[int], numbers: str, layer_id: int
) -> Operation:
    """`numbers` holds the kind's numbers and then, after a semicolon, the bits of the float options."""
    own, bits = (part.split() for part in numbers.split(";"))
    operation = Operation(text, names, tensors, geometry, [*map(float, own)], layer_id, [*map(int, bits)])
    if operation.runner():
        return operation
    program = program_for(text)  # the layer is gone, or was in another process
    if StepRunner not in program.derived:
        program.derived[StepRunner] = StepRunner(program.kind, program.name, "auto", False)
    return operation._replace(layer_id=program.derived[StepRunner].layer_id)


def _outputs(forward: Any, *arguments: Any) -> list[Tensor]:
    operation = operation_of(*arguments)
    return list(forward(*operation)[: len(program_for(operation.program).outputs)])


def _with_autograd(op: Any, *arguments: Any) -> list[Tensor]:
    text, names, tensors, *rest = arguments
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        with below_autograd():
            return op(*arguments)  # type: ignore[no-any-return]
    program, named = program_for(text), dict(zip(names.split(","), tensors, strict=True))
    named |= program.kind.lasting_copies(program, named)
    kind = "uncaptured" if torch.Tag.cudagraph_unsafe in op.tags else program.kind.name
    return _outputs(getattr(torch.ops.layerswap, f"{kind}_forward"), text, names, [*named.values()], *rest)


def _functional(mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(op, types, arguments, keywords)
    return _outputs(partial(library.for_onnx, mode), *arguments)


def _flops(*arguments: Any, out_val: Any = None) -> int:
    call = operation_of(*arguments).call(real=False)
    return kernels_of(call.program).flops().forward(call)


def register() -> None:
    KERNELS.update(
        forward=partial(_outputs, partial(library.forward, save=False)),
        autograd=_with_autograd,
        fake=partial(_outputs, library.fake_forward),
        functional=_functional,
        flops=_flops,
    )
