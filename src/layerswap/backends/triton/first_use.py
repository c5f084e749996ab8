"""Choose the variant that serves a layer. None does until it has agreed with the formula on this device."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import triton
from triton.runtime.errors import OutOfResources

from layerswap import torch_private
from layerswap.backends import cache as disk
from layerswap.backends.call import Call
from layerswap.backends.triton import tuning
from layerswap.backends.triton.launch import Variant, limits
from layerswap.backends.triton.trial import Trial
from layerswap.errors import BackendError

ON_CPU = False  # whether to check and tune in Triton's interpreter too, as tests of this file do

T = TypeVar("T")
V = TypeVar("V", bound=Variant)
Effort = Literal["first", "check", "time"]  # stop at one that passes, check its rivals too, or time them too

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


def choose(call: Call, key: Hashable, variants: Callable[[], Sequence[V]]) -> V:
    """The fastest of `variants` that is right, or BackendError.

    `key` holds all else that the choice depends on, and its repr names it on disk. A variant with a true
    `last_resort` attribute is not timed, and serves only if all before it fail.
    """
    device, chosen, effort = call.tensors["x"].device, call.program.kernels, _effort()
    entry = ("triton", device, key, effort)
    found = chosen.get(entry)
    if found is None:
        found = _decide(call, key, variants, effort) if device.type == "cuda" or ON_CPU else variants()[0]
        # A refusal is kept too: a kernel's backward must never follow an eager forward.
        found = chosen.setdefault(entry, found)
    if isinstance(found, str):
        raise BackendError(found)
    return found  # type: ignore[no-any-return]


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


def _decide(call: Call, key: Hashable, offer: Callable[[], Sequence[V]], effort: Effort) -> V | str:
    """A variant, or why there is none."""
    device, name = call.tensors["x"].device, call.program.formula.name
    try:
        limits(call.tensors["x"])
    except Exception as error:  # Triton's first look at a device builds its driver
        return f"Triton, which needs a C compiler and Python's headers, cannot start: {_brief(error)}"
    variants, rivals = offer(), 1 if effort == "first" else tuning.RIVALS
    identity = [_environment(device), call.program.key, key, [(v.name, v.source) for v in variants]]
    filename = disk.entry_name(name, repr(identity)) + ".json"
    record, trial = _Record.read(filename), Trial(call)
    before = asdict(record)
    errors: dict[str, str] = {}  # their cause may pass, so the next process tries again
    passed: list[V] = []
    for variant in variants:
        if len(passed) == rivals or (passed and getattr(variant, "last_resort", False)):
            break
        if variant.name not in record.faults:
            _refuse_capture(call)
            try:
                record.faults[variant.name] = _apart(device, trial.fault, variant)
            except OutOfResources as error:
                record.faults[variant.name] = f"does not fit ({error})"
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the compiler, the assembler and the driver each have their own
                errors[variant.name] = f"fails with {_brief(error)}"
        if record.faults.get(variant.name) == "":
            passed.append(variant)
    untimed = len(passed) > 1 and any(variant.name not in record.seconds for variant in passed)
    if untimed and effort == "time" and not _capturing(device):
        record.seconds = _apart(device, tuning.measure, call, {v.name: v for v in passed})
    if asdict(record) != before:
        disk.put(filename, json.dumps(asdict(record), indent=1).encode())
    refused = {variant: fault for variant, fault in (record.faults | errors).items() if fault}
    if not passed:
        reasons = "; ".join(f"{variant} {reason}" for variant, reason in refused.items())
        return f"no Triton kernel for {name} passed its check on {device}: {reasons}"
    best = passed[tuning.fastest([record.seconds.get(variant.name) for variant in passed])]
    for _, choices in _watches:
        seconds = {variant: time for variant, time in record.seconds.items() if math.isfinite(time)}
        choices.append({"variant": best.name, "refused": refused, "seconds": seconds})
    return best


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-300:]}"


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _refuse_capture(call: Call) -> None:
    if _capturing(call.tensors["x"].device):
        raise BackendError(
            f"the kernels for {call.program.formula.name} cannot be checked while a CUDA graph is being "
            "captured; run the model once before the capture"
        )


def _apart(device: torch.device, fn: Callable[..., T], *args: object) -> T:
    """`fn(*args)` on the caller's stream, but free of its autograd modes, hooks and autocast."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run() -> T:
        with ExitStack() as stack:
            # The caller may be autograd's own thread for this device, which then cannot take more work.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.no_grad())
            if stream is not None:
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(stream))
            return fn(*args)

    return torch_private.isolated(run)


@cache
def _environment(device: torch.device) -> tuple[object, ...]:
    """All that a verdict depends on besides the kernel's source: the chip, the compiler, the launch code."""
    chip: tuple[object, ...] = ()
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        chip = (found.name, found.major, found.minor, found.multi_processor_count)
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return (*chip, str(torch.__version__), triton.__version__, hashlib.sha256(code).hexdigest())
