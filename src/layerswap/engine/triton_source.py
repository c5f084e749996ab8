"""A kernel's jobs as Triton text, to fill the hole of templates/persistent.py or templates/stepwise.py."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from triton import next_power_of_2

from layerswap.backends.triton import emit, load
from layerswap.engine.phases import Access, Job, Task
from layerswap.engine.recurrence import Recurrence
from layerswap.engine.stages import Product, Sweep
from layerswap.engine.step import Block, Buffer, Per, Slice, is_carry
from layerswap.engine.tiling import SIDE, Tiling
from layerswap.ir import Node, walk

_TEMPLATES = Path(__file__).with_name("templates")
_SPANS = ("here", "after", "last")


class Final(NamedTuple):
    """Where a carry goes when its sample ends."""

    carry: Buffer


Pointer = Buffer | Final | str  # a string names weights


class Layout(NamedTuple):
    """What the kernels of one pass must agree on with their launch code."""

    accumulated: Collection[
        Buffer
    ]  # sums that each sample keeps for itself; other sums are stored for each row
    optional: Sequence[Buffer]  # in the order of the bits of `present`


class _Maths(emit.Body):
    def _expression(self, node: Node) -> str:
        if node.op in ("size", "const") and not node.boolean:
            # No scalars: Triton's interpreter cannot combine a comparison of two with one of tiles.
            return f"tl.full((1, 1), {emit.literal(node.attr)}, DTYPE)"
        return super()._expression(node)


class Module:
    """The text of one kernel, and the `pointers` and `numbers` that it takes.

    `loop` is all the loop's jobs if these are among them, and `tiling` is None outside a persistent kernel.
    """

    def __init__(
        self,
        recurrence: Recurrence,
        layout: Layout,
        jobs: Sequence[Job],
        loop: Sequence[Job],
        tiling: Tiling | None,
    ) -> None:
        self.recurrence, self.layout, self.jobs, self.tiling = recurrence, layout, jobs, tiling
        self.in_loop = bool(loop)
        self.pointers: list[Pointer] = []
        self.numbers: list[Buffer] = []
        self.written = {place.buffer for job in loop for task in job.tasks for place in task.stage.writes}
        self.fetched = [place for job in loop for place in _fetched(job)]
        self.holds: list[str] = []
        self._functions = [_JobText(self, job).text(at) for at, job in enumerate(jobs)]

    def pointer(self, pointer: Pointer) -> str:
        if pointer not in self.pointers:
            self.pointers.append(pointer)
        return f"data[{self.pointers.index(pointer)}]"

    def number(self, buffer: Buffer) -> str:
        if buffer not in self.numbers:
            self.numbers.append(buffer)
        return f"tl.full((1, 1), number(numbers[{self.numbers.index(buffer)}]), DTYPE)"

    def presence(self, buffer: Buffer) -> list[str]:
        optional = self.layout.optional
        return [f"(present & {1 << optional.index(buffer)} != 0)"] if buffer in optional else []

    @property
    def contracts(self) -> bool:
        sweeps = [task.stage for job in self.jobs for task in job.tasks if isinstance(task.stage, Sweep)]
        nodes = (
            node
            for one in sweeps
            for node in walk([s.node for s in one.stores], stop=one.loads)
            if node not in one.loads
        )
        return emit.may_contract_with(self.recurrence.exact.intersection(nodes))

    def source(self, template: str, constants: str) -> str:
        arguments = "data, numbers, present, batch, spans, b, tile, held, barrier"
        cases = [
            line for at in range(len(self.jobs)) for line in (f"if JOB == {at}:", f"    job{at}({arguments})")
        ]
        parts = [*self._functions, emit.define("job", [arguments, "JOB: tl.constexpr"], cases)]
        if self.tiling:
            parts.append(emit.define("hold", ["data", "tile"], [*self.holds, f"return {self._held()}"]))
        templates = [_TEMPLATES / template, _TEMPLATES / "tiles.py"]
        return load.render(templates, self.recurrence.step.real, constants, *parts)

    def _held(self) -> str:
        return emit.as_tuple(line.partition(" ")[0] for line in self.holds if line.startswith("held"))


def _fetched(job: Job) -> list[Slice]:
    """What it reads from memory, with every copy's share."""
    found, written = [], set[Access]()
    for task in job.tasks:
        for read in task.reads:
            if read not in written:
                stride = job.strides.get((task, read.place), 0)
                found += [read.place.part(copy * stride, read.place.width) for copy in range(job.copies)]
        written.update(task.writes)
    return found


class _JobText:
    """Loads that wait for no other program come first, and stores that none waits for come last."""

    def __init__(self, module: Module, job: Job) -> None:
        self.module, self.job, self.tiling = module, job, module.tiling
        self.early, self.loads, self.dots, self.maths, self.published, self.sums, self.late = (
            list[str]() for _ in range(7)
        )
        self.stored: dict[Access, tuple[str, Task]] = {}
        self.loaded: dict[str, str] = {}

    def text(self, index: int) -> str:
        totals = self._products()
        for at, task in enumerate(self.job.tasks):
            if isinstance(task.stage, Product):
                self.maths.append(f"p{at} = {' + '.join(totals[task])}")
                self._store(task, task.writes[0], f"p{at}")
            else:
                self._sweep(task, task.stage, f"v{at}_")
        tiling, wait, arrive = self.tiling, ["wait(barrier)"], ["arrive(barrier)"]
        if tiling is None:
            body = [*self.early, *self.loads]
        elif tiling.slices == 4 or not tiling.tensor_cores:  # the product leaves no registers for other loads
            body = [*wait, *self.dots, *self.early, *self.loads]
        else:
            body = [*self.early, *wait, *self.loads, *self.dots]
        body += [*self.maths, *self.published]
        body += (
            ["tl.debug_barrier()  # several threads may have read each sum", *self.sums] if self.sums else []
        )
        body += [*(arrive if tiling else ()), *self.late]
        parameters = ["data, numbers, present, batch, spans, b, tile, held, barrier"]
        return emit.define(f"job{index}", parameters, ["here, after, last = spans", *self._columns(), *body])

    def _columns(self) -> list[str]:
        job = self.job
        if job.whole:
            widths = sorted({task.stage.width for task in job.tasks})
            least = SIDE if job.dots else 1
            return [f"n{w} = tl.arange(0, {max(least, next_power_of_2(w))})[None, :]" for w in widths]
        if job.copies == 1:
            return [f"n{job.width} = tile * BLOCK_H + tl.arange(0, BLOCK_H)[None, :]"]
        each = f"(({job.width} + BLOCK_H - 1) // BLOCK_H)"
        return [
            f"copy = tile // {each}",
            f"n{job.width} = tl.where(copy < {job.copies}, tile % {each}, {each}) * BLOCK_H"
            " + tl.arange(0, BLOCK_H)[None, :]",
            f"copy = tl.minimum(copy, {job.copies - 1})",
        ]

    def _start(self, task: Task, part: Slice | Block) -> str:
        stride = self.job.strides.get((task, part))
        return f"{part.start} + copy * {stride}" if stride else str(part.start)

    def _address(self, task: Task, access: Access, column: str, final: bool = False) -> str:
        module, buffer, span = self.module, access.place.buffer, _SPANS[access.step]
        sample = "b" if module.in_loop else "b % batch"
        if final or buffer in module.layout.accumulated:
            row = "b"
        elif buffer.per is Per.ROW or buffer.is_sum:
            row = f"{span}.start + b"
        else:
            row = {Per.SAMPLE: sample, Per.CALL: "b * 0"}.get(buffer.per, f"{span}.slot + b")
        pointer = module.pointer(Final(buffer) if final else buffer)
        if buffer.per is Per.CALL and not buffer.is_sum:
            return f"{pointer} + ({self._start(task, access.place)} + {column})"
        return f"at({pointer}, {row}, {self._start(task, access.place)} + {column}, {buffer.width})"

    def _mask(self, task: Task, place: Slice, inside: Sequence[str]) -> str:
        shared = place.buffer.per is Per.CALL and not place.buffer.is_sum
        live = [] if shared else [f"(b < {_SPANS[task.ahead]}.rows)"]
        return " & ".join([*live, *inside, *self.module.presence(place.buffer)]) or "True"

    def _load(self, task: Task, access: Access) -> str:
        place, (column, *inside) = access.place, _along(access.place.width, scalar=True)
        if place.buffer.per is Per.NUMBER:
            text = self.module.number(place.buffer)
        else:
            value, writer = self.stored.get(access, (None, task))
            if value and writer.ahead == task.ahead:
                return value
            mask = self._mask(task, place, inside) + " & (b >= here.rows)" * bool(
                value
            )  # such samples join now
            text = f"read({self._address(task, access, column)}, {mask})"
        if text not in self.loaded:
            self.loaded[text] = f"in{len(self.loaded)}"
            (self.loads if place.buffer in self.module.written else self.early).append(
                f"{self.loaded[text]} = {text}"
            )
        if access in self.stored:
            return f"tl.where(b < here.rows, {self.stored[access][0]}, {self.loaded[text]})"
        return self.loaded[text]

    def _store(self, task: Task, access: Access, value: str) -> None:
        module, place = self.module, access.place
        buffer, (column, *inside) = place.buffer, _along(place.width, scalar=self.job.whole)
        mask, address = self._mask(task, place, inside), self._address(task, access, column)
        self.stored[access] = f"rounded({value}, {module.pointer(buffer)})" if buffer.narrow else value, task
        if is_carry(buffer):
            ends = f"{mask} & (b >= {_SPANS[access.step]}.rows)"
            self.late.append(f"tl.store({self._address(task, access, column, final=True)}, {value}, {ends})")
        if buffer in module.layout.accumulated:
            self.loads.append(f"sum{len(self.sums)} = read({address}, {mask})")
            self.sums.append(f"tl.store({address}, sum{len(self.sums)} + {value}, {mask})")
            return
        stride = self.job.strides.get((task, place), 0)
        copies = [place.part(copy * stride, place.width) for copy in range(self.job.copies)]
        if any(own.overlaps(other) for own in copies for other in module.fetched):
            self.published.append(f"tl.store({address}, {value}, {mask})")
        elif buffer.per not in (Per.STEP, Per.CARRY):
            self.late.append(f"tl.store({address}, {value}, {mask})")

    def _sweep(self, task: Task, sweep: Sweep, prefix: str) -> None:
        known = {node: self._load(task, read) for node, read in zip(sweep.loads, task.reads, strict=True)}
        body, values = _Maths(known, self.module.recurrence.exact, prefix), []
        for at, store in enumerate(sweep.stores):
            values.append(body.value(store.node))
            if store.reduction:
                code, inside = store.reduction.upper(), f"n{sweep.width} < {sweep.width}"
                terms = f"tl.where({inside}, {values[-1]}, neutral({code}))"
                body.lines.append(f"{prefix}total{at} = reduce({terms}, 1, {code})")
                values[-1] = f"{prefix}total{at}"
        self.maths += body.lines
        for access, value in zip(task.writes, values, strict=True):
            self._store(task, access, value)

    def _products(self) -> Mapping[Task, list[str]]:
        module, tiling, totals = self.module, self.tiling, dict[Task, list[str]]()
        for at, group in enumerate(self.job.dots):
            assert tiling is not None
            task, operand, (_, _, depth, width, down, _) = group[0]
            n = f"n{width}"
            columns = emit.as_tuple(
                f"at({module.pointer(weight.name)}, {n}, {self._start(own, weight)}, {weight.across})"
                for own, _, weight in group
            )
            sizes = f"{down}, {depth}, {tiling.chunk(depth, len(group))}"
            held = "()"
            if tiling.held:
                count = sum(line.startswith("held") for line in module.holds)
                module.holds += [
                    *self._columns(),
                    f"held{count} = hold_weights({columns}, {n} < {width}, {sizes})",
                ]
                held = f"held[{count}]"
            rows = self._address(task, Access(operand, 0), "0")
            self.dots.append(
                f"dots{at} = product({rows}, b < here.rows, {columns}, {n} < {width}, {held}, {sizes})"
            )
            result = self._address(task, task.writes[0], n)
            self.dots.append(f"dots{at} = spread(dots{at}, {result}, b >= here.rows + batch + BLOCK_B)")
            for index, (own, _, _) in enumerate(group):
                # The other columns of a single number are zeros.
                total = f"dots{at}[{index}]" if width > 1 else f"tl.sum(dots{at}[{index}], 1, keep_dims=True)"
                totals.setdefault(own, []).append(total)
        return totals


def _along(width: int, scalar: bool) -> list[str]:
    """The columns of a vector, and their mask if they need one."""
    return ["tl.zeros((1, 1), tl.int32)"] if width == 1 and scalar else [f"n{width}", f"(n{width} < {width})"]


def job_constants(jobs: Sequence[Job], units: int) -> dict[str, object]:
    return {
        "BLOCK_H": units,
        "TILES": [job.tiles(units) for job in jobs],
        "WHOLE": [job.whole for job in jobs],
    }
