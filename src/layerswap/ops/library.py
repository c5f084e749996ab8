"""The kernels as `torch.library` ops, one pair for each kind, for compilers, exporters and fake tensors."""

from __future__ import annotations

from typing import Any, get_args

import torch
from torch import Tensor

from layerswap import torch_private
from layerswap.backends import eager
from layerswap.backends.call import Call, dense, empty, empty_outputs, empty_saved
from layerswap.formula import Kind
from layerswap.ops.binding import SITES, Binding
from layerswap.ops.execute import choose, count, differentiable_outputs, eager_gradients, refuse_plain_onnx
from layerswap.trace.program import program_for

# `names` names the tensors, with commas. `scalars` holds the binding's site, `eps` and the float options, on
# the CPU; as a tensor they can change without a new compilation.
_COMMON = "str program, str names, Tensor[] tensors, Tensor scalars, int[] geometry"


def _call(
    program: str, names: str, tensors: list[Tensor], scalars: Tensor | None, geometry: list[int]
) -> Call:
    found = program_for(program)
    keys = ["eps"] * (found.formula.kind == "batch_norm") + [f"option.{name}" for name in found.runtime]
    values = {} if scalars is None else dict(zip(keys, scalars.tolist()[1:], strict=True))
    return Call(found, dict(zip(names.split(","), tensors, strict=True)), values, tuple(geometry))


def _binding(call: Call, scalars: Tensor) -> Binding | None:
    """None if the layer is gone. A graph from another process may give the number of an unrelated one."""
    binding = SITES.get(float(scalars[0]))
    return binding if binding and binding.formula.name == call.program.formula.name else None


def _forward(
    program: str, names: str, tensors: list[Tensor], scalars: Tensor, geometry: list[int]
) -> list[Tensor]:
    call = _call(program, names, tensors, scalars, geometry)
    binding = _binding(call, scalars)
    backend, kernel = choose(binding, call)
    if kernel is None:
        with torch.no_grad(), torch_private.autograd_inside_op():
            found = eager.run(call)
        outputs = {name: tensor.copy_(found[name]) for name, tensor in empty_outputs(call).items()}
        saved = [tensor.zero_() for tensor in empty_saved(call)]
    else:
        outputs, saved = kernel.forward(call, True)
    count(binding, backend)
    return [*(outputs[name] for name in call.program.outputs), *saved]


def _fake_forward(
    program: str, names: str, tensors: list[Tensor], scalars: Tensor, geometry: list[int]
) -> list[Tensor]:
    call = _call(program, names, tensors, None, geometry)
    refuse_plain_onnx(call.program.formula.name)
    return [*empty_outputs(call).values(), *empty_saved(call)]


def _backward(
    program: str,
    names: str,
    tensors: list[Tensor],
    scalars: Tensor,
    geometry: list[int],
    saved: list[Tensor],
    arriving: list[Tensor],
    needs: str,
) -> list[Tensor]:
    call, wanted = _call(program, names, tensors, scalars, geometry), needs.split(",")
    grads = dict(zip(differentiable_outputs(call), arriving, strict=True))
    kernel = choose(_binding(call, scalars), call)[1]
    if kernel is None:
        with torch_private.autograd_inside_op():
            found = eager_gradients(call, grads, wanted, False)
    else:
        found = kernel.backward(call, saved, grads, wanted)
    # An op's results may not share memory with each other or with its arguments.
    own = {name: found[name] if name == "x" and kernel else found[name].clone() for name in wanted}
    return [dense(own[name].to(call.tensors[name].dtype), call.tensors[name]) for name in wanted]


def _fake_backward(program: str, names: str, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    operands = dict(zip(names.split(","), tensors, strict=True))
    return [empty(operands[name].shape, operands[name]) for name in rest[-1].split(",")]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.program, ctx.names, tensors, scalars, ctx.geometry = inputs
    call = _call(ctx.program, ctx.names, tensors, None, ctx.geometry)
    ctx.live = len(differentiable_outputs(call))
    ctx.mark_non_differentiable(*output[ctx.live :])
    ctx.save_for_backward(scalars, *tensors, *output[len(call.program.outputs) :])


def _differentiate(ctx: Any, arriving: list[Tensor]) -> tuple[Any, ...]:
    names = ctx.names.split(",")
    scalars, *kept = ctx.saved_tensors
    tensors, saved, arriving = kept[: len(names)], kept[len(names) :], arriving[: ctx.live]
    needs = [name for name, needed in zip(names, ctx.needs_input_grad[2], strict=True) if needed]
    if torch.is_grad_enabled():
        call = _call(ctx.program, ctx.names, tensors, scalars, ctx.geometry)
        grads = dict(zip(differentiable_outputs(call), arriving, strict=True))
        found = eager_gradients(call, grads, needs, True)
    else:
        op = getattr(torch.ops.layerswap, f"{program_for(ctx.program).formula.kind}_backward")
        common = (ctx.program, ctx.names, tensors, scalars, ctx.geometry)
        found = dict(zip(needs, op(*common, saved, arriving, ",".join(needs)), strict=True))
    return None, None, [found.get(name) for name in names], None, None


def _register(name: str, arguments: str, real: Any, fake: Any) -> Any:
    op = torch.library.custom_op(
        f"layerswap::{name}", real, mutates_args=(), schema=f"({arguments}) -> Tensor[]"
    )
    op.register_fake(fake)
    return op


for _kind in get_args(Kind):
    _register(_kind, _COMMON, _forward, _fake_forward).register_autograd(
        _differentiate, setup_context=_setup_context
    )
    _register(
        f"{_kind}_backward",
        f"{_COMMON}, Tensor[] saved, Tensor[] grads, str needs",
        _backward,
        _fake_backward,
    )
