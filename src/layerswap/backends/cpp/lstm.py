"""Launch code for templates/lstm.h, and the matrix products that span the whole sequence."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from layerswap.backends.call import Call, Tensors, empty_saved
from layerswap.backends.cpp import emit
from layerswap.backends.cpp.launch import Library, address, fresh, given_fields, plain, threads_for
from layerswap.errors import LayerSwapError
from layerswap.ir import Node, Ref, Trace, walk
from layerswap.schedule import Pass, Schedule, schedule_lstm
from layerswap.trace.program import Program
from layerswap.trace.view import state_names

_PRIVATE_WEIGHTS = 1 << 16  # up to this many, each thread's cache can hold all recurrent weights


class Place(NamedTuple):
    """A tensor of `[H]` vectors, indexed first by `row`, by `sample`, by `thread` or by nothing."""

    tensor: Tensor
    by: str = ""


def variant(call: Call) -> tuple[()]:
    return ()  # 16-bit operands are widened first, as the matrix products are fastest in float32


@cache
def _schedule(program: Program) -> Schedule:
    """The cell's schedule, with all that the template must store spelt out as outputs and gradients."""
    trace, formula = program.ir, program.formula
    graph, names = trace.graph, state_names(formula)
    outputs, grads = dict(trace.outputs), dict(trace.grads)
    if Ref("y") not in outputs:  # h is the output too, so both gradients arrive at it
        outputs[Ref("y")] = outputs[Ref("h")]
        of_h, of_y = (graph.input(Ref(name), "H") for name in ("grad.h", "grad.y"))
        done: dict[Node, Node] = {}
        for node in walk(grads.values()):
            done[node] = graph("add", of_h, of_y) if node is of_h else graph.rebuild(node, done)
        grads = {ref: done[node] for ref, node in grads.items()}
    for name in names[1:]:
        outputs[Ref(f"old.{name}")] = graph.input(Ref(name), "H")
        grads.setdefault(Ref(name), graph.const(0))
    for at in range(len(formula.gates)):
        for name in ("from_input", "from_hidden") if program.apart else ("gates",):
            grads.setdefault(Ref(name, at), graph.const(0))
        if not program.apart and "bias" not in program.signature.absent:
            grads[Ref("bias", at)] = grads[Ref("gates", at)]
    if program.signature.projected:
        grads[Ref("new.h")] = outputs[Ref("h")]  # for the projection's gradient
    return schedule_lstm(Trace(graph, outputs, grads))


def _summed(program: Program) -> set[str]:
    return {"bias", *program.formula.params}


def source(program: Program) -> str:
    schedule = _schedule(program)
    declarations = [
        emit.integers(inputs=len(schedule.elements)),
        emit.array("bool", "accumulates", (ref.name in _summed(program) for ref in schedule.backward.stores)),
    ]
    plans = {"Forward": schedule.forward, "Backward": schedule.backward}
    passes = [emit.emit_pass(name, plan, schedule.elements) for name, plan in plans.items()]
    return emit.assemble("lstm.h", program.signature.dtype, declarations, passes)


def _offsets(call: Call) -> Tensor | None:
    if "batch_sizes" not in call.tensors:
        return None
    sizes = call.batch_sizes()
    if sum(sizes) != len(call.tensors["x"]) or not 0 <= min(sizes) <= max(sizes) <= len(call.tensors["c"]):
        raise LayerSwapError("the batch_sizes of this PackedSequence do not fit its data and its state")
    return torch.tensor([0, *itertools.accumulate(sizes)], device="cpu")


def layout(program: Program) -> str:
    schedule = _schedule(program)
    places = len(schedule.elements) + max(len(schedule.forward.stores), len(schedule.backward.stores))
    return "17q" + "qd" * max(1, schedule.forward.given - 1) + f"{4 * places}q"


class Kernel:
    def __init__(self, call: Call, library: Library) -> None:
        self.program, self.schedule, self.library = call.program, _schedule(call.program), library
        forward, backward = self.schedule.forward, self.schedule.backward
        self.states = state_names(call.program.formula)
        self.elements = [node.attr for node in self.schedule.elements]
        self.given = [node.attr.name for node in forward.slots[1 : forward.given]]
        self.stores = max(len(forward.stores), len(backward.stores))

    def _operands(self, call: Call) -> Tensors:
        real = self.program.signature.dtype
        return {name: plain(tensor, real) for name, tensor in call.tensors.items() if name != "batch_sizes"}

    def _fixed_places(self, tensors: Tensors, first: Tensor, second: Tensor) -> dict[str, Place]:
        """What both passes read alike. `first` and `second` are as in `empty_saved`."""
        places = {name: Place(tensors[name]) for name in _summed(self.program) if name in tensors}
        for name, noise in self.program.formula.noise.items():
            if name in tensors:
                places[name] = Place(tensors[name], "row" if noise.per == "step" else "sample")
        first_name = "from_input" if self.program.apart else "gates"
        return places | {first_name: Place(first, "row"), "from_hidden": Place(second, "row")}

    def _run(
        self,
        call: Call,
        plan: Pass,
        tensors: Tensors,
        threads: int,
        buffers: Sequence[Tensor | bool | None],
        reads: Mapping[str, Place],
        writes: Mapping[str, Place],
    ) -> None:
        """`buffers` are the fields of `Arguments` from `recurrent` to `folds`."""
        (batch, hidden), (width, fed_back) = tensors["c"].shape, tensors["weight_hh"].shape
        offsets = _offsets(call)
        steps = len(tensors["x"]) // batch if offsets is None else len(offsets) - 1

        def fields(ref: Ref, places: Mapping[str, Place]) -> tuple[int, ...]:
            # What only the other pass reads is given any valid address.
            tensor, by = places.get(ref.name) or Place(tensors["c"])
            pitch = tensor.stride(0)
            start = tensor.data_ptr() + ref.at * hidden * tensor.element_size()
            return start, pitch * (by == "row"), pitch * (by == "sample"), pitch * (by == "thread")

        recurrent, bias, *others = buffers
        self.library(
            plan is self.schedule.backward,
            threads,
            *(steps, batch, hidden, fed_back, width, call.reverse, width * fed_back > _PRIVATE_WEIGHTS),
            *(
                field if isinstance(field, bool) else address(field)
                for field in (offsets, recurrent, tensors.get("weight_hr"), bias, *others)
            ),
            *given_fields(
                [call.scalars[name] if name in call.scalars else tensors[name] for name in self.given], tensors["c"].dtype, []
            ),
            *(field for ref in self.elements for field in fields(ref, reads)),
            *(field for ref in plan.stores for field in fields(ref, writes)),
            *[0] * (4 * (self.stores - len(plan.stores))),
        )

    def _threads(self, tensors: Tensors) -> int:
        weights, batch = tensors["weight_hh"].numel(), len(tensors["c"])
        threads = threads_for(weights * len(tensors["x"]) // 16)
        return threads if weights > _PRIVATE_WEIGHTS else min(threads, batch)

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        tensors, apart = self._operands(call), self.program.apart
        x, dtype = tensors["x"], call.tensors["x"].dtype
        first, second, history, old, folds = map(fresh, empty_saved(call.with_tensors(tensors)))
        state = {name: tensors[name].clone() for name in self.states}
        y = fresh(x.new_empty(len(x), state["c"].shape[1]))
        unprojected = torch.empty_like(state["c"]) if "weight_hr" in tensors else state["h"]
        product, bias = (second, None) if apart else (first, tensors.get("bias"))
        recurrent: Tensor | None = tensors["weight_hh"]
        self.library.product(x, tensors["weight_ih"].t(), first)
        if len(x) == len(state["c"]):  # one step does not repay packing the weights
            product.addmm_(state["h"], tensors["weight_hh"].t(), beta=int(not apart))
            recurrent, product = None, product if bias is None else product.add_(bias)

        reads = self._fixed_places(tensors, first, second) | {n: Place(t, "sample") for n, t in state.items()}
        writes = reads | {"y": Place(y, "row"), "h": Place(unprojected, "sample")}
        for name, kept in zip(self.states[1:], old, strict=True):
            writes[f"old.{name}"] = Place(kept, "row" if save else "sample")
        buffers = (
            recurrent,
            bias,
            product,
            not apart,
            state["h"],
            unprojected,
            history if save else None,
            folds,
        )
        self._run(call, self.schedule.forward, tensors, self._threads(tensors), buffers, reads, writes)
        outputs = {name: tensor.to(dtype) for name, tensor in {"y": y, **state}.items()}
        return outputs, [first, second, history.to(dtype), old, folds] if save else []

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        tensors, plan = self._operands(call), self.schedule.backward
        x, threads, projected = tensors["x"], self._threads(tensors), "weight_hr" in tensors
        first, second, history, old, folds = (plain(part, x.dtype) for part in saved)
        found = {name: plain(grads[name], x.dtype).clone() for name in self.states}
        of_input = fresh(torch.empty_like(first))
        of_hidden = fresh(torch.empty_like(first)) if self.program.apart else of_input
        unprojected = torch.empty_like(found["c"]) if projected else found["h"]
        of_new_h = torch.empty_like(history) if projected else None
        summed = {ref.name for ref in plan.stores} & _summed(self.program)
        sums = {name: x.new_zeros(threads, *tensors[name].shape) for name in summed}

        reads = self._fixed_places(tensors, first, second)
        reads |= {name: Place(kept, "row") for name, kept in zip(self.states, (history, *old), strict=True)}
        reads |= {f"grad.{name}": Place(tensor, "sample") for name, tensor in found.items()}
        reads |= {"grad.h": Place(unprojected, "sample"), "grad.y": Place(plain(grads["y"], x.dtype), "row")}
        writes = self._fixed_places({}, of_input, of_hidden) | {
            n: Place(t, "sample") for n, t in found.items()
        }
        writes |= {name: Place(tensor, "thread") for name, tensor in sums.items()}
        if projected:
            writes["new.h"] = Place(torch.empty_like(old[0]), "row")
        one_step, direct = len(x) == len(found["c"]), Ref("h") in plan.stores
        recurrent = None if one_step else tensors["weight_hh"]
        buffers = (recurrent, None, of_hidden, direct, found["h"], unprojected, of_new_h, folds)
        self._run(call, plan, tensors, threads, buffers, reads, writes)

        if one_step and "h" in needs:
            found["h"].addmm_(of_hidden, tensors["weight_hh"], beta=int(direct))
        found |= {name: tensor.sum(0) for name, tensor in sums.items()}
        products = {"x": (of_input, tensors["weight_ih"]), "weight_ih": (of_input.t(), x)}
        products["weight_hh"] = (of_hidden.t(), history)
        if of_new_h is not None:
            products["weight_hr"] = (of_new_h.t(), writes["new.h"].tensor)
        return found | {name: self.library.product(*pair) for name, pair in products.items() if name in needs}
