"""The kind `batch_norm`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from layerswap.formula import Formula
from layerswap.ir import Ref, Role
from layerswap.kinds import Kind, Operand
from layerswap.kinds.norm import conversion, geometry, layers, old_buffers, passes
from layerswap.kinds.norm.functional import STOCK, NormFunctions, prepare
from layerswap.kinds.norm.geometry import COUNT, MOMENTUM, Geometry
from layerswap.kinds.norm.in_formula import BatchNormInFormula
from layerswap.layers.extras import check_widths, template_of, tensors_present
from layerswap.runtime import Binding
from layerswap.runtime.call import Call, Spec, Tensors, expect_shapes, spec_of
from layerswap.trace.program import Program
from layerswap.trace.view import View


class BatchNormKind(Kind):
    """`x` is `[N, C, *]`, side inputs are `[N, S]`, and all other operands `[C, *lead]`."""

    name = "batch_norm"
    arguments = ("x", "layer")
    sees = "one channel, as N samples by S positions"
    reserved = (*STOCK, "eps", "track")
    optional = {name: name for name in STOCK}
    sums_parameter_terms = False
    numbers = ("eps", MOMENTUM.name)
    on_host = (COUNT,)  # where `load_state_dict(assign=True)` leaves it, if a checkpoint has none
    layers = {nn.SyncBatchNorm: layers.SyncBatchNorm, _BatchNorm: layers.BatchNorm}
    spellings = ("batchnorm", "batchnormalization", "batchnormalisation", "bn")
    switches = ("sync", "fold")
    function_names = ("batch_norm",)
    functions = NormFunctions()

    def operands(self, formula: Formula) -> list[Operand]:
        return [
            *(Operand(name, param.lead) for name, param in formula.params.items()),
            *(Operand(name, param.lead, learns=False) for name, param in formula.buffers.items()),
            *(Operand("x", axes="NS"), Operand("weight"), Operand("bias")),
            *(Operand(name, learns=False) for name in ("running_mean", "running_var", "eps")),
            *(Operand(name, axes="NS", learns=False) for name in formula.inputs),
            Operand("y", axes="NS", learns=False, role=Role.GRADIENT),
        ]

    def apply(self, view: View) -> Tensors:
        x = view.values.pop("x")
        shapes = {"y": x.shape}

        def track(**moved: Any) -> None:
            for name, value in moved.items():
                if name not in self.buffers(view.formula):
                    raise ValueError(
                        f"layer.track got {name!r}, which is not a buffer; declare it in buffers="
                    )
                if name not in view.signature.absent:
                    value = value.detach() if isinstance(value, Tensor) else x.new_full((), value)
                    shapes[name] = view.values[name].shape
                    is_single = all(isinstance(size, int) and size == 1 for size in value.shape)
                    view.outputs[name] = value.reshape(()) if is_single and not shapes[name] else value

        view.fill_absent(x, x.shape)
        view.values["track"] = track
        with BatchNormInFormula(view.values, self.buffers(view.formula)):
            view.outputs["y"] = view.call(x)
        return view.checked(shapes, x.dtype)

    def buffers(self, formula: Formula) -> tuple[str, ...]:
        return ("running_mean", "running_var", *formula.buffers)

    def geometry(self, binding: Binding, tensors: Tensors, *settings: Any) -> Geometry:
        formula, (samples, channels, *positions) = binding.formula, tensors["x"].shape
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(formula.inputs, (samples, math.prod(positions)))
        for name in STOCK:
            if name in tensors and tensors[name].shape[0] != channels:  # the stock layer's error
                raise RuntimeError(f"{name} should contain {channels} elements not {tensors[name].shape[0]}")
        check_widths(formula, tensors, channels)
        for name in tensors:
            if name not in ("x", COUNT, *formula.inputs):
                declared = formula.params.get(name) or formula.buffers.get(name)
                shapes[name] = (channels, *declared.lead) if declared else (channels,)
        expect_shapes(formula.name, tensors, shapes)
        return Geometry(int(binding.options.current["chunk_size"]) if formula.chunk_size else 0, *settings)

    def unflatten(self, fields: Sequence[int]) -> Geometry:
        return Geometry(*fields)

    def outputs(self, call: Call) -> dict[str, Spec]:
        chunks, real = call.geometry.chunks(call.x), call.program.signature.dtype
        tracked = {name: Spec((chunks, *call.tensors[name].shape), real) for name in call.program.outputs[1:]}
        return {"y": spec_of(call.x), **tracked}

    def saved(self, call: Call) -> dict[Ref, Spec]:
        return passes.saved_specs(call)

    def pure(self, call: Call) -> Call:
        tensors = {name: tensor for name, tensor in call.tensors.items() if name != COUNT}
        numbers = {ref: number for ref, number in call.numbers.items() if ref != MOMENTUM}
        return Call(call.program, tensors, numbers, Geometry(call.geometry.chunk_size))

    def commit(self, call: Call, outputs: Tensors) -> None:
        geometry.commit(call, outputs)

    def protected(self, binding: Binding, call: Call) -> Call:
        return call.with_tensors(old_buffers.stand_ins(binding, call))

    def commits_in_kernel(self, program: Program) -> bool:
        return program.reads.isdisjoint(program.outputs)

    def is_conversion(self, old: nn.Module, new: nn.Module) -> bool:
        return conversion.is_synchronised_copy(old, new)

    def is_named(self, class_names: str, module: nn.Module) -> bool:
        return "BatchNorm" in class_names and "Conv" not in class_names

    def resemblance(self, module: nn.Module) -> str | None:
        has_statistics = {"running_mean", "running_var"} <= {*module._buffers, *module._parameters}
        if not has_statistics or isinstance(module, _InstanceNorm):
            return None
        return (
            "it keeps running statistics but does its own maths, as a frozen BatchNorm does; "
            "to swap it, build the model with nn.BatchNorm layers and keep them in eval mode"
        )

    def prepare(self, binding: Binding, module: Any) -> None:
        prepare(binding, template_of(module).dtype, tensors_present(module, STOCK))


KINDS = (BatchNormKind(),)
