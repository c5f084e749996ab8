"""Run a step's kernel, or else its Python loop."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from layerswap.backends.plan import PLAIN
from layerswap.engine.step import Per
from layerswap.errors import FormulaError
from layerswap.programs.call import Call, CallKind, Tensors
from layerswap.runtime.dispatch import run_call
from layerswap.runtime.overrides import NO_OVERRIDES, count, overrides
from layerswap.runtime.runner import RUNNERS
from layerswap.runtime.steps import StepRunner, runners_under
from layerswap.torch_private.dynamo import outside_of_tracers
from layerswap.torch_private.modes import (
    dispatch_modes,
    forward_ad_active,
    func_transforms_active,
    is_exporting,
)
from layerswap.torch_private.tracing import is_fake, is_subclass
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling import cache, nests, stretches
from layerswap.unrolling.cache import Refusal, refusal_of
from layerswap.unrolling.capture import Request, arguments_of
from layerswap.unrolling.loop import loop, where, without_padding
from layerswap.unrolling.messages import definition_of, name_of, users_line
from layerswap.unrolling.program import KIND, LIVE, Geometry, program_of
from layerswap.unrolling.tracing import Split, Traced

Results = tuple[Any, Sequence[Tensor]]  # the outputs, and the tensors of the last state


class Settings(NamedTuple):
    live: Tensor | None  # `[T, B]`: whether a step lies within its sample's length
    reverse: bool
    backend: str
    strict: bool
    owner: nn.Module | None = None  # under which `report` lists the step


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    return (
        torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
    )


def wants_loop(x: Tensor, settings: Settings) -> bool:
    asked = settings.backend == "eager" and not overrides().interceptor
    return asked or func_transforms_active() or forward_ad_active() or x.shape[1] == 0


def run(step: Any, xs: Any, state: Any, constants: tuple[Any, ...], settings: Settings) -> Results:
    inputs, start = nests.leaves(xs), nests.leaves(state)
    request, given = Request(step, xs, state, constants, autocast_dtype(inputs[0])), (*inputs, *start)
    plain, exporting = all(type(t) in PLAIN for t in given), is_exporting()
    # With fake tensors there is no time to save, and whoever made them wants to see the step's own calls.
    if wants_loop(inputs[0], settings) or (not (plain or exporting) and any(map(is_fake, given))):
        return python_loop(request, settings)
    try:
        if not plain and any(map(is_subclass, given)):
            raise Unsupported("its xs or its state is a tensor of a subclass; pass plain tensors")
        if exporting:
            found: Any = _for_export(request, inputs[0])
        else:
            with outside_of_tracers() if dispatch_modes() else nullcontext():
                found = cache.find(request, inputs, start, settings.strict or settings.backend != "auto")
    except Unsupported as error:
        found = refusal_of(error, step)
    if isinstance(found, Refusal):
        return fall_back(found, request, settings)
    entry, tensors = found
    if isinstance(entry.outcome, Refusal):
        return fall_back(entry.outcome, request, settings)

    capture, arguments = entry.capture, arguments_of(request)
    runner = runner_for(entry.outcome, step, settings)
    results = run_traced(runner, entry.outcome, [*given, *tensors], settings)
    runner.layers = capture.layers(arguments)
    for layer_id in runner.layers:
        count(RUNNERS.get(layer_id), runner.last_backend or "eager", 0 if exporting else len(inputs[0]))
    if capture.store and not exporting:
        capture.store(arguments, tensors)
    return nests.rebuilt(capture.y_outline, iter(results)), results[-len(start) :]


def _for_export(request: Request, x: Tensor) -> tuple[cache.Entry, Sequence[Tensor]]:
    with outside_of_tracers():
        entry = cache.make_entry(request, guards=False)
    tensors = entry.capture.tensors(arguments_of(request))
    if not isinstance(entry.outcome, Refusal):
        fix_widths(entry.outcome, [*nests.leaves((request.xs, request.state)), *tensors])
        if not all(entry.capture.allows(batch, entry.batched) for batch in (2, 3, 2**20)):
            int(x.shape[1])  # which tells the exporter that the batch size is fixed
    return entry, tensors


def fix_widths(traced: Traced | Split, tensors: Sequence[Tensor]) -> None:
    """A compiler may have made any size symbolic. Reading one as a number makes it guard that size."""
    for leaf, tensor in zip(traced.inputs, tensors, strict=True):
        for size in tensor.shape[tensor.dim() - len(leaf.shape) :]:
            int(size)


def runner_for(outcome: Hashable, step: Any, settings: Settings) -> StepRunner:
    known, name = runners_under(settings.owner), name_of(step)
    if (key := (outcome, name, settings.backend, settings.strict)) not in known:
        known[key] = StepRunner(CallKind.named(KIND), name, settings.backend, settings.strict)
    return known[key]


def run_traced(
    runner: StepRunner, traced: Traced | Split, given: Sequence[Tensor], settings: Settings
) -> Sequence[Tensor]:
    """`given` are the xs, the state, then the tensors that the step reads."""
    if isinstance(traced, Split):
        return _run_split(runner, traced, given, settings)
    x, real, live = given[0], traced.lowered.step.real, settings.live
    device = x.device
    # torch lets a number on the CPU meet any tensor, and a step may move what it reads.
    tensors = {
        leaf.name: t if t.device == device else t.to(device)
        for leaf, t in zip(traced.inputs, given, strict=True)
    }
    tensors["x"] = (x.contiguous() if x.dim() > 3 else x) if x.is_floating_point() else x.to(real)
    for leaf, draw in traced.noise.items():
        tensors[leaf.name] = getattr(torch, draw)(*x.shape[:2], *leaf.shape, dtype=real, device=device)
    if live is not None:
        tensors[LIVE] = live.to(real)
    if traced.saves_much and (stretch := stretches.length_for(traced, x)):
        results = stretches.run(
            partial(_run_kernel, runner, traced, settings), traced, tensors, stretch, settings.reverse
        )
    else:
        results = _run_kernel(runner, traced, settings, tensors)
    if traced.all_floats:
        return results
    return [
        result.detach().to(dtype) if not dtype.is_floating_point else result
        for result, dtype in zip(results, traced.graph.dtypes, strict=True)
    ]


def _run_kernel(runner: StepRunner, traced: Traced, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
    x, live = tensors["x"], settings.live
    plain, operands = type(x) in PLAIN and not dispatch_modes(), tuple(tensors.values())
    key = plain and (settings.reverse, live is None, torch.is_grad_enabled(), x.shape)
    for plan in runner.plans.get(key, ()) if plain and overrides() is NO_OVERRIDES else ():
        if plan.guard(*operands):
            results = plan.run(operands, ())
            count(runner, plan.backend)
            break
    else:
        program = program_of(traced, runner.name, live is not None)
        results = run_call(runner, Call(program, tensors, {}, Geometry(settings.reverse)), key)
    return results


def _run_split(
    runner: StepRunner, split: Split, given: Sequence[Tensor], settings: Settings
) -> Sequence[Tensor]:
    parts, live, count = split.parts, settings.live, sum(leaf.per is Per.ROW for leaf in split.inputs)
    states, width = split.survey.graph.given - count, len(parts.xs)
    xs, rest = given[:count], given[count:]

    def at_all_steps(
        part: fx.GraphModule, rows: Sequence[Tensor], dtypes: Sequence[torch.dtype]
    ) -> list[Tensor]:
        rows = rows if live is None else [without_padding(live, row) for row in rows]
        inputs = part.graph.find_nodes(op="placeholder")[len(rows) :]
        read = [
            tensor.expand(xs[0].shape[0], *tensor.shape).flatten(0, 1)
            if leaf.per is Per.SAMPLE and node.users
            else tensor
            for tensor, leaf, node in zip(rest[states:], split.inputs[count + states :], inputs, strict=True)
        ]
        results = part(*(row.flatten(0, 1) for row in rows), *read)
        return [
            result.unflatten(0, xs[0].shape[:2]).to(dtype)
            for result, dtype in zip(results, dtypes, strict=False)
        ]

    early = at_all_steps(parts.before, xs, parts.before_dtypes)
    results = run_traced(runner, split.core, [*early[:width], *rest], settings)
    ys = at_all_steps(parts.after, [*results[:-states], *early[width:]], split.survey.graph.dtypes)
    return [*(ys if live is None else [where(live, y, y.new_zeros(())) for y in ys]), *results[-states:]]


def fall_back(refusal: Refusal, request: Request, settings: Settings) -> Results:
    error, step = FormulaError(refusal.reason), request.step
    if is_exporting() and torch.onnx.is_in_onnx_export():
        raise FormulaError(f"{error}. An exported loop would have a fixed length")
    runner = runner_for(refusal.reason, step, settings)
    runner.warned = refusal.warned if runner.reason is None else runner.warned
    if not refusal.fails:
        runner.fall_back(error)
    try:
        results = python_loop(request, settings)
    except FormulaError:
        cache.forget(refusal)
        raise
    except (RuntimeError, ValueError, TypeError, IndexError) as cause:
        if not refusal.fails:
            raise
        cache.forget(refusal)
        raise FormulaError(
            f"{users_line(cause) or definition_of(step)}: {name_of(step)} fails with "
            f"{type(cause).__name__}: {cause}\nIt got one step of xs {nests.sketch(request.xs)}, "
            f"which is [T, B, ...], and the state {nests.sketch(request.state)}."
        ) from cause
    runner.fall_back(error)
    count(runner, "eager")
    return results


def python_loop(request: Request, settings: Settings) -> Results:
    step, xs, state, constants, _ = request
    x_outline, state_outline, y_outlines = nests.outline(xs), nests.outline(state), list[Hashable]()
    who = f"{definition_of(step)}: {name_of(step)}"

    def flat(x: Sequence[Tensor], old: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        given = nests.rebuilt(state_outline, iter(old))
        y, new = nests.split_result(step(nests.rebuilt(x_outline, iter(x)), given, *constants), given, who)
        y_outlines[:] = [nests.outline(y)]
        return nests.leaves(y), new

    ys, final = loop(flat, nests.leaves(xs), nests.leaves(state), settings.live, settings.reverse)
    return nests.rebuilt(y_outlines[0], iter(ys)), final
