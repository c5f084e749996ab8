"""A formula's program as data, and back: what the formula declares, and its IR."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from layerswap.errors import LayerSwapError
from layerswap.formula import Formula, Noise, Param
from layerswap.ir import POINTWISE, REDUCTIONS, Graph, Node, Ref, Role, Trace, gradient, option, walk
from layerswap.ir.interpret import evaluate
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaProgram, declared_by
from layerswap.programs.packing import Data, require, sizes, typed
from layerswap.trace.kind import Operand, TracedKind
from layerswap.trace.view import Signature

_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64)}
_BINARY = ("add", "sub", "mul", "div", "pow", "max", "min", "lt", "le", "eq", "ne", "and", "or")
_ARGUMENTS = dict.fromkeys((*POINTWISE, *REDUCTIONS, "tap"), 1) | dict.fromkeys(_BINARY, 2) | {"where": 3}


def to_data(program: FormulaProgram) -> Data:
    formula, signature, trace = program.formula, program.signature, program.ir
    # By id, which decides the order of a sum's terms.
    nodes = sorted(walk([*trace.outputs.values(), *trace.grads.values()]), key=lambda node: node.id)
    places = {node: at for at, node in enumerate(nodes)}

    def written(node: Node) -> list[Any]:
        attr = [*node.attr, sorted(node.axes)] if node.op == "input" else node.attr
        return [node.op, [places[arg] for arg in node.args], sorted(attr) if node.op in REDUCTIONS else attr]

    return {
        "params": {name: param.lead for name, param in formula.params.items()},
        "buffers": {name: param.lead for name, param in formula.buffers.items()},
        "inputs": dict(formula.inputs),
        "states": dict(formula.states),
        "noise": {name: [noise.distribution, noise.per] for name, noise in formula.noise.items()},
        "gates": formula.gates,
        "chunk_size": formula.chunk_size,
        "pad_value": formula.pad_value,
        "rectified": formula.rectified,
        "options": program.runtime,
        "training": bool(signature.training),
        "dtype": str(signature.dtype),
        "absent": sorted(signature.absent),
        "kernel_size": signature.kernel_size,
        "projected": signature.projected,
        "sides": signature.sides,
        "nodes": [*map(written, nodes)],
        "outputs": [[ref.name, ref.at, places[node]] for ref, node in trace.outputs.items()],
        "grads": [[ref.name, ref.at, places[node]] for ref, node in trace.grads.items()],
    }


def from_data(kind: TracedKind, name: str, data: Data) -> StoredProgram:
    """Kernels index their operands unchecked, so the IR must fit all that the formula declares."""
    formula, runtime = _formula(kind, name, data), tuple(map(_name, data["options"]))
    signature = Signature(
        typed(data["training"], bool),
        _DTYPES[data["dtype"]],
        frozenset(map(_name, data["absent"])),
        sizes(data["kernel_size"]),
        typed(data["projected"], bool),
        tuple((_name(side), _name(form), typed(learns, bool)) for side, form, learns in data["sides"]),
    )
    graph = Graph({"K": math.prod(signature.kernel_size)} if signature.kernel_size else {})
    nodes: list[Node] = []
    known = {axis for operand in kind.operands(formula) for axis in operand.axes + operand.unseen}
    for op, places, attr in data["nodes"]:
        require(len(places) == _ARGUMENTS.get(op, 0), f"its {op!r} has {len(places)} arguments")
        nodes.append(_node(graph, op, [nodes[at] for at in sizes(places)], attr, known))
    outputs, grads = (
        {Ref(_name(name), typed(entry, int)): graph.number(nodes[at]) for name, entry, at in data[part]}
        for part in ("outputs", "grads")
    )
    trace, operands = Trace(graph, outputs, grads), dict[Ref, Operand]()

    def attempt(given: Sequence[Operand], read: set[str]) -> Trace:
        """Stands in for the tracer, to learn which operands the kind would have given it."""
        require(len({one.ref for one in given}) == len(given), "two of its operands share a name")
        operands.update({one.ref: one for one in given if one.name not in signature.absent})
        read.update(ref.name for ref in (*trace.inputs, *grads))
        return trace

    kind.trace(formula, signature, attempt)
    operands |= {option(name): Operand(name, role=Role.OPTION, learns=False) for name in runtime}
    program = StoredProgram(
        **declared_by(formula, signature), trace=trace, runtime=runtime, as_tensors=runtime, operands=operands
    )
    _check(program)
    return program


def _name(value: object) -> str:
    require(re.fullmatch(r"[\w. ]+", name := typed(value, str)), f"{value!r:.40} is not a name")
    return name


def _formula(kind: TracedKind, name: str, data: Data) -> Formula:
    def source(*args: Any, **kwargs: Any) -> NoReturn:
        raise LayerSwapError(f"{name} has no Python source")

    return Formula(
        kind.name,
        source,
        name,
        {},
        params={_name(name): Param(*lead) for name, lead in data["params"].items()},
        buffers={_name(name): Param(*lead) for name, lead in data["buffers"].items()},
        inputs={_name(name): float(value) for name, value in data["inputs"].items()},
        states={_name(name): float(value) for name, value in data["states"].items()},
        noise={_name(name): Noise(*how) for name, how in data["noise"].items()},
        gates=tuple(typed(gate, str) for gate in data["gates"]),
        chunk_size=None if data["chunk_size"] is None else typed(data["chunk_size"], int),
        pad_value=float(data["pad_value"]),
        rectified=None if data["rectified"] is None else _name(data["rectified"]),
    )


def _node(graph: Graph, op: str, args: Sequence[Node], attr: Any, axes: set[str]) -> Node:
    if op in POINTWISE:
        return graph(op, *args)
    if op in REDUCTIONS and axes.issuperset(attr):
        return graph.reduce(op, args[0], attr)
    if op == "const":
        return graph.const(attr if isinstance(attr, bool) else typed(attr, float))
    if op == "input":
        return graph.input(Ref(_name(attr[0]), typed(attr[1], int), Role(attr[2])), attr[3])
    if op == "size" and attr in axes:
        return graph.size(attr)
    if op == "index" and "K" in graph.sizes:
        return graph.index()
    if op == "tap" and typed(attr, int) in range(graph.sizes["K"]):
        return graph.tap(args[0], attr)
    raise LayerSwapError(f"it has an unknown operation, {op!r:.40} with {attr!r:.40}")


def _check(program: StoredProgram) -> None:
    trace, operands = program.ir, program.operands
    for ref, node in trace.inputs.items():
        one = operands.get(ref._replace(at=0))
        fits = one and node.axes == set(one.axes + one.unseen) - set(one.repeated)
        require(fits and one and ref.at in range(math.prod(one.lead)), f"it reads an unknown {ref.name!r}")
    given, needed = {ref.name for ref in trace.outputs}, program.differentiable[1:] or ("y",)
    require(given.issuperset(needed) and given.issubset(program.outputs), f"its outputs are {sorted(given)}")
    for results, shaped_as in ((trace.outputs, program.like_output), (trace.grads, program.like_gradient)):
        for ref, node in results.items():
            one = shaped_as(ref.name)
            entries = {other.at for other in results if other.name == ref.name}
            fits = entries == {*range(math.prod(one.lead))} and node.axes <= set(one.axes + one.unseen)
            require(fits, f"its result for {ref.name!r} has the wrong shape")


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredProgram(FormulaProgram):
    """It has no Python source, so the eager back end interprets its IR."""

    operands: Mapping[Ref, Operand]

    def like_output(self, name: str) -> Operand:
        return self.operands.get(gradient(name)) or self.operands[Ref(name)]

    def like_gradient(self, name: str) -> Operand:
        return self.operands[Ref(name)]

    def apply(self, operands: Mapping[str, Any], options: Mapping[str, Any]) -> Tensors:
        given = {Ref(name): value for name, value in self.formula_kind.with_sums(operands).items()}
        given |= {option(name): value for name, value in options.items()}
        given = {ref: value for ref, value in given.items() if ref in self.operands}
        results = _Interpreted.apply(self, _Refs(given), *given.values())
        return dict(zip(self.results, results, strict=True))

    @property
    def results(self) -> list[str]:
        return [*dict.fromkeys(ref.name for ref in self.ir.outputs)]

    def interpreted(self, given: Mapping[Ref, Tensor], backward: bool) -> Tensors:
        """The outputs or the gradients, for one channel, sample or output element."""
        roots = self.ir.grads if backward else self.ir.outputs
        axes = max((one.axes + one.unseen for one in self.operands.values()), key=len)
        lengths = dict.fromkeys(axes, 1)
        for ref, tensor in given.items():
            one = self.operands[ref]
            lengths |= zip(one.axes, tensor.shape[len(one.lead) :], strict=True)
        like = torch.empty(0, dtype=self.dtype, device=next(iter(given.values())).device)

        def spread(own: str) -> list[int]:
            return [lengths[axis] if axis in own else 1 for axis in axes]

        def leaf(node: Node) -> Tensor | float:
            if node.op == "size":
                return lengths[node.attr]
            if node.op == "index":
                return torch.arange(lengths["K"]).to(like).view(spread("K"))
            one = self.operands[node.attr._replace(at=0)]
            entry = given[one.ref].reshape(math.prod(one.lead), *spread(one.axes))[node.attr.at]
            return entry[tuple(slice(1 if axis in one.repeated else None) for axis in axes)]

        dims = {axis: at for at, axis in enumerate(axes)}
        values = dict(zip(roots, evaluate(roots.values(), {}, leaf, dims, like), strict=True))
        found = {}
        for name, refs in itertools.groupby(sorted(roots), lambda ref: ref.name):
            one = self.like_gradient(name) if backward else self.like_output(name)
            entries = torch.stack([values[ref].expand(spread(one.axes)) for ref in refs])
            found[name] = entries.reshape((*one.lead, *map(lengths.__getitem__, one.axes)))
        return found


class _Refs:
    """Not a list, which `vmap` would look into."""

    def __init__(self, given: Mapping[Ref, Tensor]) -> None:
        self.refs = list(given)


class _Interpreted(torch.autograd.Function):
    """The gradients are the IR's, since the formula may have had a `detach` or a backward of its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(program: StoredProgram, names: _Refs, *tensors: Tensor) -> tuple[Tensor, ...]:
        found = program.interpreted(dict(zip(names.refs, tensors, strict=True)), False)
        return tuple(found[name] for name in program.results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.program, ctx.names, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        program, refs = ctx.program, ctx.names.refs
        refuse_second_derivative(program.name)
        given = dict(zip((*refs, *map(gradient, program.results)), (*ctx.saved_tensors, *grads), strict=True))
        found = program.interpreted({ref: given[ref] for ref in given if ref in program.operands}, True)
        return None, None, *(found.get(ref.name) if ref.role is Role.OPERAND else None for ref in refs)


def refuse_second_derivative(name: str) -> None:
    """Call it in a backward. Differentiating stored gradients would overlook where the source detached."""
    if torch.is_grad_enabled():
        raise LayerSwapError(
            f"{name} has first derivatives only, so create_graph=True needs its source. "
            "Run a model like the exported one in this process before the loaded program"
        )
