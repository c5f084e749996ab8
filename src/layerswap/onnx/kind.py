"""What the exporters ask of a kind."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from layerswap.kind import Kind
from layerswap.programs.call import Program


class OnnxKind(Kind):
    @abstractmethod
    def onnx_op(self) -> Any:
        """Its subclass of `CustomOp`, which is made from a call alone. Importing it needs `onnx`."""


def op_of(program: Program) -> Any:
    return OnnxKind.named(program.kind.name).onnx_op()
