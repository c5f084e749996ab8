"""What `selftest` runs: single layers whose values are checked, and single layers that are timed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from layerswap.backends.timing import in_turns
from layerswap.builtin import (
    choice_lstm,
    funnel,
    l1_norm,
    stock_batch_norm,
    stock_depthwise_conv,
    stock_group_norm,
    stock_gru,
    stock_layer_norm,
    stock_lstm,
    stock_rms_norm,
)
from layerswap.checks.plain import plain
from layerswap.checks.samples import Sample
from layerswap.checks.steps import step_of
from layerswap.checks.verify import verify
from layerswap.formula import Formula
from layerswap.kinds.norm.decorator import group_norm, instance_norm, layer_norm
from layerswap.kinds.samples import samples_of

_SECONDS = 0.5


@dataclass(frozen=True)
class Case:
    """`target` is the most time that the layer should take on an H100, as a multiple of the stock layer's."""

    task: Literal["values", "warm", "time"]
    sample: Sample
    device: str
    compiled: bool = False  # whether to time torch.compile too
    target: float | None = None

    def __call__(self) -> dict[str, Any]:
        """The `status`, "ok" or "failed", with what was found."""
        torch.manual_seed(0)
        if self.device != "cpu":
            torch.cuda.set_device(torch.device(self.device).index or 0)
        with self._watched() as choices:
            found = {"values": self._values, "warm": self._warm, "time": self._time}[self.task]()
        return found | {"kernels": choices} if choices else found

    def _watched(self) -> AbstractContextManager[list[dict[str, Any]]]:
        if self.device == "cpu":
            return nullcontext([])
        from layerswap.backends.triton.first_use import watched

        # The other tasks share the device, and what they timed would stay in the user's cache.
        return watched("time" if self.task == "time" else "check" if self.task == "warm" else "first")

    def _warm(self) -> dict[str, Any]:
        self.sample.swapped(self.device)(self.sample.input(self.device))
        return {"status": "ok"}

    def _values(self) -> dict[str, Any]:
        sample, layer = self.sample, self.sample.swapped(self.device)
        with torch.no_grad():  # starting values of 0 and 1 would hide a wrong term
            for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
                # A cell's matrices start at random, and a shift would saturate a wide one.
                if tensor.is_floating_point() and not name.startswith(("weight_ih", "weight_hh")):
                    tensor.mul_(1 + torch.rand_like(tensor)).add_(torch.rand_like(tensor) / 16)
        with sample.fed(layer, self.device):
            (row,) = verify(layer, sample.input(self.device), modes=("train", "eval"))
        if row.status not in ("ok", "inconclusive"):
            return {"status": "failed", "backend": row.backend, "reason": row.note or row.status}
        errors = {"outputs": row.outputs, "gradients": row.gradients, "buffers": row.buffers}
        return {"status": "ok", "backend": row.backend, "errors": errors}

    def _time(self) -> dict[str, Any]:
        sample, x = self.sample, self.sample.input(self.device).requires_grad_()
        layers = {"stock": sample.stock(self.device), "layerswap": sample.swapped(self.device)}
        forwards: dict[str, Any] = {way: partial(layer, x) for way, layer in layers.items()}
        layers["eager"], forwards["eager"] = plain(sample, x, compiled=False)
        if self.compiled and samples_of(sample.formula.kind).compiles:
            torch.compiler.reset()
            layers["compile"], forwards["compile"] = plain(sample, x, compiled=True)
        runs = {way: step_of(forwards[way], [x, *layer.parameters()], True) for way, layer in layers.items()}
        found: dict[str, Any] = {"status": "ok"}
        try:
            runs.get("compile", tuple)()
        except Exception as error:  # torch.compile's trouble is no fault of the kernels
            del runs["compile"]
            found["reason"] = f"torch.compile failed: {type(error).__name__}"
        return found | {"seconds": in_turns(runs, seconds=_SECONDS, device=self.device)}


def basic_checks(formulas: Sequence[Formula], device: str) -> list[Case]:
    return [Case("values", Sample(formula, samples_of(formula.kind).checked), device) for formula in formulas]


def large_checks(formulas: Sequence[Formula], device: str) -> list[Case]:
    """Sizes that fill a GPU. Only at these do programs split a channel, or wait for one another."""
    samples = [Sample(stock_lstm, (256, 16, 768), torch.float16), Sample(stock_lstm, (50, 200, 512))]
    for last in (False, True):
        samples.append(Sample(stock_batch_norm, (64, 32, 56, 56), channels_last=last))
        samples.append(Sample(stock_depthwise_conv, (8, 48, 56, 56), channels_last=last, kernel_size=7))
        samples.append(Sample(stock_group_norm, (2, 320, 96, 96), channels_last=last))
    samples += [Sample(stock_layer_norm, shape) for shape in ((20_000, 768), (300, 20_000))]
    return [Case("values", s, device) for s in samples if s.formula in formulas and device != "cpu"]


def other_checks(formulas: Sequence[Formula], device: str) -> list[Case]:
    """The other layout and dtypes, with all formulas in one before the next, since time may run out."""
    variants = [(torch.bfloat16, True), (torch.float32, True), (torch.float16, False)]
    variants += [(torch.float64, False), (torch.bfloat16, False), (torch.float16, True)]
    return [
        replace(case, sample=replace(case.sample, dtype=dtype, channels_last=last))
        for dtype, last in variants
        for case in basic_checks(formulas, device)
        if not (last and len(case.sample.shape) < 4)
    ]


def timings(formulas: Sequence[Formula], device: str, compiled: bool) -> list[Case]:
    where = torch.device(device).type
    return [
        Case("time", Sample(formula, samples_of(formula.kind).timed[where]), device, compiled)
        for formula in formulas
    ]


def warm_ups(timed: Sequence[Case]) -> list[Case]:
    """Compile the variants of the timed layers beforehand, which many processes can do at once."""
    return [replace(case, task="warm") for case in timed if case.device != "cpu"]


def targets(formulas: Sequence[Formula], device: str, compiled: bool) -> list[Case]:
    """The work that the CUDA kernels were designed for."""
    rows = [(Sample(choice_lstm, (1024, 16, 768), torch.float16), 2.0)]
    rows += [(Sample(choice_lstm, (100, 64, hidden)), 1.2) for hidden in (128, 512)]
    rows.append((Sample(stock_gru, (1024, 16, 768), torch.float16), 1.0))
    for last in (False, True):
        rows.append((Sample(l1_norm, (256, 64, 56, 56), channels_last=last), 1.0))
        for size, target in ((3, 1.0), (7, 0.7)):
            rows.append((Sample(funnel, (128, 96, 56, 56), channels_last=last, kernel_size=size), target))
        rows.append((Sample(group_norm(l1_norm), (16, 320, 64, 64), channels_last=last), 1.0))
    rows.append((Sample(instance_norm(l1_norm), (32, 64, 128, 128)), 1.0))
    rows += [(Sample(layer_norm(l1_norm), shape), 1.0) for shape in ((32768, 768), (262144, 96))]
    rows.append((Sample(stock_rms_norm, (32768, 768)), 1.0))
    wanted = [(sample, target) for sample, target in rows if _is_among(sample, formulas) and device != "cpu"]
    return [Case("time", sample, device, compiled, target) for sample, target in wanted]


def _is_among(sample: Sample, formulas: Sequence[Formula]) -> bool:
    return sample.formula in formulas or sample.formula.origin in formulas
