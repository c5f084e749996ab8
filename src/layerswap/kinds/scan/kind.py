"""The kinds `ssm` and `delta_rule`. Their programs are steps of the engine, as those of `ls.unroll` are."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from layerswap import backends
from layerswap.engine.step import Per
from layerswap.errors import FormulaError
from layerswap.formula import Formula, Option
from layerswap.ir import Role, Trace
from layerswap.kinds.scan import step
from layerswap.kinds.scan.operands import STARTS, STATE
from layerswap.layers.extras import WidthError
from layerswap.layers.kind import LayerKind
from layerswap.programs.call import Call, Program, Tensors
from layerswap.programs.formulas import FormulaProgram, Source, declared_by
from layerswap.programs.layout import Spec
from layerswap.runtime.binding import Binding
from layerswap.trace.kind import Operand
from layerswap.trace.shapes import is_about_shapes
from layerswap.trace.view import Signature, View
from layerswap.unrolling.kind import UnrollKind
from layerswap.unrolling.program import Geometry

_DECAY_BY_KEY = ("decay", "k", True)


class ScanKind(UnrollKind, LayerKind):  # type: ignore[misc]
    family = "scan"
    layers: ClassVar[Mapping[Any, Any]] = {}
    optional: ClassVar[Mapping[str, str]] = {}
    function_names = ()
    switches = ("keep_cuda_kernel",)
    keeps_forward = True
    otherwise = "For a recurrence of your own, with other inputs or states, use ls.unroll"
    units: ClassVar[int]  # how many axes the formula is mapped over, besides the batch
    axes: ClassVar[Mapping[str, str]]  # of each operand, as the formula sees it

    def accepts(self, module: nn.Module) -> bool:
        from layerswap.kinds.scan.layers import finding

        return finding(module) == (self.name, None)

    def resemblance(self, module: nn.Module) -> str | None:
        from layerswap.kinds.scan.layers import finding

        return found.trouble if (found := finding(module)) and found.kind == self.name else None

    def mixin_for(self, cls: type) -> Any:
        from layerswap.kinds.scan.layers import SwappedScan

        return SwappedScan

    def is_named(self, class_names: str, module: nn.Module) -> bool:
        return False

    def operands(self, formula: Formula) -> list[Operand]:
        given = [Operand(name, axes=axes) for name, axes in self.axes.items()]
        given += [Operand(name, param.lead) for name, param in formula.params.items()]
        results = {"y": self.axes["x"], STATE: self.axes[STATE]}
        return given + [
            Operand(n, axes=axes, learns=False, role=Role.GRADIENT) for n, axes in results.items()
        ]

    def states(self, formula: Formula) -> tuple[str, ...]:
        return (STATE,)

    def apply(self, view: View) -> dict[str, Tensor]:
        x, state, formula = view.values.pop("x"), view.values.pop(STATE), view.formula
        result = view.call(x, state)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise FormulaError(f"{formula.where}: {formula.name} must return its output and its new state")
        view.outputs = {"y": result[0], STATE: result[1]}
        return view.checked({"y": x.shape, STATE: state.shape}, x.dtype)

    def prepare(self, binding: Binding, module: Any) -> None:
        backends.require(binding.backend)
        for training in (True, False):
            _for_one_unit(binding.source, Signature(training, torch.float32, frozenset()), binding.options)

    def program(self, source: Source, signature: Signature, options: Mapping[str, Option]) -> Program:
        by_key = len(dict(signature.shapes).get("decay", ())) > self.units
        one = _for_one_unit(source, replace(signature, shapes=(), sides=(_DECAY_BY_KEY,) * by_key), options)
        return step.engine_program(one, self.units, signature.shapes)

    def shapes(self, formula: Formula, tensors: Tensors) -> tuple[tuple[str, tuple[int, ...]], ...]:
        lead = {Per.ROW: 2, Per.CARRY: 1, Per.CALL: 0}
        # A compiler may have made any size symbolic, and `index` has it guard that size.
        return tuple(
            (name, tuple([operator.index(size) for size in t.shape[lead[step.per_of(formula, name)] :]]))
            for name, t in tensors.items()
        )

    def geometry(self, binding: Binding, tensors: Tensors, *settings: Any) -> Geometry:
        self.check_shapes(binding.formula, tensors, None)
        return Geometry()

    def check_shapes(self, formula: Formula, tensors: Tensors, geometry: Any) -> None:
        sizes: dict[str, int] = {}
        x = tensors["x"]
        for name in (*self.axes, *[STARTS] * (STARTS in tensors)):
            shape, per = tensors[name].shape, step.per_of(formula, name)
            lead = tuple(x.shape[{Per.ROW: 0, Per.CARRY: 1, Per.CALL: 2}[per] : 2])
            units, seen = shape[len(lead) :][: self.units], shape[len(lead) + self.units :]
            fits = tuple(shape[: len(lead)]) == lead and len(units) == self.units
            for size, whole in zip(units, x.shape[2:], strict=False):
                fits = fits and (size == whole or (size == 1 and name != STATE))
            for size, axis in zip(seen, self.axes.get(name) or "k", strict=False):
                fits = fits and (size == sizes.setdefault(axis, size) or (name == "A" and size == 1))
            if not fits:
                shapes = ", ".join(f"{n} {list(tensors[n].shape)}" for n in dict.fromkeys(("x", STATE, name)))
                raise WidthError(
                    f"the {name} of {formula.name} does not fit the other tensors of its scan: {shapes}"
                )

    def outputs(self, call: Call[Any]) -> dict[str, Spec]:
        return {
            n: Spec(tuple(call.tensors[like].shape), call.program.dtype)
            for n, like in (("y", "x"), (STATE, STATE))
        }

    def eager(self, call: Call[Any], tensors: Tensors) -> Tensors:
        return step.in_a_loop(call, self.units, tensors)

    def probes(self) -> Any:
        from layerswap.kinds.scan.samples import SAMPLES

        return SAMPLES[self.name]


def _for_one_unit(source: Source, signature: Signature, options: Mapping[str, Option]) -> FormulaProgram:
    """A trace for all widths finds errors, and the options that can change at run time.

    A formula that needs the widths as numbers has no such trace, but the engine may still run it.
    """
    try:
        one = source.program(signature, options)
    except FormulaError as error:
        text = str(error).partition("\n")[0]
        if "gives" in text or not is_about_shapes(RuntimeError(text)):
            raise
        one = FormulaProgram(**declared_by(source.frozen, signature), trace=None)
    if one.trace is not None:
        return one
    source.runtime = one.as_tensors
    fixed = {name: value for name, value in options.items() if name not in source.runtime}
    return replace(one, fixed=fixed, runtime=source.runtime)


class SSMKind(ScanKind):
    name = "ssm"
    spellings = ("ssm",)
    arguments = ("u", "h", "layer")
    sees = "one channel of one sample, at one step"
    units = 3
    axes: ClassVar[Mapping[str, str]] = {"x": "", STATE: "N", "dt": "", "A": "N", "B": "N", "C": "N"}
    reserved = (*axes, STARTS)
    requirement = "its forward must call a selective scan of mamba_ssm or transformers"

    def apply(self, view: View) -> dict[str, Tensor]:
        view.values["A"] = view.values["A"].expand_as(view.values[STATE])  # Mamba-2 has one number
        return super().apply(view)


class DeltaRuleKind(ScanKind):
    name = "delta_rule"
    spellings = ("deltarule",)
    arguments = ("v", "S", "layer")
    sees = "one head of one sample, at one step"
    units = 2
    axes: ClassVar[Mapping[str, str]] = {"x": "v", STATE: "kv", "q": "k", "k": "k", "beta": "", "decay": ""}
    reserved = (*axes, STARTS)
    requirement = "its forward must call a delta rule of flash-linear-attention or transformers"

    def trace(self, formula: Formula, signature: Signature, attempt: Callable[..., Trace]) -> Trace:
        axes = "k" if _DECAY_BY_KEY in signature.sides else ""
        operands = [replace(one, axes=axes) if one.name == "decay" else one for one in self.operands(formula)]
        return attempt(operands, set())

    def apply(self, view: View) -> dict[str, Tensor]:
        if view.values["decay"].dim():
            view.values["decay"] = view.values["decay"][:, None]
        return super().apply(view)
