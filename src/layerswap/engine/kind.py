"""The engine's kernels, for the kinds that run on it."""

from __future__ import annotations

from layerswap.backends.kind import CppKernels, KernelKind, TritonKernels
from layerswap.engine.recurrence import RecurrenceKind
from layerswap.engine.tiled.recurrence import TiledRecurrence
from layerswap.ir import Ref
from layerswap.programs.call import Call, P
from layerswap.programs.layout import Spec


class EngineKind(RecurrenceKind[P], KernelKind[P]):
    def cpp(self, call: Call[P]) -> CppKernels:
        from layerswap.engine import cpp
        from layerswap.engine.tiled import cpp as tiled

        return tiled if isinstance(self.recurrence(call), TiledRecurrence) else cpp

    def triton(self, call: Call[P]) -> TritonKernels:
        from layerswap.engine import triton
        from layerswap.engine.tiled import triton as tiled

        return tiled if isinstance(self.recurrence(call), TiledRecurrence) else triton

    def saved(self, call: Call[P]) -> dict[Ref, Spec]:
        recurrence = self.recurrence(call)
        return recurrence.saved_specs(recurrence.extent(call))
