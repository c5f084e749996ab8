"""Launch code for templates/lstm.h, and the matrix products that span the whole sequence."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from layerswap.backends.call import Call, Tensors, empty_saved
from layerswap.backends.cpp import emit
from layerswap.backends.cpp.launch import Library, address, fresh, given_fields, plain, threads_for
from layerswap.errors import LayerSwapError
from layerswap.ir import Node, Ref, Trace, walk
from layerswap.schedule import Schedule, costly_repeats, schedule_lstm
from layerswap.trace.program import Program
from layerswap.trace.view import state_names

_PRIVATE_WEIGHTS = 1 << 16  # up to this many, each thread's cache can hold all recurrent weights


Place = tuple[int, int, int, int]  # as in the template; whoever makes one keeps its tensor alive
_UNUSED = (0, 0, 0, 0)  # for what only the other pass reads or writes


def _by_row(tensor: Tensor) -> Place:
    return tensor.data_ptr(), tensor.stride(0), 0, 0


def _by_sample(tensor: Tensor) -> Place:
    return tensor.data_ptr(), 0, tensor.stride(0), 0


def variant(call: Call) -> tuple[torch.dtype]:
    # 16-bit operands are widened first, as the matrix products are fastest in float32. Only `round_h` cares.
    return (call.tensors["x"].dtype if "h" in call.program.reads else call.program.signature.dtype,)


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


def source(program: Program, dtype: torch.dtype) -> str:
    schedule = _schedule(program)
    declarations = [
        emit.integers(inputs=len(schedule.elements)),
        emit.array("bool", "accumulates", (ref.name in _summed(program) for ref in schedule.backward.stores)),
    ]
    passes = []
    for name, plan in (("Forward", schedule.forward), ("Backward", schedule.backward)):
        carried = costly_repeats(plan, schedule.elements)
        count = emit.integers(carried=sum(map(len, carried)))
        passes.append(emit.emit_pass(name, plan, schedule.elements, [count], carried))
    return emit.assemble("lstm.h", dtype, declarations, passes)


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
        self.program = program = call.program
        self.schedule, self.library, self.real = _schedule(program), library, program.signature.dtype
        forward, backward = self.schedule.forward, self.schedule.backward
        self.states, self.summed = state_names(program.formula), _summed(program) & call.tensors.keys()
        self.given = [node.attr for node in forward.slots[1 : forward.given]]

        rows, (batch, hidden) = len(call.tensors["x"]), call.tensors["c"].shape
        width, fed_back = call.tensors["weight_hh"].shape
        shared = width * fed_back > _PRIVATE_WEIGHTS
        self.sizes, self.steps = (batch, hidden, fed_back, width, call.reverse, shared), rows // batch
        self.work, self.most_threads = width * fed_back * rows // 16, width if shared else batch
        self.one_step = rows == batch  # which does not repay packing the weights

        def located(refs: Iterable[Ref], count: int = 0) -> list[tuple[str, int]]:
            found = [(ref.name, ref.at * hidden * self.real.itemsize) for ref in refs]
            return found + [("", 0)] * (count - len(found))

        stores = max(len(forward.stores), len(backward.stores))
        self.reads = located(node.attr for node in self.schedule.elements)
        self.writes = [located(plan.stores, stores) for plan in (forward, backward)]

    def _operands(self, call: Call) -> Tensors:
        return {name: plain(t, self.real) for name, t in call.tensors.items() if name != "batch_sizes"}

    def _gates(self, first: Tensor, second: Tensor) -> dict[str, Place]:
        """`first` and `second` are as in `empty_saved`."""
        if self.program.apart:
            return {"from_input": _by_row(first), "from_hidden": _by_row(second)}
        return {"gates": _by_row(first)}

    def _fixed(self, tensors: Tensors) -> dict[str, Place]:
        """The parameters and the noise, which both passes read alike."""
        places = {name: (tensors[name].data_ptr(), 0, 0, 0) for name in self.summed}
        for name, noise in self.program.formula.noise.items():
            if name in tensors:
                places[name] = (_by_row if noise.per == "step" else _by_sample)(tensors[name])
        return places

    def _run(
        self,
        call: Call,
        backward: bool,
        tensors: Tensors,
        threads: int,
        buffers: Sequence[int],
        reads: Mapping[str, Place],
        writes: Mapping[str, Place],
    ) -> None:
        """`buffers` are the fields of `Arguments` from `bias` to `folds`."""
        offsets = _offsets(call)
        kept: list[Tensor] = []
        fields = given_fields(call, self.given, kept)
        for refs, places in ((self.reads, reads), (self.writes[backward], writes)):
            for name, offset in refs:
                start, by_row, by_sample, by_thread = places.get(name, _UNUSED)
                fields += (start + offset, by_row, by_sample, by_thread)
        steps = self.steps if offsets is None else len(offsets) - 1
        weights = (None if self.one_step else tensors["weight_hh"], tensors.get("weight_hr"))
        self.library(
            backward, threads, steps, *self.sizes, *map(address, (offsets, *weights)), *buffers, *fields
        )

    def forward(self, call: Call, save: bool) -> tuple[Tensors, list[Tensor]]:
        tensors, apart = self._operands(call), self.program.apart
        x, dtype = tensors["x"], call.tensors["x"].dtype
        first, second, history, old, folds = map(fresh, empty_saved(call.with_tensors(tensors)))
        state = {name: tensors[name].clone() for name in self.states}
        y = fresh(x.new_empty(old.shape[1:]))
        unprojected = torch.empty_like(state["c"]) if "weight_hr" in tensors else state["h"]
        product, bias = (second, None) if apart else (first, tensors.get("bias"))
        self.library.product(x, tensors["weight_ih"].t(), first)
        if self.one_step:
            product.addmm_(state["h"], tensors["weight_hh"].t(), beta=int(not apart))
            product = product if bias is None else product.add_(bias)

        reads = self._fixed(tensors) | self._gates(first, second)
        reads |= {name: _by_sample(tensor) for name, tensor in state.items()}
        writes = reads | {"y": _by_row(y), "h": _by_sample(unprojected)}
        for at, name in enumerate(self.states[1:]):
            writes[f"old.{name}"] = (_by_row if save else _by_sample)(old[at])
        later = (state["h"], unprojected, history if save else None, folds)
        buffers = (address(bias), address(product), not apart, *map(address, later))
        threads = min(threads_for(self.work), self.most_threads)
        self._run(call, False, tensors, threads, buffers, reads, writes)
        outputs = {name: plain(tensor, dtype) for name, tensor in {"y": y, **state}.items()}
        return outputs, [first, second, plain(history, dtype), old, folds] if save else []

    def backward(
        self, call: Call, saved: Sequence[Tensor], grads: Tensors, needs: Collection[str]
    ) -> Tensors:
        tensors, stores = self._operands(call), self.schedule.backward.stores
        x, projected = tensors["x"], "weight_hr" in tensors
        threads = min(threads_for(self.work), self.most_threads)
        first, second, history, old, folds, of_y = (plain(part, x.dtype) for part in (*saved, grads["y"]))
        found = {name: plain(grads[name], x.dtype).clone() for name in self.states}
        of_input = fresh(torch.empty_like(first))
        of_hidden = fresh(torch.empty_like(first)) if self.program.apart else of_input
        unprojected = torch.empty_like(found["c"]) if projected else found["h"]
        of_new_h, new_h = (torch.empty_like(history), torch.empty_like(of_y)) if projected else (None, of_y)
        summed = self.summed.intersection(ref.name for ref in stores)
        sums = {name: x.new_zeros(threads, *tensors[name].shape) for name in summed}

        reads = self._fixed(tensors) | self._gates(first, second) | {"h": _by_row(history)}
        reads |= {name: _by_row(old[at]) for at, name in enumerate(self.states[1:])}
        reads |= {f"grad.{name}": _by_sample(tensor) for name, tensor in found.items()}
        reads |= {"grad.h": _by_sample(unprojected), "grad.y": _by_row(of_y)}
        writes = self._gates(of_input, of_hidden) | {name: _by_sample(t) for name, t in found.items()}
        writes |= {name: (tensor.data_ptr(), 0, 0, tensor.stride(0)) for name, tensor in sums.items()}
        if projected:
            writes["new.h"] = _by_row(new_h)
        direct = Ref("h") in stores
        buffers = (0, address(of_hidden), direct, *map(address, (found["h"], unprojected, of_new_h, folds)))
        self._run(call, True, tensors, threads, buffers, reads, writes)

        if self.one_step and "h" in needs:
            found["h"].addmm_(of_hidden, tensors["weight_hh"], beta=int(direct))
        found |= {name: tensor.sum(0) for name, tensor in sums.items()}
        products = {"x": (of_input, tensors["weight_ih"]), "weight_ih": (of_input.t(), x)}
        products["weight_hh"] = (of_hidden.t(), history)
        if of_new_h is not None:
            products["weight_hr"] = (of_new_h.t(), new_h)
        return found | {name: self.library.product(*pair) for name, pair in products.items() if name in needs}
