"""One call as a custom op: its inputs and attributes, and the function that defines it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic

import numpy as np
import torch
from onnx import AttributeProto, FunctionProto, helper, numpy_helper
from torch import Tensor

from layerswap.ir import Ref, Role
from layerswap.onnx.body import OPSET, TYPES, Body, Passed
from layerswap.onnx.packing import Packing
from layerswap.programs.call import Call, P, Tensors
from layerswap.programs.formulas import FormulaCall, FormulaProgram

DOMAIN = "layerswap"
VERSION = 1
LENGTHS = "sequence.lengths"  # no formula can declare a name with a dot
AddNode = Callable[[Call, Mapping[str, Any]], Tensors]  # takes the shapes of the node's outputs


def bare_node(
    op: str,
    inputs: Sequence[Tensor],
    attributes: dict[str, Any],
    outputs: Sequence[tuple[Any, torch.dtype, torch.device]],
) -> list[Tensor]:
    """Put a node into the exporter's trace. `outputs` gives the shape, dtype and device of each."""
    shapes, dtypes, devices = zip(*outputs, strict=True)
    results = torch.onnx.ops.symbolic_multi_out(
        op, list(inputs), attributes, dtypes=dtypes, shapes=shapes, version=VERSION
    )
    # A symbolic op's results are on the CPU.
    return [t if t.device == device else t.to(device) for t, device in zip(results, devices, strict=True)]


class CustomOp(Generic[P]):
    """Emitters read the inputs through it. `attributes` are those that do not come from `call.numbers`."""

    for_cpu = False  # the definition may loop over tiles that fit the cache, which would slow a GPU

    @staticmethod
    def export(call: Call[Any], add_node: AddNode, packing: Packing) -> Tensors:
        """The outputs of `call` in the exporter's trace."""
        return add_node(call, {"y": call.program.kind.outputs(call)["y"].shape})

    def __init__(
        self, call: Call[P], attributes: Mapping[str, Any], inputs: Sequence[str], about: str
    ) -> None:
        self.call, self.inputs, self.about = call, inputs, about
        self.body = Body(call.program.dtype)
        self.attributes = dict(attributes)
        self._keys: dict[Ref, str] = {}
        self._read: dict[Ref, str] = {}
        for ref, value in call.numbers.items():
            if ref.role is Role.OPTION and ref.name not in call.program.runtime:
                continue
            key = ref.name
            while key in self.attributes:
                key = f"option_{key}"
            self._keys[ref] = key
            # A float attribute has only 32 bits.
            self.attributes[key] = numpy_helper.from_array(np.array(value)) if self.double else float(value)

    def outputs(self) -> dict[str, str]:
        """Emit the maths into `body`, and return the value of each output."""
        raise NotImplementedError

    @property
    def double(self) -> bool:
        return self.body.dtype == torch.float64

    def read(self, ref: Ref | str) -> str:
        """An input, `eps` or a float option, in the dtype of the maths."""
        ref = Ref(ref) if isinstance(ref, str) else ref._replace(at=0)
        if ref not in self._read:
            if ref in self._keys and self.double:
                value = self.body("Constant", value=Passed(self._keys[ref], AttributeProto.TENSOR))
            elif ref in self._keys:
                value = self.body("Constant", value_float=Passed(self._keys[ref], AttributeProto.FLOAT))
            else:
                value = (
                    ref.name
                    if self.call.tensors[ref.name].dtype == self.body.dtype
                    else self.body.number(ref.name)
                )
            self._read[ref] = value
        return self._read[ref]

    def attribute(self, name: str) -> Passed:
        """A run-time number, for a standard op's float attribute."""
        return Passed(self._keys[Ref(name)], AttributeProto.FLOAT)

    def per_channel(self, ref: Ref) -> str:
        """A number, or an entry of a `[C, *lead]` tensor, shaped to broadcast against `x`."""
        body, value = self.body, self.read(ref)
        if ref in self._keys:
            return value
        if self.call.tensors[ref.name].ndim > 1:
            value = body("Gather", body("Flatten", value), ref.at, axis=1)
        return body("Reshape", value, [1, -1, *[1] * (self.call.tensors["x"].ndim - 2)])

    def function(self, outputs: Mapping[str, str]) -> FunctionProto:
        """The finished definition, as yet without a name."""
        body, dtype = self.body, self.call.tensors["x"].dtype
        names = [name if name == "y" else f"final.{name}" for name in outputs]
        for name, value in zip(names, outputs.values(), strict=True):
            if dtype == body.dtype:
                body.nodes.append(helper.make_node("Identity", [value], [name]))
            else:
                body.nodes.append(helper.make_node("Cast", [value], [name], to=TYPES[dtype]))
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_function(
            DOMAIN, "", self.inputs, names, body.nodes, opsets, [*self.attributes], doc_string=self.about
        )


class FormulaOp(CustomOp[FormulaProgram]):
    stock: ClassVar[tuple[str, ...]]  # the stock layer's tensors, in the order of the op's inputs

    def __init__(self, call: FormulaCall, attributes: Mapping[str, Any]) -> None:
        formula = call.program.formula
        declared = (*formula.params, *formula.buffers, *formula.noise, *formula.inputs)
        order = ("x", *call.program.differentiable[1:], *self.stock, *declared, LENGTHS)
        fixed = "".join(f", {name}={value!r}" for name, value in call.program.fixed.items())
        about = f"{formula.kind} formula {formula.name}{fixed}. {formula.summary}"
        super().__init__(call, attributes, [name for name in order if name in call.tensors], about.strip())
