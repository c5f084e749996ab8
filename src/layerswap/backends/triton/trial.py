"""Compare a kernel with the user's own function, in float64, on small made-up inputs for the same layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from layerswap.backends import eager
from layerswap.backends.call import Call, Kernel, Tensors, dense
from layerswap.backends.triton.launch import uses_tf32
from layerswap.ir.rewrite import exact_nodes

# As a share of a tensor's largest value. These catch faults; the tests hold the kernels to much less.
_TOLERANCE = {torch.float64: 1e-8, torch.float32: 3e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TF32_TOLERANCE = 2e-2
_DRAWS = 8
_FLIPPED = 0.1  # the share of a tensor that values on the other side of a jump may spoil in one draw


def live(call: Call) -> Sequence[str]:
    """The outputs that a gradient arrives at."""
    return call.program.outputs if call.program.formula.kind == "lstm" else ("y",)


def needs(call: Call) -> list[str]:
    return [name for name in call.tensors if name in call.program.learns]


class Trial:
    """The check of any number of kernels for the layer that made `call`. It reads none of the call's data.

    Where a formula jumps (`round`, `sign`, the gradient of `max`), rounding puts a few values on the other
    side. Those land in new places with each draw of the inputs, while a fault stays where it is, so such a
    kernel passes once each element has been right in a draw that was right nearly everywhere. Other formulas
    must be right everywhere in one draw.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self._first: dict[int, tuple[Call, Tensors, Tensors]] = {}

    def fault(self, kernel: Kernel) -> str:
        """What `kernel` gets wrong; empty if nothing."""
        trace = self.call.program.ir
        allowed = _FLIPPED if exact_nodes([*trace.outputs.values(), *trace.grads.values()]) else 0.0
        for form in range(2 if self.call.program.formula.kind == "lstm" else 1):
            suspects: dict[str, Tensor] = {}
            for seed in range(_DRAWS):
                for name, wrong in self._compare(kernel, form, seed).items():
                    counts = wrong.sum() <= allowed * wrong.numel()
                    suspects[name] = suspects.get(name, torch.ones_like(wrong)) & (wrong | ~counts)
                if not (names := [name for name, wrong in suspects.items() if wrong.any()]):
                    break
            else:
                return f"disagrees with the formula in {', '.join(names)}"
        return ""

    def _compare(self, kernel: Kernel, form: int, seed: int) -> dict[str, Tensor]:
        """Where each result is wrong."""
        if not seed and form not in self._first:
            self._first[form] = _case(self.call, form, seed)
        sample, arriving, expected = _case(self.call, form, seed) if seed else self._first[form]
        outputs, saved = kernel.forward(sample, True)
        grads = kernel.backward(sample, saved, arriving, needs(sample))
        found = outputs | {f"the gradient of {name}": grads[name] for name in needs(sample)}
        dtype = sample.tensors["x"].dtype
        rounds = sample.program.formula.kind == "lstm" and uses_tf32(dtype)
        tolerance = _TF32_TOLERANCE if rounds else _TOLERANCE[dtype]
        wrong = {name: _wrong(found[name], value, tolerance) for name, value in expected.items()}
        for name, value in kernel.forward(sample, False)[0].items():
            wrong[name] |= _wrong(value, expected[name], tolerance)
        return wrong


def _wrong(actual: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    known = expected.to(actual.dtype).isfinite()
    scale = expected.where(known, 0).abs().max().clamp(min=1)
    limit = scale * max(tolerance, _TOLERANCE[actual.dtype])
    return known & ~((actual.reshape(expected.shape) - expected).abs() <= limit)


def _case(call: Call, form: int, seed: int) -> tuple[Call, Tensors, Tensors]:
    """A small call, the gradients that arrive at its outputs, and its right results."""
    if call.program.formula.kind == "lstm":
        # More than one tile of the batch; once plain, and once packed and backwards.
        sample = cell_sample(call, [19, 17, 4] if form else [19] * 3, reverse=bool(form), seed=seed)
    else:
        sample = _image_sample(call, seed)
    arriving, expected = _reference(sample, seed)
    if not expected["y"].isfinite().all():  # perhaps it takes a root or a logarithm of its input
        sample = sample.with_tensors({"x": sample.tensors["x"].abs() + 0.5})
        arriving, expected = _reference(sample, seed)
    return sample, arriving, expected


def _reference(sample: Call, seed: int) -> tuple[Tensors, Tensors]:
    program, x, names = sample.program, sample.tensors["x"], needs(sample)
    exact = replace(program, signature=replace(program.signature, dtype=torch.float64))
    tensors = {name: t.double() if t.is_floating_point() else t for name, t in sample.tensors.items()}
    leaves = {name: tensors[name].detach().requires_grad_() for name in names}
    draws = _Draws(x.device, _DRAWS + seed)
    with torch.enable_grad():
        outputs = eager.run(Call(exact, tensors | leaves, sample.scalars, sample.geometry))
        arriving = {name: dense(draws.normal(outputs[name].shape).to(x.dtype), x) for name in live(sample)}
        total = torch.stack([(outputs[name] * grad).sum() for name, grad in arriving.items()]).sum()
        grads = torch.autograd.grad(total, [*leaves.values()], materialize_grads=True) if names else ()
    expected = {name: value.detach() for name, value in outputs.items()}
    return arriving, expected | {f"the gradient of {n}": grad for n, grad in zip(names, grads, strict=True)}


class _Draws:
    """Random numbers that leave the user's generators alone."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=torch.float32)


def _like(call: Call, made: Tensors, draws: _Draws) -> Tensors:
    """The call's operands in their own dtypes: those in `made`, and positive values near 1 for the rest."""
    return {
        name: (made[name] if name in made else draws.uniform(real.shape) + 0.5).to(real.dtype)
        for name, real in call.tensors.items()
        if name != "batch_sizes"
    }


def cell_sample(call: Call, sizes: Sequence[int], reverse: bool, seed: int) -> Call:
    """A call of the same cell with `sizes` rows at each step."""
    formula, real = call.program.formula, call.tensors
    draws, rows, batch, hidden = _Draws(real["x"].device, seed), sum(sizes), sizes[0], real["c"].shape[1]
    made = {"x": draws.normal((rows, real["x"].shape[1]))}
    made |= {name: draws.normal((batch, real[name].shape[1])) / 2 for name in ("h", "c")}
    made |= {name: draws.uniform((batch, hidden)) + 1 for name in formula.states}
    made |= {name: draws.uniform((rows,)) < 0.5 for name in formula.inputs}
    for name, noise in formula.noise.items():
        draw = draws.uniform if noise.distribution == "uniform" else draws.normal
        made[name] = draw((rows if noise.per == "step" else batch, hidden))
    for name in ("weight_ih", "weight_hh", "weight_hr", "bias"):
        if name in real:
            made[name] = draws.normal(real[name].shape) / math.sqrt(real[name].shape[1:].numel())
    tensors = _like(call, made, draws)
    if sizes[-1] != batch:
        tensors["batch_sizes"] = torch.tensor(sizes, device="cpu")
    return Call(call.program, tensors, call.scalars, (int(reverse),))


def _image_sample(call: Call, seed: int) -> Call:
    """A call of the same norm or convolution, with the same channels and layout."""
    x, formula, geometry = call.tensors["x"], call.program.formula, call.geometry
    draws, made = _Draws(x.device, seed), {}
    least = [1] * (x.ndim - 2)
    if formula.kind == "depthwise_conv":
        least = [window.span - window.before - window.after for window in call.windows]
        weight = call.tensors["weight"]
        made["weight"] = draws.normal(weight.shape) / math.sqrt(weight.shape[1:].numel())
    # Sizes keep their remainders, which decide the width of the loads: 8 elements at most, at a stride of 2.
    periods = [8] * (x.ndim - 3) + [16] * min(1, x.ndim - 2)
    lengths = [
        min(length, (floor := max(low, 4)) + (length - floor) % period)
        for length, low, period in zip(x.shape[2:], least, periods, strict=True)
    ]
    samples = max(3, 32 // math.prod(lengths))
    if formula.kind == "batch_norm" and geometry[0]:
        geometry, samples = (samples,), 3 * samples - 1  # the last chunk is short
    made["x"] = dense(draws.normal((samples, x.shape[1], *lengths)) + 0.5, x)
    for name in formula.inputs:
        made[name] = draws.uniform((samples, math.prod(lengths))) < 0.8
    return Call(call.program, _like(call, made, draws), call.scalars, geometry)
