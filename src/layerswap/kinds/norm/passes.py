"""What a norm's two passes read and write, on either back end."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from operator import getitem

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from layerswap.ir import Ref, Role, gradient, saved
from layerswap.kinds.norm import exchange
from layerswap.kinds.norm.buffers import commit
from layerswap.kinds.norm.geometry import ALONE, COUNT, Update, dense_spec, sizes_of
from layerswap.kinds.norm.maths import Stream, maths_of
from layerswap.programs.formulas import FormulaCall
from layerswap.programs.layout import Spec
from layerswap.programs.stages import Stages, Value

OF_CHUNK, OF_SAMPLE = saved("of_chunk"), saved("of_sample")  # tables: [reductions, chunks or samples, C]
Typed = tuple[Value, torch.dtype]


def table_specs(call: FormulaCall, backward: bool) -> dict[Ref, Spec]:
    x, geometry, reductions = call.x, call.geometry, maths_of(call).passes[backward].reductions
    channels = math.prod(x.shape[: -geometry.features]) if geometry.features else x.shape[1]
    rows = {OF_CHUNK: geometry.chunks(x)} if reductions else {}
    rows |= {OF_SAMPLE: x.shape[0]} if any("N" in reduction.axes for reduction in reductions) else {}
    real = call.program.dtype
    return {ref: Spec((len(reductions), count, channels), real) for ref, count in rows.items()}


def saved_specs(call: FormulaCall) -> dict[Ref, Spec]:
    copied = [ref.name for ref in maths_of(call).passes[False].results if ref.role is Role.SAVED]
    real = call.program.dtype
    return table_specs(call, False) | {Ref(name): Spec(call.tensors[name].shape, real) for name in copied}


class NormPass(ABC):
    """One pass of one call, as it is planned. A back end says how to run its sweeps."""

    def __init__(self, stages: Stages, backward: bool) -> None:
        self.stages, self.backward, self.call = stages, backward, stages.call
        self.maths, self.sizes, self.spec = maths_of(self.call), sizes_of(self.call), dense_spec(self.call)
        self.plan, self.real = self.maths.passes[backward], self.call.program.dtype
        self.tables: tuple[dict[Ref, Value], dict[Ref, Value]] = ({}, {})  # of the forward and the backward
        self.stores: dict[Ref, Typed] = {}
        # Entry `at` of chunk k and channel c is at `(k C + c) entries + at`.
        self.results: dict[tuple[str, Role], Typed] = {}
        self.in_place = False  # whether the kernel moves the tracked buffers, which then are its results
        self.count: Value | None = None  # for the kernel to add one to
        self.share: Value | None = None  # a factor for the results

    @abstractmethod
    def launch(self, sweeps: range, finishes: bool) -> None:
        """Run some of this pass's sweeps, leaving their reductions in the tables. The last writes results."""

    def native(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which the kernel can write a result of this one."""
        return dtype

    def stream_dtype(self, ref: Ref) -> torch.dtype:
        """The dtype in which the kernel reads a stream, and writes a dense one's gradient."""
        return self.call.tensors["x" if ref.name == "y" else ref.name].dtype

    def allocate(self, spec: Spec) -> Value:
        return self.stages.empty(spec)

    def sum_chunks(self, parts: dict[str, Value]) -> dict[str, Value]:
        return {name: self.stages.add(Tensor.sum, part, 0) for name, part in parts.items()}

    def read(self, ref: Ref) -> Value | None:
        """A stream, if this pass has it."""
        stages, dtype = self.stages, self.stream_dtype(ref)
        if ref.role is Role.GRADIENT and not self.backward:
            return None
        if self.backward and ref.name in self.maths.unread and dtype == self.spec.dtype:
            ref = Ref("x")
        if ref == Ref("x") and self.sizes.transposed:
            return (
                stages.inputs[ref] if stages.is_aligned(ref) else stages.add(Tensor.clone, stages.inputs[ref])
            )
        if self.maths.stream(ref) is Stream.DENSE:
            return stages.read(ref, dtype, self.spec.format)
        whole = stages.read(ref.name, dtype)
        return whole if self.maths.entries(ref.name) == 1 else stages.add(_entry, whole, ref.at)

    def forward(self, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        stages, call, kept = self.stages, self.call, self.tables[False]
        geometry, tensors, specs = call.geometry, call.tensors, call.program.kind.outputs(call)
        tracked, count = list(specs)[1:], tensors.get(COUNT)
        countable = count is None or (
            stages.is_ready(Ref(COUNT), torch.int64)
            and count.device == call.x.device
            and not geometry.counted
        )
        writable = all(stages.is_ready(Ref(name), self.native(tensors[name].dtype)) for name in tracked)
        self.in_place = (
            geometry.update == Update.EXPONENTIAL and not geometry.chunk_size and countable and writable
        )
        self.count = stages.inputs.get(Ref(COUNT)) if self.in_place else None
        for name in tracked:
            own = stages.inputs[Ref(name)], tensors[name].dtype
            self.results[name, Role.OPERAND] = (
                own if self.in_place else (stages.empty(specs[name]), self.real)
            )
        for ref, spec in saved_specs(call).items():
            if ref.role is Role.SAVED or save:
                kept[ref] = stages.empty(spec)
            if ref.role is Role.OPERAND and save:
                if geometry.chunk_size or len(spec.shape) > 1:  # the kernel would write more, or only a part
                    stages.add(Tensor.copy_, kept[ref], stages.inputs[ref])
                else:
                    self.results[ref.name, Role.SAVED] = kept[ref], self.real
        outputs = {"y": self.allocate(self.spec)}
        self.stores[Ref("y")] = outputs["y"], self.spec.dtype
        self._run()
        # What is saved anyway takes the place of a residual, which may then be freed or overwritten.
        kept = kept | {
            Ref(n): stages.inputs[Ref("x")] for n in self.maths.unread if tensors[n].dtype == call.x.dtype
        }
        if rectified := call.program.rectified:
            kept[Ref(rectified)] = outputs["y"]
        if self.in_place:  # so that autograd notices if it had saved them
            moved = [stages.inputs[Ref(name)] for name in (*tracked, COUNT) if name in tensors]
            stages.add(increment_version, moved)
            return outputs, kept
        everything = outputs | {name: self.results[name, Role.OPERAND][0] for name in tracked}
        if not geometry.update and count is None:
            return everything, kept
        stages.add(commit, stages.live_call(), everything)
        return outputs, kept

    def gradients(self, needs: Collection[str]) -> dict[str, Value]:
        stages, call, maths, chunks = self.stages, self.call, self.maths, self.sizes.chunks
        self.tables[False].update(
            {ref: stages.read(ref) for ref in (OF_CHUNK, OF_SAMPLE) if ref in stages.inputs}
        )
        if maths.synchronised or maths.from_tables:
            self.tables[True].update({ref: stages.empty(s) for ref, s in table_specs(call, True).items()})
        if call.geometry.process_group:
            # Each rank finds the parameters' whole gradient, of which DDP and FSDP expect only its share.
            self.share = stages.add(exchange.share, call.geometry.process_group)
        for ref in (ref for ref in self.plan.stores if ref.name in needs):
            like = call.tensors[ref.name]
            if maths.stream(ref) is Stream.DENSE:
                spec = self.spec._replace(dtype=self.stream_dtype(ref))
            else:
                spec = Spec(
                    like.shape if maths.entries(ref.name) == 1 else like.shape[:1], self.native(like.dtype)
                )
            self.stores[ref] = self.allocate(spec), spec.dtype
        for name in dict.fromkeys(ref.name for ref in self.plan.results):
            if name in needs and name not in maths.from_tables:
                shape, dtype = call.tensors[name].shape, self.native(call.tensors[name].dtype)
                spec = Spec(shape, dtype) if chunks == 1 else Spec((chunks, *shape), self.real)
                self.results[name, Role.OPERAND] = stages.empty(spec), spec.dtype
        self._run()

        grads = {name: grad for (name, _), (grad, _) in self.results.items()}
        grads = self.sum_chunks(grads) if chunks > 1 and grads else grads
        for name in dict.fromkeys(ref.name for ref in self.stores):
            parts = [self.stores[ref][0] for ref in sorted(self.stores) if ref.name == name]
            grads[name] = (
                parts[0] if len(parts) == 1 else stages.add(_stacked, parts, call.tensors[name].shape)
            )
        handed = set()
        for name in (name for name in maths.from_tables if name in needs):
            node = maths.from_tables[name]
            table = self.tables[True][OF_SAMPLE if "N" in node.axes else OF_CHUNK]
            row = stages.add(getitem, table, self.plan.reductions.index(node))
            if node in handed:  # autograd keeps a gradient as it is, and adds the next in place
                row = stages.add(Tensor.clone, row)
            handed.add(node)
            grads[name] = stages.add(Tensor.view, row, call.tensors[name].shape)
        arrived = (name for name in maths.passed_on if name in needs)
        return grads | {
            name: stages.read(gradient("y"), self.spec.dtype, self.spec.format) for name in arrived
        }

    def _run(self) -> None:
        first, group = 0, self.call.geometry.process_group
        for end, rows in self._exchanges():
            self.launch(range(first, end), False)
            if group != ALONE:
                table, count = self.tables[self.backward][OF_CHUNK], self.sizes.samples * self.sizes.positions
                self.stages.add(exchange.all_reduce, table, rows, self.plan.sweeps[end - 1], count, group)
            first = end
        self.launch(range(first, len(self.plan.sweeps)), True)

    def _exchanges(self) -> Iterator[tuple[int, slice]]:
        """After how many sweeps the ranks exchange which rows of the table."""
        first = 0
        for end, sweep in enumerate(self.plan.sweeps if self.maths.synchronised else (), 1):
            if any("N" in reduction.attr for reduction in sweep.reductions):
                yield end, slice(first, first + len(sweep.slots))
            first += len(sweep.slots)


def _entry(tensor: Tensor, at: int) -> Tensor:
    return tensor.flatten(1)[:, at].contiguous()


def _stacked(entries: list[Tensor], shape: torch.Size) -> Tensor:
    return torch.stack(entries, 1).view(shape)
