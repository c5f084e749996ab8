"""What the kinds that run on the engine share."""

from __future__ import annotations

from abc import abstractmethod
from importlib import import_module
from typing import Any

from layerswap.ir import Ref
from layerswap.kinds import Kind
from layerswap.kinds.recurrent.engine.recurrence import Recurrence
from layerswap.runtime.call import Call, Spec


class EngineKind(Kind):
    @abstractmethod
    def recurrence(self, call: Call) -> Recurrence: ...

    def part(self, name: str) -> Any:
        return import_module(f"{__package__}.{name}") if name in ("cpp", "triton") else super().part(name)

    def saved(self, call: Call) -> dict[Ref, Spec]:
        recurrence = self.recurrence(call)
        return recurrence.saved_specs(recurrence.extent(call).rows)


def recurrence_of(call: Call) -> Recurrence:
    kind = call.program.kind
    assert isinstance(kind, EngineKind)
    return kind.recurrence(call)
