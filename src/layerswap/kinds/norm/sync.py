"""A synchronised norm's sweeps in whole-tensor operations, for a rank that has no kernel or no samples.

It makes the exchanges that the other ranks' kernels do.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from layerswap.backends import eager
from layerswap.ir import Node, Ref, Role, gradient
from layerswap.ir.interpret import evaluate
from layerswap.kinds.norm.eager import as_cube
from layerswap.kinds.norm.geometry import MOMENTUM, Form, sizes_of
from layerswap.kinds.norm.maths import maths_of
from layerswap.kinds.norm.passes import OF_CHUNK, OF_SAMPLE, NormPass, Typed
from layerswap.programs.formulas import FormulaCall
from layerswap.programs.stages import Stages, Value

Tables = tuple[dict[Ref, Tensor], dict[Ref, Tensor]]


class Interpreted:
    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        return _Pass(stages, False).forward(save)

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        return _Pass(stages, True).gradients(needs)


class _Pass(NormPass):
    def launch(self, sweeps: range, finishes: bool) -> None:
        stages = self.stages
        values = stages.add(_Values, stages.live_call(), stages.inputs.get(gradient("y")), self.tables)
        for index in sweeps:
            stages.add(_Values.sweep, values, self.backward, index, _tensors(self.stores))
        if finishes:
            results = _tensors(self.results)
            stages.add(_Values.finish, values, self.backward, results, self.in_place, self.share or 1.0)
            if self.count:
                stages.add(Tensor.add_, self.count, 1)


def _tensors(typed: dict[Any, Typed]) -> dict[Any, Value]:
    return {key: value for key, (value, _) in typed.items()}


class _Values:
    """The IR's values for one call, as `[N, C, S]` or less. Reductions come from the tables."""

    def __init__(self, call: FormulaCall, arriving: Tensor | None, tables: Tables) -> None:
        self.call, self.arriving, self.maths = call, arriving, maths_of(call)
        self.sizes = sizes_of(call, by_layout=False)
        self.like = call.x.new_empty(0, dtype=call.program.dtype)
        self.known = {
            node: own[OF_SAMPLE if "N" in node.axes else OF_CHUNK][at, :, :, None]
            for plan, own in zip(self.maths.passes, tables, strict=True)
            for at, node in enumerate(plan.reductions if own else ())
        }

    def sweep(self, backward: bool, index: int, stores: dict[Ref, Tensor]) -> None:
        plan = self.maths.passes[backward]
        sweep, shape = plan.sweeps[index], self.sizes[:3]
        for node in (centre.node for centre in sweep.centres):
            mean = self._evaluate(node.args[0])[0].expand(shape).mean((0, 2), keepdim=True)
            self.known[node].copy_(mean.nan_to_num(0, 0, 0))
        for node in sweep.reductions:
            (term,), dims = self._evaluate(node.args[0]), [{"N": 0, "S": 2}[axis] for axis in node.attr]
            term = term.expand(*shape[:2], shape[2] if "S" in node.attr else 1)
            if node.op == "sum" or term.numel():
                self.known[node].copy_(getattr(torch, node.op)(term, dims, keepdim=True))
            else:
                self.known[node].fill_(-torch.inf if node.op == "amax" else torch.inf)
        for ref, out in stores.items() if sweep.stores else ():
            value = self._evaluate(plan.stores[ref])[0].expand(shape)
            out.copy_((value.sum(1) if self.maths.is_side(ref, Form.POSITIONS) else value).reshape(out.shape))

    def finish(
        self, backward: bool, results: dict[tuple[str, Role], Tensor], in_place: bool, share: float
    ) -> None:
        plan, nothing = self.maths.passes[backward], not self.call.x.numel() and self._is_empty_everywhere()
        wanted = {ref: node for ref, node in plan.results.items() if (ref.name, ref.role) in results}
        values = [value.reshape(-1) * share for value in self._evaluate(*wanted.values())]
        for ref, value in zip(wanted, values, strict=True):
            out = results[ref.name, ref.role].view(self.sizes.channels, -1)[:, ref.at]
            if nothing:  # the buffers stay, and nothing is learned
                value = torch.zeros_like(value) if backward else torch.as_tensor(self.call.per_channel(ref))
            elif in_place and ref.role is Role.OPERAND:
                value = out * (1 - self.call.numbers[MOMENTUM]) + value * self.call.numbers[MOMENTUM]
            out.copy_(value)

    def _is_empty_everywhere(self) -> bool:
        graph = self.call.program.ir.graph
        counts = [self.known.get(graph.total(graph.const(1), axes)) for axes in ("NS", "N")]
        return any(count is not None and not count.any() for count in counts)

    def _evaluate(self, *roots: Node) -> list[Tensor]:
        with eager.without_autocast(self.like.device.type):
            return evaluate(roots, dict(self.known), self._leaf, {}, self.like)

    def _leaf(self, node: Node) -> Tensor | float:
        if node.op == "size":
            return self.sizes.positions
        if node.axes:
            tensor: Any = (
                self.arriving if node.attr.role is Role.GRADIENT else self.call.tensors[node.attr.name]
            )
            return as_cube(self.call, node.attr.name, tensor, self.sizes).to(self.like.dtype)
        value = self.call.per_channel(node.attr)
        return value.to(self.like.dtype)[None, :, None] if isinstance(value, Tensor) else value
