"""A recurrence's passes on CUDA: cuBLAS's products and a few sweeps around a loop, which each variant runs
its way.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import Launch, Variant, number
from layerswap.engine import blas, directions
from layerswap.engine.phases import Job, Task, phases
from layerswap.engine.recurrence import Recurrence, equal_sums, recurrence_of
from layerswap.engine.stages import Pass, Product, Stage
from layerswap.engine.step import Block, Buffer, Per, Slice, Use, is_carry
from layerswap.engine.triton_source import Final, Layout, Module, Pointer, job_constants
from layerswap.ir import Ref, option, saved
from layerswap.programs.call import Call
from layerswap.programs.layout import Spec
from layerswap.programs.stages import Stages, Value

SLOTS = 3  # see `Span` in templates/tiles.py
_BLOCK = 256


def layout_of(plan: Pass, backward: bool) -> Layout:
    outside = {place.buffer for stage in (*plan.before, *plan.after) for place in stage.writes}
    use = Use.ARRIVING if backward else Use.SAVED
    return Layout(
        {buffer for buffer in plan.buffers if buffer.is_sum and buffer not in outside},
        [buffer for buffer in plan.buffers if buffer.use is use and buffer.per is Per.ROW],
    )


class Sweeps:
    """One launch of templates/stepwise.py."""

    def __init__(
        self, recurrence: Recurrence, layout: Layout, jobs: Sequence[Job], loop: Sequence[Job]
    ) -> None:
        self.module = Module(recurrence, layout, jobs, loop, None)
        self.stages = {task.stage for job in jobs for task in job.tasks}
        units = min(_BLOCK, next_power_of_2(max(job.width for job in jobs)))
        widest = max(next_power_of_2(job.width) if job.whole else units for job in jobs)
        self.rows, self.tiles = max(1, _BLOCK // widest), max(job.tiles(units) for job in jobs)
        self.warps = min(16, self.rows * widest // 64)
        constants = emit.constants(JOBS=len(jobs), BLOCK_B=self.rows, **job_constants(jobs, units))
        self.source = self.module.source("stepwise.py", constants)

    def launch(self, variant: Variant, stages: Stages) -> Launch:
        kernel = load.load(stages.call.program.name, self.source).step
        return Launch(variant, kernel, stages, num_warps=self.warps, enable_fp_fusion=self.module.contracts)

    def grid(self, rows: int) -> tuple[int, int, int]:
        return cdiv(rows, self.rows), self.tiles, 1


def launches(
    recurrence: Recurrence, layout: Layout, tasks: Sequence[Task], in_loop: bool
) -> list[Product | Sweeps]:
    """Each product for cuBLAS, and the sweeps between them in as few launches as they allow."""
    found: list[Any] = []
    for is_product, run in groupby(tasks, lambda task: isinstance(task.stage, Product)):
        own = list(run)
        found += [task.stage for task in own] if is_product else phases(own)
    jobs = [job for one in found for job in ([Job([Task(one)])] if isinstance(one, Product) else one)]
    loop = jobs if in_loop else []
    return [one if isinstance(one, Product) else Sweeps(recurrence, layout, one, loop) for one in found]


class Memory:
    """The tensors of one pass in one direction, as values of its plan. `results` gains each on first use."""

    def __init__(
        self, stages: Stages, backward: bool, layout: Layout, specs: dict[str, Spec], save: bool
    ) -> None:
        self.stages, self.backward, self.layout, self.specs, self.save = stages, backward, layout, specs, save
        self.recurrence = recurrence_of(stages.call)
        self.extent = self.recurrence.extent(stages.call)
        self.results: dict[str, Value] = {}
        self.values: dict[Pointer, Value] = {}
        self.absent: set[Buffer] = set()

    def result(self, name: str) -> Value:
        if name not in self.results:
            self.results[name] = self.stages.empty(self.specs[name])
        return self.results[name]

    def __getitem__(self, pointer: Pointer) -> Value:
        if pointer not in self.values:
            self.values[pointer] = self._make(pointer)
        return self.values[pointer]

    def _make(self, pointer: Pointer) -> Value:
        stages, recurrence, (rows, batch, *_) = self.stages, self.recurrence, self.extent
        if isinstance(pointer, str):
            return recurrence.read(stages, pointer, recurrence.step.narrow)
        if isinstance(pointer, Final):
            return self.result(pointer.carry.name)
        buffer, dtype = pointer, recurrence.step.dtype(pointer)
        if buffer.per in (Per.CARRY, Per.STEP):
            spec = Spec((SLOTS, batch, buffer.width), dtype)
            if not is_carry(buffer):
                return stages.empty(spec)
            start = recurrence.source(stages, buffer, None)
            return stages.add(_fill_slots, stages.empty(spec), start) if start else stages.zeros(spec)
        if buffer in self.layout.accumulated:
            return stages.zeros(Spec((batch, buffer.width), dtype))
        if buffer.use is Use.SCRATCH or buffer.is_sum or (buffer.use is Use.SAVED and self.save):
            return stages.empty(Spec((rows, buffer.width), dtype))
        if buffer.use in (Use.OUTPUT, Use.GRADIENT):
            return self.result(buffer.name)
        if found := recurrence.source(stages, buffer, dtype):
            return found
        self.absent.add(buffer)
        return stages.empty(Spec((1,), dtype))

    def data(self, module: Module) -> tuple[Value, ...]:
        return tuple(self[pointer] for pointer in module.pointers)

    def arguments(self, module: Module) -> dict[str, Any]:
        """Those that every kernel takes."""
        return {
            "data": self.data(module),
            "numbers": tuple(number(self.stages, option(buffer.name)) for buffer in module.numbers),
            "present": sum(
                1 << at for at, buffer in enumerate(self.layout.optional) if buffer not in self.absent
            ),
            "batch": self.extent.batch,
        }

    def rows_of(self, place: Slice, transposed: bool = False) -> Value:
        rows = SLOTS * self.extent.batch if place.buffer.per in (Per.CARRY, Per.STEP) else self.extent.rows
        block = Block("", place.start, rows, place.width, place.buffer.width, 1)
        return self.block(self[place.buffer], block.T if transposed else block)

    def block(self, tensor: Value, block: Block) -> Value:
        return self.stages.add(_strided, tensor, block.start, block[2:4], block[4:])

    def multiply(self, a: Value, b: Value, out: Value, add: bool = False) -> None:
        self.stages.switch(blas.switches)
        self.stages.add(blas.multiply, a, b, out, blas.math_mode(self.stages.call), add)


def _fill_slots(slots: Tensor, start: Tensor) -> Tensor:
    return slots.copy_(start if start.dim() == 2 else start.reshape(slots.shape[1:]))


def _strided(tensor: Tensor, start: int, shape: tuple[int, int], strides: tuple[int, int]) -> Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + start)


def _summed(rows: Tensor, samples: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    total = torch.empty(shape, dtype=dtype, device=rows.device)
    torch.sum(rows.unflatten(0, (-1, samples)), 0, dtype=dtype, out=total.view(samples, -1))
    return total


class Passes(Variant):
    """One recurrence, for any batch and length."""

    def __init__(self, call: Call, last_resort: bool = False) -> None:
        self.last_resort = last_resort
        self.recurrence = recurrence = recurrence_of(call)
        self.plans = [recurrence.scheduled(backward, True) for backward in (False, True)]
        self.layouts = [layout_of(plan, bool(backward)) for backward, plan in enumerate(self.plans)]

    @abstractmethod
    def loop_sources(self, backward: bool) -> list[str]: ...

    @abstractmethod
    def loop(self, memory: Memory) -> None:
        """Run all steps."""

    def loops(self, each: Sequence[Memory]) -> None:
        """Those of `each` direction."""
        for memory in each:
            self.loop(memory)

    @cached_property
    def _around(self) -> list[list[list[Product | Sweeps]]]:
        """For each pass, what runs before the loop and after it."""
        return [
            [
                launches(self.recurrence, layout, [*map(Task, part)], False)
                for part in (plan.before, plan.after)
            ]
            for plan, layout in zip(self.plans, self.layouts, strict=True)
        ]

    @cached_property
    def source(self) -> str:
        parts = []
        for backward, around in enumerate(self._around):
            before, after = ([one.source for one in part if isinstance(one, Sweeps)] for part in around)
            title = f"# ---- a kernel of the {'backward' if backward else 'forward'} ----\n"
            parts += [title + text for text in (*before, *self.loop_sources(bool(backward)), *after)]
        return "\n\n".join(parts)

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        outputs, buffers = stages.call.program.kind.outputs, self.recurrence.saved.buffers if save else ()
        each = [
            Memory(own, False, self.layouts[0], outputs(own.call), save)
            for own in directions.stages_of(stages)
        ]
        self._run(each, [self.plans[0]] * len(each))
        results = [{name: memory.result(name) for name in memory.specs} for memory in each]
        kept = [{saved(buffer.name): memory[buffer] for buffer in buffers} for memory in each]
        return directions.joined_outputs(stages, results), directions.joined_saved(kept)

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        recurrence, own_needs = self.recurrence, directions.needs_of(stages.call, needs)
        each = [
            Memory(own, True, self.layouts[1], self._gradient_specs(own.call), False)
            for own in directions.stages_of(stages)
        ]
        plans = [recurrence.backward_for(recurrence.results_for(own), on_gpu=True) for own in own_needs]
        self._run(each, plans)
        return directions.joined_gradients(stages, needs, [*map(self._gradients, each, plans, own_needs)])

    def _gradient_specs(self, call: Call) -> dict[str, Spec]:
        step, specs = self.recurrence.step, self.recurrence.result_specs(call)
        for name in (*step.matrices, *(buffer.name for buffer in step.backward if buffer.is_sum)):
            # Or autograd would convert it.
            if name in call.tensors and call.tensors[name].dtype == step.narrow:
                specs[name] = specs[name]._replace(dtype=step.narrow)
        return specs

    def _gradients(self, memory: Memory, plan: Pass, needs: Collection[str]) -> dict[str, Value]:
        """Once the stages of `plan` have run: the sums over all rows."""
        recurrence, stages, specs = self.recurrence, memory.stages, memory.specs
        for block, left, right in plan.outers:
            out = memory.block(memory.result(block.name), block)
            memory.multiply(memory.rows_of(left, transposed=True), memory.rows_of(right), out)
        found, computed = memory.results, plan.computed(recurrence.results_for(needs))
        for buffer in recurrence.step.backward:
            if buffer.is_sum and buffer.name in computed:
                rows = plan.aliases.get(buffer)
                terms = memory.rows_of(rows) if isinstance(rows, Slice) else memory[buffer]
                samples = memory.extent.batch if buffer.per is Per.SAMPLE else 1
                found[buffer.name] = stages.add(_summed, terms, samples, *specs[buffer.name][:2])
        return recurrence.gradients(stages, needs, found | equal_sums(stages, plan, specs, found))

    def _run(self, each: Sequence[Memory], wanted: Sequence[Pass]) -> None:
        backward = each[0].backward
        before, after = self._around[backward]
        for memory, plan in zip(each, wanted, strict=True):
            self._on_all_rows(memory, before, plan.stages)
        if self.plans[backward].loop:
            self.loops(each)
        for memory, plan in zip(each, wanted, strict=True):
            self._on_all_rows(memory, after, plan.stages)

    def _on_all_rows(
        self, memory: Memory, part: Sequence[Product | Sweeps], wanted: Collection[Stage]
    ) -> None:
        rows = memory.extent.rows
        for one in part:
            if isinstance(one, Product) and one in wanted:
                out = memory.rows_of(one.result)
                for at, (operand, weight) in enumerate(one.terms):
                    memory.multiply(
                        memory.rows_of(operand), memory.block(memory[weight.name], weight), out, at > 0
                    )
            elif isinstance(one, Sweeps) and not one.stages.isdisjoint(wanted):
                spans = {"start": 0, "rows": rows, "next_start": 0, "next_rows": 0, "last_rows": 0, "slot": 0}
                launch = one.launch(self, memory.stages)
                launch.stage(memory.stages, one.grid(rows), **memory.arguments(one.module), **spans)
