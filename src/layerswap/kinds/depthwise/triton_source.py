"""The constants and the maths that fill templates/depthwise.py."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from triton import cdiv

from layerswap.backends.triton import emit, load
from layerswap.ir import Node, Ref, walk
from layerswap.kinds.depthwise.geometry import Window
from layerswap.kinds.depthwise.schedule import entries_of, schedule_of
from layerswap.kinds.depthwise.triton_weights import OnWeights
from layerswap.programs.formulas import FormulaProgram
from layerswap.schedule import instructions

_TEMPLATES = [Path(__file__).with_name("templates") / name for name in ("depthwise.py", "strips.py")]
_LONG = 150  # instructions at one tap
_LONGEST_GROUP = 11  # taps that are unrolled together


class Tiling(NamedTuple):
    """All that the source depends on besides the program; see the template for the names."""

    windows: tuple[Window, ...]
    multiplier: int
    last: bool
    vector: int
    strip: int
    rows: int
    block: int
    width: int

    @property
    def span(self) -> int:
        return 1 if self.last else self.vector

    @property
    def across(self) -> int:
        return self.vector if self.last else 1

    @property
    def group(self) -> int:
        # Each group must start on a whole vector of inputs and of outputs.
        window = self.windows[-1]
        step = math.lcm(8, self.span * window.stride)
        return window.size if window.size <= max(step, _LONGEST_GROUP) else step

    @property
    def groups(self) -> int:
        return math.prod(window.size for window in self.windows[:-1]) * cdiv(
            self.windows[-1].size, self.group
        )


class Maths:
    """A program's schedule, in the order that the template takes it."""

    def __init__(self, program: FormulaProgram) -> None:
        self.program = program
        self.schedule = schedule = schedule_of(program)
        self.dtype, self.pad = program.dtype, float(program.formula.pad_value)
        backward = schedule.backward
        self.contract = emit.may_contract(schedule.forward, backward)
        self.plain = {ref.at: node for ref, node in backward.results.items() if ref.name == "total"}
        self.tapped = {ref.at: node for ref, node in backward.stores.items() if ref.name == "total"}
        self.placed = {ref.at: node for ref, node in backward.results.items() if ref.name == "x_at"}
        self.spread = backward.stores[Ref("x")]

        sweeps, tap = (*schedule.forward.sweeps, *backward.sweeps), {schedule.x, *schedule.tables}
        # Unrolled over strips and taps, long maths would take minutes to compile, and gain little.
        self.is_long = any(instructions([*s.terms, *s.stores], {*s.uniforms, *tap}) > _LONG for s in sweeps)
        self.is_unrolled = schedule.taps <= 9 and not self.is_long  # over all taps

        # The fields that the gradient of x reads come first: often no others need to be written.
        varying = [node for node in backward.sweeps[-1].uniforms if "P" in node.axes]
        read = set(walk([self.spread], stop=varying))
        self.fields = list(self.placed.values())
        self.fields += [node for node in varying if node in read and node not in self.fields]
        self.gathered = len(self.fields)
        self.fields += [node for node in varying if node not in self.fields]
        self._before = {last: self._deriving(last) for last in (False, True)}

    def before(self, last: bool) -> OnWeights | None:
        """The kernel for the tables and operands that are derived from the parameters, if any is."""
        return self._before[last]

    def _deriving(self, last: bool) -> OnWeights | None:
        schedule = self.schedule
        tables = [node for node in schedule.tables if node.op != "input"]
        operands = [
            node
            for node in schedule.operands
            if node.op != "input" or entries_of(self.program, node.attr.name) > 1
        ]
        if not tables and not operands:
            return None
        # Channels-last input needs the weights transposed, which then takes no launch of its own.
        stores = {Ref(f"table {at}"): node for at, node in enumerate(schedule.tables if last else tables)}
        results = {Ref(f"operand {at}"): node for at, node in enumerate(operands)}
        return OnWeights(self.program, stores, results, by_tap=last)

    @cached_property
    def after(self) -> OnWeights | None:
        """The kernel that takes the totals to the parameters' gradients, unless they are those already."""
        grads, totals = self.schedule.grads, self.schedule.totals
        if self.schedule.whole_gradients or not grads:
            return None
        stores = {ref: node for ref, node in grads.items() if ref.name == "weight"}
        results = {ref: node for ref, node in grads.items() if ref not in stores}
        plain, tapped = ([totals[at] for at in places] for places in (self.plain, self.tapped))
        return OnWeights(self.program, stores, results, plain, tapped)

    def is_selection(self, node: Node) -> bool:
        """Whether a field only passes on, halves or drops the gradient of y, and so fits its dtype."""
        if node.op == "where":
            return all(map(self.is_selection, node.args[1:]))
        halves = node.op == "div" and node.args[1].holds(2)
        return node is self.schedule.grad_y or node.holds(0) or (halves and self.is_selection(node.args[0]))

    def functions(self) -> list[str]:
        schedule, exact = self.schedule, self.schedule.forward.exact
        forward, backward = schedule.forward, schedule.backward
        tap = (schedule.x, *schedule.tables)
        sweeps = [(forward, sweep) for sweep in forward.sweeps]
        sweeps += [(backward, sweep) for sweep in backward.sweeps[:-1]]
        known = {"channel": schedule.channel, "fields": self.fields, "tap": tap}
        return [
            emit.constants(
                REDUCTIONS=[
                    emit.REDUCTION_CODES[reduction.op]
                    for reduction in (*forward.reductions, *backward.reductions)
                ],
                OPENS=list(accumulate((len(sweep.reductions) for _, sweep in sweeps), initial=0)),
                FORWARD_SWEEPS=len(forward.sweeps),
                ALL_SWEEPS=len(sweeps),
                PLAIN_TOTALS=len(self.plain),
                TAP_TOTALS=len(self.tapped),
                IS_GRAD=[node is schedule.grad_y for node in self.fields],
            ),
            emit.function("of_channel", {"given": schedule.per_channel.slots}, schedule.channel, exact=exact),
            emit.switch("uniforms", [({"slots": each.slots}, [s.uniforms]) for each, s in sweeps], exact),
            emit.switch(
                "terms", [({"uniform": s.uniforms, "tap": tap}, [s.terms]) for _, s in sweeps], exact
            ),
            emit.function("output", {"slots": forward.slots}, [forward.results[Ref("y")]], exact=exact),
            emit.function(
                "outer", {"slots": backward.slots}, self.fields, [*self.plain.values()], exact=exact
            ),
            emit.function("tap_terms", known, [*self.tapped.values()], exact=exact),
            emit.function("spread", known, [self.spread], exact=exact),
        ]


def source(maths: Maths, tiling: Tiling) -> str:
    windows = (Window(1, 1, 0, 0, 1),) * (3 - len(tiling.windows)) + tiling.windows
    _, rows, along = windows

    def under(taps: Iterable[int]) -> list[int | None]:
        starts = [tap * along.dilation - along.before for tap in taps]
        return [start + output * along.stride for start in starts for output in range(tiling.strip)]

    def over(taps: Iterable[int]) -> list[int | None]:
        starts = [along.before - tap * along.dilation for tap in taps]
        shifted = [start + column for start in starts for column in range(tiling.strip * along.stride)]
        return [None if at % along.stride else at // along.stride for at in shifted]

    picks = [node.attr for node in maths.schedule.picks]
    patterns: list[Sequence[int | None]] = [range(tiling.strip), range(tiling.strip * along.stride)]
    patterns += [under(range(tiling.group)), over(range(tiling.group))]
    patterns += [under([tap % along.size]) for tap in picks]
    patterns += [over([tap % along.size]) for tap in maths.placed]
    loads = [_loads(pattern, tiling.span) for pattern in patterns]
    geometry = emit.constants(
        DIMS=len(tiling.windows),
        SIZE=[window.size for window in windows],
        STRIDE=[window.stride for window in windows],
        BEFORE=[window.before for window in windows],
        DILATION=[window.dilation for window in windows],
        TAPS=maths.schedule.taps,
        PAD=maths.pad,
        MULTIPLIER=tiling.multiplier,
        LAST=tiling.last,
        BLOCK=tiling.block,
        WIDTH=tiling.width,
        ACROSS=tiling.across,
        SPAN=tiling.span,
        HALVINGS=tiling.span.bit_length() - 1,
        STRIP=tiling.strip,
        BAND=tiling.rows,
        GROUP=tiling.group,
        ROW_GROUPS=cdiv(along.size, tiling.group),
        GROUPS=tiling.groups,
        UNROLL=tiling.groups if maths.is_unrolled else 1,
        PICKS=[divmod(tap // along.size, rows.size) for tap in picks],
        PLACED=[divmod(tap // along.size, rows.size) for tap in maths.placed],
        PICK_COUNT=len(picks),
        PLACED_COUNT=len(maths.placed),
        OFFSETS=[[at or 0 for at in pattern] for pattern in patterns],
        STARTS=[starts for starts, _ in loads],
        PLACES=[places for _, places in loads],
    )
    return load.render(_TEMPLATES, maths.dtype, geometry, *maths.functions())


def _loads(columns: Sequence[int | None], span: int) -> tuple[list[int], list[int]]:
    """The starts of the aligned vectors that cover `columns`, and where each column lies among them."""
    starts = sorted({at - at % span for at in columns if at is not None})
    return starts, [-1 if at is None else starts.index(at - at % span) * span + at % span for at in columns]
