"""Launch code for templates/weights.py. In PyTorch, this work would take most of the host's time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from triton import next_power_of_2

from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import Launch, Variant, number
from layerswap.ir import Node, Ref, Role, walk
from layerswap.kinds.depthwise.schedule import entries_of, schedule_of
from layerswap.programs.formulas import FormulaProgram
from layerswap.programs.stages import Stages, Value
from layerswap.schedule import plan_pass

_TEMPLATE = Path(__file__).with_name("templates") / "weights.py"


class Partials(NamedTuple):
    """What a launch of `at_outputs` leaves: `[parts, pitch]`."""

    values: Value | None = None
    parts: int = 0
    pitch: int = 0


class OnWeights:
    """A kernel that computes `stores`, `[C, K]` each, and `results`, entries of `[C, ...]` tensors.

    Both are named after the tensors that they go to. They may read `plain` and `tapped` totals.
    """

    def __init__(
        self,
        program: FormulaProgram,
        stores: Mapping[Ref, Node],
        results: Mapping[Ref, Node],
        plain: Sequence[Node] = (),
        tapped: Sequence[Node] = (),
        by_tap: bool = False,
    ) -> None:
        self.program, self.totals, self.by_tap = program, (plain, tapped), by_tap
        schedule, graph = schedule_of(program), program.ir.graph

        def is_leaf(node: Node) -> bool:
            return node.op in ("input", "tap") or node in schedule.totals

        leaves = filter(is_leaf, walk([*stores.values(), *results.values()], stop=is_leaf))
        given = [node for node in leaves if not node.axes and node not in plain]
        self.numbers = [node for node in given if node.op == "input" and node.attr.role is Role.OPTION]
        self.parameters = [node for node in given if node not in self.numbers]
        self.tap = (graph.input(Ref("weight"), "K"), graph.index(), *tapped)
        slots = [*self.numbers, *self.parameters, *plain]
        self.plan = plan_pass(graph, "K", slots, stores, results, set(schedule.forward.exact), is_leaf)

    @cached_property
    def source(self) -> str:
        plan, taps, slots = self.plan, schedule_of(self.program).taps, {"slots": self.plan.slots}

        def entry(ref: Ref) -> tuple[int, int]:
            return ref.at, entries_of(self.program, ref.name)

        terms: list[emit.Case] = [
            ({"uniform": sweep.uniforms, "tap": self.tap}, [sweep.terms, sweep.stores])
            for sweep in plan.sweeps
        ]
        return load.render(
            [_TEMPLATE],
            self.program.dtype,
            emit.constants(
                TAPS=taps,
                BLOCK=min(next_power_of_2(taps), 1024),
                BY_TAP=self.by_tap,
                READS=[entry(_ref(node)) for node in self.parameters],
                WRITES=[*map(entry, plan.results)],
                PLAIN_TOTALS=len(self.totals[0]),
                TAP_TOTALS=len(self.totals[1]),
                REDUCTIONS=[emit.REDUCTION_CODES[reduction.op] for reduction in plan.reductions],
                OPENS=list(accumulate((len(sweep.reductions) for sweep in plan.sweeps), initial=0)),
                SWEEPS=len(plan.sweeps),
            ),
            emit.switch("uniforms", [(slots, [sweep.uniforms]) for sweep in plan.sweeps], plan.exact),
            emit.switch("terms", terms, plan.exact),
            emit.function("results", slots, [*plan.results.values()], exact=plan.exact),
        )

    def stage(
        self, variant: Variant, stages: Stages, outs: Mapping[str, Value], plain: Partials, tapped: Partials
    ) -> None:
        kernel = load.load("weights", self.source).on_weights
        # Its results may feed comparisons, and it is too small for fused multiply-adds to matter.
        Launch(variant, kernel, stages, num_warps=4, enable_fp_fusion=False).stage(
            stages,
            (len(stages.call.tensors["weight"]),),
            weight=stages.read("weight"),
            parameters=tuple(stages.read(_ref(node).name) for node in self.parameters),
            numbers=tuple(number(stages, node.attr) for node in self.numbers),
            stores=tuple(outs[ref.name] for ref in self.plan.stores),
            outs=tuple(outs[ref.name] for ref in self.plan.results),
            **dict(zip(("plain", "plain_parts", "plain_pitch"), plain, strict=True)),
            **dict(zip(("tapped", "tap_parts", "tap_pitch"), tapped, strict=True)),
        )


def _ref(parameter: Node) -> Ref:
    """One tap of the weights is an entry like any other."""
    return Ref("weight", parameter.attr) if parameter.op == "tap" else Ref(*parameter.attr)
