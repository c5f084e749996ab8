"""Run the user's own function, mapped over channels, samples or output elements. Autograd does the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from layerswap.backends.kind import kernels_of
from layerswap.ir import Ref
from layerswap.programs.call import Call, Tensors
from layerswap.programs.formulas import FormulaCall
from layerswap.torch_private.modes import func_transforms_active

Maths = Callable[[Mapping[str, Any]], Tensors]  # the formula, on one channel, sample or output element
_CHUNK = 1 << 23  # elements that the formula sees at once


def without_autocast(device: str) -> AbstractContextManager[Any]:
    active = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def run(call: Call) -> Tensors:
    """The outputs of the pure form of `call`, differentiable to any order."""
    kind, dtype = kernels_of(call.program), call.program.dtype
    call = kind.pure(call)
    tensors = {name: t if name in kind.on_host else t.to(dtype) for name, t in call.tensors.items()}
    with without_autocast(call.x.device.type):
        return kind.eager(call, tensors)


def maths_of(call: FormulaCall) -> Maths:
    program, kind, x, dtype = call.program, call.program.kind, call.x, call.program.dtype
    # Run-time numbers are tensors here as they are while tracing, so that torch functions take them.
    numbers = {
        n: x.new_full((), call.numbers[Ref(n)], dtype=dtype) for n in kind.numbers if Ref(n) in call.numbers
    }
    options = {
        name: x.new_full((), float(value), dtype=dtype) if name in program.as_tensors else value
        for name, value in call.options.items()
    }
    return lambda operands: program.apply({**operands, **numbers}, options)


def gradients(
    call: Call, grads: Tensors, needs: Sequence[str], create_graph: bool, run: Callable[[Call], Tensors] = run
) -> Sequence[Tensor]:
    """The backward through the user's own function, which, unlike a kernel, can be differentiated again."""
    if name := call.program.rectified:  # any value will do that leaves the ReLU on the same side
        result = call.tensors[name].detach()
        call = call.with_tensors(
            {name: torch.full_like(result, torch.inf).masked_fill(result <= 0, -torch.inf)}
        )
    with torch.enable_grad():
        # Views keep two operands that are one tensor, such as h and c, apart.
        given = [call.tensors[name] for name in needs]
        leaves = [
            t.view_as(t) if create_graph and t.requires_grad else t.detach().requires_grad_() for t in given
        ]
        outputs = run(call.with_tensors(dict(zip(needs, leaves, strict=True))))
        live = [name for name in grads if outputs[name].requires_grad]
        roots, arriving = [outputs[name] for name in live], [grads[name] for name in live]
        if not leaves:
            return ()
        return torch.autograd.grad(roots, leaves, arriving, create_graph=create_graph, materialize_grads=True)


def in_parts(fn: Callable[[Tensors], Tensors], operands: Tensors, each: int) -> Tensors:
    """`fn` on a few channels at a time. Its temporaries are then recomputed in backward, not kept."""
    channels = operands["x"].shape[0]
    is_traced = isinstance(channels * each, torch.SymInt)  # as in a step of `ls.unroll`
    if is_traced or (step := max(1, _CHUNK // max(1, each))) >= channels:
        return fn(operands)
    recompute = torch.is_grad_enabled() and not func_transforms_active()
    splits = zip(*(tensor.split(step) for tensor in operands.values()), strict=True)
    parts = [dict(zip(operands, split, strict=True)) for split in splits]
    results = [checkpoint(fn, part, use_reentrant=False) if recompute else fn(part) for part in parts]
    return {name: torch.cat([result[name] for result in results]) for name in results[0]}
