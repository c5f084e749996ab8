"""Launch an LSTM: whole-sequence matrix products around one kernel for the recurrence in each direction."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerswap.backends.call import Call, Tensors, empty_saved
from layerswap.backends.eager import without_autocast
from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import (
    Limits,
    cdiv,
    dtypes,
    interpreting,
    limits,
    on_device,
    packed,
    power_of_two,
    uses_tf32,
)
from layerswap.backends.triton.lstm_maths import cell_of
from layerswap.backends.triton.lstm_rows import Rows, rows_of
from layerswap.backends.triton.lstm_tiling import Sizes, Tiling, tilings

PATIENCE = 1 << 24  # looks at a counter, several seconds' worth, before a program gives up on its group
_SPACING = 16  # each counter has a cache line of its own
_MOST_GROUPS = 65_535


class _Data(NamedTuple):
    """The tensors of templates/lstm.py, all contiguous. Those that a launch has no use for are None."""

    gates: Tensor  # [rows, G H]: W x, which the forward turns into the gates unless the cell is `apart`
    from_hidden: Tensor | None  # [rows, G H]: U h
    fed: Tensor  # [rows, FED]: the h that each row starts from
    states: Tensor  # [STATES, rows, H]: likewise
    folds: Tensor | None  # [rows, FOLDS]
    units: Tensor | None  # [UNITS, H]
    per_step: tuple[Tensor, ...]  # [rows, H] each
    per_sequence: tuple[Tensor, ...]  # [B, H] each
    per_row: tuple[Tensor, ...]  # [rows] each
    starts: Tensor  # [steps + 1], read only for packed input
    counters: Tensor | None  # of the programs that have left, then of each group's meetings
    passed: Tensor | None  # [B, G H]: a product, on its way to the phase of the cell
    weight: Tensor  # of the product that the cell takes, with the summed axis last
    outer: Tensor | None  # of the product that a projection adds
    y: Tensor | None = None
    finals: tuple[Tensor, ...] = ()  # [B, H] each; h is not yet projected
    dy: Tensor | None = None
    dgates: Tensor | None = None
    dhidden: Tensor | None = None  # the gradient of U h, which is `dgates` unless the cell is `apart`
    dfed: Tensor | None = None  # [rows, FED]: the gradient of each row's projected h
    unprojected: Tensor | None = None  # [rows, H]: each row's h
    carried: Tensor | None = None  # [B, 1 + STATES + LEARNED, H]


def variant_key(call: Call) -> Hashable:
    return call.tensors["weight_hh"].shape, dtypes(call), uses_tf32(call.tensors["x"].dtype)


def variants(call: Call) -> list[Recurrence]:
    offered = tilings(_sizes(call), cell_of(call.program).needs_rows, _limits(call.tensors["x"]))
    return [Recurrence(call, tiling) for tiling in offered]


def _limits(x: Tensor) -> Limits:
    # The interpreter runs one program at a time, so none may wait for another.
    return limits(x)._replace(processors=1) if interpreting() else limits(x)


def _precision(x: Tensor) -> str:
    if x.dtype != torch.float32 or 0 < limits(x).arch < 80:
        return "ieee"
    # Three TF32 products of split operands give float32's accuracy, and still run on tensor cores.
    return "tf32" if uses_tf32(x.dtype) else "tf32x3"


def _sizes(call: Call) -> Sizes:
    tensors, x = call.tensors, call.tensors["x"]
    item = x.element_size() * (2 if _precision(x) == "tf32x3" else 1)
    return Sizes(tensors["c"].shape[1], tensors["h"].shape[1], len(call.program.formula.gates), item)


class Recurrence:
    """One cell at one hidden size and dtype, with one tiling, for any batch and length."""

    def __init__(self, call: Call, tiling: Tiling) -> None:
        x = call.tensors["x"]
        self.cell, self.sizes, self.tiling = cell_of(call.program), _sizes(call), tiling
        self.name, self.last_resort = tiling.name, tiling.mode == "stepwise"
        self.projected = call.program.signature.projected
        self.split = self.cell.needs_rows and tiling.units < self.sizes.hidden
        self.processors, self.precision = _limits(x).processors, _precision(x)

    @cached_property
    def source(self) -> str:
        cell, tiling, program = self.cell, self.tiling, self.cell.program
        hidden, fed, gates, item = self.sizes
        constants = emit.constants(
            HIDDEN=hidden,
            FED=fed,
            GATES=gates,
            STATES=len(cell.states) - 1,
            UNITS=sum(cell.units.values()),
            LEARNED=sum(cell.learned.values()),
            FOLDS=cell.folds,
            APART=program.apart,
            BIASED="bias" not in program.signature.absent,
            PROJECTED=int(self.projected),
            SPLIT=int(self.split),
            BLOCK_B=tiling.rows,
            BLOCK_H=tiling.units,
            WHOLE=power_of_two(hidden),
            CHUNK_FED=tiling.chunk(fed, gates, item),
            CHUNK_HIDDEN=tiling.chunk(hidden, 1, item),
            CHUNK_GATES=tiling.chunk(gates * hidden, 1, item),
            SLICES=tiling.slices,
            HELD=tiling.held,
            COOPERATIVE=tiling.mode == "cooperative",
            PATIENCE=PATIENCE,
            SPACING=_SPACING,
        )
        constants += f'PRECISION = tl.constexpr("{self.precision}")\n'
        return load.render("lstm", program.signature.dtype, constants, *cell.maths)

    @cached_property
    def _module(self) -> Any:
        return load.load(f"lstm_{self.cell.program.formula.name}", self.source)

    @cached_property
    def _launch_options(self) -> dict[str, Any]:
        return {
            "num_warps": self.tiling.warps,
            "maxnreg": 255,  # or the assembler spills to make room for a second program that never comes
            "num_stages": 3,
            "enable_fp_fusion": emit.may_contract(self.cell.schedule.forward, self.cell.schedule.backward),
            "launch_cooperative_grid": self.tiling.mode == "cooperative",
        }

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        tensors, names = call.tensors, self.cell.states
        x = tensors["x"]
        with on_device(x), without_autocast(x.device.type):
            rows, saved = rows_of(call), empty_saved(call)
            gates, _, fed, states, _ = saved
            _multiply(x, _operand(call, "weight_ih").T, gates)
            fed[rows.first] = tensors["h"].to(x.dtype)
            for at, name in enumerate(names[1:]):
                states[at, rows.first] = tensors[name].to(states.dtype)
            y = x.new_empty(x.shape[0], self.sizes.hidden)
            finals = tuple([x.new_empty(tensors["c"].shape) for _ in names])
            weight = _operand(call, "weight_hh").contiguous()
            outer = _operand(call, "weight_hr").contiguous() if self.projected else None
            self._run(self._module.lstm_forward, call, rows, saved, weight, outer, y=y, finals=finals)
            outputs = {"y": y, **dict(zip(names, finals, strict=True))}
            if outer is not None:
                outputs["h"] = finals[0] @ outer.T
        return outputs, saved if save else []

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        x = call.tensors["x"]
        with on_device(x), without_autocast(x.device.type):
            rows = rows_of(call)
            made = self._recur_backward(call, rows, saved, grads)
            return {name: self._gradient(name, call, rows, saved, made) for name in needs}

    def _recur_backward(self, call: Call, rows: Rows, saved: Sequence[Tensor], grads: Tensors) -> Tensors:
        cell, x, (gates, _, fed, states, _) = self.cell, call.tensors["x"], saved
        batch, hidden = call.tensors["c"].shape
        carried = states.new_zeros(batch, len(cell.states) + sum(cell.learned.values()), hidden)
        for at, name in enumerate(cell.states):
            if at or not self.projected:
                carried[:, at] = grads[name]
        made = {"dy": grads["y"].to(x.dtype).contiguous(), "dgates": x.new_empty(gates.shape)}
        made["dhidden"] = x.new_empty(gates.shape) if call.program.apart else made["dgates"]
        weight, outer = _operand(call, "weight_hh").T.contiguous(), None
        if self.projected:
            weight, outer = _operand(call, "weight_hr").T.contiguous(), weight
            made |= {"dfed": torch.empty_like(fed), "unprojected": x.new_empty(x.shape[0], hidden)}
            made["dfed"][rows.last] = grads["h"].to(x.dtype)
        made["carried"] = carried
        self._run(self._module.lstm_backward, call, rows, saved, weight, outer, **made)
        return made

    def _gradient(self, name: str, call: Call, rows: Rows, saved: Sequence[Tensor], made: Tensors) -> Tensor:
        cell, carried, dgates, dhidden = self.cell, made["carried"], made["dgates"], made["dhidden"]
        if name == "x":
            return dgates @ _operand(call, "weight_ih")
        if name == "weight_ih":
            return dgates.T @ call.tensors["x"]
        if name == "weight_hh":
            return dhidden.T @ saved[2]
        if name == "weight_hr":
            return made["dfed"].T @ made["unprojected"]
        if name == "h":
            through_gates = dhidden[rows.first] @ _operand(call, "weight_hh")
            return through_gates if self.projected else carried[:, 0] + through_gates
        if name in cell.states:
            return carried[:, cell.states.index(name)]
        if name == "bias" and not call.program.apart:
            return dgates.sum(0, dtype=carried.dtype)
        at = len(cell.states)
        for learned, count in cell.learned.items():
            if learned == name:
                return carried[:, at : at + count].sum(0).view(call.tensors[name].shape)
            at += count
        return torch.zeros_like(call.tensors[name])

    def _run(
        self,
        kernel: Any,
        call: Call,
        rows: Rows,
        saved: Sequence[Tensor],
        weight: Tensor,
        outer: Tensor | None,
        **own: Any,
    ) -> None:
        cell, tiling, tensors = self.cell, self.tiling, call.tensors
        gates, from_hidden, fed, states, folds = saved
        batch, hidden = tensors["c"].shape
        grid = (cdiv(hidden, tiling.units), min(cdiv(batch, tiling.rows), _MOST_GROUPS))
        counters = None
        if tiling.mode == "cooperative":
            # One program on each processor is sure to be resident, so none waits for one that cannot start.
            across = min(grid[0], self.processors)
            grid = (across, min(grid[1], self.processors // across))
            counters = gates.new_zeros((1 + grid[1]) * _SPACING, dtype=torch.int64)
        units = [tensors[name].reshape(-1, hidden) for name in cell.units]
        data = _Data(
            gates,
            from_hidden if call.program.apart else None,
            fed,
            states,
            folds if cell.folds else None,
            (torch.cat(units) if len(units) > 1 else units[0].contiguous()) if units else None,
            tuple([tensors[name].contiguous() for name in cell.per_step]),
            tuple([tensors[name].contiguous() for name in cell.per_sequence]),
            tuple([tensors[name].contiguous() for name in cell.per_row]),
            gates.new_empty(1, dtype=torch.int64) if rows.starts is None else rows.starts,
            counters,
            gates.new_empty(batch, gates.shape[1]) if self.split else None,
            weight,
            outer,
            **own,
        )
        program = call.program
        options = tuple([packed(call.scalars[f"option.{name}"], gates.dtype) for name in program.runtime])
        sizes = (batch, gates.shape[0], rows.steps, int(call.reverse), int(rows.starts is not None))
        phases = rows.steps * (1 + self.split + self.projected)
        each = 1 if tiling.mode == "stepwise" else phases
        for first in range(0, phases, each):
            kernel[grid](data, options, *sizes, first, first + each, **self._launch_options)


def _operand(call: Call, name: str) -> Tensor:
    return call.tensors[name].to(call.tensors["x"].dtype)


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    """The product of 16-bit operands is kept in float32, as it was summed."""
    if a.dtype == out.dtype:
        torch.mm(a, b, out=out)
    elif not a.is_cpu and (a.dtype == torch.float16 or limits(a).arch >= 80):
        torch.mm(a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a.to(out.dtype), b.to(out.dtype), out=out)
