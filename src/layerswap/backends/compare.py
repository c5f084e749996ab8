"""Compare a kernel with the user's own function in float64, on the same operands.

A right kernel can still be far from that reference: where a formula jumps (`round`, the gradient of `max`),
rounding decides the side, and a long recurrence magnifies each error. So a value that misses the tolerance is
rechecked with perturbed inputs. The formula runs again with its operands moved by a few roundings, both ways,
and the value passes only if the formula's own result moves about as far at that very place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor

from layerswap.backends import eager
from layerswap.backends.kind import kernels_of
from layerswap.backends.plan import CallPlan
from layerswap.backends.probes import Draws
from layerswap.ir.rewrite import exact_nodes
from layerswap.programs.call import Call, Tensors
from layerswap.programs.layout import dense
from layerswap.programs.stages import Kernel

Part = Literal["outputs", "gradients", "buffers"]
Results = dict[tuple[Part, str], Tensor]
Run = Callable[[Call], Tensors]

# As a share of the largest value in the tensor.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
_NUDGE = 16  # in units of the last place; 16-bit precision has only `_COARSE_NUDGE` to spare
_COARSE_NUDGE = {True: 2, False: 0.5}  # by whether there is a jump to cross
_PAIRS = 6
_MARGIN = 4
_DRAWS = 3


@dataclass(frozen=True)
class Difference:
    """How one result compares. `error` leaves out the `unstable` values, which rounding alone explains."""

    part: Part
    name: str
    error: float
    wrong: int
    unstable: float  # a share of the values
    finite: bool  # whether the formula's own result is

    @property
    def label(self) -> str:
        return "gradient of " * (self.part == "gradients") + self.name


def on_kernel(kernel: Kernel, call: Call) -> Tensors:
    plan = CallPlan(call, "", kernel)
    results = plan.run(tuple(call.tensors.values()), tuple(call.numbers.values()))
    return dict(zip(plan.outputs, results, strict=True))


def _eagerly(call: Call) -> Tensors:
    # The backward must find the buffers as they were.
    buffers = {name: call.tensors[name].clone() for name in _buffers(call)}
    outputs = eager.run(call.with_tensors(buffers))
    call.program.kind.commit(call, outputs)
    return outputs


def training_step(call: Call, kernel: Kernel, needs: Sequence[str]) -> Callable[[], None]:
    """Forward plus backward of a pure call, once it has run."""
    call = _with_leaves(call, needs)
    plan, leaves = CallPlan(call, "", kernel), [call.tensors[name] for name in needs]

    def step() -> None:
        outputs = plan.run(tuple(call.tensors.values()), tuple(call.numbers.values()))
        if leaves:
            live = outputs[: len(call.program.differentiable)]
            torch.autograd.grad(live, leaves, [output.detach() for output in live])

    step()
    return step


class Reference:
    """What the formula gives for `call`, which is left as it is. It judges any number of kernels."""

    def __init__(self, call: Call, backend: str) -> None:
        program, x = call.program, call.x
        self.call = call if program.kind.commits_in_kernel(program) else program.kind.pure(call)
        self.samples = kernels_of(program).probes()
        self.precision, self.draws = self.samples.precision(call, backend), Draws(x.device, _DRAWS)
        specs = program.kind.outputs(call)
        self.arriving = {
            name: dense(self.draws.normal(specs[name].shape).to(x.dtype), x)
            for name in program.differentiable
        }
        self.expected = self._results(_eagerly, _widened(self.call, torch.float64), call.learning)
        self.spread = {key: torch.zeros((), device=x.device) for key in self.expected}
        self._perturbed = self._perturbations()

    def attempt(self, kernel: Kernel, needs: Sequence[str]) -> Results:
        """What `kernel` gives when just the operands in `needs` ask for a gradient."""
        return self._results(partial(on_kernel, kernel), self.call, needs)

    def differences(self, kernel: Kernel, needs: Sequence[str] | None = None) -> list[Difference]:
        """Outputs, buffers, and the gradients for random arriving ones.

        Without `needs`, it tries all gradients and then none.
        """
        uses = (self.call.learning, ()) if needs is None else (needs,)
        attempts = [item for use in uses for item in self.attempt(kernel, use).items()]
        while True:
            found = [self._judge(key, value) for key, value in attempts]
            if not any(one.wrong for one in found) or (other := next(self._perturbed, None)) is None:
                return found
            for key, value in self._results(_eagerly, other, other.learning).items():
                moved = (value - self.expected[key]).abs().nan_to_num(math.inf, math.inf)
                self.spread[key] = torch.maximum(self.spread[key], moved)

    def _results(self, run: Run, call: Call, needs: Sequence[str]) -> Results:
        changed = [*_buffers(call), *call.tensors.keys() - call.program.kind.pure(call).tensors.keys()]
        call = _with_leaves(call, needs).with_tensors({name: call.tensors[name].clone() for name in changed})
        with torch.set_grad_enabled(bool(needs)):
            outputs = run(call)
        found: Results = {("outputs", name): outputs[name].detach() for name in self.arriving}
        if call.geometry == call.program.kind.pure(call).geometry:
            found |= {
                ("buffers", name): outputs[name].detach() for name in outputs if name not in self.arriving
            }
        else:
            found |= {
                ("buffers", name): call.tensors[name].to(torch.result_type(call.tensors[name], 1.0))
                for name in changed
            }
        leaves = [call.tensors[name] for name in needs]
        grads = [torch.zeros_like(leaf) for leaf in leaves]
        if leaves and (live := [name for name in self.arriving if outputs[name].requires_grad]):
            given = [self.arriving[name].to(outputs[name].dtype) for name in live]
            grads = list(
                torch.autograd.grad([outputs[name] for name in live], leaves, given, materialize_grads=True)
            )
        return found | {("gradients", name): grad for name, grad in zip(needs, grads, strict=True)}

    def _perturbations(self) -> Iterator[Call]:
        """Pairs of calls on opposite sides of this one, so that one is likely to cross a nearby jump."""
        call, coarse = _widened(self.call, self.call.program.dtype), self.precision.itemsize == 2
        size = torch.finfo(self.precision).eps * (_COARSE_NUDGE[_jumps(self.call)] if coarse else _NUDGE)
        exact = {*call.program.side_inputs, *(call.program.noise if coarse else ())}
        for _ in range(_PAIRS):
            steps = {}
            for name, tensor in call.tensors.items():
                if name not in exact and tensor.is_floating_point():
                    magnitude = tensor.abs().nan_to_num(0, 0)
                    # A small value is compared with sums of typical ones. Zeros and their ties are exact.
                    reach = (magnitude + magnitude.mean()) * (magnitude != 0)
                    steps[name] = reach * size * (2 * self.draws.uniform(tensor.shape) - 1)
            for sign in (1, -1):
                yield call.with_tensors(
                    {name: call.tensors[name] + sign * step for name, step in steps.items()}
                )

    @cached_property
    def _tolerance(self) -> float:
        dtypes = {self.precision, *(self.call.tensors[name].dtype for name in ("x", *self.call.learning))}
        return max(
            TOLERANCE[dtype] * (self.samples.roundings if dtype.itemsize == 2 else 1) for dtype in dtypes
        )

    def _judge(self, key: tuple[Part, str], actual: Tensor) -> Difference:
        expected, spread = self.expected[key], self.spread[key]
        limit = (
            max(TOLERANCE[self.precision], TOLERANCE[actual.dtype])
            if key[0] == "buffers"
            else self._tolerance
        )
        finite = expected.to(actual.dtype).isfinite()
        scale = expected.where(finite, 0).abs().max().clamp(min=torch.finfo(actual.dtype).tiny)
        error = (actual - expected).abs().nan_to_num(math.inf, math.inf)
        # Autograd turns 0 · inf into NaN where a kernel has dropped the term.
        error = error.masked_fill(~finite & (~actual.isfinite() | (key[0] == "gradients")), 0)
        beyond = error > limit * scale
        # The median is the noise of a result that cancels to nothing, which single places may happen to lack.
        noise = _MARGIN * torch.maximum(spread, spread.median())
        unstable = beyond & (error <= noise.hypot(limit * scale))  # as independent errors add
        worst = float(error.masked_fill(unstable, 0).max() / scale)
        share = int(unstable.sum()) / unstable.numel()
        return Difference(*key, worst, int((beyond & ~unstable).sum()), share, bool(finite.all()))


class Probes:
    """The first-use check: references for made-up calls of the layer that made `call`.

    They ask for the gradients in `needs`, and are small unless `full_size`.
    """

    def __init__(self, call: Call, needs: Sequence[str], full_size: bool = False) -> None:
        self.call, self.needs, samples = call, needs, kernels_of(call.program).probes()
        self._make_up = samples.full_size_probes if full_size else samples.probes
        self._by_seed: dict[int, list[Reference]] = {}

    def references(self, seed: int = 0) -> list[Reference]:
        if seed not in self._by_seed:
            calls = self._make_up(self.call, Draws(self.call.x.device, seed))
            self._by_seed[seed] = [*map(_finite_reference, calls)]
        return self._by_seed[seed]

    def fault(self, kernel: Kernel) -> str:
        """What `kernel` gets wrong; empty if nothing. A formula that jumps gets several draws."""
        for seed in range(_DRAWS if _jumps(self.call) else 1):
            found = (one for each in self.references(seed) for one in each.differences(kernel, self.needs))
            if not (wrong := dict.fromkeys(one.label for one in found if one.wrong)):
                return ""
        return f"disagrees with the formula in {', '.join(wrong)}"


def _jumps(call: Call) -> bool:
    trace = call.program.ir
    return bool(exact_nodes([*trace.outputs.values(), *trace.grads.values()]))


def _finite_reference(call: Call) -> Reference:
    reference = Reference(call, "triton")
    if reference.expected["outputs", "y"].isfinite().all():
        return reference
    return Reference(
        call.with_tensors({"x": call.x.abs() + 0.5}), "triton"
    )  # perhaps it takes a root or a logarithm


def _buffers(call: Call) -> list[str]:
    return [name for name in call.program.buffers if name in call.tensors]


def _with_leaves(call: Call, needs: Sequence[str]) -> Call:
    plain = {name: t.clone() if t.is_inference() else t.detach() for name, t in call.tensors.items()}
    return call.with_tensors({name: t.requires_grad_(name in needs) for name, t in plain.items()})


def _widened(call: Call, dtype: torch.dtype) -> Call:
    program = call.program.widened(dtype)
    tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in call.tensors.items()}
    return Call(program, tensors, call.numbers, call.geometry)
