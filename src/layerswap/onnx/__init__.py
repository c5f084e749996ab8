"""Export to ONNX. Each swapped layer is a custom op that carries its definition in standard ops."""

from layerswap.onnx.export import export_onnx
from layerswap.onnx.result import Export

__all__ = ["Export", "export_onnx"]
