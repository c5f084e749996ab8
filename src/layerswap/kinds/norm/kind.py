"""The kinds of norm. A formula's `x` is always what the layer normalises together."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from layerswap.backends.eager import maths_of
from layerswap.backends.kind import CppKernels, Flops, TritonKernels
from layerswap.errors import LayerSwapError
from layerswap.formula import Formula
from layerswap.ir import Ref, Role, Trace
from layerswap.kinds.norm import (
    buffers,
    calls,
    conversion,
    eager,
    flops,
    layers,
    old_buffers,
    passes,
    sides,
    transformer,
)
from layerswap.kinds.norm.batch import BatchNormFunctions, prepare
from layerswap.kinds.norm.exchange import GROUPS
from layerswap.kinds.norm.geometry import (
    ALONE,
    COUNT,
    MOMENTUM,
    STATISTICS,
    STOCK,
    Form,
    Geometry,
    dense_spec,
)
from layerswap.kinds.norm.in_formula import BatchNormInFormula
from layerswap.kinds.norm.offset import OffsetRMSNorm
from layerswap.kinds.norm.samples import SAMPLES
from layerswap.kinds.norm.sync import Interpreted
from layerswap.kinds.samples import Samples
from layerswap.layers.extras import Exchange, check_widths, template_of, tensors_present
from layerswap.layers.kind import LayerKind
from layerswap.programs.call import Call, Tensors
from layerswap.programs.formulas import FormulaCall, FormulaProgram
from layerswap.programs.layout import Spec, expect_shapes
from layerswap.programs.stages import Kernel
from layerswap.runtime import Binding
from layerswap.trace.kind import Operand
from layerswap.trace.view import Side, Signature, View


class NormKind(LayerKind):
    """Parameters are stored as `[C, *lead]`, or `[S, *lead]` where `has_rows`. See `Form` for side inputs."""

    axes: ClassVar[str]  # of the formula's `x`
    has_rows: ClassVar[bool] = False  # parameters run along the positions, which are the last dimensions
    has_statistics: ClassVar[bool] = False
    stock_name: ClassVar[str]

    family = "norm"
    arguments = ("x", "layer")
    reserved = (*STOCK, "eps", "track")
    optional = {name: name for name in STOCK}
    numbers = ("eps", MOMENTUM.name)
    switches: ClassVar[tuple[str, ...]] = ("fold",)
    takes_residual = True

    def takes(self, formula: Formula) -> bool:
        return isinstance(LayerKind.named(formula.kind), NormKind) and not formula.chunk_size

    def operands(self, formula: Formula) -> list[Operand]:
        own = "S" if self.has_rows else self.axes.strip("NS")
        return [
            *(Operand(name, param.lead, own) for name, param in formula.params.items()),
            *(Operand(name, param.lead, own, learns=False) for name, param in formula.buffers.items()),
            *(Operand("x", axes=self.axes), Operand("weight", axes=own), Operand("bias", axes=own)),
            *(Operand(name, learns=False) for name in (*STATISTICS, "eps")),
            *(Operand(name, axes=self.axes, learns=False, repeated="C") for name in formula.inputs),
            Operand("y", axes=self.axes, learns=False, role=Role.GRADIENT),
        ]

    def trace(self, formula: Formula, signature: Signature, attempt: Callable[..., Trace]) -> Trace:
        repeated = {Form.POSITIONS: "C", Form.CHANNELS: "S", Form.DENSE: ""}
        fed = {
            name: Operand(name, axes=self.axes, learns=learns, repeated=repeated[Form(form)])
            for name, form, learns in signature.sides
        }
        return attempt([fed.get(operand.name, operand) for operand in self.operands(formula)], set())

    def apply(self, view: View) -> Tensors:
        x, formula = view.values.pop("x"), view.formula
        shapes = {"y": x.shape}
        view.fill_absent(x, x.shape)
        stored = dict(view.values)
        for name in (*STOCK, *formula.params, *formula.buffers, *formula.inputs):
            if name in stored and (name in formula.inputs or name not in view.signature.absent):
                view.values[name] = self.shown(stored[name], like_x=name in formula.inputs)

        def track(**moved: Any) -> None:
            for name, value in moved.items():
                if name not in (*STATISTICS, *formula.buffers):
                    raise ValueError(
                        f"layer.track got {name!r}, which is not a buffer; declare it in buffers="
                    )
                if self.has_statistics and name not in view.signature.absent:
                    value = value.detach() if isinstance(value, Tensor) else x.new_full((), value)
                    shapes[name] = stored[name].shape
                    is_single = all(isinstance(size, int) and size == 1 for size in value.shape)
                    fits = value.shape == view.values[name].shape or (is_single and not shapes[name])
                    view.outputs[name] = value.reshape(shapes[name]) if fits else value

        view.values["track"] = track
        seen = self.shown(x, like_x=True)
        with BatchNormInFormula(view.values, (*STATISTICS, *formula.buffers)):
            view.outputs["y"] = view.call(seen)
        outputs = view.checked(shapes | {"y": seen.shape}, x.dtype)
        return outputs | {"y": outputs["y"][0]} if seen.dim() > x.dim() else outputs

    def shown(self, operand: Tensor, like_x: bool) -> Tensor:
        """An operand as the formula sees it."""
        return operand

    def buffers(self, formula: Formula) -> tuple[str, ...]:
        return (*STATISTICS, *formula.buffers) if self.has_statistics else ()

    def geometry(self, binding: Binding, tensors: Tensors, *settings: Any) -> Geometry:
        formula = binding.formula
        chunk_size = (
            int(binding.options.current["chunk_size"]) if formula.chunk_size else int("N" not in self.axes)
        )
        geometry = Geometry(chunk_size, *settings)
        self.check_shapes(formula, tensors, geometry)
        return geometry

    def check_shapes(self, formula: Formula, tensors: Tensors, geometry: Geometry) -> None:
        shape = tensors["x"].shape
        own = tuple(shape[-geometry.features :]) if self.has_rows else (shape[1],)
        for name in STOCK:
            if name in tensors and tensors[name].shape != own:
                raise RuntimeError(self.misfit(name, list(tensors[name].shape), list(own), list(shape)))
        check_widths(formula, tensors, math.prod(own))
        declared = {**formula.params, **formula.buffers}
        expect_shapes(formula.name, tensors, {n: (math.prod(own), *p.lead) for n, p in declared.items()})

    def misfit(self, name: str, actual: list[int], wanted: list[int], x: list[int]) -> str:
        """The stock layer's error for a tensor of the wrong shape, which programs may match."""
        return f"{name} should contain {wanted[0]} elements not {math.prod(actual)}"

    def unflatten(self, fields: Sequence[int]) -> Geometry:
        return Geometry(*fields)

    def sides(self, formula: Formula, tensors: Tensors, learning: Collection[str]) -> tuple[Side, ...]:
        return sides.described(formula, tensors, learning)

    def outputs(self, call: FormulaCall) -> dict[str, Spec]:
        chunks, real = call.geometry.chunks(call.x), call.program.dtype
        tracked = {name: Spec((chunks, *call.tensors[name].shape), real) for name in call.program.outputs[1:]}
        return {"y": dense_spec(call), **tracked}

    def saved(self, call: FormulaCall) -> dict[Ref, Spec]:
        return passes.saved_specs(call)

    def pure(self, call: FormulaCall) -> FormulaCall:
        tensors = {name: tensor for name, tensor in call.tensors.items() if name != COUNT}
        numbers = {ref: number for ref, number in call.numbers.items() if ref != MOMENTUM}
        chunk_size, _, _, *rest = call.geometry
        return Call(call.program, tensors, numbers, Geometry(chunk_size, 0, 0, *rest))

    def lasting_copies(self, program: FormulaProgram, tensors: Tensors) -> Tensors:
        names = [name for name in program.outputs[1:] if name in tensors]
        moving = [tensors[name] for name in names]
        copies = torch.ops.layerswap.first_read(0, tensors["x"].detach(), moving) if names else ()
        return dict(zip(names, copies, strict=True))

    def commit(self, call: FormulaCall, outputs: Tensors) -> None:
        buffers.commit(call, outputs)

    def protected(self, binding: Binding, call: FormulaCall) -> FormulaCall:
        return call.with_tensors(old_buffers.stand_ins(binding, call)) if self.has_statistics else call

    def commits_in_kernel(self, program: FormulaProgram) -> bool:
        return program.reads.isdisjoint(program.outputs)

    def eager(self, call: FormulaCall, tensors: Tensors) -> Tensors:
        return eager.run(call, tensors, maths_of(call))

    def flops(self) -> Flops:
        return flops

    def probes(self) -> Samples:
        return SAMPLES[self.name]

    def cpp(self, call: FormulaCall) -> CppKernels:
        from layerswap.kinds.norm import cpp

        return cpp

    def triton(self, call: FormulaCall) -> TritonKernels:
        from layerswap.kinds.norm import triton

        return triton

    def onnx_op(self) -> Any:
        from layerswap.kinds.norm.onnx import Op

        return Op

    def is_named(self, class_names: str, module: nn.Module) -> bool:
        return self.stock_name in class_names and "Conv" not in class_names

    def prepare(self, binding: Binding, module: Any) -> None:
        names = [
            name for name in STOCK if name in getattr(module, "parametrizations", ()) or hasattr(module, name)
        ]
        prepare(binding, template_of(module).dtype, tensors_present(module, names))


class BatchNormKind(NormKind):
    name, stock_name, axes = "batch_norm", "BatchNorm", "NS"
    sees = "one channel, as N samples by S positions"
    has_statistics = True
    sums_parameter_terms = False
    on_host = (COUNT,)  # where `load_state_dict(assign=True)` leaves it, if a checkpoint has none
    layers = {nn.SyncBatchNorm: layers.SyncBatchNorm, _BatchNorm: layers.BatchNorm}
    spellings = ("batchnorm", "batchnormalization", "batchnormalisation", "bn")
    switches = ("sync", "fold")
    function_names = ("batch_norm",)
    functions = BatchNormFunctions()

    def local(self, geometry: Geometry) -> Geometry:
        return Geometry(*geometry[:-1]) if geometry.process_group else geometry

    def check(self, call: FormulaCall) -> None:
        super().check(call)
        if call.geometry.process_group not in (0, ALONE, *GROUPS):
            raise LayerSwapError(
                f"{call.program.name} was exported while it was synchronised over a process group that is "
                "gone; export it in eval mode"
            )

    def fuses(self, call: FormulaCall) -> bool:
        return not (call.geometry.process_group and call.geometry.chunk_size)  # a chunk may span two ranks

    def unfused(self, call: FormulaCall) -> Kernel | None:
        return _INTERPRETED if call.geometry.process_group else None

    def is_conversion(self, old: nn.Module, new: nn.Module) -> bool:
        return conversion.is_copy(old, new)

    def resemblance(self, module: nn.Module) -> str | None:
        if not {*STATISTICS} <= {*module._buffers, *module._parameters}:
            return None
        return (
            "it keeps running statistics but does its own maths, as a frozen BatchNorm does; "
            "to swap it, build the model with nn.BatchNorm layers and keep them in eval mode"
        )


class GroupNormKind(NormKind):
    name, stock_name, axes = "group_norm", "GroupNorm", "CS"
    sees = "one group of one sample, as C channels by S positions"
    layers = {nn.GroupNorm: layers.GroupNorm}
    spellings = ("groupnorm", "groupnormalization", "groupnormalisation", "gn")
    function_names = ("group_norm",)
    functions = calls.GroupNormFunctions()

    def shown(self, operand: Tensor, like_x: bool) -> Tensor:
        return operand if like_x else operand.unsqueeze(-1)

    def misfit(self, name: str, actual: list[int], wanted: list[int], x: list[int]) -> str:
        return (
            f"Expected {name} to be a vector of size equal to the number of channels in input, "
            f"but got {name} of shape {actual} and input of shape {x}"
        )


class InstanceNormKind(NormKind):
    name, stock_name, axes = "instance_norm", "InstanceNorm", "S"
    sees = "the S positions of one channel of one sample"
    has_statistics = True
    layers = {_InstanceNorm: layers.InstanceNorm}
    spellings = ("instancenorm", "instancenormalization", "instancenormalisation")
    function_names = ("instance_norm",)
    functions = calls.InstanceNormFunctions()

    def shown(self, operand: Tensor, like_x: bool) -> Tensor:
        return operand.unsqueeze(0) if like_x else operand.unsqueeze(-1).unsqueeze(-1)


class _RowKind(NormKind):
    axes, has_rows = "S", True
    sees = "the S features of one row"

    def misfit(self, name: str, actual: list[int], wanted: list[int], x: list[int]) -> str:
        return (
            f"Expected {name} to be of same shape as normalized_shape, "
            f"but got {name} of shape {actual} and normalized_shape = {wanted}"
        )

    def convert(self, module: nn.Module, formula: Formula | None) -> list[Exchange]:
        may_be_bypassed = hasattr(module, "bias") or not isinstance(module, nn.RMSNorm)  # or a call site
        transformer.set_hook(module, formula is not None and may_be_bypassed)
        return []


class LayerNormKind(_RowKind):
    name, stock_name = "layer_norm", "LayerNorm"
    layers = {nn.LayerNorm: layers.LayerNorm}
    spellings = ("layernorm", "layernormalization", "layernormalisation", "ln")
    function_names = ("layer_norm",)
    functions = calls.LayerNormFunctions()


class RMSNormKind(_RowKind):
    name, stock_name = "rms_norm", "RMSNorm"
    layers = {OffsetRMSNorm: layers.OffsetRMSNorm, nn.RMSNorm: layers.RMSNorm}
    spellings = ("rmsnorm", "rmsnormalization", "rmsnormalisation")
    function_names = ("rms_norm",)
    functions = calls.RMSNormFunctions()

    def resemblance(self, module: nn.Module) -> str | None:
        name, own = type(module).__name__, dict(module.named_parameters())
        if own.keys() != {"weight"} or not re.search("RMS_?Norm|T5LayerNorm", name, re.IGNORECASE):
            return None
        return (
            f"it is written by hand; the rule {{match: {{type: {name}}}, "
            "use: layerswap.builtin.rms:as_rms_norm, then: {use: stock_rms_norm}} "
            "puts an nn.RMSNorm with a formula in its place, if a trial shows the same maths"
        )


_INTERPRETED = Interpreted()
