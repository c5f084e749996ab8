"""Check and time the built-in formulas on one device, within a budget of time."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from layerswap.checks import cases
from layerswap.checks.cases import Case
from layerswap.checks.machine import machine
from layerswap.checks.workers import Workers
from layerswap.errors import LayerSwapError
from layerswap.formula import Formula
from layerswap.text import printable, table

Result = dict[str, Any]
_TIMEOUT = 150.0  # seconds; a case that takes longer, and over a third of the budget, is taken to hang
_RIVALS = ("layerswap", "eager", "compile")


@dataclass
class Selftest:
    """The results so far. Each has `task`, `formula`, `case` and a `status`: "ok", "failed" or "skipped"."""

    machine: dict[str, Any]
    results: list[Result] = field(default_factory=list)
    seconds: float = 0.0
    finished: bool = False

    def _with(self, **wanted: object) -> list[Result]:
        return [result for result in self.results if all(result[key] == wanted[key] for key in wanted)]

    @property
    def unchecked(self) -> list[str]:
        """The formulas for which time ran out before any check."""
        skipped = dict.fromkeys(r["formula"] for r in self._with(task="values", status="skipped"))
        checked = {r["formula"] for r in self._with(task="values") if r["status"] != "skipped"}
        return [name for name in skipped if name not in checked]

    @property
    def ok(self) -> bool:
        return self.finished and not self._with(status="failed") and not self.unchecked

    def save(self, path: Path) -> None:
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        try:
            partial.write_text(json.dumps({"version": 1, "ok": self.ok, **vars(self)}, indent=1), "utf-8")
            partial.replace(path)
        except OSError as error:
            raise LayerSwapError(printable(f"cannot write {path}: {error.strerror}")) from None

    def __str__(self) -> str:
        parts = [f"{self.machine['hardware']}, torch {self.machine['torch']}", self._formulas()]
        if rows := [result for result in self._with(task="time") if result["target"]]:
            cells = [(r["formula"], r["case"], *_times(r), _verdict(r)) for r in rows]
            parts.append(table(("formula", "case", "stock ms", *_RIVALS, "target on an H100"), cells))
        if self._with(task="time"):
            parts.append("Times are of forward plus backward, as multiples of the stock layer's.")
        if failures := self._with(status="failed"):
            parts.append("\n".join(map(line, failures)))
        if refusals := self._refusals():
            parts.append("\n".join(["Another variant served in place of each of these:", *refusals]))
        if self.unchecked:
            parts.append(f"Not checked at all: {', '.join(self.unchecked)}.")
        counts = [f"{len(self._with(status=status))} {status}" for status in ("ok", "failed", "skipped")]
        more = " For the skipped, run it again: compiled kernels are kept." * bool(
            self._with(status="skipped")
        )
        verdict = "Passed" if self.ok else "FAILED" if failures else "INCOMPLETE"
        return "\n\n".join([*parts, f"{verdict} in {self.seconds:.0f} s: {', '.join(counts)}.{more}"])

    def _refusals(self) -> list[str]:
        lines = [
            printable(f"{result['formula']}, {result['case']}: {variant} {fault}")
            for result in self.results
            for choice in result.get("kernels", ())
            for variant, fault in choice["refused"].items()
        ]
        return list(dict.fromkeys(lines))

    def _formulas(self) -> str:
        cells = []
        for name in dict.fromkeys(result["formula"] for result in self.results):
            checks = [result["status"] for result in self._with(formula=name, task="values")]
            rest = ", FAILED" if "failed" in checks else ", rest skipped" * ("skipped" in checks)
            values = f"{checks.count('ok')} of {len(checks)} ok{rest}"
            timed = self._with(formula=name, task="time", status="ok", target=None)
            cells.append((name, values, *_times(timed[-1] if timed else {})))
        return table(("formula", "values", "stock ms", *_RIVALS), cells)


def _times(result: Result) -> list[str]:
    if not (seconds := result.get("seconds")):
        return ["-"] * (1 + len(_RIVALS))
    ratios = [f"{seconds[way] / seconds['stock']:.2f}" if way in seconds else "-" for way in _RIVALS]
    return [f"{1e3 * seconds['stock']:.3f}", *ratios]


def _verdict(result: Result) -> str:
    if seconds := result.get("seconds"):
        met = seconds["layerswap"] <= result["target"] * seconds["stock"]
        return f"{result['target']}, {'met' if met else 'missed'}"
    return f"{result['target']}, {result['status']}"


def line(result: Result) -> str:
    said = result["status"] + (f": {result['reason']}" if "reason" in result else "")
    return printable(f"{result['task']} of {result['formula']}, {result['case']}: {said}")


def _result(case: Case, outcome: Result) -> Result:
    named = {"task": case.task, "formula": case.sample.formula.name, "case": str(case.sample)}
    return {**named, "target": case.target, **outcome}


def selftest(
    formulas: Sequence[Formula],
    device: torch.device,
    output: Path,
    *,
    seconds: float,
    jobs: int,
    quick: bool = False,
    timing: bool = True,
    compiled: bool = True,
    tell: Callable[[Result], None] = lambda result: None,
) -> Selftest:
    """Run the cases, the most telling first, and save all results to `output` after each."""
    start, where = monotonic(), "cpu" if device.type == "cpu" else str(device)
    found = Selftest(machine(device))
    found.save(output)
    timed = formulas if timing else []
    targets = [] if quick else cases.targets(timed, where, compiled)
    timings = cases.timings(timed, where, False)
    large = [] if quick else cases.large_checks(formulas, where)
    others = [] if quick else cases.other_checks(formulas, where)
    # Each stage may take its share of the time that is left; what it does not use passes on.
    stages: list[tuple[list[Case], float]] = [
        (cases.basic_checks(formulas, where) + large, 0.8),
        (cases.warm_ups(targets + timings) if jobs > 1 else [], 0.35),
        (targets, 0.6),
        (timings, 0.5),
        (others, 0.6),
        (cases.timings(timed if compiled else [], where, True), 1.0),
    ]
    stages = [stage for stage in stages if stage[0]]
    timeout = max(_TIMEOUT, seconds / 3)
    with Workers() as workers:
        for stage, share in stages:
            left = (start + seconds - monotonic()) * (1.0 if stage is stages[-1][0] else share)
            count = 1 if stage[0].task == "time" else jobs  # timing needs the machine to itself
            for at, status, value in workers.run(stage, count=count, seconds=left, timeout=timeout):
                if stage[at].task == "warm":  # any trouble comes again when the layer is timed
                    continue
                result = _result(
                    stage[at], value if status == "done" else {"status": status, "reason": value}
                )
                found.results.append(result)
                found.seconds = monotonic() - start
                found.save(output)
                tell(result)
    found.finished = True
    found.save(output)
    return found
