"""A step's program as data, and back: its joint graph of ATen operations, which is lowered anew."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from layerswap.engine.step import Per
from layerswap.errors import LayerSwapError
from layerswap.programs.packing import Data, Unstorable, require, sizes, typed
from layerswap.programs.stored import refuse_second_derivative
from layerswap.torch_private.exporting import aten_op
from layerswap.torch_private.tracing import mutates
from layerswap.unrolling.batch import batch_multiple
from layerswap.unrolling.captured import Captured
from layerswap.unrolling.joint import Leaf, Reach
from layerswap.unrolling.noise import Noise
from layerswap.unrolling.program import UnrolledProgram, program_of
from layerswap.unrolling.survey import Survey
from layerswap.unrolling.tracing import joint_of, traced_from

_PER = {"step": Per.ROW, "state": Per.CARRY, "sample": Per.SAMPLE, "call": Per.CALL}
_SETTINGS = torch.dtype | torch.layout | torch.memory_format
# A file may name ATen's core and pointwise operations, and these, all of which only compute.
_ALSO_ALLOWED = re.compile(
    r"_?linalg_\w+|_fft_[cr]2[cr]|view_as_(real|complex)|_conj|_weight_norm_interface|_cdist_forward"
    r"|floor_divide|empty_(like|permuted)|alias|detach|lift_fresh|_unsafe_view|roll|unfold|tri[lu]|diagonal(_scatter)?|cum(prod|max|min)"
    r"|logcumsumexp|(nan)?median|kthvalue|index_(add|copy|fill)|triangular_solve|cholesky(_solve|_inverse)?"
)
_RESHAPES = ("view.default", "_unsafe_view.default")


def to_data(program: UnrolledProgram) -> Data:
    traced, step = program.traced, program.traced.lowered.step
    both, numbers = joint_of(traced), dict[int, int]()
    *nodes, last = both.module.graph.nodes
    nodes = [node for node in nodes if isinstance(node.meta.get("val"), Tensor | tuple | list)]
    places = {node: at for at, node in enumerate(nodes)}

    def written(value: Any) -> Any:
        if isinstance(value, fx.Node):
            if value in places:
                return {"node": places[value]}
            size = value.meta["val"]
            return {"batch": times} if (times := batch_multiple(size)) else int(size)
        if isinstance(value, list | tuple):
            return [*map(written, value)]
        if isinstance(value, torch.device):
            return {"device": None}
        if isinstance(value, _SETTINGS):
            return {"torch": str(value).removeprefix("torch.")}
        if value is None or isinstance(value, int | float | str):
            return value
        raise Unstorable(f"it has a constant of the type {type(value).__name__}")

    def call(node: Any) -> list[Any]:
        name, args, kwargs = node.target, node.args, node.kwargs
        if node.op == "get_attr":
            literal = getattr(both.module, name)
            name, args, kwargs = (
                "tensor",
                [literal.tolist()],
                {"dtype": literal.dtype, "device": literal.device},
            )
        else:
            name = "getitem" if name is operator.getitem else str(name).removeprefix("aten.")
        if _function(name) is None:
            raise Unstorable(f"a saved program may not hold its operation {name}")
        return [name, written(args), {key: written(value) for key, value in kwargs.items()}]

    def leaves(own: Sequence[Leaf]) -> list[Any]:
        per = {value: name for name, value in _PER.items()}
        return [[leaf.name, per[leaf.per], leaf.shape, written(leaf.dtype), leaf.learns] for leaf in own]

    return {
        "inputs": leaves(traced.inputs),
        "outputs": leaves(traced.outputs),
        "noise": [[draw.function, draw.shape] for draw in traced.graph.noise],
        "dtypes": written([step.real, step.narrow]),
        "tiled": traced.is_tiled,
        "has_lengths": program.has_lengths,
        "backward_on_weights": traced.survey.backward_on_weights,
        "calls": [call(node) for node in nodes if node.op != "placeholder"],
        "results": [places[node] for node in last.args[0]],
        "reached": [leaf.name for leaf in both.reached],
        "reach": {
            name: [
                sorted(read),
                sorted(numbers.setdefault(p, len(numbers)) for p in both.reach.products[name]),
            ]
            for name, read in both.reach.inputs.items()
        },
    }


def from_data(name: str, data: Data) -> UnrolledProgram:
    """The graph is traced again on fake tensors, which checks each of its operations and shapes."""
    inputs, outputs = ([_leaf(*leaf) for leaf in data[part]] for part in ("inputs", "outputs"))
    states = [[(one.name, one.shape) for one in own if one.per is Per.CARRY] for own in (inputs, outputs)]
    require(states[0] == states[1], "its new state is not like the old one")
    require(all(draw in ("rand", "randn") for draw, _ in data["noise"]), "it draws unknown noise")
    real, narrow = (typed(_setting(dtype), torch.dtype) for dtype in data["dtypes"])
    require(real in (torch.float32, torch.float64), f"it computes in {real}")
    require(narrow in (real, torch.float16, torch.bfloat16), f"it multiplies in {narrow}")
    calls = [_Call(_function(typed(op, str)), args, kwargs) for op, args, kwargs in data["calls"]]
    for call, (op, _, _) in zip(calls, data["calls"], strict=True):
        require(call.function, f"a saved program may not hold the operation {op!r:.60}")
    graph = _Stored(
        module=fx.GraphModule({}, fx.Graph()),
        given=0,
        dtypes=[leaf.dtype for leaf in outputs],
        leaves_autocast=False,
        floats=(real,),
        noise=[Noise(draw, sizes(shape), 0) for draw, shape in data["noise"]],
        name=name,
        calls=calls,
        outputs=outputs,
        results=sizes(data["results"]),
        reached=[[leaf.name for leaf in inputs].index(reached) for reached in data["reached"]],
    )
    shapes, learning = [leaf.shape for leaf in outputs], [leaf.learns for leaf in outputs]
    survey = Survey(graph, inputs, shapes, learning, None, typed(data["backward_on_weights"], bool))
    reach = Reach(*({name: frozenset(pair[at]) for name, pair in data["reach"].items()} for at in (0, 1)))
    traced = replace(traced_from(survey, outputs, (real, narrow), typed(data["tiled"], bool)), reach=reach)
    return program_of(traced, name, typed(data["has_lengths"], bool))


def _leaf(name: Any, per: Any, shape: Any, dtype: Any, learns: Any) -> Leaf:
    return Leaf(
        typed(name, str), _PER[per], sizes(shape), typed(_setting(dtype), torch.dtype), typed(learns, bool)
    )


def _setting(value: Data) -> Any:
    found = vars(torch).get(value["torch"])
    require(isinstance(found, _SETTINGS), f"it has the unknown constant {value['torch']!r:.40}")
    return found


@cache
def _function(name: str) -> Callable[..., Any] | None:
    """None unless a file may name it."""
    if name in ("getitem", "tensor"):
        return operator.getitem if name == "getitem" else torch.tensor
    if name in _RESHAPES:  # real tensors may lie otherwise than the traced ones did
        return torch.reshape
    op, stem = aten_op(name), name.partition(".")[0].removesuffix("_backward")
    if op is None or mutates(op) or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    for own in (name.partition(".")[0], stem, stem.removesuffix("_copy")):
        overloads = getattr(torch.ops.aten, own).overloads() if hasattr(torch.ops.aten, own) else ()
        tags = {tag for overload in overloads for tag in getattr(aten_op(f"{own}.{overload}"), "tags", ())}
        if _ALSO_ALLOWED.fullmatch(own) or tags & {torch.Tag.core, torch.Tag.pointwise}:
            return op  # type: ignore[no-any-return]
    return None


class _Call(NamedTuple):
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Stored(Captured):
    """It interprets `calls`, so that no Python is generated from a file. `module` is empty.

    Values are numbered: the inputs, the noise, the gradients that arrive, then the result of each call.
    """

    name: str
    calls: Sequence[_Call]
    outputs: Sequence[Leaf]
    results: Sequence[int]  # the values that are the outputs, then the gradients
    reached: Sequence[int]  # the inputs whose gradients those are

    def replay(
        self, inputs: Sequence[Tensor], noise: Sequence[Tensor], dtype: torch.dtype, marking: bool = False
    ) -> list[Tensor]:
        given = [
            t.clone(memory_format=torch.contiguous_format) if t.storage_offset() else t.contiguous()
            for t in (*inputs, *noise)
        ]
        return list(_Interpreted.apply(self, dtype, *given))


class _Pass:
    """The values of one step so far."""

    def __init__(self, graph: _Stored, dtype: torch.dtype, given: Sequence[Tensor]) -> None:
        self.graph, self.dtype, self.x = graph, dtype, given[0]
        self.values: dict[int, Any] = dict(enumerate(given))
        self.arriving = range(len(given), len(given) + len(graph.outputs))

    def run(self, wanted: Sequence[int], unused: Collection[int] = ()) -> list[Tensor | None]:
        """None for a gradient that only the `unused` of the arriving ones would give.

        As in autograd, such a gradient adds nothing to another, even where zero times infinity makes it NaN.
        """
        calls, needed = dict(enumerate(self.graph.calls, self.arriving.stop)), set(wanted)
        for at in reversed(calls):
            needed.update(_reads(calls[at][1:]) if at in needed and at not in self.values else ())
        absent, live = set(unused), set(self.arriving).difference(unused)
        for at in sorted(needed - self.values.keys()):
            function, args, kwargs = calls[at]
            reads = _reads([args, kwargs])
            zeros = absent if reads & live else ()
            self.values[at] = function(
                *self._actual(args, zeros), **{key: self._actual(one, zeros) for key, one in kwargs.items()}
            )
            if reads & live or reads & absent:
                (live if reads & live else absent).add(at)
        return [None if at in absent else self.values[at] for at in wanted]

    def _actual(self, value: Any, zeros: Collection[int]) -> Any:
        match value:
            case list():
                return [self._actual(one, zeros) for one in value]
            case {"node": at}:
                found = self.values[at]
                return (
                    torch.zeros(found.shape, dtype=found.dtype, device=found.device) if at in zeros else found
                )
            case {"batch": int(times)}:
                return self.x.shape[0] * times
            case {"device": _}:
                return self.x.device
            case dict():
                return self.dtype if (setting := _setting(value)) in self.graph.floats else setting
        return value


def _reads(value: Any) -> set[int]:
    if isinstance(value, dict):
        return {value["node"]} if "node" in value else _reads([*value.values()])
    return set().union(*map(_reads, value)) if isinstance(value, list | tuple) else set()


class _Interpreted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Stored, dtype: torch.dtype, *given: Tensor) -> tuple[Tensor, ...]:
        ctx.forward_pass = _Pass(graph, dtype, given)
        ctx.set_materialize_grads(False)
        results = [one.clone() for one in ctx.forward_pass.run(graph.results[: len(graph.outputs)])]
        for leaf, result in zip(graph.outputs, results, strict=True):
            if result.shape != (given[0].shape[0], *leaf.shape):
                raise LayerSwapError(f"its output {leaf.name!r} has the wrong shape")
        ctx.mark_non_differentiable(
            *(t for t, leaf in zip(results, graph.outputs, strict=True) if not leaf.learns)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        first = ctx.forward_pass
        graph, x = first.graph, first.x
        refuse_second_derivative(graph.name)
        own = _Pass(graph, first.dtype, [first.values[at] for at in range(first.arriving.start)])
        own.values |= first.values
        for at, leaf, grad in zip(own.arriving, graph.outputs, grads, strict=True):
            shape = (x.shape[0], *leaf.shape)
            own.values[at] = x.new_zeros(shape, dtype=own.dtype) if grad is None else grad.contiguous()
        unused = [at for at, grad in zip(own.arriving, grads, strict=True) if grad is None]
        found = dict(zip(graph.reached, own.run(graph.results[len(grads) :], unused), strict=True))
        return None, None, *map(found.get, range(own.arriving.start))
