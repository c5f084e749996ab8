"""A step, scheduled, and how the tensors of a call map to its buffers."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from layerswap.engine.products import sum_products
from layerswap.engine.saving import choose_saved
from layerswap.engine.schedule import schedule
from layerswap.engine.stages import Pass, weights_of
from layerswap.engine.step import Buffer, Per, Step, Use, is_carry, nodes_of, width_of
from layerswap.ir import Node, Ref, gradient, saved, walk
from layerswap.ir.rewrite import exact_nodes
from layerswap.programs.call import Call, CallKind, P
from layerswap.programs.layout import Spec
from layerswap.programs.stages import Stages, Value


class Extent(NamedTuple):
    """Rows lie step by step. Those of packed input are as in a `PackedSequence`."""

    rows: int
    batch: int
    steps: int
    reverse: bool
    packed: bool = False


class Loop(ABC):
    """A step over time, and the way from a call's tensors to its buffers. It holds no tensor or length."""

    step: Step

    @cached_property
    def exact(self) -> set[Node]:
        return exact_nodes(self.step.roots)

    @cached_property
    def key(self) -> str:
        """Equal for equal steps, in any process."""
        step = self.step
        text = repr([walk(step.roots), step.forward, step.backward, step.matrices, step.real, step.narrow])
        return hashlib.sha256(text.encode()).hexdigest()

    @abstractmethod
    def saved_specs(self, extent: Extent) -> dict[Ref, Spec]: ...

    @abstractmethod
    def flops(self, rows: int, backward: Collection[str] | None = None) -> int:
        """Of the products in the forward, or in the backward for these results."""

    def result_specs(self, call: Call) -> dict[str, Spec]:
        """Of the backward's results. Each has the shape of the operand of its name, if there is one."""
        step, extent = self.step, self.extent(call)
        counts = {Per.ROW: extent.rows, Per.CALL: 1}
        specs = {
            b.name: Spec((counts.get(b.per, extent.batch), b.width), step.dtype(b)) for b in step.backward
        }
        specs |= {name: Spec(tuple(map(width_of, both)), step.real) for name, both in step.matrices.items()}
        return {
            name: Spec(tuple(self.shape(call, name) or spec.shape), spec.dtype)
            for name, spec in specs.items()
        }

    def source(self, stages: Stages, buffer: Buffer, dtype: torch.dtype | None) -> Value | None:
        """What a pass finds in `buffer`, or starts a carry with. None if that is zero."""
        if buffer.use is Use.INPUT:
            return self.read(stages, buffer.name, dtype)
        ref = saved(buffer.name) if buffer.use is Use.SAVED else gradient(buffer.name)
        return stages.read(ref, dtype) if ref in stages.inputs else None

    def read(self, stages: Stages, name: str, dtype: torch.dtype | None) -> Value:
        """An input or a weight, without gaps."""
        return stages.read(name, dtype)

    def shape(self, call: Call, name: str) -> tuple[int, ...] | None:
        """That of the backward's result `name`, if it is the gradient of an operand as it stands."""
        return tuple(call.tensors[name].shape) if name in call.tensors else None

    def results_for(self, needs: Collection[str]) -> frozenset[str]:
        """The results of the backward from which `gradients` makes these."""
        return frozenset(needs)

    def gradients(
        self, stages: Stages, needs: Collection[str], found: Mapping[str, Value]
    ) -> dict[str, Value]:
        return dict(found)

    def follows_cudnn(self, call: Call) -> bool:
        """Whether it follows cuDNN's TF32 switch, as `nn.LSTM` does, and not that of `torch.mm`."""
        return False

    @abstractmethod
    def extent(self, call: Call) -> Extent: ...


class Recurrence(Loop):
    """A loop over vectors and their products with shared weights, scheduled in stages."""

    def __init__(self, step: Step) -> None:
        self.step = step = sum_products(step)
        products = [node for node in walk(nodes_of(step.forward.values())) if node.op == "product"]
        read = [arg.attr.buffer for node in products for arg in node.args if arg.op == "input"]
        # A 16-bit state that a product takes is carried in 16 bits, and needs no copy.
        self._narrow_states = frozenset(buffer.name for buffer in read if is_carry(buffer) and buffer.narrow)
        self.saved = choose_saved(step, self._narrow_states)
        self._passes: dict[tuple[object, bool], Pass] = {}

    def scheduled(self, backward: bool, on_gpu: bool) -> Pass:
        if (backward, on_gpu) not in self._passes:
            step = self.step
            self._passes[backward, on_gpu] = (
                schedule(step, step.backward, step.matrices, self.saved.places, (), on_gpu)
                if backward
                else schedule(
                    step, {**step.forward, **self.saved.buffers}, {}, {}, self._narrow_states, on_gpu
                )
            )
        return self._passes[backward, on_gpu]

    def backward_for(self, results: frozenset[str], on_gpu: bool) -> Pass:
        if (results, on_gpu) not in self._passes:
            self._passes[results, on_gpu] = self.scheduled(True, on_gpu).only(results)
        return self._passes[results, on_gpu]

    def saved_specs(self, extent: Extent) -> dict[Ref, Spec]:
        return {saved(b.name): Spec((extent.rows, b.width), self.step.dtype(b)) for b in self.saved.buffers}

    def flops(self, rows: int, backward: Collection[str] | None = None) -> int:
        plan = (
            self.scheduled(False, False) if backward is None else self.scheduled(True, False).only(backward)
        )
        return (
            2 * rows * (weights_of(plan.stages) + sum(o.result.depth * o.result.width for o in plan.outers))
        )


def equal_sums(
    stages: Stages, plan: Pass, specs: Mapping[str, Spec], found: Mapping[str, Value]
) -> dict[str, Value]:
    """The results that are the same sum as one in `found`."""
    same = {buffer.name: other.name for buffer, other in plan.aliases.items() if isinstance(other, Buffer)}
    return {
        name: found[other]
        if specs[name] == specs[other]
        else stages.add(Tensor.clone, stages.add(Tensor.view, found[other], specs[name].shape))
        for name, other in same.items()
    }


class RecurrenceKind(CallKind[P]):
    """What the engine asks of a kind."""

    @abstractmethod
    def recurrence(self, call: Call[P]) -> Loop: ...


def loop_of(call: Call) -> Loop:
    kind = call.program.kind
    assert isinstance(kind, RecurrenceKind)
    return kind.recurrence(call)


def recurrence_of(call: Call) -> Recurrence:
    loop = loop_of(call)
    assert isinstance(loop, Recurrence)
    return loop
