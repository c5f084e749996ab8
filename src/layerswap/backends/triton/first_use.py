"""Choose the variant that serves a layer. None does until it has agreed with the formula on this device."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import triton
from triton.runtime.errors import OutOfResources

import layerswap
from layerswap import torch_private
from layerswap.backends import cache as disk
from layerswap.backends import compare, timing
from layerswap.backends.triton.launch import Variant, limits
from layerswap.errors import BackendError
from layerswap.ir import Ref
from layerswap.kinds.samples import samples_of
from layerswap.progress import compiling
from layerswap.runtime.call import Call
from layerswap.runtime.stages import LaunchRefused, Stages, Value

T = TypeVar("T")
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
    family, chosen, effort = call.program.kind.part("triton"), call.program.kernels, _effort()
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
        return _brief(error)
    return None


class Choice:
    """The fastest of `variants` that is right, as a `Kernel`. A refused one gives way to the next."""

    def __init__(self, key: object, variants: Sequence[Variant], effort: Effort) -> None:
        self.key, self.variants, self.effort = key, variants, effort
        self.best: Variant | str | None = None

    def variant(self, call: Call) -> Variant:
        if self.best is None or (isinstance(self.best, Variant) and self.best.refused):
            self.best = self._decide(call) if call.x.is_cuda else self.variants[0]
        if isinstance(
            self.best, str
        ):  # this is kept too: a kernel's backward must never follow an eager forward
            raise BackendError(self.best)
        return self.best

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        stages.switch(torch.are_deterministic_algorithms_enabled)
        return self.variant(stages.call).forward(stages, save)

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        return self.variant(stages.call).backward(stages, needs)

    def _decide(self, call: Call) -> Variant | str:
        """A variant, or why there is none."""
        device, name = call.x.device, call.program.formula.name
        identity = [
            _environment(device),
            call.program.key,
            self.key,
            [(v.name, v.source) for v in self.variants],
        ]
        filename = disk.entry_name(name, repr(identity)) + ".json"
        record = _Record.read(filename)
        with nullcontext() if record.faults else compiling(name):
            best = self._try_variants(call, record, filename)
        return self._decide(call) if isinstance(best, Variant) and best.refused else best

    def _try_variants(self, call: Call, record: _Record, filename: str) -> Variant | str:
        device, name, probes = call.x.device, call.program.formula.name, compare.Probes(call)
        before = asdict(record)
        errors: dict[str, str] = {}  # their cause may pass, so the next process tries again
        passed: list[Variant] = []
        for variant in self.variants:
            if len(passed) == (1 if self.effort == "first" else _RIVALS) or (passed and variant.last_resort):
                continue
            if variant.name not in record.faults and not variant.refused:
                _refuse_capture(call)
                try:
                    record.faults[variant.name] = _isolated(device, probes.fault, _Alone(variant))
                except OutOfResources as error:
                    record.faults[variant.name] = f"does not fit ({error})"
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # the compiler, the assembler and the driver each have their own
                    errors[variant.name] = f"fails with {_brief(error)}"
            if variant.refused:
                errors[variant.name] = "has more programs than the device will run at once"
            elif record.faults.get(variant.name) == "":
                passed.append(variant)
        untimed = len(passed) > 1 and any(variant.name not in record.seconds for variant in passed)
        if untimed and self.effort == "time" and not torch.cuda.is_current_stream_capturing():
            record.seconds = _isolated(device, _measure, call, passed)
        if asdict(record) != before:
            disk.put(filename, json.dumps(asdict(record), indent=1).encode())
        faults = {variant: fault for variant, fault in (record.faults | errors).items() if fault}
        if not passed:
            reasons = "; ".join(f"{variant} {reason}" for variant, reason in faults.items())
            return f"no Triton kernel for {name} passed its check on {device}: {reasons}"
        best = passed[fastest([record.seconds.get(variant.name) for variant in passed])]
        for _, choices in _watches:
            seconds = {variant: time for variant, time in record.seconds.items() if math.isfinite(time)}
            choices.append({"variant": best.name, "refused": faults, "seconds": seconds})
        return best


class _Alone:
    """A variant on trial, with none to give way to."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.backward = variant, partial(self._unless_refused, variant.backward)
        self.forward = partial(self._unless_refused, variant.forward)

    def _unless_refused(self, record: Callable[..., T], *args: Any) -> T:
        if self.variant.refused:
            raise LaunchRefused(self.variant.name)
        return record(*args)


@dataclass
class _Record:
    """What is known of some variants on one kind of device."""

    faults: dict[str, str] = field(default_factory=dict)  # by name; empty for a variant that passed
    seconds: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def read(filename: str) -> _Record:
        try:
            found = json.loads((disk.directory() / filename).read_bytes())
            faults, seconds = found["faults"].items(), found["seconds"].items()
            return _Record({k: str(v) for k, v in faults}, {k: float(v) for k, v in seconds})
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return _Record()


def _measure(call: Call, variants: Sequence[Variant]) -> dict[str, float]:
    """The device's time for forward plus backward on each; nothing if there is no room to try."""
    try:
        workload, steps = samples_of(call.program.formula.kind).workload(call), {}
        for variant in variants:
            try:
                steps[variant.name] = compare.training_step(workload, _Alone(variant))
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


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-300:]}"


def _refuse_capture(call: Call) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise BackendError(
            f"the kernels for {call.program.formula.name} cannot be checked while a CUDA graph is being "
            "captured; run the model once before the capture"
        )


def _isolated(device: torch.device, fn: Callable[..., T], *args: object) -> T:
    """`fn(*args)` on the caller's stream, but free of its autograd modes, hooks and autocast."""
    stream = torch.cuda.current_stream(device)

    def run() -> T:
        # The caller may be autograd's own thread for this device, which then cannot take more work.
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.cuda.device(device),
            torch.cuda.stream(stream),
        ):
            return fn(*args)

    return torch_private.isolated(run)


@cache
def _environment(device: torch.device) -> tuple[object, ...]:
    """All that a verdict depends on besides the kernel's source: the chip, the compiler, the launch code."""
    chip, package = torch.cuda.get_device_properties(device), Path(layerswap.__file__).parent
    files = sorted(
        path for part in ("backends", "kinds", "runtime") for path in (package / part).rglob("*.py")
    )
    code = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return (
        chip.name,
        chip.major,
        chip.minor,
        chip.multi_processor_count,
        str(torch.__version__),
        triton.__version__,
        code,
    )
