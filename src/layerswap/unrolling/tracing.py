"""From a captured step to its forward and backward in the engine's terms."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layerswap.engine.step import Per
from layerswap.torch_private.tracing import (
    forget_symbolic_sizes,
    isolated,
    quiet_fake_tensors,
    size_hint,
    symbolic_sizes,
)
from layerswap.trace.arrays import Unsupported
from layerswap.trace.tracer import check_guards, start_autograd
from layerswap.unrolling.captured import Captured
from layerswap.unrolling.joint import Joint, Leaf, Reach, joint
from layerswap.unrolling.lower import Lowered, check_operations, lower
from layerswap.unrolling.survey import Survey, WrongGuess, guesses, survey

_STAND_IN_BATCH = 1009
_NARROW = (torch.float16, torch.bfloat16)
_known: weakref.WeakValueDictionary[Hashable, Traced] = weakref.WeakValueDictionary()


class Operands(NamedTuple):
    """What a trace depends on in a call's tensors."""

    leaves: tuple[Leaf, ...]  # the xs, the state, then the tensors that the step reads, as `Per.CALL`
    parameters: frozenset[str]
    batch: int
    fixed_batch: bool  # whether the graph was captured for this batch size alone
    autocast: torch.dtype | None


@dataclass(frozen=True, eq=False)
class Traced:
    survey: Survey
    noise: Mapping[Leaf, str]  # and the function that draws each
    outputs: Sequence[Leaf]  # the ys, then the new state. The kernels give integers as floats
    lowered: Lowered
    reach: Reach
    programs: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def graph(self) -> Captured:
        return self.survey.graph

    @cached_property
    def all_floats(self) -> bool:
        return all(dtype.is_floating_point for dtype in self.graph.dtypes)

    @property
    def inputs(self) -> Sequence[Leaf]:
        return self.survey.inputs


def operands_of(
    xs: Sequence[Tensor],
    state: Sequence[Tensor],
    read: Mapping[str, Tensor],
    fixed_batch: bool,
    autocast: torch.dtype | None,
) -> Operands:
    def leaf(name: str, per: Per, tensor: Tensor, skipped: int) -> Leaf:
        sizes = map(size_hint, tensor.shape[skipped:])
        return Leaf(name, per, tuple(sizes), tensor.dtype, tensor.requires_grad or per is Per.CARRY)

    leaves = (
        *(leaf(_name("x", at), Per.ROW, x, 2) for at, x in enumerate(xs)),
        *(leaf(_name("state", at), Per.CARRY, tensor, 1) for at, tensor in enumerate(state)),
        *(leaf(name, Per.CALL, tensor, 0) for name, tensor in read.items()),
    )
    parameters = frozenset(name for name, tensor in read.items() if isinstance(tensor, nn.Parameter))
    return Operands(leaves, parameters, size_hint(xs[0].shape[1]), fixed_batch, autocast)


def _name(stem: str, at: int) -> str:
    return stem + str(at or "")


def trace(graph: Captured, operands: Operands) -> Traced:
    """Raises `Unsupported` for a step outside the kernels' language."""
    key = (graph.text, operands)
    return _known.get(key) or _known.setdefault(key, isolated(lambda: _trace(graph, operands)))


def without_gradients(traced: Traced, unused: Collection[str]) -> Traced:
    """The same forward, with a backward that leaves the outputs `unused` out."""
    dtypes = traced.lowered.step.real, traced.lowered.step.narrow
    return isolated(lambda: _lowered(traced.survey, traced.outputs, dtypes, unused))


def renamed(traced: Traced, names: Sequence[str]) -> Traced:
    """With other names for its inputs."""
    inputs = [leaf._replace(name=name) for leaf, name in zip(traced.inputs, names, strict=False)]
    dtypes = traced.lowered.step.real, traced.lowered.step.narrow
    return isolated(lambda: _lowered(traced.survey._replace(inputs=inputs), traced.outputs, dtypes, ()))


def joint_of(traced: Traced) -> Joint:
    """The graph that it was lowered from. `Traced` does not keep it, as it holds fake tensors."""

    def again() -> Joint:
        with _symbolic_batch() as symbol:
            real = traced.lowered.step.real
            return joint(traced.graph, traced.inputs, list(traced.noise), traced.outputs, (), symbol, real)

    return isolated(again)


def traced_from(surveyed: Survey, outputs: Sequence[Leaf], dtypes: tuple[torch.dtype, torch.dtype]) -> Traced:
    """For a step that another process has surveyed."""
    isolated(start_autograd)
    return isolated(lambda: _lowered(surveyed, outputs, dtypes, ()))


@contextmanager
def _symbolic_batch() -> Iterator[Any]:
    mode, symbols = symbolic_sizes({"B": _STAND_IN_BATCH})
    try:
        with mode, quiet_fake_tensors():
            yield symbols["B"]
    finally:
        forget_symbolic_sizes(mode.shape_env)


def _trace(graph: Captured, operands: Operands) -> Traced:
    start_autograd()
    inputs, autocast = operands.leaves, operands.autocast
    # A number in a tensor does not widen what it meets.
    shaped = [*(leaf.dtype for leaf in inputs if leaf.shape or leaf.per is not Per.CALL), *graph.dtypes]
    real = torch.float64 if torch.float64 in shaped else torch.float32
    dtypes = [*(leaf.dtype for leaf in inputs), *graph.dtypes]
    floats = {dtype for dtype in (*dtypes, torch.float32, autocast or real) if dtype.is_floating_point}
    surveyed = _surveyed(replace(graph, floats=floats), operands, real)

    narrow = autocast or next((dtype for dtype in dtypes if dtype in _NARROW), real)
    matrices = [leaf.dtype for leaf in surveyed.inputs if leaf.per is Per.CALL and len(leaf.shape) > 1]
    if real == torch.float64 or (graph.leaves_autocast if autocast else real in matrices):
        narrow = real
    states = [leaf.name for leaf in inputs if leaf.per is Per.CARRY]
    names = [*(_name("y", at) for at in range(len(graph.dtypes) - len(states))), *states]
    outputs = [
        Leaf(
            name,
            Per.CARRY if name in states else Per.ROW,
            shape,
            dtype if dtype.is_floating_point else real,
            learns,
        )
        for name, shape, dtype, learns in zip(
            names, surveyed.shapes, graph.dtypes, surveyed.learning, strict=True
        )
    ]
    return _lowered(surveyed, outputs, (real, narrow), ())


def _surveyed(graph: Captured, operands: Operands, real: torch.dtype) -> Survey:
    errors = []
    for guess in guesses(operands.leaves, operands.parameters, operands.batch, operands.fixed_batch):
        try:
            with _symbolic_batch() as symbol:
                return survey(graph, operands.leaves, guess, operands.batch, symbol, real)
        except WrongGuess as error:
            errors.append(error)
    raise errors[0]


def _lowered(
    surveyed: Survey,
    outputs: Sequence[Leaf],
    dtypes: tuple[torch.dtype, torch.dtype],
    unused: Collection[str],
) -> Traced:
    real = dtypes[0]
    noise = {
        Leaf(f"noise{at}", Per.ROW, draw.shape, real): draw.function
        for at, draw in enumerate(surveyed.graph.noise)
    }
    with _symbolic_batch() as symbol:
        try:
            both = joint(surveyed.graph, surveyed.inputs, list(noise), outputs, unused, symbol, real)
        except Unsupported:
            raise
        except Exception as error:
            text = f"{type(error).__name__}: {str(error).strip()[:200]}"
            raise Unsupported(
                f"its backward cannot be traced ({text}); write it with other operations"
            ) from error
    check_operations(both)  # first, as torch picks a convolution's algorithm by the batch size
    check_guards(symbol.node.shape_env, surveyed.first_decision)
    # A state that the first step widens is carried wide.
    carried = {leaf.name: leaf.dtype for leaf in outputs if leaf.per is Per.CARRY}
    settled = [leaf._replace(dtype=carried.get(leaf.name, leaf.dtype)) for leaf in surveyed.inputs]
    lowered = lower(both, [*settled, *noise], outputs, dtypes, surveyed.backward_on_weights)
    return Traced(surveyed, noise, outputs, lowered, both.reach)
