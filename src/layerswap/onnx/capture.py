"""Run torch's exporter with a bare node for each swapped layer, then attach the ops' definitions.

They come last because the exporter would inline them.
"""

from __future__ import annotations

import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor, nn

from layerswap import layers, runtime, torch_private
from layerswap.backends import eager
from layerswap.builtin import stock_lstm
from layerswap.errors import ExportError, LayerSwapError, LayerSwapWarning
from layerswap.onnx.body import OPSET
from layerswap.onnx.custom_op import DOMAIN, VERSION
from layerswap.onnx.packing import Packing
from layerswap.runtime.call import Call, Tensors

_DEBUGGING = r"\n(?:\n|Exception raised from)"  # where torch's messages turn to torch's own workings
_UNSWAPPED = replace(stock_lstm, name="_unswapped_lstm")


class _Recorder:
    """Stands in for every layer call during the export."""

    def __init__(self) -> None:
        self.packing = Packing()
        self.functions: dict[str, onnx.FunctionProto] = {}
        self.attributes: list[dict[str, Any]] = []  # for each node; the exporter cannot carry tensors
        self.untraced: dict[str, None] = {}  # why formulas have no custom op
        self._names: dict[bytes, str] = {}

    def __call__(self, binding: runtime.Binding, call: Call) -> Tensors:
        if call.program.trace is None:
            self.untraced[str(call.program.reason)] = None
            return eager.run(call)
        op = binding.kind.part("onnx").Op
        return op.export(binding.kind.pure(call), self._node, self.packing)  # type: ignore[no-any-return]

    def _node(self, call: Call, shapes: Mapping[str, Any]) -> Tensors:
        x, op = call.x, call.program.kind.part("onnx").Op(call)
        name = self._named(op.function(op.outputs()), call.program.formula.name)
        self.attributes.append(op.attributes)
        results = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{name}",
            [call.tensors[name] for name in op.inputs],
            {"number": len(self.attributes) - 1},
            dtypes=[x.dtype] * len(shapes),
            shapes=list(shapes.values()),
            version=VERSION,
        )
        return {name: _on(result, x.device) for name, result in zip(shapes, results, strict=True)}

    def _named(self, function: onnx.FunctionProto, formula: str) -> str:
        text = function.SerializeToString()
        if text not in self._names:
            stem = "_".join(re.findall(r"\w+", formula, flags=re.ASCII)) or "formula"
            names = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(self.functions) + 2))
            function.name = self._names[text] = next(name for name in names if name not in self.functions)
            self.functions[function.name] = function
        return self._names[text]

    def attach(self, model: onnx_ir.Model) -> None:
        for node in custom_nodes(model):
            for key, value in self.attributes[node.attributes.pop("number").as_int()].items():
                node.attributes[key] = onnx_ir.serde.deserialize_attribute(
                    onnx.helper.make_attribute(key, value)
                )
            if node.op_identifier() not in model.functions:
                function = onnx_ir.serde.deserialize_function(self.functions[node.op_type])
                model.functions[function.identifier()] = function
            model.opset_imports[DOMAIN] = VERSION
        InlinePass(lambda function: function.name.startswith(_UNSWAPPED.name))(model)


def _on(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device)  # a symbolic op's results are on the CPU


def custom_nodes(model: onnx_ir.Model) -> list[onnx_ir.Node]:
    return [node for node in model.graph.all_nodes() if node.domain == DOMAIN]


def capture(model: nn.Module, args: Any, kwargs: Any, **options: Any) -> torch.onnx.ONNXProgram:
    """`torch.onnx.export` with `options`, and with custom ops for the swapped layers."""
    recorder = _Recorder()
    try:
        with _stock_lstms_taken_over(model), _recording(model, recorder), _quiet():
            program = torch.onnx.export(
                model, args, kwargs=kwargs, dynamo=True, opset_version=OPSET, verbose=False, **options
            )
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        named = "" if isinstance(cause, LayerSwapError) else f"{type(cause).__name__}: "
        said = named + re.split(_DEBUGGING, str(cause).strip())[0]
        hints = "".join(f"\nA likely cause: {reason}" for reason in recorder.untraced)
        if "data-dependent" in said:
            hints += "\nforward must not read a tensor's values, as .tolist() or `if tensor:` do"
        raise ExportError(f"torch cannot export this model: {said}{hints}") from error
    assert program is not None
    recorder.attach(program.model)
    for reason in recorder.untraced:
        message = f"{reason}. It is exported as the operations that it runs, without a custom op."
        warnings.warn(message, LayerSwapWarning, stacklevel=3)
    return program


@contextmanager
def _stock_lstms_taken_over(model: nn.Module) -> Iterator[None]:
    """torch's exporter fixes the length of a stock LSTM, and takes no packed input. Ours stands in."""
    with ExitStack() as undo:
        for module in model.modules():
            if type(module) is nn.LSTM:
                settings = layers.Settings(runtime.Binding(_UNSWAPPED, backend="eager"))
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
        torch_private.closing_transforms(),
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
