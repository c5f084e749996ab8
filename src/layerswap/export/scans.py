"""Scans whose bodies read nothing from outside but weights. OpenVINO loads no others."""

from __future__ import annotations

import onnx_ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript import optimizer

from layerswap.export.noise import RANDOM_OPS


def close_scans(model: onnx_ir.Model) -> None:
    """Work on weights alone is done now. Any other value from outside becomes a state that never changes."""
    scans = [node for node in model.graph.all_nodes() if (node.domain, node.op_type) == ("", "Scan")]
    waiting, behind = [value for scan in scans for value in _from_outside(scan)], set[onnx_ir.Node]()
    if not waiting:
        return
    while waiting:
        if (node := waiting.pop().producer()) and node not in behind and node.op_type not in RANDOM_OPS:
            behind.add(node)
            waiting += filter(None, node.inputs)
    optimizer.fold_constants(model, should_fold=lambda node: node in behind or None)
    for scan in reversed(scans):  # an inner one first, as its new inputs may come from outside the outer one
        if values := _from_outside(scan):
            _carry(scan, values)
    RemoveUnusedNodesPass()(model)


def _from_outside(scan: onnx_ir.Node) -> list[onnx_ir.Value]:
    body = scan.attributes["body"].as_graph()
    inside = {body, *body.subgraphs()}
    read = dict.fromkeys(value for node in body.all_nodes() for value in node.inputs if value is not None)
    return [value for value in read if value.graph not in inside and not value.is_initializer()]


def _carry(scan: onnx_ir.Node, values: list[onnx_ir.Value]) -> None:
    body, graph = scan.attributes["body"].as_graph(), scan.graph
    assert graph is not None
    inside, stem = set(body.all_nodes()), scan.outputs[0].name
    for at, value in enumerate(values):
        state = onnx_ir.Value(name=f"{stem}.state{at}", type=value.type)
        for user, place in [use for use in value.uses() if use.node in inside]:
            user.replace_input_with(place, state)
        kept = onnx_ir.Value(name=f"{stem}.kept{at}", type=value.type)
        body.append(onnx_ir.node("Identity", [state], outputs=[kept]))
        body.inputs.insert(at, state)
        body.outputs.insert(at, kept)
    unread = [onnx_ir.Value(name=f"{stem}.final{at}") for at in range(len(values))]
    results = [onnx_ir.Value(name=old.name, type=old.type, shape=old.shape) for old in scan.outputs]
    wider = onnx_ir.node("Scan", [*values, *scan.inputs], dict(scan.attributes), outputs=[*unread, *results])
    onnx_ir.convenience.replace_nodes_and_values(graph, scan, [scan], [wider], scan.outputs, results)
