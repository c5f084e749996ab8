"""A step's sweeps as C++. No width or offset reaches the text, so one library serves every size of a cell."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path

from layerswap.backends.cpp import emit
from layerswap.engine.recurrence import Recurrence
from layerswap.engine.stages import Sweep
from layerswap.engine.step import Buffer, Per, Slice, Use
from layerswap.ir import Node, walk
from layerswap.schedule import instructions

TEMPLATES = Path(__file__).with_name("templates")
_LARGE = 1500  # instructions: a second copy of such a loop, for whole vectors, would take long to compile


def loads_of(sweep: Sweep) -> dict[Node, Slice]:
    """What the sweep's first places hold. A size is passed as a number that is named after it."""
    nodes = walk([store.node for store in sweep.stores], stop=sweep.loads)
    sizes = {n: Slice(Buffer(Use.SCRATCH, str(n.attr), 1, Per.NUMBER), 0, 1) for n in nodes if n.op == "size"}
    return {**sweep.loads, **sizes}


def _type(place: Slice) -> str:
    return "double" if place.buffer.per is Per.NUMBER else "element" if place.buffer.narrow else "real"


def _body(sweep: Sweep, exact: Container[Node]) -> str:
    loads, names = loads_of(sweep), dict[Node, str]()
    pointers = {node: f"in{at}" for at, node in enumerate(loads)}
    places = [(f"const {_type(place)}", pointers[node]) for node, place in loads.items()]
    places += [(_type(store.place), f"out{at}") for at, store in enumerate(sweep.stores)]
    row = [f"{kind}* const {name} = places[{at}].at<{kind}>(row);" for at, (kind, name) in enumerate(places)]
    loop, end = list[str](), list[str]()
    for node in walk([store.node for store in sweep.stores], stop=loads):
        if node not in loads:
            text = emit.expression(node, names, exact)
        else:
            text = f"load({pointers[node]} + n, count)" if node.axes else f"scalar({pointers[node]})"
        names[node] = f"v{len(names)}"
        (loop if node.axes else row).append(
            f"const {'mask' if node.boolean else 'vec'} {names[node]} = {text};"
        )
    for at, (place, node, reduction) in enumerate(sweep.stores):
        if reduction:
            row.append(f"vec partial{at} = identity({reduction});")
            loop.append(f"take({reduction}, partial{at}, {names[node]}, count);")
            end.append(f"store(out{at}, across_lanes({reduction}, partial{at}), 1);")
        else:
            earlier = f" + load(out{at} + n, count)" * place.buffer.is_sum
            loop.append(f"store(out{at} + n, {names[node]}{earlier}, count);")
    large = instructions([store.node for store in sweep.stores], loads) > _LARGE
    lines = [
        "const auto [places, top, bottom, left, right] = work;",
        "for (i64 row = top; row < bottom; row++) {",
        *(f"  {line}" for line in row),
        f"  along<{emit.literal(large)}>(left, right, [&](i64 n, int count) INLINED {{",
        *(f"    {line}" for line in loop),
        "  });",
        *(f"  {line}" for line in end),
        "}",
    ]
    return "".join(f"  {line}\n" for line in lines)


def sweeps(recurrence: Recurrence) -> tuple[str, dict[Sweep, str]]:
    """The source of both passes, and the name of each sweep's function.

    Sweeps with the same code share one.
    """
    functions, names, parts = dict[str, str](), dict[Sweep, str](), list[str]()
    for title in ("forward", "backward"):
        for stage in recurrence.scheduled(title == "backward", on_gpu=False).stages:
            if isinstance(stage, Sweep):
                if (body := _body(stage, recurrence.exact)) not in functions:
                    functions[body] = f"{title}{len(functions)}"
                    parts.append(f"\nENTRY void {functions[body]}(const Work& work) {{\n{body}}}\n")
                names[stage] = functions[body]
    return emit.assemble(TEMPLATES / "work.h", recurrence.step.narrow, []) + "".join(parts), names
