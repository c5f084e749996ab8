"""One call as a custom op: its inputs and attributes, and the function that defines it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from onnx import AttributeProto, FunctionProto, helper, numpy_helper

from layerswap.backends.call import Call
from layerswap.onnx.body import OPSET, TYPES, Body, Passed

DOMAIN = "layerswap"
VERSION = 1
LENGTHS = "sequence.lengths"  # no formula can declare a name with a dot

_STOCK = {
    "batch_norm": ("weight", "bias", "running_mean", "running_var"),
    "depthwise_conv": ("weight", "bias"),
    "lstm": ("weight_ih", "weight_hh", "bias", "weight_hr"),
}


class CustomOp:
    """Emitters read the inputs through it. `attributes` are those that do not come from `call.scalars`."""

    def __init__(self, call: Call, attributes: Mapping[str, Any]) -> None:
        formula = call.program.formula
        states = ("h", "c", *formula.states) if formula.kind == "lstm" else ()
        declared = (*formula.params, *formula.buffers, *formula.noise, *formula.inputs)
        order = ("x", *states, *_STOCK[formula.kind], *declared, LENGTHS)
        self.call = call
        self.inputs = [name for name in order if name in call.tensors]
        self.body = Body(call.program.signature.dtype)
        self.attributes = dict(attributes)
        self._keys: dict[str, str] = {}
        self._read: dict[str, str] = {}
        for name, value in call.scalars.items():
            key = name.removeprefix("option.")
            while key in self.attributes:
                key = f"option_{key}"
            self._keys[name] = key
            # A float attribute has only 32 bits.
            self.attributes[key] = numpy_helper.from_array(np.array(value)) if self.double else float(value)

    @property
    def double(self) -> bool:
        return self.body.dtype == torch.float64

    def read(self, name: str) -> str:
        """An input, `eps` or a float option, in the dtype of the maths."""
        if name not in self._read:
            if name in self._keys and self.double:
                value = self.body("Constant", value=Passed(self._keys[name], AttributeProto.TENSOR))
            elif name in self._keys:
                value = self.body("Constant", value_float=Passed(self._keys[name], AttributeProto.FLOAT))
            else:
                value = name if self.call.tensors[name].dtype == self.body.dtype else self.body.number(name)
            self._read[name] = value
        return self._read[name]

    def per_channel(self, name: str, at: int) -> str:
        """A number, or entry `at` of a `[C, *lead]` tensor, shaped to broadcast against `x`."""
        body, value = self.body, self.read(name)
        if name in self._keys:
            return value
        if self.call.tensors[name].ndim > 1:
            value = body("Gather", body("Flatten", value), at, axis=1)
        return body("Reshape", value, [1, -1, *[1] * (self.call.tensors["x"].ndim - 2)])

    def function(self, outputs: Mapping[str, str]) -> FunctionProto:
        """The finished definition, as yet without a name."""
        body, program, dtype = self.body, self.call.program, self.call.tensors["x"].dtype
        names = [name if name == "y" else f"final.{name}" for name in outputs]
        for name, value in zip(names, outputs.values(), strict=True):
            if dtype == body.dtype:
                body.nodes.append(helper.make_node("Identity", [value], [name]))
            else:
                body.nodes.append(helper.make_node("Cast", [value], [name], to=TYPES[dtype]))
        fixed = "".join(f", {name}={value!r}" for name, value in program.fixed.items())
        about = f"{program.formula.kind} formula {program.formula.name}{fixed}. {program.formula.summary}"
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_function(
            DOMAIN, "", self.inputs, names, body.nodes, opsets, [*self.attributes], doc_string=about.strip()
        )
