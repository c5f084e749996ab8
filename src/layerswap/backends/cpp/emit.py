"""The IR as C++. Only numbers and the names in this file reach the text; no name from a user does."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import torch

from layerswap.backends.cpp.structs import Struct
from layerswap.ir import POINTWISE, Node, walk
from layerswap.ir.listing import Dialect
from layerswap.schedule import Pass, Sweep, instructions

_TEMPLATES = Path(__file__).with_name("templates")
_TYPES = {torch.float32: "float", torch.float64: "double", torch.float16: "Half", torch.bfloat16: "BFloat16"}
_INLINED = 3000  # instructions in all copies of a function: more would take long to compile, and gain little
_OPS = {op: f"v_{op}({{all}})" for op in POINTWISE} | {
    "neg": "-{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "~{0}",
    "where": "select({all})",
}


def literal(value: float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if math.isfinite(value):
        return repr(value)
    return "not_a_number" if math.isnan(value) else "infinity" if value > 0 else "-infinity"


DIALECT = Dialect(_OPS, literal, comment="// {}", head="{}({}) {{", assignment="{} = {};", tail="\n}")


def array(kind: str, name: str, values: Iterable[object]) -> str:
    """A constant array, which has one spare entry if it would be empty."""
    entries = [str(value).lower() for value in values] or ["{}"]
    return f"constexpr {kind} {name}[] = {{{', '.join(entries)}}};"


def integers(**values: int) -> str:
    return f"constexpr int {', '.join(f'{name} = {value}' for name, value in values.items())};"


def expression(node: Node, names: Mapping[Node, str], exact: Container[Node]) -> str:
    """A constant, or a pointwise operation on the values that `names` names."""
    if node.op == "const":
        return f"(mask{{}} - {int(node.attr)})" if node.boolean else f"splat({literal(node.attr)})"
    args = [names[arg] for arg in node.args]
    text = _OPS[node.op].format(*args, all=", ".join(args))
    return f"exact({text})" if node in exact and not node.boolean else text


def _function(
    name: str,
    given: Mapping[str, Sequence[Node]],
    found: Mapping[str, Sequence[Node]],
    exact: Collection[Node],
    copies: int,
) -> list[str]:
    """A function from the arrays `given` to the arrays `found`. Truth values cross as their bits."""
    known = {node: f"{array}[{at}]" for array, nodes in given.items() for at, node in enumerate(nodes)}
    names: dict[Node, str] = {}
    lines: list[str] = []
    for node in walk((node for nodes in found.values() for node in nodes), stop=known):
        if node.op == "const":
            names[node] = expression(node, names, exact)
            continue
        if node in known:
            text = f"(mask){known[node]}" if node.boolean else known[node]
        else:
            text = expression(node, names, exact)
        names[node] = f"v{len(lines)}"
        lines.append(f"  const {'mask' if node.boolean else 'vec'} {names[node]} = {text};")
    for array, nodes in found.items():
        lines += [
            f"  {array}[{at}] = {'(vec)' * node.boolean}{names[node]};" for at, node in enumerate(nodes)
        ]
    parameters = [*(f"const vec* {array}" for array in given), *(f"vec* {array}" for array in found)]
    size = instructions((node for nodes in found.values() for node in nodes), known)
    inlining = "INLINE" if size * copies <= _INLINED else "NOINLINE"
    return [f"static {inlining} void {name}({', '.join(parameters)}) {{", *lines, "}"]


def _struct(head: str, members: Iterable[str]) -> str:
    lines = [f"  {'static ' * line.startswith('constexpr')}{line}" for line in members]
    return "\n".join([f"{head} {{", *lines, "};"])


def _centres(sweep: Sweep) -> list[str]:
    squares = {
        node: (at, scale) for at, one in enumerate(sweep.centres) for node, scale in one.squares.items()
    }
    about = [squares.get(node, (-1, 0.0)) for node in sweep.reductions]
    return [
        integers(centres=len(sweep.centres)),
        array("int", "deviations", (sweep.reductions.index(one.deviations) for one in sweep.centres)),
        array("int", "about", (at for at, _ in about)),
        array("double", "scale", (literal(scale) for _, scale in about)),
    ]


def emit_pass(
    name: str,
    plan: Pass,
    elements: Sequence[Node],
    extra: Sequence[str] = (),
    copies: tuple[int, int] = (1, 8),
) -> str:
    """The struct that `sweep.h` describes. `elements` are what a sweep may read at one element.

    `copies` are how often the template calls the outer functions, and `element`, once its loops are unrolled.
    """
    counts = {"given": plan.given, "slots": len(plan.slots), "sweeps": len(plan.sweeps)}
    members = [integers(**counts, stores=len(plan.stores), results=len(plan.results)), *extra]
    members += ["template <int> struct Sweep;"]
    members += _function(
        "finish", {"slot": plan.slots}, {"result": [*plan.results.values()]}, plan.exact, copies[0]
    )
    parts, first = [_struct(f"struct {name}", members)], plan.given
    for index, sweep in enumerate(plan.sweeps):
        first += len(sweep.centres)
        read = set(walk([*sweep.terms, *sweep.stores], stop={*sweep.uniforms, *elements}))
        counts = {
            "uniforms": len(sweep.uniforms),
            "reductions": len(sweep.reductions),
            "stores": len(sweep.stores),
        }
        given = {"u": sweep.uniforms, "in": elements}
        found = {"term": sweep.terms, "out": sweep.stores}
        members = [
            integers(first=first, **counts),
            array("Reduction", "reduction", (reduction.op for reduction in sweep.reductions)),
            array("bool", "reads", [node in read for node in elements]),
            *_centres(sweep),
            *_function("prepare", {"slot": plan.slots[:first]}, {"u": sweep.uniforms}, plan.exact, copies[0]),
            *_function("element", given, found, plan.exact, copies[1]),
        ]
        parts.append(_struct(f"template <> struct {name}::Sweep<{index}>", members))
        first += len(sweep.reductions)
    return "".join(f"\n{part}\n" for part in parts)


@cache
def template(path: Path) -> str:
    return path.read_text(encoding="utf-8").replace("#pragma once\n", "")


def _included(path: Path, seen: set[str]) -> str:
    if path.name in seen:
        return ""
    seen.add(path.name)
    parts = re.split(r'#include "(.+)"\n', template(path))
    places = (
        beside if (beside := path.with_name(name)).exists() else _TEMPLATES / name for name in parts[1::2]
    )
    return "".join(
        [*(_included(other, seen) for other in places), f"\n// ---- {path.name} ----\n", *parts[::2]]
    )


def assemble(driver: Path, dtype: torch.dtype, structs: Iterable[Struct], *generated: str) -> str:
    """One self-contained file: the shared headers, the arguments, the generated maths, and the template."""
    real = "double" if dtype == torch.float64 else "float"
    seen: set[str] = set()
    return "\n".join(
        [
            f"using real = {real};\n#define SINGLE {int(real == 'float')}",
            _included(_TEMPLATES / "sweep.h", seen),
            f"// ---- generated from the formula ----\nusing element = {_TYPES[dtype]};",
            *dict.fromkeys(text for struct in structs for text in struct.declarations()),
            *generated,
            _included(driver, seen),
        ]
    )
