"""Find the trace that fits a call, or make one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from layerswap.engine.step import Per, nodes_of, terms
from layerswap.errors import FormulaError
from layerswap.ir import walk
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling import nests
from layerswap.unrolling.capture import Capture, Fails, Request, arguments_of, capture
from layerswap.unrolling.messages import definition_of, function_of, name_of
from layerswap.unrolling.tracing import ForOneSample, Split, Traced, operands_of, trace

T = TypeVar("T")
_MOST_SITES = 256
_MOST_ENTRIES = 64  # for each
_MOST_MISSES = 16  # calls in a row that each needed a new trace, after which the loop is cheaper


@dataclass(eq=False)
class Refusal:
    """Why a step runs as the loop."""

    reason: str
    fails: bool = False  # it seems to raise an error, and may well do so in the loop too
    uses: int = 0
    warned: set[str] = field(default_factory=set)


def refusal_of(error: Unsupported, step: Any) -> Refusal:
    where = error.where or definition_of(step)
    return Refusal(f"{where}: {name_of(step)} cannot run as a kernel: {error}", isinstance(error, Fails))


class Entry(NamedTuple):
    capture: Capture
    outcome: Traced | Split | Refusal
    batched: frozenset[int]  # which of the tensors that it reads start with the batch axis
    shapes: dict[int, tuple[int, ...]]  # that Dynamo's guards leave to us, without that axis

    def tensors_for(self, arguments: Any, batch: int) -> list[Tensor] | None:
        """The tensors that the step reads now, if this entry holds for the call."""
        if not (self.capture.holds(arguments) and self.capture.allows(batch, self.batched)):
            return None
        tensors = self.capture.tensors(arguments)
        for at, shape in self.shapes.items():
            if tensors[at].shape != ((batch, *shape) if at in self.batched else shape):
                return None
        return tensors


@dataclass(eq=False)
class _Site:
    """The entries of one function for one kind of xs and state, the last used first."""

    entries: list[Entry] = field(default_factory=list)
    misses: int = 0  # since one was last of use
    # What Dynamo could not read has no guards. The loop is never stale, so a rough key will do.
    refusals: dict[Hashable, Refusal] = field(default_factory=dict)


_sites: dict[Hashable, _Site] = {}


def find(
    request: Request, xs: Sequence[Tensor], state: Sequence[Tensor], insists: bool
) -> tuple[Entry, Sequence[Tensor]] | Refusal:
    """An entry that holds, with the tensors that the step reads now."""
    key = (
        getattr(function := function_of(request.step), "__code__", function),
        nests.outline((request.xs, request.state)),
        *[(x.shape[2:], x.dtype, x.requires_grad) for x in xs],
        *[(tensor.shape[1:], tensor.dtype) for tensor in state],
        xs[0].device,
        request.autocast,
        torch.is_grad_enabled(),
    )
    site = _sites.get(key) or _added(_sites, key, _Site(), _MOST_SITES)
    arguments, batch = arguments_of(request), xs[0].shape[1]
    for entry in site.entries:
        if (tensors := entry.tensors_for(arguments, batch)) is not None:
            if entry is not site.entries[0]:
                site.entries = [entry, *(other for other in site.entries if other is not entry)]
            site.misses = 0
            return entry, tensors

    refusal = site.refusals.get(rough_key := _rough_key(request))
    if refusal and not insists:
        refusal.uses += 1
        if refusal.uses < _MOST_MISSES or refusal.uses.bit_count() > 1:  # it tries again at each power of two
            return refusal
    try:
        site.misses += 1
        if site.misses > _MOST_MISSES and not (refusal or insists):
            raise Unsupported(
                "it reads a Python value that changes on every call; keep the value in a tensor"
            )
        entry = make_entry(request, guards=True)
    except Unsupported as error:
        site.misses -= 1
        new = refusal_of(error, request.step)
        if refusal and refusal.reason == new.reason:
            return refusal
        return _added(site.refusals, rough_key, new, _MOST_ENTRIES)
    if site.misses <= _MOST_MISSES:
        site.refusals.pop(rough_key, None)
    site.entries = [entry, *site.entries[: _MOST_ENTRIES - 1]]
    return entry, entry.capture.tensors(arguments)


def forget(refusal: Refusal) -> None:
    """After the loop has failed too, the user will change something."""
    for site in list(_sites.values()):
        site.refusals = {key: other for key, other in site.refusals.items() if other is not refusal}


def _added(known: dict[Hashable, T], key: Hashable, value: T, most: int) -> T:
    if len(known) >= most:
        known.pop(next(iter(known)), None)
    known[key] = value
    return value


def _rough_key(request: Request) -> tuple[Any, ...]:
    step, cells = request.step, getattr(request.step, "__closure__", None) or ()
    held = [cell.cell_contents for cell in cells if cell != type(cell)()]
    parts = [getattr(step, "__self__", step), *held, *getattr(step, "args", ()), *request.constants]
    return tuple(
        (id(part), part.training) if isinstance(part, nn.Module) else getattr(part, "__code__", type(part))
        for part in parts
    )


def make_entry(request: Request, guards: bool) -> Entry:
    """Raises `Unsupported` if Dynamo's reading already rules a kernel out."""
    try:
        read = capture(request, guards)
    except Unsupported as error:
        if torch.is_grad_enabled() or not (isinstance(error, Fails) or "grad" in str(error)):
            raise
        # A step that calls `autograd.grad` must also run in checks and exports, which have no gradients.
        read = _with_gradients(capture)(request, guards)
        if not read.graph.uses_autograd:
            raise
        read = read._replace(holds=_with_gradients(read.holds))
    try:
        traced = _traced(read, request)
    except Unsupported as error:
        read = _limited(read, to_one=True) if isinstance(error, ForOneSample) else read
        return Entry(read, refusal_of(error, request.step), frozenset(), {})
    if traced.survey.squeezes_batch:
        read = _limited(read, to_one=False)
    if not torch.is_grad_enabled():
        traced = _with_backward(read, traced, request)
    leaves = traced.inputs[read.graph.given :]
    batched = frozenset(at for at, leaf in enumerate(leaves) if leaf.per is Per.SAMPLE)
    return Entry(read, traced, batched, {at: leaves[at].shape for at in read.unchecked})


def _limited(read: Capture, to_one: bool) -> Capture:
    """To batches of one sample, or to all others."""
    return read._replace(allows=lambda batch, batched: (batch == 1) == to_one and read.allows(batch, batched))


def _with_gradients(function: Callable[..., T]) -> Callable[..., T]:
    return torch.inference_mode(False)(torch.enable_grad()(function))


def _traced(read: Capture, request: Request) -> Traced | Split:
    tensors = dict(zip(read.names, read.tensors(arguments_of(request)), strict=True))
    xs, state = nests.leaves(request.xs), nests.leaves(request.state)
    return trace(read.graph, operands_of(xs, state, tensors, read.fixed_batch, request.autocast))


def _with_backward(read: Capture, traced: Traced | Split, request: Request) -> Traced | Split:
    """Without gradients Dynamo drops a Function's backward, which `verify` and an exported program need."""

    def forward(whole: Traced | Split) -> str:
        traced = whole.core if isinstance(whole, Split) else whole
        step, once = traced.lowered.step, traced.lowered.once
        nodes = walk(nodes_of(step.forward.values()))
        read = [node.attr.buffer.name for node in nodes if node.op == "input"]
        read += [weight.name for node in nodes if node.op == "product" for _, weight in terms(node)]
        return repr(
            [nodes, step.forward, traced.inputs, [once.operations[name] for name in once.plan(read)[0]]]
        )

    with suppress(Unsupported, FormulaError), torch.inference_mode(False), torch.enable_grad():
        learning = capture(request, guards=False)
        tensors = (map(id, one.tensors(arguments_of(request))) for one in (learning, read))
        if learning.graph.text != read.graph.text and [*next(tensors)] == [*next(tensors)]:
            other = _traced(learning, request)
            if type(other) is type(traced) and forward(other) == forward(traced):
                # The parts around the core run as they are, so they must be those of this mode.
                return replace(traced, core=other.core) if isinstance(traced, Split) else other  # type: ignore[union-attr]
    return traced
