"""Launch code for templates/persistent.py: one kernel for the whole loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import Launch, limits, most_registers
from layerswap.engine.blas import uses_tf32
from layerswap.engine.geometry import BATCH_SIZES, step_starts
from layerswap.engine.phases import Job, Task, rotated
from layerswap.engine.recurrence import Recurrence, recurrence_of
from layerswap.engine.stages import Product, Stage
from layerswap.engine.step import Block
from layerswap.engine.tiling import Tiling
from layerswap.engine.triton_passes import Memory, Passes
from layerswap.engine.triton_source import Module, job_constants
from layerswap.ir import Ref
from layerswap.programs.call import Call
from layerswap.programs.layout import Spec
from layerswap.programs.stages import Value

MAX_SPINS = 1 << 24  # looks at a counter, several seconds' worth, before a program gives up on its group
_SPACING = 16  # each counter has a cache line of its own
_MOST_GROUPS = 65_535


def _precision(call: Call) -> str:
    if recurrence_of(call).step.narrow != torch.float32 or limits(call.x).arch < 80:
        return "ieee"
    # Three TF32 products of split operands give float32's accuracy, and still run on tensor cores.
    return "tf32" if uses_tf32(call) else "tf32x3"


def item_size(call: Call) -> int:
    return recurrence_of(call).step.narrow.itemsize * (2 if _precision(call) == "tf32x3" else 1)


def loops_of(recurrence: Recurrence) -> list[list[Task]]:
    return [
        rotated(recurrence.scheduled(backward, True).with_split_products().loop) for backward in (False, True)
    ]


def _with_summed_axis_last(loop: Sequence[Task]) -> tuple[list[Task], dict[str, Block]]:
    """A dot loads its weights fastest so.

    Also returns, by their new names, the matrices to copy transposed.
    """
    alike = defaultdict[tuple[str, int], list[Block]](list)
    for task in loop:
        for _, weight in task.stage.terms if isinstance(task.stage, Product) else ():
            alike[weight.name, weight.down] += [weight] if weight.down > 1 == weight.across else []
    turned, copies = dict[Block, Block](), dict[str, Block]()
    for (name, down), blocks in alike.items():
        first = min((block.start for block in blocks), default=0)
        corners = {block: divmod(block.start - first, down) for block in blocks}
        height = max((top + block.depth for block, (top, _) in corners.items()), default=0)
        width = max((left + block.width for block, (_, left) in corners.items()), default=0)
        inside = any((top + b.depth, left + b.width) == (height, width) for b, (top, left) in corners.items())
        if inside and width <= down:
            copies[copy := f"{name} turned {down}"] = Block(name, first, height, width, down, 1).T
            turned |= {
                b: Block(copy, left * height + top, b.depth, b.width, 1, height)
                for b, (top, left) in corners.items()
            }

    def changed(stage: Stage) -> Stage:
        if not isinstance(stage, Product):
            return stage
        return replace(
            stage, terms=tuple((operand, turned.get(weight, weight)) for operand, weight in stage.terms)
        )

    return [task._replace(stage=changed(task.stage)) for task in loop], copies


class _Loop(NamedTuple):
    module: Module
    source: str
    jobs: list[Job]
    copies: dict[str, Block]


class Persistent(Passes):
    def __init__(self, call: Call, tiling: Tiling, last_resort: bool = False) -> None:
        super().__init__(call, last_resort)
        self.name, self.tiling, self.precision = tiling.name, tiling, _precision(call)

    @cached_property
    def _loops(self) -> list[_Loop]:
        found, tiling = [], self.tiling
        for tasks, layout in zip(loops_of(self.recurrence), self.layouts, strict=True):
            tasks, copies = _with_summed_axis_last(tasks)
            phases = tiling.phases(tasks)
            jobs = [job for phase in phases for job in phase]
            constants = emit.constants(
                JOBS=len(jobs),
                STARTS=[int(job is phase[0]) for phase in phases for job in phase],
                ENDS=[int(job is phase[-1]) for phase in phases for job in phase],
                AHEAD=int(any(task.ahead for task in tasks)),
                BLOCK_B=tiling.rows,
                **job_constants(jobs, tiling.units),
                SLICES=tiling.slices,
                HALVINGS=tiling.slices.bit_length() - 1,
                HELD=tiling.held,
                TENSOR_CORES=tiling.tensor_cores,
                IN_FLIGHT=tiling.in_flight,
                JOINED=tiling.joined,
                COOPERATIVE=tiling.cooperative,
                MAX_SPINS=MAX_SPINS,
                SPACING=_SPACING,
            )
            module = Module(self.recurrence, layout, jobs, jobs, tiling)
            source = module.source(
                "persistent.py", f'{constants}PRECISION = tl.constexpr("{self.precision}")\n'
            )
            found.append(_Loop(module, source, jobs, copies))
        return found

    def loop_sources(self, backward: bool) -> list[str]:
        return [self._loops[backward].source]

    def loops(self, each: Sequence[Memory]) -> None:
        if self.tiling.paired:
            self.loop(*each)
        else:
            super().loops(each)

    def loop(self, memory: Memory, twin: Memory | None = None) -> None:
        stages, tiling, extent, x = memory.stages, self.tiling, memory.extent, memory.stages.call.x
        module, source, jobs, copies = self._loops[memory.backward]
        each = [memory, twin] if twin else [memory]
        for own in each:
            for name, block in copies.items():
                own.values[name] = stages.add(Tensor.contiguous, own.block(own[block.name], block))
        grid = (
            max(job.tiles(tiling.units) for job in jobs),
            min(cdiv(extent.batch, tiling.rows), _MOST_GROUPS),
        )
        counters = None
        if tiling.cooperative:
            # One program on each SM is sure to be resident, so none waits for one that cannot start.
            sms = limits(x).sms // len(each)
            across = min(grid[0], sms)
            grid = across, min(grid[1], sms // across)
            assert not tiling.held or all(job.tiles(tiling.units) <= across for job in jobs if job.dots)
            counters = stages.zeros(Spec((len(each), grid[1], _SPACING), torch.int64))
        if extent.packed:
            starts = stages.add(_starts, stages.inputs[Ref(BATCH_SIZES)], extent.rows, extent.batch, x.device)
        else:
            starts = stages.empty(Spec((1,), torch.int64))
        Launch(
            self,
            load.load(stages.call.program.name, source).recur,
            stages,
            num_warps=tiling.warps,
            maxnreg=most_registers(tiling.warps),  # or it spills to make room for a second program
            num_stages=3,
            enable_fp_fusion=module.contracts,
            launch_cooperative_grid=tiling.cooperative,
            debug=tiling.cooperative,  # or Triton drops the barrier's assertion
            sanitize_overflow=False,
        ).stage(
            stages,
            (*grid, len(each)),
            **memory.arguments(module) | {"data": self._data(memory, module)},
            twin=self._data(twin, module) if twin else (),
            starts=starts,
            counters=counters or starts,
            steps=extent.steps,
            reverse=int(extent.reverse ^ memory.backward),
            packed=int(extent.packed),
        )

    def _data(self, memory: Memory, module: Module) -> tuple[Value, ...]:
        """Weights that the kernel would load at every step are rounded once, here."""
        rounds = self.precision == "tf32" and not self.tiling.held
        return tuple(
            memory.stages.add(_for_truncation, value) if rounds and isinstance(pointer, str) else value
            for pointer, value in zip(module.pointers, memory.data(module), strict=True)
        )


def _for_truncation(weights: Tensor) -> Tensor:
    """Half a TF32 unit larger, so that cutting off the last 13 bits rounds to nearest. NaN stays NaN."""
    sign_and_exponent = weights.view(torch.int32).bitwise_and(-(1 << 23)).view(torch.float32)
    return weights.add(sign_and_exponent, alpha=2**-11)


def _starts(sizes: Tensor, rows: int, batch: int, device: torch.device) -> Tensor:
    table = torch.tensor(step_starts(sizes, rows, batch), device="cpu")
    # The host need not wait, and PyTorch never reuses pinned memory that a captured CUDA graph copies from.
    return (table.pin_memory() if device.type == "cuda" else table).to(device, non_blocking=True)
