"""Run torch's exporter with a bare node for each custom op, then attach the ops' definitions.

They come last because the exporter would inline them.
"""

from __future__ import annotations

import io
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import nn

from layerswap import layers, runtime
from layerswap.backends import eager
from layerswap.builtin import stock_gru, stock_lstm, stock_rnn
from layerswap.errors import ExportError, warn
from layerswap.export.failures import explained
from layerswap.export.module_ops import ModuleOps
from layerswap.formula import Formula
from layerswap.onnx.body import OPSET
from layerswap.onnx.custom_op import DOMAIN, VERSION, bare_node
from layerswap.onnx.kind import op_of
from layerswap.onnx.packing import Packing
from layerswap.programs.call import Call, Tensors
from layerswap.torch_private.exporting import closing_transforms

_UNSWAPPED = "_unswapped"
_STAND_INS: dict[type, Formula] = {
    stock: replace(formula, name=f"{_UNSWAPPED}_{formula.kind}")
    for stock, formula in ((nn.LSTM, stock_lstm), (nn.GRU, stock_gru), (nn.RNN, stock_rnn))
}


class _Recorder:
    """Stands in for every layer call during the export."""

    def __init__(self, for_cpu: bool) -> None:
        self.for_cpu = for_cpu
        self.packing = Packing()
        self.functions: dict[str, onnx.FunctionProto] = {}
        self.attributes: list[dict[str, Any]] = []  # for each node; the exporter cannot carry tensors
        self.untraced: dict[str, None] = {}  # why formulas have no custom op
        self._names: dict[bytes, str] = {}

    def __call__(self, runner: runtime.Runner, call: Call) -> Tensors:
        if call.program.trace is None:
            self.untraced[str(call.program.reason)] = None
            return eager.run(call)
        op = op_of(call.program)
        return op.export(runner.kind.pure(call), self._node, self.packing)  # type: ignore[no-any-return]

    def _node(self, call: Call, shapes: Mapping[str, Any]) -> Tensors:
        x, op = call.x, op_of(call.program)(call)
        op.for_cpu = self.for_cpu
        name = self._named(op.function(op.outputs()), call.program.name)
        self.attributes.append(op.attributes)
        inputs, number = [call.tensors[name] for name in op.inputs], len(self.attributes) - 1
        outputs = [(shape, x.dtype, x.device) for shape in shapes.values()]
        results = bare_node(f"{DOMAIN}::{name}", inputs, {"number": number}, outputs)
        return dict(zip(shapes, results, strict=True))

    def _named(self, function: onnx.FunctionProto, formula: str) -> str:
        text = function.SerializeToString()
        if text not in self._names:
            stem = "_".join(re.findall(r"\w+", formula, flags=re.ASCII)) or "formula"
            names = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(self.functions) + 2))
            function.name = self._names[text] = next(name for name in names if name not in self.functions)
            self.functions[function.name] = function
        return self._names[text]

    def attach(self, model: onnx_ir.Model) -> None:
        for node in [node for node in model.graph.all_nodes() if node.domain == DOMAIN]:
            for key, value in self.attributes[node.attributes.pop("number").as_int()].items():
                node.attributes[key] = onnx_ir.serde.deserialize_attribute(
                    onnx.helper.make_attribute(key, value)
                )
            if node.op_identifier() not in model.functions:
                function = onnx_ir.serde.deserialize_function(self.functions[node.op_type])
                model.functions[function.identifier()] = function
            model.opset_imports[DOMAIN] = VERSION
        InlinePass(lambda function: function.name.startswith(_UNSWAPPED))(model)


def custom_ops(model: onnx_ir.Model) -> dict[str, int]:
    """The number of nodes of each. One that is not a formula's is named with its domain."""
    nodes = (node for node in model.graph.all_nodes() if node.op_identifier() in model.functions)
    return dict(Counter(f"{node.domain}::{node.op_type}".removeprefix(f"{DOMAIN}::") for node in nodes))


def capture(
    model: nn.Module, args: Any, kwargs: Any, translations: Any, for_cpu: bool, **options: Any
) -> torch.onnx.ONNXProgram:
    """`torch.onnx.export` with `options`, and with custom ops for swapped layers and modules that ask."""
    recorder = _Recorder(for_cpu)
    program = _export(recorder, ModuleOps(), translations, model, args, kwargs, **options)
    for reason in recorder.untraced:
        message = f"{reason}. It is exported as the operations that it runs, without a custom op."
        warn(message)
    return program


def _export(
    recorder: _Recorder,
    modules: ModuleOps,
    translations: Any,
    model: nn.Module,
    args: Any,
    kwargs: Any,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    options |= {"opset_version": OPSET, "custom_translation_table": translations}
    args = args if kwargs else (*args, {})  # or the exporter would take a last dict for the keywords
    with _stock_recurrences_taken_over(model), modules.standing_in(model):
        try:
            with _recording(model, recorder), _quiet():
                program = torch.onnx.export(model, args, kwargs=kwargs, dynamo=True, verbose=False, **options)
        except Exception as error:
            raise ExportError(explained(error, recorder.untraced)) from error
    assert program is not None
    recorder.attach(program.model)
    modules.attach(program.model, partial(_export, recorder, modules, translations))
    return program


@contextmanager
def _stock_recurrences_taken_over(model: nn.Module) -> Iterator[None]:
    """torch's exporter fixes the length of a stock LSTM or GRU, and takes no packed input. Ours stands in."""
    with ExitStack() as undo:
        for module in model.modules():
            if type(module) in _STAND_INS:
                settings = layers.Settings(runtime.Binding(_STAND_INS[type(module)], backend="eager"))
                layers.check(module, settings)  # traces the formula, before the exporter starts tracing
                layers.convert(module, settings)
                undo.callback(layers.revert, module)
        yield


@contextmanager
def _recording(model: nn.Module, recorder: _Recorder) -> Iterator[None]:
    inside = ExitStack()

    # Hooks confine the mode to the forward, away from the exporter's own work and its retry with Dynamo.
    def enter(*_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            inside.enter_context(recorder.packing)

    def leave(*_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            inside.close()

    with (
        closing_transforms(),
        runtime.intercepted(recorder),
        model.register_forward_pre_hook(enter, prepend=True),
        model.register_forward_hook(leave, always_call=True),
        inside,
    ):
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's notes on its own workings; the check decides whether the file is right."""
    names = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")
    loggers = {log: log.level for log in map(logging.getLogger, names)}
    try:
        for log in loggers:
            log.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):  # a failed trace prints its graph
            for category in (FutureWarning, DeprecationWarning):
                warnings.simplefilter("ignore", category)
            warnings.filterwarnings("ignore", "# The axis name|The tensor attributes? .*_flat_weights")
            yield
    finally:
        for log, level in loggers.items():
            log.setLevel(level)
