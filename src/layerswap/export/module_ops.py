"""A user's module as one custom op. The module asks for it with `onnx_op`, and may have `onnx_attributes`.

The op's definition is the module's `onnx_definition`, or else its `forward`. Definitions are exported apart
from the model, since inside it they would read sizes from the model's inputs and not from their own.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

import onnx
import onnx_ir
import torch
from torch import Tensor, nn
from torch.export import Dim

from layerswap.errors import ExportError, warn
from layerswap.layers.checkpoints import is_marker
from layerswap.onnx.custom_op import DOMAIN, VERSION, bare_node
from layerswap.onnx.functions import cut_out
from layerswap.torch_private.tracing import size_hint
from layerswap.torch_private.trees import map_tensors, tree_leaves

_NAME = r"([A-Za-z_][\w.]*)::([A-Za-z_]\w*)"
_MARK = "layerswap_call"  # on a bare node: the number of its call
_defining: ContextVar[tuple[nn.Module, ...]] = ContextVar("defining", default=())
Exporter = Callable[..., torch.onnx.ONNXProgram]


def _defined(module: nn.Module, args: Any, kwargs: Any) -> Any:
    token = _defining.set((*_defining.get(), module))
    try:
        return getattr(module, "onnx_definition", module.forward)(*args, **kwargs)
    finally:
        _defining.reset(token)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), tree)


@dataclass
class _Op:
    domain: str
    name: str
    attributes: list[onnx.AttributeProto]

    def __str__(self) -> str:
        return f"{self.domain}::{self.name}"


def _op_of(module: nn.Module) -> _Op | None:
    """The op that `module` asks to be."""
    owner, name = type(module).__name__, getattr(module, "onnx_op", None)
    if hasattr(module, "onnx_definition") and not callable(module.onnx_definition):
        raise ExportError(f"{owner}.onnx_definition must be a method with the arguments of forward")
    if name is None:
        return None
    parts = re.fullmatch(_NAME, name, re.ASCII) if isinstance(name, str) else None
    if not parts or parts[1] == DOMAIN or parts[1].startswith("ai.onnx"):
        raise ExportError(f"{owner}.onnx_op is 'domain::Name' with a domain of your own, not {name!r}")
    keys = getattr(module, "onnx_attributes", ())
    attributes = []
    for key in [keys] if isinstance(keys, str) else keys:
        try:
            if isinstance(value := getattr(module, key), Tensor | dict):
                raise TypeError(f"it is a {type(value).__name__}")
            attributes.append(onnx.helper.make_attribute(key, value))
        except (AttributeError, TypeError, ValueError) as error:
            raise ExportError(
                f"{owner}.onnx_attributes names {key!r}, which must be a number, a string or a list of them "
                f"on the module: {error}"
            ) from error
    return _Op(parts[1], parts[2], attributes)


class _Definition(nn.Module):
    """One call of a module, as a function of its tensor arguments and then the module's own tensors."""

    def __init__(self, module: nn.Module, op: _Op, call: inspect.BoundArguments) -> None:
        super().__init__()
        self.module, self.op, self.call = module, op, (call.args, call.kwargs)
        self.inputs: dict[str, Tensor] = {}
        for name, value in call.arguments.items():
            if any(isinstance(leaf, torch.SymInt) for leaf in tree_leaves(value)):
                raise ExportError(f"{op} takes a dynamic size as {name!r}; pass the tensor that has the size")
            for at, tensor in enumerate(_tensors(value)):
                self.inputs[name if tensor is value else f"{name}.{at}"] = tensor
        self.arguments = len(self.inputs)
        buffers = [pair for pair in module.named_buffers("module") if not is_marker(pair[0])]
        self.own = dict((*module.named_parameters("module"), *buffers))
        self.inputs |= {name.replace("module", "self", 1): tensor for name, tensor in self.own.items()}
        self.outputs = 0

    def forward(self, tensors: Sequence[Tensor]) -> Any:
        # An op changes no input, though the module may work in place.
        return _defined(self.module, *_with_tensors(self.call, [tensor.clone() for tensor in tensors]))


class _Definitions(nn.ModuleList):
    """All side by side, since each run of the exporter costs a second or more."""

    def forward(self, inputs: list[list[Tensor]]) -> list[Tensor]:
        results = []
        for definition, tensors in zip(self, inputs, strict=True):
            assert isinstance(definition, _Definition)
            own = dict(zip(definition.own, tensors[definition.arguments :], strict=True))
            given = tensors[: definition.arguments]
            results += _tensors(torch.func.functional_call(definition, own, (given,)))
        return results


class ModuleOps:
    """Stands in for such modules during an export, and then defines their ops."""

    def __init__(self) -> None:
        self._calls: list[_Definition] = []
        self._overloads: dict[str, dict[bytes, str]] = {}  # for each op, the name of each distinct body
        self._seen: dict[str, str] = {}  # the overload for all that a kernel sees of a node

    @contextmanager
    def standing_in(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as undo:
            for module in model.modules():
                if (op := _op_of(module)) or hasattr(module, "onnx_definition"):
                    own = vars(module)
                    undo.callback(own.update, {"forward": own["forward"]} if "forward" in own else {})
                    undo.callback(own.pop, "forward")
                    own["forward"] = self._stand_in(module, op)
            yield

    def _stand_in(self, module: nn.Module, op: _Op | None) -> Callable[..., Any]:
        forward = module.forward

        @wraps(forward)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                raise ExportError("the exporter's retry with Dynamo cannot record custom ops")
            if module in _defining.get():
                return forward(*args, **kwargs)
            if op is None:
                return _defined(module, args, kwargs)
            definition = _Definition(module, op, inspect.signature(forward).bind(*args, **kwargs))
            inputs = list(definition.inputs.values())
            result = definition.forward(inputs[: definition.arguments])  # only for its shapes
            definition.outputs = len(like := _tensors(result))
            if not like:
                raise ExportError(f"{op} returns no tensor, and so cannot be an ONNX op")
            self._calls.append(definition)
            specs = [(tensor.shape, tensor.dtype, tensor.device) for tensor in like]
            return _with_tensors(result, bare_node(str(op), inputs, {_MARK: len(self._calls) - 1}, specs))

        return stand_in

    def attach(self, model: onnx_ir.Model, export: Exporter) -> None:
        nodes = [node for node in model.graph.all_nodes() if _MARK in node.attributes]
        if not nodes:
            return
        calls = [self._calls[node.attributes.pop(_MARK).as_int()] for node in nodes]
        together = _Definitions(calls).eval()
        exported = export(together, (_examples(calls),), {}, dynamic_shapes=(_axes(calls),)).model
        model.functions.update(exported.functions)  # of the swapped layers and modules inside these
        model.opset_imports.update(exported.opset_imports)
        inputs, outputs = iter(exported.graph.inputs), iter(exported.graph.outputs)
        for node, call in zip(nodes, calls, strict=True):
            named: Mapping[str, onnx_ir.Value] = {name: next(inputs) for name in call.inputs}
            function = cut_out(exported.graph, named, [next(outputs) for _ in range(call.outputs)])
            function.domain, function.name = call.op.domain, call.op.name
            function.attribute.extend(attribute.name for attribute in call.op.attributes)
            node.overload = function.overload = self._overload(call, function)
            for attribute in call.op.attributes:
                node.attributes[attribute.name] = onnx_ir.serde.deserialize_attribute(attribute)
            model.functions[node.op_identifier()] = onnx_ir.serde.deserialize_function(function)
            model.opset_imports[call.op.domain] = VERSION

    def _overload(self, call: _Definition, function: onnx.FunctionProto) -> str:
        """Nodes with different bodies keep the one name under which a kernel is registered."""
        known = self._overloads.setdefault(str(call.op), {})
        overload = known.setdefault(function.SerializeToString(), str(len(known) + 1) if known else "")
        shapes = [(t.dtype, t.shape) for t in call.inputs.values()]
        if self._seen.setdefault(repr((call.op, shapes)), overload) != overload:
            warn(
                f"two nodes of {call.op} have like inputs and attributes but different definitions, so a "
                "registered kernel cannot tell them apart. Name the setting in which the modules differ in "
                f"{type(call.module).__name__}.onnx_attributes."
            )
        return overload


def _examples(calls: Sequence[_Definition]) -> list[list[Tensor]]:
    def like(tensor: Tensor) -> Tensor:  # only the sizes are traced, so the memory is never touched
        shape = [size_hint(size) for size in tensor.shape]
        return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)

    return [[like(tensor) for tensor in call.inputs.values()] for call in calls]


def _axes(calls: Sequence[_Definition]) -> list[list[dict[int, Any]]]:
    return [
        [
            {axis: Dim.AUTO for axis, size in enumerate(tensor.shape) if isinstance(size, torch.SymInt)}
            for tensor in call.inputs.values()
        ]
        for call in calls
    ]
