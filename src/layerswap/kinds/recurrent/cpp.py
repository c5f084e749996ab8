"""Launch code for templates/lstm.h, and the matrix products that span the whole sequence."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from layerswap.backends.cpp import emit
from layerswap.backends.cpp.launch import ENTRIES, POOL, given, large, launch, threads_for
from layerswap.backends.cpp.structs import Array, Struct
from layerswap.ir import Node, Ref, Trace, gradient, saved
from layerswap.kinds.recurrent import passes
from layerswap.kinds.recurrent.geometry import BATCH_SIZES, step_starts
from layerswap.kinds.recurrent.passes import (
    BIASES,
    FROM_HIDDEN,
    GATES,
    NEW_H,
    REDUCTIONS,
    Matrix,
    matrix,
    separate_gate_terms,
)
from layerswap.runtime.call import Call, Spec
from layerswap.runtime.stages import Stages, Value
from layerswap.schedule import Schedule, costly_repeats
from layerswap.trace.program import Program, per_program

_TEMPLATE = Path(__file__).with_name("templates") / "lstm.h"
_PRIVATE_WEIGHTS = 1 << 16  # up to this many, each thread's cache can hold all recurrent weights

# Where one [H] vector of the maths lies, for a given row, sample and thread.
_PLACE = Struct("Place", data="real*", first="i64", per_row="i64", per_sample="i64", per_thread="i64")
# c = a b, or c += a b: [rows, depth] by [depth, width], each stored the other way round if transposed.
_PRODUCT = Struct(
    "Product", pool=POOL, rows="i64", width="i64", depth="i64",
    a="const real*", b="const real*", a_transposed="i64", b_transposed="i64", c="real*", add="i64"
)  # fmt: skip
Places = dict[Ref, dict[str, Any]]


def _arguments(program: Program) -> Struct:
    schedule = _schedule(program)
    return Struct(
        "Arguments",
        pool=POOL,
        steps="i64",
        batch="i64",
        hidden="i64",
        fed_back="i64",  # the size of h
        width="i64",  # G H
        reverse="i64",
        shared="i64",
        offsets="const i64*",  # each step's first row, then the number of rows; null if all steps are full
        recurrent="const real*",  # [width, fed_back]; null if the caller does this product
        projection="const real*",  # [fed_back, hidden] or null
        product="real*",  # [rows, width]: forward, the product goes here; backward, its gradient is here
        add="i64",  # whether the product is added to what is there
        h="real*",  # [batch, fed_back]: h, or its gradient
        unprojected="real*",  # [batch, hidden]: the same before the projection
        history="real*",  # [rows, fed_back]: each row's old h, or the gradient of its new h; or null
        reductions="real*",  # [rows, the forward's reductions]
        given=Array(schedule.forward.given - 1, ENTRIES),  # after the size
        reads=Array(len(schedule.elements), _PLACE),
        writes=Array(max(len(schedule.forward.stores), len(schedule.backward.stores)), _PLACE),
    )


def specialisation(call: Call) -> tuple[torch.dtype]:
    # 16-bit operands are widened first, as the matrix products are fastest in float32. Only `round_h` cares.
    return (call.x.dtype if "h" in call.program.reads else call.program.signature.dtype,)


@per_program
def _schedule(program: Program) -> Schedule:
    """Here the cell also adds the biases, sums their gradient, and saves the states that it started from."""
    trace, graph = passes.wired(program), program.ir.graph
    outputs, grads, biased = dict(trace.outputs), dict(trace.grads), dict[Node, Node]()
    for at in range(0 if "bias" in program.signature.absent else len(program.formula.gates)):
        bias, gates, *parts = (graph.input(Ref(name, at), "H") for name in ("bias", "gates", *BIASES))
        biased |= {bias: graph("add", *parts), gates: graph("add", gates, graph("add", *parts))}
        if not separate_gate_terms(program):
            grads[Ref("bias", at)] = grads[Ref("gates", at)]
    outputs |= {saved(name): graph.input(Ref(name), "H") for name in program.differentiable[2:]}
    return passes.scheduled(
        Trace(graph, *(passes.substituted(part, trace, biased) for part in (outputs, grads)))
    )


def _is_summed(program: Program, ref: Ref) -> bool:
    return ref.name == "bias" or ref.name in program.formula.params


def source(program: Program, dtype: torch.dtype) -> str:
    schedule = _schedule(program)
    parts = [
        emit.integers(inputs=len(schedule.elements)),
        emit.array("bool", "accumulates", (_is_summed(program, ref) for ref in schedule.backward.stores)),
    ]
    for name, plan in (("Forward", schedule.forward), ("Backward", schedule.backward)):
        carried = costly_repeats(plan, schedule.elements)
        parts.append(
            emit.emit_pass(
                name, plan, schedule.elements, [emit.integers(carried=sum(map(len, carried)))], carried
            )
        )
    return emit.assemble(_TEMPLATE, dtype, [_arguments(program), _PRODUCT], *parts)


class Kernel:
    def __init__(self, library: ctypes.CDLL, program: Program) -> None:
        self.library, self.schedule, self.arguments = library, _schedule(program), _arguments(program)

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        return _Pass(self, stages).forward(save)

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        return _Pass(self, stages).backward(needs)


class _Pass:
    """States and their gradients are updated in place in copies, unless there is a single step."""

    def __init__(self, kernel: Kernel, stages: Stages) -> None:
        call = stages.call
        self.kernel, self.stages, self.call, self.real = kernel, stages, call, call.program.signature.dtype
        self.states, self.separate = call.program.differentiable[1:], separate_gate_terms(call.program)
        self.single, self.projected = call.geometry.single_step, call.program.signature.projected
        self.rows, (self.batch, self.hidden) = len(call.x), call.tensors["c"].shape
        self.width, self.fed_back = call.tensors["weight_hh"].shape
        self.shared = self.width * self.fed_back > _PRIVATE_WEIGHTS
        self.packs = self.rows > self.batch  # one step does not repay packing the weights
        work = self.width * self.rows * (self.fed_back // 16 if self.packs else 8)
        self.threads = min(threads_for(stages, work), self.width if self.shared else self.batch)

    def forward(self, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        stages, call, real = self.stages, self.call, self.real
        specs = {
            ref: spec for ref, spec in passes.saved_specs(call).items() if save or ref.name not in self.states
        }
        kept = {ref: large(stages, Spec(spec.shape, real)) for ref, spec in specs.items()}
        new = {name: self._state(name, None if self.single else Ref(name)) for name in self.states}
        old = {name: stages.read(name, real) for name in self.states} if self.single else new
        y = large(stages, Spec((self.rows, self.hidden), real))
        unprojected = self._state("c") if self.projected else new["h"]
        product = kept.get(FROM_HIDDEN, kept[GATES])
        self._multiply(matrix(stages, "x", real), matrix(stages, "weight_ih", real).T, kept[GATES])
        if not self.packs:
            self._multiply(
                matrix(stages, "h", real), matrix(stages, "weight_hh", real).T, product, not self.separate
            )

        reads = self._terms(kept[GATES], product) | self._by(
            "per_sample", {Ref(name): old[name] for name in old}
        )
        writes = self._by("per_sample", {Ref(name): new[name] for name in new} | {Ref("h"): unprojected})
        writes |= self._by(
            "per_thread", dict.fromkeys(map(saved, self.states), self._constant(self.threads))
        )  # unread
        writes |= self._by("per_row", {Ref("y"): y, **kept})
        buffers = {"h": old["h"], "unprojected": unprojected, "history": kept.get(saved("h"))}
        self._launch(
            False,
            reads,
            writes,
            product=product,
            add=not self.separate,
            reductions=kept.get(REDUCTIONS),
            **buffers,
        )
        outputs = {name: self._as(value, call.x.dtype) for name, value in {"y": y, **new}.items()}
        return outputs, {ref: self._as(value, specs[ref].dtype) for ref, value in kept.items() if save}

    def backward(self, needs: Collection[str]) -> dict[str, Value]:
        stages, call, real, stores = self.stages, self.call, self.real, self.kernel.schedule.backward.stores
        kept = {ref: stages.read(ref, real) for ref in passes.saved_specs(call)}
        found = {name: self._state(name, None if self.single else gradient(name)) for name in self.states}
        of_input = large(stages, Spec((self.rows, self.width), real))
        of_hidden = large(stages, Spec((self.rows, self.width), real)) if self.separate else of_input
        unprojected = self._state("c") if self.projected else found["h"]
        of_h, new_h = (
            stages.empty(Spec((self.rows, n), real)) if self.projected else None
            for n in (self.fed_back, self.hidden)
        )
        shapes = {ref.name: call.tensors.get(ref.name) for ref in stores if _is_summed(call.program, ref)}

        reads = self._terms(kept[GATES], kept.get(FROM_HIDDEN))
        reads |= self._by(
            "per_row", {Ref(name): stages.read(passes.started_from(call, name), real) for name in self.states}
        )
        for ref in map(gradient, call.program.differentiable):
            if not (self.single or ref.name == "y"):
                reads |= self._by("per_sample", {ref: unprojected if ref.name == "h" else found[ref.name]})
            elif ref in stages.inputs:
                reads |= self._by("per_row", {ref: stages.read(ref, real)})
        writes = self._terms(of_input, of_hidden) | self._by("per_row", {NEW_H: new_h})
        writes |= self._by("per_sample", {Ref(name): found[name] for name in found})
        sums = {}
        for name, param in shapes.items():
            shape = torch.Size([self.width]) if param is None else param.shape
            sums[name] = stages.zeros(Spec((self.threads, *shape) if self.threads > 1 else shape, real))
            writes[Ref(name)] = {"data": sums[name], "per_thread": shape.numel()}
        direct = Ref("h") in stores
        buffers = {"h": found["h"], "unprojected": unprojected, "history": of_h}
        self._launch(
            True, reads, writes, product=of_hidden, add=direct, reductions=kept.get(REDUCTIONS), **buffers
        )

        if not self.packs and "h" in needs:
            self._multiply(
                Matrix(of_hidden, (self.rows, self.width)),
                matrix(stages, "weight_hh", real),
                found["h"],
                direct,
            )
        found |= {
            name: stages.add(Tensor.sum, value, 0) if self.threads > 1 else value
            for name, value in sums.items()
        }
        found |= dict.fromkeys(BIASES, found["bias"]) if "bias" in found else {}
        projection = (of_h, new_h) if of_h and new_h else None
        return found | passes.sequence_gradients(
            stages, needs, self._multiply, real, (of_input, of_hidden), projection
        )

    def _state(self, name: str, start: Ref | None = None) -> Value:
        """A new tensor for the state `name`: empty, or a copy of `start`, or zeros if that is absent."""
        stages, spec = self.stages, Spec(self.call.tensors[name].shape, self.real)
        if start is None:
            return stages.empty(spec)
        return (
            stages.add(Tensor.copy_, stages.empty(spec), stages.inputs[start])
            if start in stages.inputs
            else stages.zeros(spec)
        )

    def _as(self, value: Value, dtype: torch.dtype) -> Value:
        return value if dtype == self.real else self.stages.add(Tensor.to, value, dtype)

    def _constant(self, rows: int) -> Tensor:
        return torch.zeros(rows, self.hidden, dtype=self.real, device="cpu")

    def _by(self, step: str, tensors: Mapping[Ref, Any], width: int = 0) -> Places:
        return {ref: {"data": tensor, step: width or self.hidden} for ref, tensor in tensors.items()}

    def _terms(self, first: Value, second: Value | None) -> Places:
        terms = (
            {Ref("from_input"): first, Ref("from_hidden"): second} if self.separate else {Ref("gates"): first}
        )
        return self._by("per_row", terms, self.width)

    def _launch(self, backward: bool, reads: Places, writes: Places, **buffers: Any) -> None:
        stages, call, schedule = self.stages, self.call, self.kernel.schedule
        read, formula = partial(stages.read, dtype=self.real), call.program.formula
        reads |= {
            Ref(name): {"data": read(name)} for name in (*BIASES, *formula.params) if name in call.tensors
        }
        for name in filter(call.tensors.__contains__, formula.noise):
            reads |= self._by(
                "per_row" if formula.noise[name].per == "step" else "per_sample", {Ref(name): read(name)}
            )
        zeros = {
            "data": self._constant(1)
        }  # for a gradient that did not arrive, and what only the other pass reads

        def located(refs: Iterable[Ref], places: Places) -> list[dict[str, Any]]:
            found = [(ref.at, places.get(ref._replace(at=0))) for ref in refs]
            return [place | {"first": at * self.hidden} if place else zeros for at, place in found]

        packed = stages.inputs.get(Ref(BATCH_SIZES))
        launch(
            stages,
            self.kernel.library.backward if backward else self.kernel.library.forward,
            self.kernel.arguments,
            self.threads,
            steps=len(call.tensors[BATCH_SIZES]) if packed else self.rows // self.batch,
            batch=self.batch,
            hidden=self.hidden,
            fed_back=self.fed_back,
            width=self.width,
            reverse=call.geometry.reverse,
            shared=self.shared,
            offsets=packed
            and stages.add(
                torch.tensor, stages.add(step_starts, packed, self.rows, self.batch), device="cpu"
            ),
            recurrent=read("weight_hh") if self.packs else None,
            projection=read("weight_hr") if self.projected else None,
            given=[given(stages, node.attr) for node in schedule.forward.slots[1 : schedule.forward.given]],
            reads=located((node.attr for node in schedule.elements), reads),
            writes=located((schedule.backward if backward else schedule.forward).stores, writes),
            **buffers,
        )

    def _multiply(self, a: Matrix, b: Matrix, out: Value | None = None, add: bool = False) -> Value:
        stages, (rows, depth), width = self.stages, a.shape, b.shape[1]
        out = out or large(stages, Spec((rows, width), self.real))
        threads = threads_for(stages, max(rows, 4) * width * depth // 16)
        operands = {
            "a": a.value,
            "b": b.value,
            "a_transposed": a.transposed,
            "b_transposed": b.transposed,
            "c": out,
            "add": add,
        }
        launch(
            stages,
            self.kernel.library.product,
            _PRODUCT,
            threads,
            rows=rows,
            width=width,
            depth=depth,
            **operands,
        )
        return out
