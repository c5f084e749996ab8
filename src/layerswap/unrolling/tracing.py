"""From a captured step to its forward and backward in the engine's terms."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layerswap.engine.step import Per
from layerswap.engine.tiled.step import TiledStep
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
from layerswap.unrolling.lower import Lowered, Lowering, check_operations
from layerswap.unrolling.rows import RowLowering
from layerswap.unrolling.samples import check_apart
from layerswap.unrolling.split import Parts, split
from layerswap.unrolling.survey import Survey, WrongGuess, guesses, survey
from layerswap.unrolling.tiles import TileLowering

_STAND_IN_BATCH = 1009
_NARROW = (torch.float16, torch.bfloat16)
_known: weakref.WeakValueDictionary[Hashable, Traced | Split] = weakref.WeakValueDictionary()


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

    @property
    def is_tiled(self) -> bool:
        return isinstance(self.lowered.step, TiledStep)

    @cached_property
    def saves_much(self) -> bool:
        """Whether its kernel saves a state at each step, and that dwarfs the step's inputs and outputs."""
        per_step, carried = (
            sum(math.prod(leaf.shape) for leaf in (*self.inputs, *self.outputs) if leaf.per is per)
            for per in (Per.ROW, Per.CARRY)
        )
        return carried > 8 * per_step and not self.is_tiled

    @cached_property
    def all_floats(self) -> bool:
        return all(dtype.is_floating_point for dtype in self.graph.dtypes)

    @property
    def inputs(self) -> Sequence[Leaf]:
        return self.survey.inputs


@dataclass(frozen=True, eq=False)
class Split:
    """A step whose `core` runs in the loop, and whose other `parts` run around it."""

    survey: Survey
    parts: Parts
    core: Traced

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


def trace(graph: Captured, operands: Operands) -> Traced | Split:
    """Raises `Unsupported` for a step outside the kernels' language."""
    key = (graph.text, operands)
    return _known.get(key) or _known.setdefault(key, isolated(lambda: _trace(graph, operands)))


def trace_whole(graph: Captured, operands: Operands) -> Traced:
    """For a graph that cannot be cut, nor told from others by its text."""

    def whole() -> Traced:
        start_autograd()
        joined = _Joined(_prepared(graph, operands))
        try:
            return joined.lowered(TileLowering)
        except Unsupported as error:
            try:
                return joined.lowered(RowLowering)
            except Unsupported:
                raise error from None

    return isolated(whole)


def without_gradients(traced: Traced, unused: Collection[str]) -> Traced:
    """The same forward, with a backward that leaves the outputs `unused` out."""
    return isolated(lambda: _Joined(_prepared_of(traced), unused).lowered(_lowering(traced.is_tiled)))


def as_in_version_2(traced: Traced, names: Sequence[str]) -> Traced:
    """With these names for its inputs, and in rows, as that version lowered every step."""
    inputs = [leaf._replace(name=name) for leaf, name in zip(traced.inputs, names, strict=False)]
    prepared = _prepared_of(traced)._replace(survey=traced.survey._replace(inputs=inputs))
    return isolated(lambda: _Joined(prepared).lowered(RowLowering))


def joint_of(traced: Traced) -> Joint:
    """The graph that it was lowered from. `Traced` does not keep it, as it holds fake tensors."""
    return isolated(lambda: _Joined(_prepared_of(traced)).joint)


def traced_from(
    surveyed: Survey, outputs: Sequence[Leaf], dtypes: tuple[torch.dtype, torch.dtype], is_tiled: bool
) -> Traced:
    """For a step that another process has surveyed."""
    isolated(start_autograd)
    return isolated(lambda: _Joined(_Prepared(surveyed, outputs, dtypes)).lowered(_lowering(is_tiled)))


def _prepared_of(traced: Traced) -> _Prepared:
    step = traced.lowered.step
    return _Prepared(traced.survey, traced.outputs, (step.real, step.narrow))


def _lowering(is_tiled: bool) -> type[Lowering]:
    return TileLowering if is_tiled else RowLowering


@contextmanager
def _symbolic_batch() -> Iterator[Any]:
    mode, symbols = symbolic_sizes({"B": _STAND_IN_BATCH})
    try:
        with mode, quiet_fake_tensors():
            yield symbols["B"]
    finally:
        forget_symbolic_sizes(mode.shape_env)


def _trace(graph: Captured, operands: Operands) -> Traced | Split:
    """A matrix state is tiled, if need be without the work on vectors around it. All else goes in rows."""
    start_autograd()
    whole = _Joined(_prepared(graph, operands))
    if operands.batch == 1 and whole.survey.squeezes_batch:
        raise ForOneSample(
            "its squeeze also removes the batch axis, whose size is 1; name the axis to remove"
        )
    rows, tiles = partial(whole.lowered, RowLowering), partial(whole.lowered, TileLowering)

    def in_parts() -> Split:
        return _split(operands, whole)

    def tiles_on_a_grid() -> Traced:
        step = (traced := tiles()).lowered.step
        if isinstance(step, TiledStep) and step.loses_grid:
            raise _NotThisWay
        return traced

    def without_copies_of_weights() -> Traced | Split:
        if not (other := whole.survey.graph.with_weights_in_place()):
            raise _NotThisWay
        return _trace(other, operands)

    errors: list[Unsupported] = []
    ways = (tiles_on_a_grid, in_parts, tiles, rows) if _has_matrix(whole.survey) else (rows, tiles)
    for way in (*ways, without_copies_of_weights):
        try:
            return way()
        except Unsupported as error:
            errors.insert(0 if way is in_parts else len(errors), error)  # the core's trouble is the true one
        except _NotThisWay:
            pass
    raise errors[0]


class ForOneSample(Unsupported):
    """Larger batches may fuse."""


class _NotThisWay(Exception):
    pass


def _has_matrix(surveyed: Survey) -> bool:
    """Whether a state has several axes, and is larger than some of the xs or of the outputs."""
    states = [leaf.shape for leaf in surveyed.inputs if leaf.per is Per.CARRY]
    rows = [*(leaf.shape for leaf in surveyed.inputs if leaf.per is Per.ROW), *surveyed.shapes]
    return any(
        sum(size > 1 for size in shape) > 1 and math.prod(shape) > min(map(math.prod, rows))
        for shape in states
    )


def _split(operands: Operands, whole: _Joined) -> Split:
    rest = [leaf for leaf in operands.leaves if leaf.per is not Per.ROW]
    if not (parts := split(whole.survey.graph, sum(leaf.per is Per.CARRY for leaf in rest))):
        raise _NotThisWay
    check_apart(whole.joint, len(whole.outputs))
    check_guards(whole.shape_env, whole.survey.first_decision)
    xs = [
        Leaf(_name("x", at), Per.ROW, tuple(map(int, x.shape[1:])), x.dtype, x.dtype.is_floating_point)
        for at, x in enumerate(parts.xs)
        if x.dtype
    ]
    core = _prepared(parts.core, operands._replace(leaves=(*xs, *rest)))
    return Split(whole.survey, parts, _Joined(core).lowered(TileLowering))


class _Prepared(NamedTuple):
    survey: Survey
    outputs: Sequence[Leaf]
    dtypes: tuple[torch.dtype, torch.dtype]  # of the maths, and of the products' operands


def _prepared(graph: Captured, operands: Operands) -> _Prepared:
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
    return _Prepared(surveyed, outputs, (real, narrow))


def _surveyed(graph: Captured, operands: Operands, real: torch.dtype) -> Survey:
    errors = []
    for guess in guesses(operands.leaves, operands.parameters, operands.batch, operands.fixed_batch):
        try:
            with _symbolic_batch() as symbol:
                return survey(graph, operands.leaves, guess, operands.batch, symbol, real)
        except WrongGuess as error:
            errors.append(error)
    raise errors[0]


class _Joined:
    """A step's joint graph, without gradients for the outputs `unused`."""

    def __init__(self, prepared: _Prepared, unused: Collection[str] = ()) -> None:
        self.survey, self.outputs, self.dtypes = prepared
        graph, real = self.survey.graph, self.dtypes[0]
        self.noise = {
            Leaf(f"noise{at}", Per.ROW, draw.shape, real): draw.function
            for at, draw in enumerate(graph.noise)
        }
        with _symbolic_batch() as symbol:
            try:
                self.joint = joint(
                    graph, self.survey.inputs, list(self.noise), self.outputs, unused, symbol, real
                )
            except Unsupported:
                raise
            except Exception as error:
                text = f"{type(error).__name__}: {str(error).strip()[:200]}"
                raise Unsupported(
                    f"its backward cannot be traced ({text}); write it with other operations"
                ) from error
        self.survey = self.survey._replace(squeezes_batch=self.joint.squeezes_batch)
        self.shape_env = symbol.node.shape_env

    def lowered(self, lowering: type[Lowering]) -> Traced:
        check_operations(self.joint)  # first, as torch picks a convolution's algorithm by the batch size
        check_guards(self.shape_env, self.survey.first_decision)
        # A state that the first step widens is carried wide.
        carried = {leaf.name: leaf.dtype for leaf in self.outputs if leaf.per is Per.CARRY}
        inputs = [leaf._replace(dtype=carried.get(leaf.name, leaf.dtype)) for leaf in self.survey.inputs]
        lowered = lowering(self.dtypes, self.survey.backward_on_weights).run(
            self.joint, [*inputs, *self.noise], self.outputs
        )
        return Traced(self.survey, self.noise, self.outputs, lowered, self.joint.reach)
