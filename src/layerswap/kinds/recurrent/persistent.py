"""Launch code for templates/persistent.py: one kernel for the whole recurrence."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import Launch, limits
from layerswap.kinds.recurrent.geometry import BATCH_SIZES
from layerswap.kinds.recurrent.tf32 import uses_tf32
from layerswap.kinds.recurrent.tiling import Sizes, Tiling
from layerswap.kinds.recurrent.triton_passes import Data, Recurrence, Rows
from layerswap.runtime.call import Call, Spec
from layerswap.runtime.stages import Stages, Value

MAX_SPINS = 1 << 24  # looks at a counter, several seconds' worth, before a program gives up on its group
_SPACING = 16  # each counter has a cache line of its own
_MOST_GROUPS = 65_535


def _precision(call: Call) -> str:
    if call.x.dtype != torch.float32 or limits(call.x).arch < 80:
        return "ieee"
    # Three TF32 products of split operands give float32's accuracy, and still run on tensor cores.
    return "tf32" if uses_tf32(call) else "tf32x3"


def sizes_of(call: Call) -> Sizes:
    item = call.x.element_size() * (2 if _precision(call) == "tf32x3" else 1)
    return Sizes(
        call.tensors["c"].shape[1], call.tensors["h"].shape[1], len(call.program.formula.gates), item
    )


class Persistent(Recurrence):
    def __init__(self, call: Call, tiling: Tiling) -> None:
        super().__init__(call)
        self.name, self.tiling, self.sizes, self.precision = (
            tiling.name,
            tiling,
            sizes_of(call),
            _precision(call),
        )
        self.split = self.cell.needs_rows and tiling.units < self.hidden

    @cached_property
    def source(self) -> str:
        tiling, (hidden, fed, gates, item) = self.tiling, self.sizes
        constants = emit.constants(
            SPLIT=int(self.split),
            CROWDED=tiling.slices == 4 and not self.split,
            BLOCK_B=tiling.rows,
            BLOCK_H=tiling.units,
            WHOLE=next_power_of_2(hidden),
            CHUNK_FED=tiling.chunk(fed, gates, item),
            CHUNK_HIDDEN=tiling.chunk(hidden, 1, item),
            CHUNK_GATES=tiling.chunk(gates * hidden, 1, item),
            SLICES=tiling.slices,
            HALVINGS=tiling.slices.bit_length() - 1,
            HELD=tiling.held,
            COOPERATIVE=tiling.cooperative,
            MAX_SPINS=MAX_SPINS,
            SPACING=_SPACING,
        )
        return self.render("persistent.py", f'{constants}PRECISION = tl.constexpr("{self.precision}")\n')

    def recur(self, stages: Stages, data: Data, rows: Rows, **arguments: Any) -> None:
        call, tiling, x = stages.call, self.tiling, stages.call.x
        batch, counters = len(call.tensors["c"]), None
        grid = (cdiv(self.hidden, tiling.units), min(cdiv(batch, tiling.rows), _MOST_GROUPS))
        if tiling.cooperative:
            # One program on each SM is sure to be resident, so none waits for one that cannot start.
            across = min(grid[0], limits(x).sms)
            grid = (across, min(grid[1], limits(x).sms // across))
            counters = stages.zeros(Spec(((1 + grid[1]) * _SPACING,), torch.int64))
        weights: list[Value | None] = [
            stages.read(name, x.dtype) for name in ("weight_hh", "weight_hr") if name in call.tensors
        ]
        if arguments["BACKWARD"]:
            weights = [
                stages.add(Tensor.contiguous, stages.add(Tensor.t, weight)) for weight in reversed(weights)
            ]
        passed = Spec((batch, len(call.tensors["weight_hh"])), call.program.signature.dtype)
        data = data._replace(
            passed=stages.empty(passed) if self.split else None,
            weight=weights[0],
            outer=weights[1] if self.projected else None,
            starts=rows.starts or stages.empty(Spec((1,), torch.int64)),
            counters=counters,
        )
        Launch(
            self,
            load.load(f"lstm_{call.program.formula.name}", self.source).recur,
            x,
            num_warps=tiling.warps,
            maxnreg=255,  # or the assembler spills to make room for a second program that never comes
            num_stages=3,
            enable_fp_fusion=self.cell.contract,
            launch_cooperative_grid=tiling.cooperative,
        ).stage(
            stages,
            grid,
            data=data,
            batch=batch,
            rows=len(x),
            steps=len(call.tensors[BATCH_SIZES]) if rows.starts else len(x) // batch,
            reverse=int(call.geometry.reverse),
            packed=int(rows.starts is not None),
            **arguments,
        )
