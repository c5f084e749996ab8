"""The engine's kernels, for the kinds that run on it."""

from __future__ import annotations

from layerswap.backends.kind import CppKernels, KernelKind, TritonKernels
from layerswap.engine.recurrence import RecurrenceKind
from layerswap.ir import Ref
from layerswap.programs.call import Call, P
from layerswap.programs.layout import Spec


class EngineKind(RecurrenceKind[P], KernelKind[P]):
    def cpp(self) -> CppKernels:
        from layerswap.engine import cpp

        return cpp

    def triton(self) -> TritonKernels:
        from layerswap.engine import triton

        return triton

    def saved(self, call: Call[P]) -> dict[Ref, Spec]:
        recurrence = self.recurrence(call)
        return recurrence.saved_specs(recurrence.extent(call).rows)
