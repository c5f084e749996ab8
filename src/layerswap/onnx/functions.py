"""A part of an exported graph as an ONNX function."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir


def cut_out(
    graph: onnx_ir.Graph, inputs: Mapping[str, onnx_ir.Value], outputs: Sequence[onnx_ir.Value]
) -> onnx.FunctionProto:
    """What lies between `inputs` and `outputs`, as yet without a name. Equal parts give equal bytes."""
    part = onnx_ir.convenience.extract(graph, list(inputs.values()), outputs)
    results = [onnx_ir.node("Identity", [value]) for value in part.outputs]  # which may be inputs, or repeat
    part.extend(results)
    part.outputs.clear()
    weights = set(part.initializers.values())  # a function has none, and takes them in the order of use
    for weight in dict.fromkeys(value for node in part.all_nodes() for value in node.inputs):
        if weight is not None and weight.const_value is not None and weight in weights:
            constant = onnx_ir.node("Constant", [], {"value": onnx_ir.tensor(weight.const_value.numpy())})
            weight.replace_all_uses_with(constant.outputs[0])
            part.insert_before(part[0], constant)

    names = (f"_t{number}" for number in itertools.count())
    for inner in part.subgraphs():
        inner.name = next(names)
        for value in inner.inputs:
            value.name = next(names)
    for node in part.all_nodes():
        node.name, node.doc_string = None, None
        node.metadata_props.clear()
        for value in node.outputs:
            value.name = next(names)
    for name, value in zip(inputs, part.inputs, strict=True):
        value.name = name
    returned = [f"output.{at}" for at in range(len(results))]
    for name, node in zip(returned, results, strict=True):
        node.outputs[0].name = name

    domains = sorted({node.domain for node in part.all_nodes()})
    opsets = [onnx.helper.make_opsetid(domain, graph.opset_imports[domain]) for domain in domains]
    nodes = [onnx_ir.serde.serialize_node(node) for node in part]
    return onnx.helper.make_function("", "", list(inputs), returned, nodes, opsets)
