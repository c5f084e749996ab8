"""Group a trace's reductions into as few sweeps along the inner axis as their dependencies allow.

Values that vary along the inner axis (`S`, `H` or `K`) are *elements*, and each sweep recomputes those it
needs. All others are *outer*: they come from a table of *slots*, which holds the outer inputs and then the
result of each reduction.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from layerswap.ir import REDUCTIONS, Graph, Node, Ref, Trace, walk
from layerswap.ir.rewrite import exact_nodes, invert_divisors, push_sums
from layerswap.schedule.centres import Centre, centres_of

_CHEAP = {
    "const",
    "neg",
    "abs",
    "add",
    "sub",
    "mul",
    "max",
    "min",
    "lt",
    "le",
    "eq",
    "ne",
    "and",
    "or",
    "not",
    "where",
}
_SERIES = 20  # instructions for a function such as exp


@dataclass(frozen=True)
class Sweep:
    """One loop along the inner axis."""

    uniforms: tuple[Node, ...]  # outer values that the loop reads, computed from the slots before it
    reductions: tuple[Node, ...]  # the reductions it finishes
    terms: tuple[Node, ...]  # what each reduction takes in at one element
    stores: tuple[Node, ...]  # what it writes at one element; empty in all sweeps but one
    centres: tuple[Centre, ...]  # uniforms that it picks itself

    @property
    def slots(self) -> tuple[Node, ...]:
        """Those that it fills."""
        return (*(centre.node for centre in self.centres), *self.reductions)


@dataclass(frozen=True)
class Pass:
    """Forward or backward."""

    slots: tuple[Node, ...]  # those given, then those of each sweep in order
    given: int
    sweeps: tuple[Sweep, ...]
    stores: Mapping[Ref, Node]
    results: Mapping[Ref, Node]  # outer values, computed from the slots at the end
    exact: frozenset[Node]  # see `exact_nodes`

    @property
    def reductions(self) -> tuple[Node, ...]:
        """With their centres."""
        return self.slots[self.given :]


@dataclass(frozen=True)
class Schedule:
    """Both passes of a norm or a cell. The backward is given all slots of the forward, in the same order."""

    elements: tuple[Node, ...]  # the element inputs that either pass reads
    forward: Pass
    backward: Pass


def plan_pass(
    graph: Graph,
    inner: str,
    given: Sequence[Node],
    stores: Mapping[Ref, Node],
    results: Mapping[Ref, Node],
    exact: set[Node],
    is_leaf: Callable[[Node], bool] = lambda node: False,
    stores_apart: bool = False,
) -> Pass:
    """The sweeps that compute `stores` and `results` from the slots `given`."""
    known = set(given)
    ready: dict[Node, int] = {}  # the number of sweeps that must end before the value exists
    reductions: list[Node] = []
    for node in walk([*stores.values(), *results.values()], stop=lambda n: n in known or is_leaf(n)):
        if node in known or is_leaf(node):
            ready[node] = 0
            continue
        ready[node] = max((ready[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
        if node.op in REDUCTIONS:
            reductions.append(node)
    count = max((ready[reduction] for reduction in reductions), default=0)
    storing = count if stores_apart else max([count - 1, *(ready[node] for node in stores.values())])

    sweeps = []
    for index in range(max(count, storing + 1 if stores else 0)):
        here = tuple(reduction for reduction in reductions if ready[reduction] == index + 1)
        terms = tuple(_term(graph, reduction, inner) for reduction in here)
        stored = tuple(stores.values()) if index == storing else ()
        read = walk([*terms, *stored], stop=lambda n: inner not in n.axes or is_leaf(n))
        uniforms = tuple(node for node in read if inner not in node.axes and node.op != "const")
        sweeps.append(Sweep(uniforms, here, terms, stored, centres_of(here)))
    slots = (*given, *(slot for sweep in sweeps for slot in sweep.slots))
    return Pass(slots, len(given), tuple(sweeps), stores, results, frozenset(exact))


def instructions(roots: Iterable[Node], given: Container[Node]) -> int:
    """About how many it takes to compute `roots`."""
    nodes = [node for node in walk(roots, stop=given) if node not in given and node.op != "const"]
    return sum(1 if node.op in _CHEAP or node.op in ("div", "sqrt") else _SERIES for node in nodes)


def is_costly(node: Node) -> bool:
    return node.op not in _CHEAP


def _term(graph: Graph, reduction: Node, inner: str) -> Node:
    # A sum over the samples alone joins an ordinary sweep, in which each position adds its share.
    if reduction.op == "sum" and inner not in reduction.attr:
        return graph("div", reduction.args[0], graph.size(inner))
    return reduction.args[0]


def schedule(
    trace: Trace,
    inner: str,
    axes: str,
    is_stored: Callable[[Ref], bool],
    amend: Callable[[Trace], Trace] = lambda trace: trace,
) -> Schedule:
    """The slots start with the sizes of `axes`. What is not stored at each element is a result.

    `amend` makes the changes that the rewrites would undo.
    """
    trace = amend(invert_divisors(push_sums(trace), inner))
    graph, inputs = trace.graph, trace.inputs.values()
    exact = exact_nodes([*trace.outputs.values(), *trace.grads.values()])

    def plan(given: Sequence[Node], values: Mapping[Ref, Node]) -> Pass:
        stores = {ref: node for ref, node in values.items() if is_stored(ref)}
        results = {ref: node for ref, node in values.items() if not is_stored(ref)}
        return plan_pass(graph, inner, given, stores, results, exact)

    elements = tuple(node for node in inputs if inner in node.axes)
    forward = plan([*map(graph.size, axes), *(n for n in inputs if n not in elements)], trace.outputs)
    return Schedule(elements, forward, plan(forward.slots, trace.grads))
