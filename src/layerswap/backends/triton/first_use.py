"""Choose the variant that serves a layer. None does until it has agreed with the formula on this device."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
import triton
from triton.runtime.errors import OutOfResources

from layerswap import torch_private
from layerswap.backends import cache as disk
from layerswap.backends.call import Call
from layerswap.backends.triton import tuning
from layerswap.backends.triton.launch import Variant
from layerswap.backends.triton.trial import Trial
from layerswap.errors import BackendError

ON_CPU = False  # whether to check and tune in Triton's interpreter too, as tests of this file do


T = TypeVar("T")
V = TypeVar("V", bound=Variant)


def choose(call: Call, key: Hashable, variants: Sequence[V] | Callable[[], Sequence[V]]) -> V:
    """The fastest of `variants` that is right, or BackendError.

    `key` holds all else that the choice depends on, and its repr names it on disk. A variant with a true
    `last_resort` attribute is not timed, and serves only if all before it fail.
    """
    device, chosen = call.tensors["x"].device, call.program.kernels
    # A choice by the clock could differ between runs, and the last bits of the results with it.
    entry = ("triton", device, key, torch.are_deterministic_algorithms_enabled())
    found = chosen.get(entry)
    if found is None:
        offered = variants() if callable(variants) else variants
        tune = not entry[-1] and os.environ.get("LAYERSWAP_TUNE") != "0"
        found = _decide(call, key, offered, tune) if device.type == "cuda" or ON_CPU else offered[0]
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


def _decide(call: Call, key: Hashable, variants: Sequence[V], tune: bool) -> V | str:
    """A variant, or why there is none."""
    device, name = call.tensors["x"].device, call.program.formula.name
    identity = [_environment(device), call.program.key, key, [(v.name, v.source) for v in variants]]
    filename = disk.entry_name(name, repr(identity)) + ".json"
    record, trial = _Record.read(filename), Trial(call)
    before = asdict(record)
    errors: dict[str, str] = {}  # their cause may pass, so the next process tries again
    passed: list[V] = []
    for variant in variants:
        if passed and (not tune or len(passed) == tuning.RIVALS or getattr(variant, "last_resort", False)):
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
                errors[variant.name] = f"fails with {type(error).__name__}: {str(error).strip()[-300:]}"
        if record.faults.get(variant.name) == "":
            passed.append(variant)
    if len(passed) > 1 and not _capturing(device) and any(v.name not in record.seconds for v in passed):
        record.seconds = _apart(device, tuning.measure, call, {v.name: v for v in passed})
    if asdict(record) != before:
        disk.put(filename, json.dumps(asdict(record), indent=1).encode())
    if not passed:
        reasons = "; ".join(f"{variant} {reason}" for variant, reason in (record.faults | errors).items())
        return f"no Triton kernel for {name} passed its check on {device}: {reasons}"
    return passed[tuning.fastest([record.seconds.get(variant.name) for variant in passed])]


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
