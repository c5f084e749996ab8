"""A tiled step as an ONNX `Scan`. Each value in its loop is `[B, ...]`, with a dimension for every axis."""

from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto

from layerswap.engine.step import Per, is_carry
from layerswap.engine.tiled.recurrence import TiledRecurrence
from layerswap.engine.tiled.step import Read
from layerswap.ir import REDUCTIONS, Node, walk
from layerswap.onnx.body import REDUCE_OPS, Body, Emitter


def scan(
    body: Body, recurrence: TiledRecurrence, named: Callable[[str], str], reverse: bool
) -> dict[str, str]:
    """Each output as `[T, B, ...]` and each last state as `[B, ...]`. `named` gives the inputs of `body`."""
    step, loop = recurrence.step, Body(body.dtype, body)
    writes, sizes = step.writes(backward=False), step.graph.sizes
    axes = [*dict.fromkeys([*step.matrix, *recurrence.tile])]
    old = {state: loop.name() for state in recurrence.states}
    scanned, types = dict[str, str](), dict.fromkeys(old.values(), int(body.type))

    def shape(layout: tuple[str, ...]) -> list[int]:
        return [sizes[axis] if axis in layout else 1 for axis in axes]

    def turned(value: str, lead: int, given: list[str], wanted: list[str]) -> str:
        order = [*range(lead), *(lead + given.index(axis) for axis in wanted)]
        return value if given == wanted else body("Transpose", value, perm=order)

    def aligned(read: Read) -> str:
        lead = {Per.ROW: 2, Per.CALL: 0}.get(read.buffer.per, 1)
        value = body(
            "Reshape", named(read.buffer.name), [*[0] * lead, *([sizes[axis] for axis in read.layout] or [1])]
        )
        value = turned(value, lead, [*read.layout], [axis for axis in axes if axis in read.layout])
        return body("Reshape", value, [*([0] * lead or [1]), *shape(read.layout)])

    def sliced(sequence: str, kind: int = body.type) -> str:
        types[name := scanned.setdefault(sequence, loop.name())] = kind
        return name

    def leaf(node: Node) -> str:
        if node.op in REDUCTIONS:
            return loop(
                REDUCE_OPS[node.op], emit(node.args[0]), sorted(1 + axes.index(axis) for axis in node.attr)
            )
        if is_carry(node.attr.buffer):
            return old[node.attr]
        return sliced(aligned(node.attr)) if node.attr.buffer.per is Per.ROW else aligned(node.attr)

    emit: Emitter = Emitter(loop, leaf)
    order, new = sorted(writes, key=lambda read: read not in old), list[str]()
    live = recurrence.live and sliced(
        body("Cast", body("Reshape", named(recurrence.live), [0, 0, *shape(())]), to=TensorProto.BOOL),
        TensorProto.BOOL,
    )
    for read in order:
        node = writes[read]
        value = emit(node)
        has_batch = any(part.op == "input" and part.attr.buffer.per is not Per.CALL for part in walk([node]))
        if not has_batch or node.axes != {*read.layout}:
            value = loop(
                "Expand",
                value,
                body("Concat", body("Shape", "x", start=1, end=2), shape(read.layout), axis=0),
            )
        new.append(loop("Where", live, value, old.get(read, 0.0)) if live else value)
    if not scanned:  # a Scan takes its length from an input
        sliced("x")
    found = body.several(
        "Scan",
        len(order),
        *map(aligned, old),
        *scanned,
        body=loop.graph(types, new),
        num_scan_inputs=len(scanned),
        scan_input_directions=[int(reverse)] * len(scanned),
        scan_output_directions=[int(reverse)] * (len(order) - len(old)),
    )
    return {
        read.buffer.name: turned(
            value, 2 - (read in old), axes, [*read.layout, *(a for a in axes if a not in read.layout)]
        )
        for read, value in zip(order, found, strict=True)
    }
