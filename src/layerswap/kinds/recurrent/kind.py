"""The kinds `lstm`, `gru` and `rnn`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from layerswap.backends.eager import maths_of
from layerswap.backends.kind import Flops
from layerswap.engine import directions
from layerswap.engine.geometry import BATCH_SIZES, Geometry
from layerswap.engine.kind import EngineKind
from layerswap.engine.recurrence import Recurrence
from layerswap.errors import FormulaError, warn
from layerswap.formula import Formula
from layerswap.ir import Ref, Role, Trace
from layerswap.kinds.recurrent import eager, flops, gates, graphs, layers, wiring
from layerswap.kinds.recurrent.decorator import STOCK_GATES
from layerswap.kinds.recurrent.operands import (
    BIASES,
    RELU,
    SIDE_FORMS,
    TERMS,
    WEIGHTS,
    hidden_size,
    separate_gate_terms,
)
from layerswap.kinds.recurrent.samples import SAMPLES
from layerswap.kinds.samples import Samples
from layerswap.layers.extras import Exchange, check_widths, template_of
from layerswap.layers.kind import LayerKind
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaCall, FormulaProgram
from layerswap.programs.layout import Spec, expect_shapes
from layerswap.runtime import Binding
from layerswap.trace.kind import Operand
from layerswap.trace.view import Side, Signature, View

aten = torch.ops.aten


class RecurrentKind(EngineKind[FormulaProgram], LayerKind):
    """One layer in one direction. `x` is `[rows, I]`, step by step, and `y` is `[rows, H]`, unprojected.

    States are `[B, H]`, parameters `[*lead, H]`, and noise `[rows, H]` or `[B, H]`. For side inputs see
    `SIDE_FORMS`. On CUDA a call may hold both directions; see directions.py.
    """

    stock_states: ClassVar[tuple[str, ...]] = ("h",)
    family = "recurrent"
    arguments = ("gates", "h", "layer")
    sees = "the H units of one sample at one step, with no batch axis"
    otherwise = (
        "ls.unroll(step, xs, state) runs a batched cell as it is, with its own weights and matrix products"
    )
    reserved: ClassVar[tuple[str, ...]] = ("gates", *TERMS, *WEIGHTS, *BIASES, "h", "c", "output")
    optional = {"bias": "bias_ih"}
    on_host = (BATCH_SIZES,)
    switches: ClassVar[tuple[str, ...]] = ()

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
        like, single = state[len(self.stock_states) - 1], len(self.stock_states) == 1
        view.fill_absent(like)
        if "bias" not in values:
            values["bias"] = values["bias_ih"] + values["bias_hh"]
        values["bias"] = values["bias"].expand_as(values["from_input"])
        for name in BIASES:  # zeros, or a stand-in until `trace` sees that the formula reads them
            values.setdefault(name, values["bias"])
        if "gates" not in values:
            values["gates"] = values["from_input"] + values["from_hidden"] + values["bias"]
        values["output"] = lambda y: view.outputs.update(y=y)
        values.pop(RELU, None)
        result = view.call(values.pop("gates"), state[0] if single else state)
        if not single and (not isinstance(result, tuple | list) or len(result) != len(names)):
            raise FormulaError(
                f"{formula.where}: {formula.name} must return the new state ({', '.join(names)})"
            )
        view.outputs |= zip(names, [result] if single else result, strict=True)
        return view.checked(dict.fromkeys(view.outputs, like.shape), like.dtype)

    def trace(self, formula: Formula, signature: Signature, attempt: Callable[..., Trace]) -> Trace:
        fed = {
            name: Operand(name, axes="H" * (form != SIDE_FORMS[1]), learns=learns)
            for name, form, learns in signature.sides
        }
        operands, read = [fed.get(one.name, one) for one in self.operands(formula)], set[str]()
        result = attempt(operands, read)
        if read.intersection((*TERMS, *BIASES)):  # a sum is then no input of its own
            operands = [one for one in operands if one.name != "gates"]
            if read.intersection(BIASES) and "bias" not in signature.absent:
                operands = [one for one in operands if one.name != "bias"]
                operands += [Operand(name, (len(formula.gates),), "H") for name in BIASES]
            result = attempt(operands, read)
        if signature.projected and Ref("h") in result.inputs:
            raise FormulaError(
                f"{formula.where}: {formula.name} reads the old h, which proj_size has made another size"
            )
        return result

    def with_sums(self, operands: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        gates = operands["from_input"] + operands["from_hidden"] + operands.get("bias", 0)
        return {**operands, "gates": gates}

    def states(self, formula: Formula) -> tuple[str, ...]:
        return (*self.stock_states, *formula.states)

    def learns(self, formula: Formula, trace: Trace) -> frozenset[str]:
        names = super().learns(formula, trace)
        biases = BIASES if "bias" in names or not separate_gate_terms(trace) else ()
        names |= {"x", *WEIGHTS, *biases, *self.states(formula)}
        return names | {directions.twin(name) for name in names}

    def without_gradient(self, formula: Formula, alive: Collection[Ref]) -> list[str]:
        dead = (
            gate
            for at, gate in enumerate(formula.gates)
            if not any(Ref(n, at) in alive for n in ("gates", *TERMS))
        )
        return [f"the gate {gate!r}" for gate in dead]

    def geometry(self, binding: Binding, tensors: Tensors, *settings: Any) -> Geometry:
        self.check_shapes(binding.formula, tensors, None)
        return Geometry(*settings)

    def check_shapes(self, formula: Formula, tensors: Tensors, geometry: Any) -> None:
        rows, inputs = tensors["x"].shape
        batch, hidden = tensors[self.stock_states[-1]].shape
        fed_back = tensors["weight_hr"].shape[0] if "weight_hr" in tensors else hidden
        width = len(formula.gates) * hidden
        shapes: dict[str, tuple[int, ...]] = {"h": (batch, fed_back), "weight_hr": (fed_back, hidden)}
        shapes |= {"weight_ih": (width, inputs), "weight_hh": (width, fed_back)}
        shapes |= dict.fromkeys(BIASES, (width,))
        forms = {1: (rows,), 2: (rows, hidden), 3: (1, batch, hidden)}
        shapes |= {name: forms[tensors[name].dim()] for name in formula.inputs if name in tensors}
        shapes |= dict.fromkeys(formula.states, (batch, hidden))
        shapes |= {name: (*param.lead, hidden) for name, param in formula.params.items()}
        shapes |= {directions.twin(name): shapes[name] for name in shapes if directions.twin(name) in tensors}
        check_widths(formula, tensors, hidden, axis=-1)
        expect_shapes(formula.name, tensors, shapes)

    def sides(self, formula: Formula, tensors: Tensors, learning: Collection[str]) -> tuple[Side, ...]:
        fed = [(name, tensors[name].dim()) for name in formula.inputs if name in tensors]
        return tuple(
            [(name, SIDE_FORMS[rank], name in learning) for name, rank in fed if rank > 1 or name in learning]
        )

    def unflatten(self, fields: Sequence[int]) -> Geometry:
        return Geometry(*map(bool, fields))

    def counts_as(self, call: FormulaCall) -> int:
        return 1 + directions.is_paired(call)

    def fuses(self, call: FormulaCall) -> bool:
        # A graph that was traced on CUDA may be run elsewhere.
        return call.x.is_cuda or not directions.is_paired(call)

    def outputs(self, call: FormulaCall) -> dict[str, Spec]:
        tensors, count = call.tensors, self.counts_as(call)
        shapes: dict[str, Sequence[int]] = {"y": (call.x.shape[0], hidden_size(tensors))}
        shapes |= {name: tensors[name].shape for name in self.states(call.program.formula)}
        return {name: Spec((rows, count * width), call.x.dtype) for name, (rows, width) in shapes.items()}

    def saved(self, call: FormulaCall) -> dict[Ref, Spec]:
        return directions.joined_saved([super().saved(call)] * self.counts_as(call))

    def recurrence(self, call: FormulaCall) -> Recurrence:
        return wiring.wired(directions.calls_of(call)[0])

    def eager(self, call: FormulaCall, tensors: Tensors) -> Tensors:
        return eager.run(call, tensors, maths_of(call))

    def flops(self) -> Flops:
        return flops

    def probes(self) -> Samples:
        return SAMPLES[self.name]

    def onnx_op(self) -> Any:
        from layerswap.kinds.recurrent.onnx import Op

        return Op

    def is_named(self, class_names: str, module: nn.Module) -> bool:
        return any(stock.__name__ in class_names.split() for stock in self.layers)

    def resemblance(self, module: nn.Module) -> str | None:
        recurrent = module._parameters.get("weight_hh_l0", module._parameters.get("weight_hh"))
        count, (layer, cell) = len(STOCK_GATES[self.name]), (stock.__name__ for stock in self.layers)
        if recurrent is None or recurrent.dim() != 2 or len(recurrent) != count * recurrent.shape[1]:
            return None
        return (
            f"it holds {'a' if layer == 'GRU' else 'an'} {layer}'s weights but does its own maths; "
            f"use an nn.{layer} or nn.{cell}, or run its steps with ls.unroll"
        )

    def prepare(self, binding: Binding, module: Any) -> None:
        formula, names = (
            binding.formula,
            ["bias_ih"] * bool(module.bias) + ["weight_hr"] * bool(getattr(module, "proj_size", 0)),
        )
        binding.prepare(template_of(module).dtype, names)
        if isinstance(module, nn.RNNCellBase) and any(
            noise.per == "sequence" for noise in formula.noise.values()
        ):
            warn(
                f"{formula.name} draws noise once per sequence, but a cell sees one step at a time and will "
                f"draw it anew on each call. Use nn.{self.name.upper()} to hold it for the whole sequence."
            )

    def resized(self, module: nn.Module, formula: Formula | None) -> list[str]:
        return (
            []
            if gates.of_layer(self.name, module) == gates.of_formula(self.name, formula)
            else gates.gated_names(module)
        )

    def convert(self, module: nn.Module, formula: Formula | None) -> list[Exchange]:
        exchanged = gates.resize(
            module, gates.of_layer(self.name, module), gates.of_formula(self.name, formula)
        )
        if isinstance(module, nn.RNNBase) and formula is None:
            module._init_flat_weights()
        return exchanged

    def adapt_stock_state(self, module: nn.Module, prefix: str, state: MutableMapping[str, Tensor]) -> None:
        for name in self.resized(module, None):
            if prefix + name in state:
                state[prefix + name] = gates.from_stock(self.name, module, name, state[prefix + name], prefix)


class LSTMKind(RecurrentKind):
    name = "lstm"
    stock_states = ("h", "c")
    arguments = ("gates", "state", "layer")
    layers = {nn.LSTM: layers.LSTM, nn.LSTMCell: layers.LSTMCell}
    spellings = ("lstm",)
    switches = ("restart_states",)
    function_names = ("lstm", "lstm_cell")
    graph_ops = dict.fromkeys((aten.lstm.input, aten.lstm.data, aten.lstm_cell.default), graphs)


class GRUKind(RecurrentKind):
    name = "gru"
    layers = {nn.GRU: layers.GRU, nn.GRUCell: layers.GRUCell}
    spellings = ("gru",)
    function_names = ("gru", "gru_cell")
    graph_ops = dict.fromkeys((aten.gru.input, aten.gru.data, aten.gru_cell.default), graphs)


class RNNKind(RecurrentKind):
    name = "rnn"
    reserved = (*RecurrentKind.reserved, "nonlinearity")
    layers = {nn.RNN: layers.RNN, nn.RNNCell: layers.RNNCell}
    spellings = ("rnn",)
    function_names = ("rnn_tanh", "rnn_relu", "rnn_tanh_cell", "rnn_relu_cell")
    graph_ops = dict.fromkeys(
        (
            *(aten.rnn_tanh.input, aten.rnn_tanh.data, aten.rnn_tanh_cell.default),
            *(aten.rnn_relu.input, aten.rnn_relu.data, aten.rnn_relu_cell.default),
        ),
        graphs,
    )

    def operands(self, formula: Formula) -> list[Operand]:
        return [*super().operands(formula), Operand(RELU, learns=False)]

    def apply(self, view: View) -> Tensors:
        relu = view.values[RELU] != 0  # one trace serves both; each layer's kernel keeps its own branch
        view.values["nonlinearity"] = lambda x: torch.where(relu, torch.relu(x), torch.tanh(x))
        return super().apply(view)
