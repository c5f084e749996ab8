"""Check a layer's variants against its formula on one device, and remember which binaries have passed."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
from triton.runtime.errors import OutOfResources

from layerswap.backends import cache as disk
from layerswap.backends.compare import Probes
from layerswap.backends.triton.launch import Launch, Variant
from layerswap.backends.triton.parallel import Rehearsed, compile_together
from layerswap.errors import BackendError
from layerswap.ir import Ref
from layerswap.programs.call import Call
from layerswap.programs.stages import LaunchRefused, Stages, Value
from layerswap.torch_private.tracing import isolated

T = TypeVar("T")


@dataclass
class Record:
    """What is known of some variants on one kind of device, by their names."""

    faults: dict[str, str] = field(default_factory=dict)  # empty for a variant that passed
    binaries: dict[str, list[str]] = field(default_factory=dict)  # the hashes of those that ran as it did
    seconds: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def read(filename: str) -> Record:
        try:
            stored = json.loads((disk.directory() / filename).read_bytes())
            return Record(
                {name: str(fault) for name, fault in stored["faults"].items()},
                {name: [*map(str, hashes)] for name, hashes in stored["binaries"].items()},
                {name: float(seconds) for name, seconds in stored["seconds"].items()},
            )
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return Record()


class Trial:
    """One variant as a `Kernel`, with none to give way to. `admit` hears of each first launch."""

    def __init__(self, variant: Variant, admit: Callable[[Launch, Sequence[Any]], bool]) -> None:
        self.variant, self.admit = variant, admit

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        return self.variant.forward(self._entered(stages), save)

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        return self.variant.backward(self._entered(stages), needs)

    def _entered(self, stages: Stages) -> Stages:
        if self.variant.refused:
            raise LaunchRefused(self.variant.name)
        stages.admit = self.admit
        return stages


class Verdicts:
    """Those on `variants` for calls like `call`. They outlast the process; errors, which may pass, do not."""

    def __init__(self, call: Call, key: object, variants: Sequence[Variant]) -> None:
        self.device, self.formula = call.x.device, call.program.name
        identity = [_environment(self.device), call.program.key, key, [(v.name, v.source) for v in variants]]
        self._filename = disk.entry_name(self.formula, repr(identity)) + ".json"
        self.record = Record.read(self._filename)

    def save(self) -> None:
        disk.put(self._filename, json.dumps(asdict(self.record), indent=1).encode())

    def fault_of(self, variant: Variant) -> str | None:
        """Why it may not serve. Empty if it may, and None if it has not been checked."""
        return variant.refused or self.record.faults.get(variant.name)

    def check(self, variants: Sequence[Variant], probes: Probes) -> None:
        """Run `probes` on each. Every binary that takes part in a right result may then serve."""
        if torch.cuda.is_current_stream_capturing():
            raise BackendError(
                f"the kernels for {self.formula} cannot be checked while a CUDA graph is being captured; "
                "run the model once before the capture, in the same mode"
            )
        compile_together(self.formula, undisturbed(self.device, _rehearsed, variants, probes))
        for variant in variants:
            with self._judging(variant):
                fault, launched = undisturbed(self.device, _tried, variant, probes)
                self.record.faults[variant.name] = fault
                if not fault:
                    self.record.binaries[variant.name] = sorted({*self._passed(variant), *launched})
        self.save()

    def admit(
        self, variant: Variant, call: Call, needs: Sequence[str], launch: Launch, arguments: Sequence[Any]
    ) -> bool:
        """Let a binary serve `call` once it has passed, or else make its variant give way.

        Which gradients are needed, and now and then a size, select binaries that no check has run so far.
        """
        with self._judging(variant):
            binary = launch.binary(arguments).hash
        for full_size in (False, True):
            if not self.fault_of(variant) and binary not in self._passed(variant):
                self.check([variant], Probes(call, needs, full_size))
        if not self.fault_of(variant) and binary in self._passed(variant):
            return True
        variant.refused = self.fault_of(variant) or "launches a binary that its check does not"
        raise LaunchRefused(variant.refused)

    def _passed(self, variant: Variant) -> Sequence[str]:
        return self.record.binaries.get(variant.name, ())

    @contextmanager
    def _judging(self, variant: Variant) -> Iterator[None]:
        try:
            yield
        except OutOfResources as error:
            self.record.faults[variant.name] = f"does not fit ({error})"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler, the assembler and the driver each have their own
            variant.refused = variant.refused or f"fails with {brief(error)}"


def _rehearsed(variants: Sequence[Variant], probes: Probes) -> list[Rehearsed]:
    """The launches that their checks will make, found by a run that skips each."""
    launches: list[Rehearsed] = []

    def skip(launch: Launch, arguments: Sequence[Any]) -> bool:
        launches.append((launch, arguments))
        return False

    for variant in variants:
        with suppress(Exception):  # the check itself will meet it again
            for reference in probes.references():
                reference.attempt(Trial(variant, skip), probes.needs)
    return launches


def _tried(variant: Variant, probes: Probes) -> tuple[str, set[str]]:
    """What it gets wrong, and the hashes of the binaries that it launches."""
    launched: set[str] = set()

    def note(launch: Launch, arguments: Sequence[Any]) -> bool:
        launched.add(launch.binary(arguments).hash)
        return True

    return probes.fault(Trial(variant, note)), launched


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-300:]}"


def undisturbed(device: torch.device, fn: Callable[..., T], *args: object) -> T:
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

    return isolated(run)


@cache
def _environment(device: torch.device) -> tuple[object, ...]:
    """All that a verdict depends on besides the kernel's source: the chip, the compiler, the launch code."""
    chip, files = torch.cuda.get_device_properties(device), sorted(Path(__file__).parents[2].rglob("*.py"))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    versions = str(torch.__version__), triton.__version__
    return chip.name, chip.major, chip.minor, chip.multi_processor_count, *versions, code
