"""Launch code for templates/recurrence.h: one native call for each pass."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerswap.backends.cpp import build, emit
from layerswap.backends.cpp.launch import POOL, large, launch, threads_for
from layerswap.backends.cpp.structs import Array, Struct
from layerswap.engine import cpp_source
from layerswap.engine.geometry import BATCH_SIZES, step_starts
from layerswap.engine.recurrence import Extent, Recurrence, equal_sums, recurrence_of
from layerswap.engine.stages import Pass, Product, Stage, Sweep, weights_of
from layerswap.engine.step import Buffer, Per, Slice, Use, is_carry
from layerswap.ir import Ref, gradient, option, saved
from layerswap.programs.call import Call
from layerswap.programs.formulas import FormulaProgram
from layerswap.programs.stages import Stages, Value


def _integers(name: str, fields: str, **others: Any) -> Struct:
    return Struct(name, **dict.fromkeys(fields.split(), "i64"), **others)


# A *slot* is a place among the numbers and tensors that follow the arguments. Scratch has the slot -1.
_BUFFER = _integers("Buffer", "slot per width narrow summed final initial_narrow final_narrow")
# A slice of a buffer. A product's operand also says where its weights lie.
_ACCESS = _integers("Access", "buffer start writes weights offset depth down across")
# `count` accesses from `first`: a sweep's loads and stores, or a product's result and operands.
_STAGE = _integers("Stage", "first count width columns waits", sweep="void*")
_OUTER = _integers("Outer", "first slot start height width pitch columns")
_ARGUMENTS = _integers(
    "Arguments",
    "steps batch reverse chunk_steps crews lone_loop packs buffer_count access_count outer_count",
    ends=Array(3, "i64"),  # of the stages before the loop, in it and after it
    offsets="const i64*",  # each step's first row, then the number of rows; null if all steps are full
    buffers="const Buffer*",
    accesses="const Access*",
    stage_list="const Stage*",
    outers="const Outer*",
    pool=POOL,
)

_PRIVATE_WEIGHTS = 1 << 16  # up to this many, each thread's cache can hold all of the loop's weights
_PRIVATE_SAMPLES = 8  # with so many, a thread's products can wait for the shared cache instead
_FEW_WEIGHTS = 1 << 21  # a pass's weights and their gradients, of which each crew has a copy
_STEP_GRAIN = 1 << 16  # multiply-adds in one step that repay its barriers
_FEW_ROWS = 16  # do not repay packing the weights


@cache
def _with_slots(numbers: int, tensors: int) -> Struct:
    return Struct("", **_ARGUMENTS.fields, numbers=Array(numbers, "double"), tensors=Array(tensors, "void*"))


def driver_source(dtype: torch.dtype) -> str:
    structs = [_BUFFER, _ACCESS, _STAGE, _OUTER, _ARGUMENTS]
    return emit.assemble(cpp_source.TEMPLATES / "recurrence.h", dtype, structs)


class _Tables(NamedTuple):
    fields: dict[str, Any]  # of the arguments
    numbers: list[Buffer]
    tensors: list[tuple[str, Any]]  # what each slot holds: ("buffer", Buffer), ("final", ...) and so on


def specialisation(call: Call) -> tuple[Recurrence]:
    return (recurrence_of(call),)


def source(program: FormulaProgram, recurrence: Recurrence) -> str:
    return cpp_source.sweeps(recurrence)[0]


class Kernel:
    def __init__(self, library: ctypes.CDLL, program: FormulaProgram, recurrence: Recurrence) -> None:
        self.recurrence, self.step, self.library = recurrence, recurrence.step, library
        self.functions = cpp_source.sweeps(recurrence)[1]
        self.run = build.load("recurrence", driver_source(self.step.narrow)).run
        self._tables: dict[tuple[Any, ...], _Tables] = {}

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        call = stages.call
        specs, extent = call.program.kind.outputs(call), self.recurrence.extent(call)
        outputs = {
            name: large(stages, spec._replace(dtype=self._native(spec.dtype))) for name, spec in specs.items()
        }
        kept = {ref: large(stages, spec) for ref, spec in self.recurrence.saved_specs(extent).items() if save}
        narrow = {name for name, spec in specs.items() if self._native(spec.dtype) != self.step.real}
        self._launch(stages, self.recurrence.scheduled(False, False), outputs, narrow, kept)
        return {
            name: outputs[name]
            if spec.dtype == self._native(spec.dtype)
            else stages.add(Tensor.to, outputs[name], spec.dtype)
            for name, spec in specs.items()
        }, kept

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        recurrence, names = self.recurrence, self.recurrence.results_for(needs)
        plan, specs = recurrence.backward_for(names, on_gpu=False), recurrence.result_specs(stages.call)
        results = {name: large(stages, specs[name]) for name in plan.computed(names)}
        self._launch(
            stages, plan, results, {name for name in results if specs[name].dtype != self.step.real}, None
        )
        return recurrence.gradients(stages, needs, results | equal_sums(stages, plan, specs, results))

    def _native(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype == self.step.narrow else self.step.real

    def _launch(
        self,
        stages: Stages,
        plan: Pass,
        results: Mapping[str, Value],
        narrow_results: Collection[str],
        kept: Mapping[Ref, Value] | None,
    ) -> None:
        """`kept` is where the forward saves, and None in the backward."""
        recurrence, step = self.recurrence, self.step
        extent = recurrence.extent(stages.call)
        threads, crews, lone_loop, chunk_steps = _division(stages, plan, extent)
        carries = {buffer.name: buffer for buffer in plan.buffers if is_carry(buffer)}
        refs = {name: Ref(name) if kept is not None else gradient(name) for name in carries}
        starts_narrow = {
            n
            for n, ref in refs.items()
            if ref in stages.examples and stages.examples[ref].dtype == step.narrow
        }
        key: Any = (plan, threads // crews, lone_loop, frozenset(starts_narrow), frozenset(narrow_results))
        if key not in self._tables:
            self._tables[key] = self._tabulate(*key)
        tables = self._tables[key]

        def tensor(role: str, what: Any) -> Value | None:
            if role == "weights":
                return recurrence.read(stages, what, step.narrow)
            if role == "result" or what.use in (Use.OUTPUT, Use.GRADIENT):
                return results.get(what if role == "result" else what.name)
            if kept is not None and what.use is Use.SAVED:
                return kept.get(saved(what.name))
            narrow = what.name in starts_narrow if is_carry(what) else what.narrow
            return recurrence.source(stages, what, step.narrow if narrow else step.real)

        offsets = None
        if extent.packed:
            starts = stages.add(step_starts, stages.inputs[Ref(BATCH_SIZES)], extent.rows, extent.batch)
            offsets = stages.add(torch.tensor, starts, device="cpu")
        launch(
            stages,
            self.run,
            _with_slots(len(tables.numbers), len(tables.tensors)),
            threads,
            steps=extent.steps,
            batch=extent.batch,
            reverse=extent.reverse ^ (kept is None),
            chunk_steps=chunk_steps,
            crews=crews,
            lone_loop=lone_loop,
            packs=extent.rows >= _FEW_ROWS,
            offsets=offsets,
            numbers=[
                stages.inputs[option(b.name)] if b.use is Use.INPUT else float(b.name) for b in tables.numbers
            ],
            tensors=[tensor(*slot) for slot in tables.tensors],
            **tables.fields,
        )

    def _tabulate(
        self,
        plan: Pass,
        crew: int,
        lone_loop: bool,
        starts_narrow: Collection[str],
        ends_narrow: Collection[str],
    ) -> _Tables:
        loopers = 1 if lone_loop else crew
        plan = plan.with_split_products() if loopers > 1 else plan
        loads = {stage: cpp_source.loads_of(stage) for stage in plan.stages if isinstance(stage, Sweep)}
        buffers = list(
            dict.fromkeys(
                [*plan.buffers, *(place.buffer for own in loads.values() for place in own.values())]
            )
        )
        numbers, tensors = [buffer for buffer in buffers if buffer.per is Per.NUMBER], list[tuple[str, Any]]()
        accesses: list[dict[str, Any]] = []

        def slot(role: str, what: Any) -> int:
            if (role, what) not in tensors:
                tensors.append((role, what))
            return max(1, len(numbers)) + tensors.index((role, what))

        def describe(buffer: Buffer) -> dict[str, Any]:
            fields = {
                "per": buffer.per.value - 1,
                "width": buffer.width,
                "narrow": buffer.narrow,
                "summed": buffer.is_sum,
            }
            if buffer.per is Per.NUMBER:
                return fields | {"slot": numbers.index(buffer)}
            if is_carry(buffer):
                fields |= {
                    "initial_narrow": buffer.name in starts_narrow,
                    "final_narrow": buffer.name in ends_narrow,
                }
                fields["final"] = slot("result", buffer.name)
            return fields | {"slot": -1 if buffer.use is Use.SCRATCH else slot("buffer", buffer)}

        def access(place: Slice, **more: Any) -> None:
            accesses.append({"buffer": buffers.index(place.buffer), "start": place.start, **more})

        listed = []
        for part, team in ((plan.before, crew), (plan.loop, loopers), (plan.after, crew)):
            columns = {stage: _columns(stage, team, part is plan.loop) for stage in part}
            waits = _barriers(part, columns, repeats=part is plan.loop) if team > 1 else set()
            for stage in part:
                first, function = len(accesses), None
                if isinstance(stage, Product):
                    access(stage.result)
                    for operand, (name, start, depth, _, down, across) in stage.terms:
                        access(
                            operand,
                            weights=slot("weights", name),
                            offset=start,
                            depth=depth,
                            down=down,
                            across=across,
                        )
                else:
                    function = ctypes.cast(self.library[self.functions[stage]], ctypes.c_void_p).value
                    for place in loads[stage].values():
                        access(place)
                    for place in stage.writes:
                        access(place, writes=True)
                fields = {
                    "first": first,
                    "count": len(accesses) - first,
                    "width": stage.width,
                    "sweep": function,
                }
                listed.append(fields | {"columns": columns[stage], "waits": stage in waits})
        outers = []
        for (name, start, height, width, pitch, _), left, right in plan.outers:
            fields = {"first": len(accesses), "slot": slot("result", name), "start": start, "pitch": pitch}
            outers.append(
                fields | {"height": height, "width": width, "columns": crew if width > height else 1}
            )
            access(left)
            access(right)
        arguments = {
            "buffers": _table(_BUFFER, map(describe, buffers)),
            "accesses": _table(_ACCESS, accesses),
            "stage_list": _table(_STAGE, listed),
            "outers": _table(_OUTER, outers),
            "ends": [len(plan.before), len(plan.before) + len(plan.loop), len(listed)],
        }
        counts = {"buffer_count": len(buffers), "access_count": len(accesses), "outer_count": len(outers)}
        return _Tables(arguments | counts, numbers, tensors)


_interned: dict[bytes, Any] = {}


def _table(struct: Struct, rows: Iterable[Mapping[str, Any]]) -> int:
    """The address of an array of structs, which stays for as long as the libraries do."""
    data = b""
    for row in rows:
        flat = [0] * len(struct.format)
        struct.fill(row, flat)
        data += struct.packing.pack(*flat)
    return ctypes.addressof(
        _interned.setdefault(data, (ctypes.c_int64 * (len(data) // 8)).from_buffer_copy(data))
    )


def _division(stages: Stages, plan: Pass, extent: Extent) -> tuple[int, int, bool, int]:
    """The threads, the crews, whether one thread runs the loop alone, and the steps in a chunk."""
    in_loop = plan.weights_in_loop
    weights = weights_of(plan.stages) + sum(outer.result.depth * outer.result.width for outer in plan.outers)
    elements = sum(stage.width * len(stage.writes) for stage in plan.stages if isinstance(stage, Sweep))
    threads = threads_for(stages, max(extent.rows, 4) * weights // 16 + extent.rows * elements)
    cached = in_loop <= _PRIVATE_WEIGHTS or extent.batch >= _PRIVATE_SAMPLES * threads
    private = extent.steps > 1 and cached and weights <= _FEW_WEIGHTS
    crews = min(threads, extent.batch) if private and 2 * extent.batch > threads else 1
    threads = crews if crews > 1 else threads
    # Each chunk reads all the weights, and the gradients of all. Without any, it only bounds the tables.
    rows = 256 if weights <= _FEW_WEIGHTS else 1024
    lone_loop = crews == 1 and extent.batch * (in_loop or elements) < _STEP_GRAIN
    return threads, crews, lone_loop, min(extent.steps, max(1, rows * crews // extent.batch))


def _columns(stage: Stage, threads: int, in_loop: bool) -> int:
    """Into how many parts `threads` cut the stage's width. What is left of them shares out its rows."""
    if isinstance(stage, Sweep) and (stage.reduces or not in_loop):
        return 1
    return max(n for n in range(1, threads + 1) if threads % n == 0 and (n == 1 or stage.width >= 32 * n))


def _barriers(part: Sequence[Stage], columns: Mapping[Stage, int], repeats: bool) -> set[Stage]:
    """The stages that would race with what another thread did since the last barrier."""
    waits: set[Stage] = set()
    while True:
        touched, known = list[tuple[Slice, int, bool, Any]](), len(waits)
        for step in range(3 if repeats else 1):
            for stage in part:
                own = []
                for place, writes in (*((p, False) for p in stage.reads), *((p, True) for p in stage.writes)):
                    along = place.width == stage.width and (writes or isinstance(stage, Sweep))
                    owner = (
                        "rows" if columns[stage] == 1 else (columns[stage], *place[1:]) if along else object()
                    )
                    copy = (
                        (step + writes) % 2
                        if is_carry(place.buffer)
                        else step * (place.buffer.per is Per.ROW)
                    )
                    own += [] if place.buffer.is_sum else [(place, copy, writes, owner)]
                if any(
                    (a[2] or b[2]) and a[1] == b[1] and a[3] != b[3] and a[0].overlaps(b[0])
                    for a in own
                    for b in touched
                ):
                    waits.add(stage)
                touched = own if stage in waits else touched + own
        if len(waits) == known:
            return waits
