"""A norm's program as the constants and functions that templates/norm.py is filled in with."""

from __future__ import annotations

from functools import cached_property
from itertools import accumulate
from pathlib import Path

import torch

from layerswap.backends.triton import emit, load
from layerswap.ir import Ref, Role
from layerswap.kinds.norm.geometry import Form
from layerswap.kinds.norm.maths import Maths, Stream, maths_of
from layerswap.programs.formulas import FormulaCall
from layerswap.schedule.centres import MOST_CANCELLED

_TEMPLATE = Path(__file__).with_name("templates") / "norm.py"


class NormSource:
    """The schedule, in the order that the template takes it."""

    def __init__(self, maths: Maths) -> None:
        self.maths, (forward, backward) = maths, maths.passes
        self.sweeps = (*forward.sweeps, *backward.sweeps)
        self.reductions = (*forward.reductions, *backward.reductions)
        self.opens = tuple(accumulate((len(sweep.slots) for sweep in self.sweeps), initial=0))
        self.contract = emit.may_contract(forward, backward)
        self.numbers = [
            node for node in maths.given if node.attr.role is Role.OPTION or node.attr.name == "eps"
        ]
        self.operands = [node for node in maths.given if node not in self.numbers]
        self.elements = sorted(maths.elements, key=lambda node: node.attr.role is Role.GRADIENT)
        self.sums = [ref for ref in backward.stores if maths.stream(ref) is not Stream.DENSE]

    @cached_property
    def text(self) -> str:
        maths, inputs = self.maths, [node.attr for node in self.elements]
        exact, passes = maths.passes[False].exact, maths.passes
        slots = {"slots": (*passes[False].slots[:2], *self.numbers, *self.operands, *self.reductions)}
        terms: list[emit.Case] = [
            ({"uniform": sweep.uniforms, "elements": self.elements}, [sweep.terms, sweep.stores])
            for sweep in self.sweeps
        ]
        centres = [centre for sweep in self.sweeps for centre in sweep.centres]
        about = {node: one for one in centres for node in (one.node, one.deviations, *one.squares)}
        families = [about.get(node) for node in self.reductions]
        scales = {node: scale for centre in centres for node, scale in centre.squares.items()}
        return load.render(
            [_TEMPLATE],
            maths.program.dtype,
            emit.constants(
                REDUCTIONS=[
                    emit.REDUCTION_CODES["sum" if n.op == "centre" else n.op] for n in self.reductions
                ],
                CENTRES=[len(sweep.centres) for sweep in self.sweeps],
                CENTRE=[self.reductions.index(one.node) if one else -1 for one in families],
                DEVIATIONS=[self.reductions.index(one.deviations) if one else -1 for one in families],
                SCALE=[scales.get(node, 0.0) for node in self.reductions],
                MOST_CANCELLED=MOST_CANCELLED,
                LOWEST=torch.finfo(maths.program.dtype).min,
                EACH=["N" in reduction.axes for reduction in self.reductions],
                GROUPED=["C" in reduction.attr for reduction in self.reductions],
                OPENS=self.opens,
                SAVED=len(passes[False].reductions),
                SINGLE="N" not in maths.axes,
                BY_SAMPLE=maths.per_sample,
                INPUTS=[int(maths.stream(ref)) for ref in inputs],
                OUTPUTS=[[int(maths.stream(ref)) for ref in each.stores] for each in passes],
                X=inputs.index(Ref("x")) if Ref("x") in inputs else -1,
                OPERANDS=[
                    (ref.at, maths.entries(ref.name), maths.is_side(ref, Form.CHANNELS))
                    for ref in (node.attr for node in self.operands)
                ],
                RESULT_AT=[[ref.at for ref in each.results] for each in passes],
                RESULT_ENTRIES=[[maths.entries(ref.name) for ref in each.results] for each in passes],
                TRACKED=[[ref.role is Role.OPERAND for ref in each.results] for each in passes],
            ),
            emit.switch("uniforms", [(slots, [sweep.uniforms]) for sweep in self.sweeps], exact),
            emit.switch("terms", terms, exact),
            emit.switch("results", [(slots, [list(each.results.values())]) for each in passes], exact),
        )


def source_of(call: FormulaCall) -> NormSource:
    maths, derived = maths_of(call), call.program.derived
    return derived.get((NormSource, maths)) or derived.setdefault((NormSource, maths), NormSource(maths))  # type: ignore[no-any-return]
