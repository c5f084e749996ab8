"""A formula for one channel or head, as a step of the engine for all of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, fx

from layerswap.backends.vmap import mapped
from layerswap.engine.step import Per
from layerswap.formula import Formula
from layerswap.kinds.scan.operands import CONSTANTS, OPTION, STARTS, STATE
from layerswap.programs.call import Program, Tensors
from layerswap.programs.formulas import FormulaCall, FormulaProgram
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling.captured import Captured
from layerswap.unrolling.joint import Leaf
from layerswap.unrolling.loop import loop
from layerswap.unrolling.program import program_of
from layerswap.unrolling.tracing import Operands, trace_whole

Shapes = Sequence[tuple[str, tuple[int, ...]]]  # of each operand, without the axes of time and batch
# Training and eval share a program, unless the formula tells them apart.
_programs: WeakValueDictionary[Any, Program] = WeakValueDictionary()


def per_of(formula: Formula, name: str) -> Per:
    is_constant = name in CONSTANTS or name in formula.params or name.startswith(OPTION)
    return Per.CALL if is_constant else Per.CARRY if name == STATE else Per.ROW


def _step(one: FormulaProgram, units: int, operands: Tensors) -> tuple[Tensor, Tensor]:
    """One step of all samples. `one` is the formula for one unit of one sample."""
    options = {**one.fixed, **{name: operands[OPTION + name] for name in one.runtime}}
    tensors = {name: tensor for name, tensor in operands.items() if not name.startswith(OPTION)}
    if STARTS in tensors:
        starts, state = tensors.pop(STARTS), tensors[STATE]
        tensors[STATE] = state.where(starts[(..., *[None] * (state.dim() - starts.dim()))] == 0, 0)

    def over(left: int, shared: Tensors, own: Tensors) -> Tensors:
        given = shared | own
        if not left:
            return one.apply(given, options)
        # What units share stays unmapped, so that work on it is done once for them all.
        own = {name: t for name, t in given.items() if name in ("x", STATE) or len(t) > 1}
        return mapped(partial(over, left - 1, {n: t[0] for n, t in given.items() if n not in own}))(own)

    constants = {name: t for name, t in tensors.items() if per_of(one.formula, name) is Per.CALL}
    results = mapped(partial(over, units, constants))(
        {n: t for n, t in tensors.items() if n not in constants}
    )
    return results["y"], results[STATE]


def engine_program(one: FormulaProgram, units: int, shapes: Shapes) -> Program:
    """If no kernel can run it, that is `one` itself with the reason."""
    key = (one.key if one.trace else one, tuple(shapes))
    try:
        program = _programs.get(key) or _programs.setdefault(key, _traced(one, units, shapes))
    except Unsupported as error:
        reason = one.reason or f"{one.formula.where}: {one.name} cannot run as a kernel: {error}"
        return replace(one, trace=None, reason=reason, derived={})
    program.derived.setdefault(FormulaProgram, one)
    return program


def _traced(one: FormulaProgram, units: int, shapes: Shapes) -> Program:
    leaves = tuple(
        Leaf(
            name, per_of(one.formula, name), shape, one.dtype, name != STARTS and not name.startswith(OPTION)
        )
        for name, shape in shapes
    )

    def formula(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        return _step(one, units, {leaf.name: tensor for leaf, tensor in zip(leaves, tensors, strict=True)})

    graph = fx.Graph()
    inputs = [graph.placeholder(f"input{at}") for at in range(len(leaves))]
    graph.output(graph.call_function(formula, tuple(inputs)))
    given = sum(leaf.per is not Per.CALL for leaf in leaves)
    captured = Captured(fx.GraphModule({}, graph), given, [one.dtype] * 2, leaves_autocast=False)
    traced = trace_whole(captured, Operands(leaves, frozenset(), 0, fixed_batch=False, autocast=None))
    if traced.noise:  # a draw for one unit would serve them all
        raise Unsupported("it draws random numbers")
    return program_of(traced, one.name, has_lengths=False)


def in_a_loop(call: FormulaCall, units: int, tensors: Mapping[str, Tensor]) -> Tensors:
    rows = [name for name in tensors if per_of(call.program.formula, name) is Per.ROW]

    def step(x: Sequence[Tensor], old: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        y, new = _step(call.program, units, {**tensors, **dict(zip(rows, x, strict=True)), STATE: old[0]})
        return [y], [new]

    (y,), (last,) = loop(step, [tensors[name] for name in rows], [tensors[STATE]], None, False)
    return {"y": y, STATE: last}
