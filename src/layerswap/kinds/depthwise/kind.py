"""The kind `depthwise_conv`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from layerswap.backends.eager import maths_of
from layerswap.backends.kind import CppKernels, Flops, TritonKernels
from layerswap.formula import Formula
from layerswap.ir import Role
from layerswap.kinds.depthwise import eager, flops
from layerswap.kinds.depthwise.functional import ConvFunctions
from layerswap.kinds.depthwise.geometry import Geometry, Window, geometry_of
from layerswap.kinds.depthwise.layers import Conv1d, Conv2d, Conv3d
from layerswap.kinds.depthwise.samples import SAMPLES
from layerswap.kinds.samples import Samples
from layerswap.layers.extras import check_widths, template_of, tensors_present
from layerswap.layers.kind import LayerKind
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaCall
from layerswap.programs.layout import Spec, expect_shapes, format_of
from layerswap.runtime import Binding, Run
from layerswap.trace.kind import Operand
from layerswap.trace.view import View

_FORWARDS = (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)


class DepthwiseKind(LayerKind):
    """`x` is `[N, C, *]`, `weight` is `[C·m, 1, *kernel]`, and all other operands `[C·m, *lead]`."""

    name = "depthwise_conv"
    family = "depthwise"
    arguments = ("x", "layer")
    sees = "the K taps under one output of one channel"
    reserved = ("weight", "bias", "center")
    optional = {"bias": "bias"}
    layers = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d, nn.Conv3d: Conv3d}
    spellings = ("depthwiseconv", "depthwiseconvolution", "depthwise", "dwconv")
    switches = ("fold",)
    function_names = ("conv1d", "conv2d", "conv3d", "convolution")
    functions = ConvFunctions()
    hooks_forward = False
    absorbs_norm = True
    requirement = "it must be depthwise, with groups=in_channels and more than one channel"

    def operands(self, formula: Formula) -> list[Operand]:
        return [
            *(Operand(name, param.lead) for name, param in formula.params.items()),
            *(Operand("x", axes="K", unseen="P"), Operand("weight", axes="K"), Operand("bias")),
            Operand("y", unseen="P", learns=False, role=Role.GRADIENT),
        ]

    def apply(self, view: View) -> Tensors:
        x, center = view.values.pop("x"), 0
        for size in view.signature.kernel_size:
            center = center * size + (size - 1 if view.formula.padding == "causal" else (size - 1) // 2)
        view.fill_absent(x)
        view.values["center"] = center
        view.outputs["y"] = view.call(x)
        return view.checked({"y": ()}, x.dtype)

    def geometry(self, binding: Binding, tensors: Tensors, *settings: Any) -> Geometry:
        geometry = geometry_of(binding.formula, tensors["x"], tensors["weight"], *settings)
        self.check_shapes(binding.formula, tensors, geometry)
        return geometry

    def check_shapes(self, formula: Formula, tensors: Tensors, geometry: Geometry) -> None:
        filters = tensors["weight"].shape[0]
        check_widths(formula, tensors, filters)
        shapes = {name: (filters, *param.lead) for name, param in formula.params.items()}
        shapes |= {"weight": (filters, 1, *self.kernel_size(geometry)), "bias": (filters,)}
        expect_shapes(formula.name, tensors, shapes)

    def flatten(self, geometry: Geometry) -> list[int]:
        return [field for window in geometry.windows for field in window]

    def unflatten(self, fields: Sequence[int]) -> Geometry:
        count = len(Window._fields)
        return Geometry(tuple(Window(*fields[at : at + count]) for at in range(0, len(fields), count)))

    def kernel_size(self, geometry: Geometry) -> tuple[int, ...]:
        return tuple([window.size for window in geometry.windows])

    def outputs(self, call: FormulaCall) -> dict[str, Spec]:
        return {
            "y": Spec(
                call.geometry.output_shape(call.x, call.tensors["weight"]), call.x.dtype, format_of(call.x)
            )
        }

    def accepts(self, module: Any) -> bool:
        return super().accepts(module) and module.groups == module.in_channels > 1

    def is_direct(self, cls: Any, forward: Any) -> bool:
        return forward in _FORWARDS and cls._conv_forward is cls._run

    def run_layer(self, layer: Any, run: Run, /, input: Tensor) -> Any:
        return layer._run(input, layer.weight, layer.bias, run)

    def eager(self, call: FormulaCall, tensors: Tensors) -> Tensors:
        return eager.run(call, tensors, maths_of(call))

    def flops(self) -> Flops:
        return flops

    def probes(self) -> Samples:
        return SAMPLES[self.name]

    def cpp(self, call: FormulaCall) -> CppKernels:
        from layerswap.kinds.depthwise import cpp

        return cpp

    def triton(self, call: FormulaCall) -> TritonKernels:
        from layerswap.kinds.depthwise import triton

        return triton

    def onnx_op(self) -> Any:
        from layerswap.kinds.depthwise.onnx import Op

        return Op

    def function_name(self, module: Any) -> str:
        return f"conv{len(module.kernel_size)}d"

    def is_named(self, class_names: str, module: nn.Module) -> bool:
        if "Conv" not in class_names or "Transpose" in class_names:
            return False
        groups, channels = getattr(module, "groups", None), getattr(module, "in_channels", None)
        if groups is not None and channels is not None:
            return bool(groups > 1 and channels in (0, groups))  # a lazy one has 0, and may turn out to be
        weight = getattr(module, "weight", None)  # torch.jit.trace keeps only the tensors
        return isinstance(weight, Tensor) and weight.dim() > 2 and weight.shape[1] == 1 < weight.shape[0]

    def prepare(self, binding: Binding, module: Any) -> None:
        binding.prepare(
            template_of(module).dtype, tensors_present(module, ["bias"]), tuple(module.kernel_size)
        )
