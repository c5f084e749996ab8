"""What an export wrote, and what its check found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from layerswap.display import Result, Table


@dataclass(frozen=True)
class Run:
    """One comparison of ONNX Runtime with PyTorch. `max_error` is absolute, over all outputs."""

    shapes: Mapping[str, tuple[int, ...]]
    max_error: float

    @property
    def inputs(self) -> str:
        return ", ".join(f"{name} {list(shape)}" for name, shape in self.shapes.items())


@dataclass(frozen=True, repr=False)
class Export(Result):
    """`provider` is the one that ran the check, and `ops` counts the nodes of each custom op.

    `passed_over` says why each provider that was tried first could not run it. `on_cpu` counts the
    nodes of each op that a check on CUDA left to the CPU, for want of a kernel.
    """

    path: Path
    provider: str
    runs: tuple[Run, ...]
    ops: Mapping[str, int]
    external_data: Path | None = None
    passed_over: Mapping[str, str] = field(default_factory=dict)
    on_cpu: Mapping[str, int] = field(default_factory=dict)

    @property
    def max_error(self) -> float:
        """The largest absolute difference from PyTorch in any run."""
        return max(run.max_error for run in self.runs)

    def _parts(self, everything: bool) -> list[str | Table]:
        weights = f", with its weights in {self.external_data}" if self.external_data else ""
        rows = [(name if "::" in name else f"layerswap::{name}", count) for name, count in self.ops.items()]
        on_cpu = ", ".join(f"{count} {op}" for op, count in self.on_cpu.items())
        but = f", but for these nodes, which ran on the CPU: {on_cpu}" if on_cpu else ""
        return [
            f"Wrote {self.path}{weights}",
            Table(("custom op", "nodes"), rows) if rows else "It holds standard ops only.",
            Table(("checked at", "largest error"), [(r.inputs, f"{r.max_error:.1e}") for r in self.runs]),
            *(f"Not checked on {provider}: {why}" for provider, why in self.passed_over.items()),
            f"Largest error against PyTorch: {self.max_error:.1e}, on {self.provider}{but}",
        ]
