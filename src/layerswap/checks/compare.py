"""Compare one call's kernel with the user's own function in float64, on the same operands.

A right kernel can still be far from that reference: where a formula jumps (`round`, the gradient of `max`),
rounding decides the side, and a long recurrence magnifies each error. So a value that misses the tolerance
gets a second hearing. The formula runs again with its operands nudged by a few roundings, both ways, and the
value passes only if the formula's own result moves about as far at that very place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from layerswap import ops
from layerswap.backends import eager
from layerswap.backends.call import Call, Tensors, dense
from layerswap.ops.execute import differentiable_outputs, execute

Part = Literal["outputs", "gradients", "buffers"]
Results = dict[tuple[Part, str], Tensor]

# As a share of the largest value in the tensor.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
_CELL_SLACK = 3  # a cell rounds to 16 bits at each step, not once
_NUDGE = 16  # in units of the last place; a cell in 16 bits has only `_COARSE_NUDGE` to spare
_COARSE_NUDGE = 2
_PAIRS = 6
_MARGIN = 4


@dataclass(frozen=True)
class Difference:
    """How one result compares. `error` leaves out the `unstable` values, which rounding alone explains."""

    part: Part
    name: str
    error: float
    wrong: int
    unstable: float  # a share of the values
    finite: bool  # whether the formula's own result is


def compare(binding: ops.Binding, call: Call, backend: str) -> list[Difference]:
    """Outputs with and without autograd, buffers, and gradients for random ones arriving at the outputs."""
    x = call.tensors["x"]
    generator = torch.Generator(x.device).manual_seed(0)
    with torch.no_grad():
        plain = execute(binding, call)
    arriving = {}
    for name in differentiable_outputs(call):
        drawn = torch.randn(plain[name].shape, generator=generator, device=x.device)
        arriving[name] = dense(drawn.to(x.dtype), x)
    actual = _results(lambda given: execute(binding, given), call, arriving)
    expected = _results(eager.run, _widened(call, torch.float64), arriving)
    attempts = [*actual.items(), *_by_part(call, plain).items()]

    precision = _precision(call, backend)
    spread = {key: torch.zeros((), device=x.device) for key in expected}

    def judge() -> list[Difference]:
        return [
            _judge(key, value, expected[key], spread[key], _tolerance(call, key[0], precision))
            for key, value in attempts
        ]

    differences, nudged = judge(), _nudged(call, precision, generator)
    while any(found.wrong for found in differences) and (other := next(nudged, None)):
        for key, value in _results(eager.run, other, arriving).items():
            moved = (value - expected[key]).abs().nan_to_num(math.inf, math.inf)
            spread[key] = torch.maximum(spread[key], moved)
        differences = judge()
    return differences


def _by_part(call: Call, outputs: Tensors) -> Results:
    live = differentiable_outputs(call)
    return {("outputs" if name in live else "buffers", name): t.detach() for name, t in outputs.items()}


def _results(run: Callable[[Call], Tensors], call: Call, arriving: Tensors) -> Results:
    learns = call.program.learns - call.program.formula.inputs.keys()
    leaves = {name: t.detach().requires_grad_() for name, t in call.tensors.items() if name in learns}
    with torch.enable_grad():
        outputs = run(call.with_tensors(leaves))
    grads = [torch.zeros_like(leaf) for leaf in leaves.values()]
    if live := [name for name in arriving if outputs[name].requires_grad]:
        given = [arriving[name].to(outputs[name].dtype) for name in live]
        roots = [outputs[name] for name in live]
        grads = list(torch.autograd.grad(roots, list(leaves.values()), given, materialize_grads=True))
    return _by_part(call, outputs) | {("gradients", n): g for n, g in zip(leaves, grads, strict=True)}


def _widened(call: Call, dtype: torch.dtype) -> Call:
    program = replace(call.program, signature=replace(call.program.signature, dtype=dtype))
    tensors = {name: t if name == "batch_sizes" else t.to(dtype) for name, t in call.tensors.items()}
    return Call(program, tensors, call.scalars, call.geometry)


def _precision(call: Call, backend: str) -> torch.dtype:
    """The coarsest rounding on the way to a result. Tensor cores round a cell's state at each step."""
    x, compute = call.tensors["x"], call.program.signature.dtype
    if call.program.formula.kind != "lstm" or backend != "triton":
        return compute
    is_tf32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float16 if is_tf32 else x.dtype  # TF32 has the digits of float16


def _tolerance(call: Call, part: Part, precision: torch.dtype) -> float:
    if part == "buffers":
        return TOLERANCE[precision]
    dtypes = {
        precision,
        *(call.tensors[name].dtype for name in ("x", *call.program.learns & {*call.tensors})),
    }
    slack = _CELL_SLACK if call.program.formula.kind == "lstm" else 1
    return max(TOLERANCE[dtype] * (slack if dtype.itemsize == 2 else 1) for dtype in dtypes)


def _nudged(call: Call, precision: torch.dtype, generator: torch.Generator) -> Iterator[Call]:
    """Pairs of calls on opposite sides of `call`, so that one of each is likely to cross a nearby jump."""
    call = _widened(call, call.program.signature.dtype)
    size = torch.finfo(precision).eps * (_COARSE_NUDGE if precision.itemsize == 2 else _NUDGE)
    formula = call.program.formula
    exact = {"batch_sizes", *formula.inputs, *(formula.noise if precision.itemsize == 2 else ())}
    for _ in range(_PAIRS):
        steps = {}
        for name, tensor in call.tensors.items():
            if name not in exact:
                magnitude = tensor.abs().nan_to_num(0, 0)
                # A small value is compared with sums of typical ones. Zeros are exact, and so are their ties.
                reach = (magnitude + magnitude.mean()) * (magnitude != 0)
                steps[name] = reach * torch.empty_like(tensor).uniform_(-size, size, generator=generator)
        for sign in (1, -1):
            yield call.with_tensors({name: call.tensors[name] + sign * step for name, step in steps.items()})


def _judge(
    key: tuple[Part, str], actual: Tensor, expected: Tensor, spread: Tensor, limit: float
) -> Difference:
    finite = expected.to(actual.dtype).isfinite()
    scale = expected.where(finite, 0).abs().max().clamp(min=torch.finfo(actual.dtype).tiny)
    error = (actual - expected).abs().nan_to_num(math.inf, math.inf)
    # Autograd turns 0 · inf into NaN where a kernel has dropped the term.
    excused = ~actual.isfinite() | (key[0] == "gradients")
    error = error.masked_fill(~finite & excused, 0)
    beyond = error > limit * scale
    # The median is the noise of a result that cancels to nothing, which single places may happen to lack.
    unstable = beyond & (error <= limit * scale + _MARGIN * torch.maximum(spread, spread.median()))
    worst = float(error.masked_fill(unstable, 0).max() / scale)
    share = int(unstable.sum()) / unstable.numel()
    return Difference(*key, worst, int((beyond & ~unstable).sum()), share, bool(finite.all()))
