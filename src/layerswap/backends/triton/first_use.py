"""Choose the variant that serves a layer. None does until it has agreed with the formula on this device."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal

import torch

from layerswap.backends import compare, timing
from layerswap.backends.kind import kernels_of
from layerswap.backends.triton.launch import Variant, limits
from layerswap.backends.triton.verdicts import Trial, Verdicts, brief, undisturbed
from layerswap.errors import BackendError
from layerswap.ir import Ref
from layerswap.programs.call import Call
from layerswap.programs.stages import Stages, Value

Effort = Literal["first", "check", "time"]  # stop at one that passes, check its rivals too, or time them too

_RIVALS = 3  # each costs a compilation
_MARGIN = 0.95  # variants come best first, and a smaller gain than this is noise
_watches: list[tuple[Effort, list[dict[str, Any]]]] = []


@contextmanager
def watched(effort: Effort) -> Iterator[list[dict[str, Any]]]:
    """Hold this process's choices to `effort`, and list those that the block makes."""
    _watches.append((effort, []))
    try:
        yield _watches[-1][1]
    finally:
        _watches.pop()


def _effort() -> Effort:
    # A choice by the clock could differ between runs, and the last bits of the results with it.
    if torch.are_deterministic_algorithms_enabled() or os.environ.get("LAYERSWAP_TUNE") == "0":
        return "first"
    return _watches[-1][0] if _watches else "time"


def kernel_for(call: Call) -> Choice:
    family, chosen, effort = kernels_of(call.program).triton(call), call.program.kernels, _effort()
    # Triton compiles anew for each set of dtypes, and what it compiles must be checked.
    key = (
        [
            (name, tensor.dtype)
            for name, tensor in call.tensors.items()
            if name not in call.program.kind.on_host
        ],
        family.variant_key(call),
    )
    entry = ("triton", call.x.device, repr(key), effort)
    if entry not in chosen:
        if call.x.is_cuda:
            _start_triton(call)
        chosen.setdefault(entry, Choice(key, family.variants(call), effort))
    chosen[entry].variant(call)
    return chosen[entry]  # type: ignore[no-any-return]


def _start_triton(call: Call) -> None:
    if problem := _problem_starting(call.x.device):
        raise BackendError(f"Triton, which needs a C compiler and Python's headers, cannot start: {problem}")


@cache
def _problem_starting(device: torch.device) -> str | None:
    try:
        limits(torch.empty(0, device=device))
    except Exception as error:  # its first look at a device builds its driver
        return brief(error)
    return None


class Choice:
    """The fastest of `variants` that is right, as a `Kernel`. A refused one gives way to the next."""

    def __init__(self, key: object, variants: Sequence[Variant], effort: Effort) -> None:
        self.key, self.variants, self.effort = key, variants, effort
        self.best: Variant | str | None = None  # or why there is none
        self.verdicts: Verdicts | None = None  # Triton's interpreter needs none

    def variant(self, call: Call) -> Variant:
        while self.best is None or (isinstance(self.best, Variant) and self.best.refused):
            self.best = self._decide(call) if call.x.is_cuda else self.variants[0]
        if isinstance(self.best, str):  # kept too: a kernel's backward must never follow an eager forward
            raise BackendError(self.best)
        return self.best

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        stages.switch(torch.are_deterministic_algorithms_enabled)
        return self._serving(stages, _likely_needs(stages.call) if save else ()).forward(stages, save)

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        return self._serving(stages, list(needs)).backward(stages, needs)

    def _serving(self, stages: Stages, needs: Sequence[str]) -> Variant:
        """The variant, with a gate in front of each of its launches."""
        variant = self.variant(stages.call)
        if self.verdicts:
            stages.admit = partial(self.verdicts.admit, variant, stages.call, needs)
        return variant

    def _decide(self, call: Call) -> Variant | str:
        verdicts = self.verdicts = self.verdicts or Verdicts(call, self.key, self.variants)
        probes, record = compare.Probes(call, _likely_needs(call)), verdicts.record
        while unchecked := [one for one in self._rivals(verdicts) if verdicts.fault_of(one) is None]:
            verdicts.check(unchecked, probes)
        faults = {one.name: fault for one in self.variants if (fault := verdicts.fault_of(one))}
        if not (rivals := self._rivals(verdicts)):
            reasons = "; ".join(f"{name} {fault}" for name, fault in faults.items())
            return f"no Triton kernel for {verdicts.formula} passed its check on {call.x.device}: {reasons}"
        untimed = len(rivals) > 1 and any(one.name not in record.seconds for one in rivals)
        if untimed and self.effort == "time" and not torch.cuda.is_current_stream_capturing():
            record.seconds = undisturbed(call.x.device, _measure, call, rivals, probes.needs)
            verdicts.save()
        best = rivals[fastest([record.seconds.get(one.name) for one in rivals])]
        for _, choices in _watches:
            seconds = {name: time for name, time in record.seconds.items() if math.isfinite(time)}
            choices.append({"variant": best.name, "refused": faults, "seconds": seconds})
        return best

    def _rivals(self, verdicts: Verdicts) -> list[Variant]:
        """Those to choose among, unless a check finds a fault in one."""
        sound = [one for one in self.variants if not verdicts.fault_of(one)]
        rivals = sound[:1] + [one for one in sound[1:] if not one.last_resort]
        return rivals[: 1 if self.effort == "first" else _RIVALS]


def _likely_needs(call: Call) -> list[str]:
    """The gradients that a backward will want. A compiled graph's operands do not tell, so those get all."""
    return [name for name in call.learning if call.tensors[name].requires_grad] or call.learning


def _measure(call: Call, variants: Sequence[Variant], needs: Sequence[str]) -> dict[str, float]:
    """The device's time for forward plus backward on each; nothing if there is no room to try."""
    try:
        workload, steps = kernels_of(call.program).probes().workload(call), {}
        for variant in variants:
            try:
                steps[variant.name] = compare.training_step(workload, Trial(variant, lambda *_: True), needs)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # these sizes may take another kernel or grid than the check's
                continue
        seconds = timing.in_turns(steps, seconds=0, device=call.x.device, on_device=True)
    except torch.OutOfMemoryError:
        return {}
    return {variant.name: seconds.get(variant.name, math.inf) for variant in variants}


def fastest(seconds: Sequence[float | None]) -> int:
    """The place of the variant to use, given each one's time if it has one."""
    best = 0
    for at, own in enumerate(seconds):
        lead = seconds[best]
        if own is not None and lead is not None and own < _MARGIN * lead:
            best = at
    return best
