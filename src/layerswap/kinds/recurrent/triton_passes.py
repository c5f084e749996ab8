"""An LSTM's passes on CUDA: whole-sequence products around a recurrence, which each variant runs its way."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerswap.backends.triton import emit, load
from layerswap.backends.triton.launch import Variant, number
from layerswap.ir import Ref, gradient, option, saved
from layerswap.kinds.recurrent import passes, tf32
from layerswap.kinds.recurrent.geometry import BATCH_SIZES, step_starts
from layerswap.kinds.recurrent.passes import BIASES, FROM_HIDDEN, GATES, REDUCTIONS, Matrix, matrix
from layerswap.kinds.recurrent.triton_source import cell_of
from layerswap.runtime.call import Call, Spec
from layerswap.runtime.stages import Stages, Value

_TEMPLATES = Path(__file__).with_name("templates")


class Data(NamedTuple):
    """The tensors of the templates, all contiguous. Those that a launch has no use for are None."""

    gates: Any  # [rows, G H]: W x, which the forward turns into the gates unless the terms are separate
    from_hidden: Any  # [rows, G H]: U h
    reductions: Any  # [rows, REDUCTIONS]
    states: Any  # [rows, FED], then [rows, H] each: what each row starts from
    biases: Any  # [G H] each
    units: Any  # [*lead, H] each: the parameters
    per_step: Any  # [rows, H] each
    per_sequence: Any  # [B, H] each
    per_row: Any  # [rows] each
    y: Any = None
    finals: Any = ()  # [B, H] each; h is not yet projected
    arriving: Any = ()  # the gradient of y, and those of the final states if there is a single step
    dgates: Any = None
    dhidden: Any = None  # the gradient of U h, which is `dgates` unless the terms are separate
    dfed: Any = None  # [rows, FED]: the gradient of each row's projected h
    unprojected: Any = None  # [rows, H]: each row's h
    carried: Any = ()  # [B, H] each: the gradients of the states
    sums: Any = ()  # [B, *lead, H] each: those of the parameters
    passed: Any = None  # [B, G H]: a product, on its way to the cell
    weight: Any = None  # of the product that the cell takes, with the summed axis last
    outer: Any = None  # of the product that a projection adds
    starts: Any = None  # [steps + 1], read only for packed input
    counters: Any = None  # of the programs that have left, then one for each group's grid barrier


class Rows(NamedTuple):
    """Slices or tensors of indices, as constants or values of a plan."""

    starts: Any  # `step_starts` on the device, for packed input
    first: Any  # each sample's row in the first step that it takes
    last: Any


def _rows(stages: Stages) -> Rows:
    call = stages.call
    count, batch, starts = len(call.x), len(call.tensors["c"]), None
    earliest = slice(0, batch)
    latest: Any = slice(count - batch, count)
    if BATCH_SIZES in call.tensors:
        tables = stages.add(_packed_rows, stages.inputs[Ref(BATCH_SIZES)], count, batch, call.x.device)
        starts, latest = stages.unpack(tables, 2)
    return Rows(starts, latest, earliest) if call.geometry.reverse else Rows(starts, earliest, latest)


def _packed_rows(sizes: Tensor, count: int, batch: int, device: torch.device) -> list[Tensor]:
    starts, samples = (
        torch.tensor(step_starts(sizes, count, batch), device="cpu"),
        torch.arange(batch, device="cpu"),
    )
    table = torch.cat([starts, starts[torch.searchsorted(-sizes, -samples) - 1] + samples])
    # The host need not wait, and PyTorch never reuses pinned memory that a captured CUDA graph copies from.
    table = (table.pin_memory() if device.type == "cuda" else table).to(device, non_blocking=True)
    return list(table.split([len(starts), batch]))


class Recurrence(Variant):
    """One cell at one hidden size and dtype, for any batch and length."""

    def __init__(self, call: Call) -> None:
        self.cell, self.single = cell_of(call.program), call.geometry.single_step
        self.hidden, self.fed = call.tensors["c"].shape[1], call.tensors["h"].shape[1]
        self.projected = call.program.signature.projected

    @abstractmethod
    def recur(self, stages: Stages, data: Data, rows: Rows, **arguments: Any) -> None:
        """Run all steps. `arguments` are the kernel's `numbers`, `arrived` and `BACKWARD`."""

    def render(self, template: str, constants: str) -> str:
        cell, templates = self.cell, [_TEMPLATES / template, _TEMPLATES / "cell.py"]
        constants = cell.constants(self.hidden, self.fed) + emit.constants(SINGLE=self.single) + constants
        return load.render(templates, cell.program.signature.dtype, constants, *cell.maths)

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        call, names, dtype, rows = stages.call, self.cell.states, stages.call.x.dtype, _rows(stages)
        specs = passes.saved_specs(call)
        kept = {ref: stages.empty(spec) for ref, spec in specs.items()}
        _multiply(stages, matrix(stages, "x", dtype), matrix(stages, "weight_ih", dtype).T, kept[GATES])
        for name in () if self.single else names:
            stages.add(
                Tensor.__setitem__, kept[saved(name)], rows.first, stages.read(name, specs[saved(name)].dtype)
            )
        y = stages.empty(Spec((len(call.x), self.hidden), dtype))
        finals = tuple(stages.empty(Spec(call.tensors["c"].shape, dtype)) for _ in names)
        self._recur(stages, kept, rows, False, y=y, finals=finals)
        outputs = {"y": y, **dict(zip(names, finals, strict=True))}
        if self.projected:
            outputs["h"] = _multiply(
                stages, Matrix(finals[0], call.tensors["c"].shape), matrix(stages, "weight_hr", dtype).T
            )
        return outputs, kept if save else {}

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        call, cell, dtype, rows = stages.call, self.cell, stages.call.x.dtype, _rows(stages)
        real, count, batch, width = (
            call.program.signature.dtype,
            len(call.x),
            len(call.tensors["c"]),
            len(call.tensors["weight_hh"]),
        )
        dgates = stages.empty(Spec((count, width), dtype))
        dhidden = stages.empty(Spec((count, width), dtype)) if cell.separate else dgates
        grads = [*map(gradient, call.program.differentiable)]
        arriving = [
            stages.read(ref, dtype) if ref in stages.inputs else dgates
            for ref in grads[: None if self.single else 1]
        ]
        carried = {}
        for ref in grads[1:]:
            spec = Spec((batch, self.hidden), dtype if self.single else real)
            if self.single:
                carried[ref.name] = stages.empty(spec)
            elif ref in stages.inputs and not (self.projected and ref.name == "h"):
                carried[ref.name] = stages.add(Tensor.copy_, stages.empty(spec), stages.inputs[ref])
            else:
                carried[ref.name] = stages.zeros(spec)
        shapes = {name: call.tensors["bias_ih" if name == "bias" else name].shape for name in cell.learned}
        sums = {
            name: (stages.empty if self.single else stages.zeros)(Spec((batch, *shape), real))
            for name, shape in shapes.items()
        }
        own = {"arriving": tuple(arriving), "carried": tuple(carried.values()), "sums": tuple(sums.values())}
        projection = None
        if self.projected:
            projection = (
                stages.empty(Spec((count, self.fed), dtype)),
                stages.empty(Spec((count, self.hidden), dtype)),
            )
            last = (
                stages.read(grads[1], dtype)
                if grads[1] in stages.inputs
                else stages.zeros(Spec((batch, self.fed), dtype))
            )
            stages.add(Tensor.__setitem__, projection[0], rows.last, last)
            own |= dict(zip(("dfed", "unprojected"), projection, strict=True))  # type: ignore[arg-type]
        kept = {ref: stages.read(ref) for ref in passes.saved_specs(call)}
        self._recur(stages, kept, rows, True, dgates=dgates, dhidden=dhidden, **own)

        found = passes.sequence_gradients(
            stages, needs, partial(_multiply, stages), dtype, (dgates, dhidden), projection
        )
        if "h" in needs:
            first = dhidden if self.single else stages.add(Tensor.__getitem__, dhidden, rows.first)
            found["h"] = _multiply(stages, Matrix(first, (batch, width)), matrix(stages, "weight_hh", dtype))
            if Ref("h") in cell.schedule.backward.stores:
                stages.add(Tensor.add_, found["h"], carried["h"])
        found |= {name: stages.add(Tensor.sum, sums[name], 0) for name in sums if name in needs}
        if biases := [name for name in BIASES if name in needs]:
            terms = sums.get("bias", dgates)
            found |= dict.fromkeys(
                biases,
                stages.add(
                    Tensor.sum, terms, 0, dtype=real if cell.separate else call.tensors[biases[0]].dtype
                ),
            )
        return carried | found

    def _recur(self, stages: Stages, kept: dict[Ref, Value], rows: Rows, backward: bool, **own: Any) -> None:
        call, cell = stages.call, self.cell

        def read(names: Collection[str]) -> tuple[Value, ...]:
            return tuple(stages.read(name) for name in names if name in call.tensors)

        data = Data(
            gates=kept[GATES],
            from_hidden=kept.get(FROM_HIDDEN),
            reductions=kept.get(REDUCTIONS),
            states=tuple(
                stages.read(name, call.x.dtype) if self.single else kept[saved(name)] for name in cell.states
            ),
            biases=read(BIASES if cell.separate or not backward else ()),
            units=read(cell.units),
            per_step=read(cell.per_step),
            per_sequence=read(cell.per_sequence),
            per_row=read(cell.per_row),
            **own,
        )
        numbers = tuple(number(stages, option(name)) for name in call.program.runtime)
        arrived = sum(
            (gradient(name) in stages.inputs) << at for at, name in enumerate(call.program.differentiable)
        )
        self.recur(stages, data, rows, numbers=numbers, arrived=arrived, BACKWARD=backward)


def _multiply(stages: Stages, a: Matrix, b: Matrix, out: Value | None = None) -> Value:
    stages.switch(tf32.switches)
    out = out or stages.empty(Spec((a.shape[0], b.shape[1]), stages.call.x.dtype))
    operands = [stages.add(Tensor.t, each.value) if each.transposed else each.value for each in (a, b)]
    return stages.add(tf32.multiply, *operands, out, tf32.math_mode(stages.call))
