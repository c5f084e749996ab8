"""A norm over the joined batch of several processes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from layerswap.backends import eager
from layerswap.errors import LayerSwapError
from layerswap.ir import REDUCTIONS, Node, Ref, Role, Trace
from layerswap.ir.interpret import evaluate
from layerswap.ir.rewrite import push_sums
from layerswap.runtime.call import Call, Tensors, dense, stacked
from layerswap.trace.program import Program, per_program


@per_program
def _pushed(program: Program) -> Trace:
    return push_sums(program.ir)


def synchronised(group: Any, call: Call, gather: bool) -> Tensors:
    """Ranks exchange only their reductions, unless the formula is outside the IR or takes chunks."""
    if gather or call.geometry.chunk_size:
        return _gathered(call, group)
    tensors = [t if name in call.program.learns else t.detach() for name, t in call.tensors.items()]
    return dict(zip(call.program.outputs, _Reduced.apply(call, group, *tensors), strict=True))


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, group: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        x, trace = call.tensors["x"], _pushed(call.program)
        sizes = torch.tensor([x.shape[0], x.shape[0] * math.prod(x.shape[2:])], device=x.device)
        dist.all_reduce(sizes, group=group)
        samples, elements = sizes.to(call.program.signature.dtype)
        values = {trace.graph.size("N"): samples, trace.graph.size("NS"): elements}
        kept = set(values)
        found = dict(zip(trace.outputs, _evaluate(call, trace.outputs.values(), values, group), strict=True))
        y = _like_input(found.pop(Ref("y")), x)
        results = [tracked[None] for tracked in stacked(call, _columns(found, x), call.program.outputs[1:])]
        ctx.nothing = not x.numel() and not elements  # on any rank: the buffers stay, and nothing is learned
        if ctx.nothing:
            results = [call.tensors[name][None].clone() for name in call.program.outputs[1:]]
        ctx.mark_non_differentiable(*results)
        ctx.save_for_backward(*tensors)
        ctx.values = {node: value for node, value in values.items() if node in kept or node.op in REDUCTIONS}
        ctx.names, ctx.group = tuple(call.tensors), group
        ctx.call = Call(call.program, {}, call.numbers, call.geometry)
        return y, *results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.nothing:
            return None, None, *map(torch.zeros_like, ctx.saved_tensors)
        tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        if torch.is_grad_enabled():  # create_graph=True
            leaves = {
                name: tensor.view_as(tensor) for name, tensor in tensors.items() if tensor.requires_grad
            }
            y = _gathered(ctx.call.with_tensors(tensors | leaves), ctx.group)["y"]
            again = torch.autograd.grad(y, [*leaves.values()], grad, create_graph=True, allow_unused=True)
            return None, None, *map(dict(zip(leaves, again, strict=True)).get, ctx.names)
        call = ctx.call.with_tensors(tensors)
        x, roots = call.tensors["x"], _pushed(call.program).grads
        found = dict(
            zip(roots, _evaluate(call, roots.values(), dict(ctx.values), ctx.group, grad), strict=True)
        )
        grads = {"x": _like_input(found.pop(Ref("x")), x)} if Ref("x") in found else {}
        # Each rank now has the parameters' whole gradient, of which DDP and FSDP expect only its share.
        shares = {ref: value / dist.get_world_size(ctx.group) for ref, value in found.items()}
        names = [name for name in call.learning if name != "x"]
        grads |= zip(names, stacked(call, _columns(shares, x), names), strict=True)
        return None, None, *map(grads.get, ctx.names)


def _columns(values: dict[Ref, Tensor], x: Tensor) -> dict[Ref, Tensor]:
    return {ref: value.reshape(-1).expand(x.shape[1]) for ref, value in values.items()}


def _like_input(value: Tensor, x: Tensor) -> Tensor:
    value = value.expand(*x.shape[:2], math.prod(x.shape[2:])).reshape(x.shape)
    return dense(value.to(x.dtype, copy=True), x)


def _evaluate(
    call: Call, roots: Iterable[Node], values: dict[Node, Tensor], group: Any, grad: Any = None
) -> list[Tensor]:
    x = call.tensors["x"]
    like, positions = x.new_empty(0, dtype=call.program.signature.dtype), math.prod(x.shape[2:])

    def leaf(node: Node) -> Tensor | float:
        if node.op == "size":
            return positions
        if node.axes:
            width = 1 if node.attr.name in call.program.formula.inputs else x.shape[1]
            tensor: Tensor = grad if node.attr.role is Role.GRADIENT else call.tensors[node.attr.name]
            return tensor.reshape(len(x), width, positions).to(like.dtype)
        value = call.per_channel(node.attr)
        return value.to(like.dtype)[None, :, None] if isinstance(value, Tensor) else value

    def join(reduction: Node, value: Tensor) -> Tensor:
        if "N" not in reduction.attr:
            return value
        if reduction.op == "sum":
            dist.all_reduce(value := value.contiguous(), group=group)
            return value
        # The collective's maximum may drop a NaN, so that travels beside it.
        sign = 1 if reduction.op == "amax" else -1
        pair = torch.stack([sign * value, value.isnan().to(value.dtype)])
        dist.all_reduce(pair, dist.ReduceOp.MAX, group=group)
        return (sign * pair[0]).masked_fill(pair[1] > 0, math.nan)

    with eager.without_autocast(x.device.type):
        return evaluate(roots, values, leaf, {"N": 0, "S": 2}, like, join)


class _Summed(torch.autograd.Function):
    """The sum over all ranks, which is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(grad, ctx.group), None


def _gathered(call: Call, group: Any) -> Tensors:
    x = call.tensors["x"]
    shapes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(shapes, tuple(x.shape), group=group)
    if len({shape[1:] for shape in shapes}) > 1:
        raise LayerSwapError(
            f"to synchronise {call.program.formula.name}, only the batch may differ: {shapes}"
        )
    start = sum(shape[0] for shape in shapes[: dist.get_rank(group)])
    rest = sum(shape[0] for shape in shapes) - start - len(x)
    joined = {}
    for name in ("x", *call.program.formula.inputs):
        if (part := call.tensors.get(name)) is not None:
            placed = torch.nn.functional.pad(part.to(x.dtype), [0, 0] * (part.ndim - 1) + [start, rest])
            joined[name] = _Summed.apply(placed, group)
    outputs = eager.run(call.with_tensors(joined))
    return outputs | {"y": dense(outputs["y"][start : start + len(x)], x)}
