"""One formula from a layer's own and the steps that follow it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from layerswap.fold.spellings import ADD, BINARY, RELU, FoldStep, activate
from layerswap.formula import Formula, Param
from layerswap.ir import REDUCTIONS, walk
from layerswap.programs.formulas import FormulaProgram, Source, per_program
from layerswap.trace.view import View

OPERAND = "folded_operand"  # the side input that is a binary step's other operand
NORM = "folded_norm_"  # before the names of a norm's tensors, numbers and options, in a convolution

_sources: WeakKeyDictionary[Source, dict[Any, Source]] = WeakKeyDictionary()


def name_of(formula: Formula, steps: tuple[FoldStep, ...]) -> str:
    return "+".join([formula.name, *(step.name for step in steps)])


@per_program
def is_pointwise(norm: FormulaProgram) -> bool:
    """Whether each result depends on one element and its channel's values alone, and no buffer moves."""
    if norm.trace is None or norm.outputs != ("y",) or norm.formula.inputs:
        return False
    return not any(node.op in (*REDUCTIONS, "size") for node in walk(norm.trace.outputs.values()))


def composed(source: Source, steps: tuple[FoldStep, ...], norm: FormulaProgram | None) -> Source:
    """Layers that share `source` share the result, and so its traces. `norm` is that of the norm step."""
    known = _sources.setdefault(source, {})
    if (steps, norm) not in known:
        known[steps, norm] = Source(_compose(source.frozen, steps, norm))
    return known[steps, norm]


def _compose(formula: Formula, steps: tuple[FoldStep, ...], norm: FormulaProgram | None) -> Formula:
    changes: dict[str, Any] = {}
    if any(step.is_binary for step in steps):
        changes["inputs"] = {**formula.inputs, OPERAND: 0.0}
        changes["rectified"] = OPERAND if steps[-2:] == (ADD, RELU) else None
    if norm is not None:
        numbers = dict.fromkeys((*norm.kind.numbers, *norm.runtime), 0.0)
        leads = {one.name: one.lead for one in norm.formula_kind.operands(norm.formula) if not one.axes}
        read = [name for name in leads if name in norm.reads and name not in numbers]
        changes["params"] = {**formula.params, **{NORM + name: Param(*leads[name]) for name in read}}
        changes["defaults"] = {**formula.defaults, **{NORM + name: 0.0 for name in numbers}}
    fn = update_wrapper(partial(_maths, formula, steps, norm), formula.fn)
    return replace(formula, fn=fn, name=name_of(formula, steps), folded_from=formula.name, **changes)


def _maths(
    formula: Formula,
    steps: tuple[FoldStep, ...],
    norm: FormulaProgram | None,
    x: Tensor,
    layer: Any,
    /,
    **options: Any,
) -> Any:
    y = formula(x, layer, **{name: value for name, value in options.items() if name in formula.defaults})
    for step in steps:
        if norm is not None and step.is_norm:
            y = _normalised(norm, y, layer, options)
        else:
            y = BINARY[step.name](y, getattr(layer, OPERAND)) if step.is_binary else activate(step, y)
    return y


def _normalised(norm: FormulaProgram, y: Tensor, layer: Any, options: dict[str, Any]) -> Tensor:
    """The norm's formula on a channel of one element."""
    operands = {}
    for one in norm.formula_kind.operands(norm.formula):
        if one.name == "x":
            operands["x"] = y.reshape([1] * len(one.axes))
        elif one.name in norm.kind.numbers:
            operands[one.name] = options[NORM + one.name]
        elif not (one.axes or one.name in norm.signature.absent):
            is_read = one.name in norm.reads
            operands[one.name] = getattr(layer, NORM + one.name) if is_read else y.new_zeros(one.lead)
    own = {**norm.fixed, **{name: options[NORM + name] for name in norm.runtime}}
    return norm.formula_kind.apply(View(norm.formula, norm.signature, operands, own))["y"].reshape(())
