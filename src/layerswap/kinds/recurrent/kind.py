"""The kind `lstm`."""

from __future__ import annotations

from collections.abc import Callable, Collection, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerswap import torch_private
from layerswap.errors import FormulaError, warn
from layerswap.formula import Formula
from layerswap.ir import Ref, Role, Trace
from layerswap.kinds import Kind, Operand
from layerswap.kinds.recurrent import gates, passes
from layerswap.kinds.recurrent.geometry import BATCH_SIZES, Geometry
from layerswap.kinds.recurrent.layers import LSTM, LSTMCell
from layerswap.kinds.recurrent.passes import BIASES, TERMS, WEIGHTS, separate_gate_terms
from layerswap.layers.extras import Exchange, check_widths, template_of
from layerswap.runtime import Binding
from layerswap.runtime.call import Call, Spec, Tensors, expect_shapes
from layerswap.trace.program import Program
from layerswap.trace.view import Signature, View

aten = torch.ops.aten


class LSTMKind(Kind):
    """One layer in one direction. `x` is `[rows, I]`, step by step, and `y` is `[rows, H]`, unprojected.

    States are `[B, H]`, parameters `[*lead, H]`, side inputs `[rows]`, and noise `[rows, H]` or `[B, H]`.
    """

    name = "lstm"
    arguments = ("gates", "state", "layer")
    sees = "the H units of one sample at one step, with no batch axis"
    otherwise = (
        "ls.unroll(step, xs, state) runs a batched cell as it is, with its own weights and matrix products"
    )
    reserved = ("gates", *TERMS, *WEIGHTS, *BIASES, "h", "c", "output")
    optional = {"bias": "bias_ih"}
    on_host = (BATCH_SIZES,)
    layers = {nn.LSTM: LSTM, nn.LSTMCell: LSTMCell}
    spellings = ("lstm",)
    switches = ("restart_states",)
    function_names = ("lstm", "lstm_cell")
    graph_ops = (aten.lstm.input, aten.lstm.data, aten.lstm_cell.default)

    def operands(self, formula: Formula) -> list[Operand]:
        states = self.states(formula)
        return [
            *(Operand(name, param.lead, "H") for name, param in formula.params.items()),
            *(Operand(name, (len(formula.gates),), "H") for name in ("gates", *TERMS)),
            *(Operand(name, axes="H") for name in states),
            *(Operand(name, learns=False) for name in formula.inputs),
            *(Operand(name, axes="H", learns=False) for name in formula.noise),
            *(Operand(name, axes="H", learns=False, role=Role.GRADIENT) for name in ("y", *states)),
        ]

    def apply(self, view: View) -> Tensors:
        formula, values, names = view.formula, view.values, self.states(view.formula)
        state = tuple(values.pop(name) for name in names)
        like = state[1]
        view.fill_absent(like)
        if "from_input" in values:
            values["bias"] = values["bias"].expand_as(values["from_input"])
        if "gates" not in values:
            values["gates"] = values["from_input"] + values["from_hidden"] + values["bias"]
        values["output"] = lambda y: view.outputs.update(y=y)
        result = view.call(values.pop("gates"), state)
        if not isinstance(result, tuple | list) or len(result) != len(names):
            raise FormulaError(
                f"{formula.where}: {formula.name} must return the new state ({', '.join(names)})"
            )
        view.outputs |= zip(names, result, strict=True)
        return view.checked(dict.fromkeys(view.outputs, like.shape), like.dtype)

    def trace(self, formula: Formula, signature: Signature, attempt: Callable[..., Trace]) -> Trace:
        operands, read = self.operands(formula), set[str]()
        result = attempt(operands, read)
        if read.intersection(TERMS):  # the gates must then be their sum, and no input of their own
            result = attempt([one for one in operands if one.name != "gates"], read)
        if signature.projected and Ref("h") in result.inputs:
            raise FormulaError(
                f"{formula.where}: {formula.name} reads the old h, which proj_size has made another size"
            )
        return result

    def states(self, formula: Formula) -> tuple[str, ...]:
        return ("h", "c", *formula.states)

    def learns(self, program: Program) -> frozenset[str]:
        names = super().learns(program)
        biases = BIASES if "bias" in names or not separate_gate_terms(program) else ()
        return names | {"x", *WEIGHTS, *biases, *self.states(program.formula)}

    def without_gradient(self, formula: Formula, alive: Collection[Ref]) -> list[str]:
        dead = (
            gate
            for at, gate in enumerate(formula.gates)
            if not any(Ref(n, at) in alive for n in ("gates", *TERMS))
        )
        return [f"the gate {gate!r}" for gate in dead]

    def geometry(self, binding: Binding, tensors: Tensors, *settings: Any) -> Geometry:
        formula, (batch, hidden), (rows, inputs) = binding.formula, tensors["c"].shape, tensors["x"].shape
        fed_back = tensors["weight_hr"].shape[0] if "weight_hr" in tensors else hidden
        width = len(formula.gates) * hidden
        shapes: dict[str, tuple[int, ...]] = {"h": (batch, fed_back), "weight_hr": (fed_back, hidden)}
        shapes |= {"weight_ih": (width, inputs), "weight_hh": (width, fed_back)}
        shapes |= dict.fromkeys(BIASES, (width,)) | dict.fromkeys(formula.inputs, (rows,))
        shapes |= dict.fromkeys(formula.states, (batch, hidden))
        shapes |= {name: (*param.lead, hidden) for name, param in formula.params.items()}
        check_widths(formula, tensors, hidden, axis=-1)
        expect_shapes(formula.name, tensors, shapes)
        return Geometry(*settings)

    def unflatten(self, fields: Sequence[int]) -> Geometry:
        return Geometry(*map(bool, fields))

    def outputs(self, call: Call) -> dict[str, Spec]:
        tensors, dtype = call.tensors, call.x.dtype
        states = {name: Spec(tensors[name].shape, dtype) for name in self.states(call.program.formula)}
        return {"y": Spec((call.x.shape[0], tensors["c"].shape[1]), dtype), **states}

    def saved(self, call: Call) -> dict[Ref, Spec]:
        return passes.saved_specs(call)

    def is_named(self, class_names: str, module: nn.Module) -> bool:
        return bool({"LSTM", "LSTMCell"} & set(class_names.split()))

    def resemblance(self, module: nn.Module) -> str | None:
        recurrent = module._parameters.get("weight_hh_l0", module._parameters.get("weight_hh"))
        if recurrent is not None and recurrent.dim() == 2 and len(recurrent) == 4 * recurrent.shape[1]:
            return "it holds an LSTM's weights but does its own maths; use an nn.LSTM or nn.LSTMCell"
        return None

    def prepare(self, binding: Binding, module: Any) -> None:
        formula, names = (
            binding.formula,
            ["bias_ih"] * bool(module.bias) + ["weight_hr"] * bool(getattr(module, "proj_size", 0)),
        )
        binding.prepare(template_of(module).dtype, names)
        if isinstance(module, nn.LSTMCell) and any(
            noise.per == "sequence" for noise in formula.noise.values()
        ):
            warn(
                f"{formula.name} draws noise once per sequence, but an LSTMCell sees one step at a time and "
                "will draw it anew on each call. Use nn.LSTM to hold it for the whole sequence."
            )

    def resized(self, module: nn.Module, formula: Formula | None) -> list[str]:
        return [] if gates.of_layer(module) == gates.of_formula(formula) else gates.gated_names(module)

    def convert(self, module: nn.Module, formula: Formula | None) -> list[Exchange]:
        exchanged = gates.resize(module, gates.of_layer(module), gates.of_formula(formula))
        if isinstance(module, nn.LSTM) and formula is None:
            module._init_flat_weights()
        elif isinstance(module, nn.LSTM):
            torch_private.allow_rnn()
        return exchanged

    def adapt_stock_state(self, module: nn.Module, prefix: str, state: MutableMapping[str, Tensor]) -> None:
        for name in self.resized(module, None):
            if prefix + name in state:
                state[prefix + name] = gates.from_stock(module, name, state[prefix + name], prefix)


KINDS = (LSTMKind(),)
