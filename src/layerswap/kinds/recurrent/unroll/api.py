"""`ls.unroll`: check the arguments, find the step's trace, and run it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from layerswap import runtime, torch_private
from layerswap.errors import FormulaError, LayerSwapError, PlacementError
from layerswap.kinds.recurrent.unroll import nests, tracing
from layerswap.kinds.recurrent.unroll.kind import LIVE, StepSource
from layerswap.kinds.recurrent.unroll.loop import loop
from layerswap.kinds.recurrent.unroll.reads import always
from layerswap.kinds.recurrent.unroll.tracing import Outcome, Request, Traced
from layerswap.runtime import Binding, dispatch, owners
from layerswap.runtime.overrides import count, overrides

_MOST_STEPS = 256  # kinds of call whose traces are kept
_MOST_TRACES = 64  # for each
_MOST_MISSES = 16  # calls in a row that each needed a new trace, after which the loop is cheaper


@dataclass(eq=False)
class _Entry:
    outcome: Outcome
    learning: Sequence[bool]  # which of the xs may need a gradient
    grad_enabled: bool = True
    sources: dict[bool, StepSource] = field(default_factory=dict)  # by whether there are lengths

    def fits(self, learning: Sequence[bool], grad_enabled: bool) -> bool:
        if self.outcome.reads_requires_grad:
            return (learning, grad_enabled) == (self.learning, self.grad_enabled)
        return all(may or not does for may, does in zip(self.learning, learning, strict=True))


@dataclass(eq=False)
class _Traces:
    """Those of one function for one kind of xs and state, the last used first."""

    entries: list[_Entry] = field(default_factory=list)
    misses: int = 0  # since one was last of use
    fallback: _Entry | None = None  # the loop, once there are too many misses


_traces: dict[Hashable, _Traces] = {}


def unroll(
    step: Callable[..., Any],
    xs: Any,
    state: Any,
    *constants: Any,
    lengths: Tensor | Sequence[int] | None = None,
    reverse: bool = False,
    batch_first: bool = False,
    backend: str = "auto",
    strict: bool = False,
) -> tuple[Any, Any]:
    """Run `step(x, state, *constants)` for each `x` of `xs`, fused. Returns the outputs and the last state.

    `xs` is `[T, B, ...]` and `state` is `[B, ...]`, or tuples or dicts of such. The step returns its new
    state, whose first tensor is then the output, or a pair of the output and the new state. Beyond its
    `lengths`, a sample keeps its state and gives zeros. A step that no kernel can run takes a Python loop,
    with a warning, unless `strict` or a named `backend` makes that an error.
    """
    if not torch.compiler.is_dynamo_compiling() and torch_private.jit_tracing():
        raise LayerSwapError("torch.jit.trace cannot record ls.unroll; use torch.export or ls.export_onnx")
    inputs = _checked(step, xs, state, batch_first)
    live = None if lengths is None else _live(lengths, inputs[0])
    xs = nests.rebuilt(nests.outline(xs), iter(inputs))
    if torch.compiler.is_dynamo_compiling():
        from layerswap.kinds.recurrent.unroll.compiled import through_dynamo

        ys, final = through_dynamo(step, xs, state, constants, live, bool(reverse), backend, bool(strict))
    else:
        owner = _owner(step, sys._getframe(1))
        ys, final = run(step, xs, state, constants, live, bool(reverse), backend, bool(strict), owner)
    if batch_first:
        ys = nests.rebuilt(nests.outline(ys), iter([y.transpose(0, 1) for y in nests.leaves(ys)]))
    return ys, nests.rebuilt(nests.outline(state), iter(final))


def _checked(step: Any, xs: Any, state: Any, batch_first: bool) -> list[Tensor]:
    if not callable(step):
        raise LayerSwapError(f"ls.unroll takes a module or a function as its step, not {type(step).__name__}")
    inputs, start, axes = (
        nests.leaves(xs),
        nests.leaves(state),
        "[B, T, ...]" if batch_first else "[T, B, ...]",
    )
    if not inputs or not all(isinstance(x, Tensor) and x.dim() >= 2 for x in inputs):
        raise LayerSwapError(
            f"ls.unroll takes xs as {axes} tensors, alone or in tuples and dicts, not {nests.sketch(xs)}"
        )
    if any(x.shape[:2] != inputs[0].shape[:2] for x in inputs[1:]):
        raise LayerSwapError(
            f"all of xs must be {axes} with the same T and B, but they are {nests.sketch(xs)}"
        )
    inputs = [x.transpose(0, 1).contiguous() for x in inputs] if batch_first else inputs
    (steps, batch), device = inputs[0].shape[:2], inputs[0].device
    if not start or not all(isinstance(one, Tensor) and one.dim() and one.shape[0] == batch for one in start):
        raise LayerSwapError(
            f"ls.unroll takes the state as [B, ...] tensors, where B is {batch} since xs is "
            f"{nests.sketch(xs)} as {axes}, but it is {nests.sketch(state)}"
        )
    if steps == 0:
        raise LayerSwapError("ls.unroll needs at least one step, or its outputs would have no shape")
    for one in (*inputs, *start):
        if one.device != device:
            raise PlacementError(
                "Expected all tensors to be on the same device: "
                f"ls.unroll got xs or a state on {device} and {one.device}"
            )
    return inputs


def _live(lengths: Any, x: Tensor) -> Tensor:
    lengths = lengths if isinstance(lengths, Tensor) else torch.as_tensor(lengths, device="cpu")
    if lengths.is_floating_point() or lengths.dtype == torch.bool or lengths.shape != x.shape[1:2]:
        raise LayerSwapError(
            f"lengths= takes one integer for each of the {x.shape[1]} samples, "
            f"not {lengths.dtype} {list(lengths.shape)}"
        )
    # Looking at a GPU's values would make the host wait.
    if not torch.compiler.is_compiling() and type(lengths) is Tensor and lengths.is_cpu and lengths.numel():
        low, high = map(int, lengths.aminmax())
        if low < 0 or high > len(x):
            raise LayerSwapError(
                f"lengths= must lie between 0 and the {len(x)} steps of xs, "
                f"but has {low if low < 0 else high}"
            )
    return torch.arange(x.shape[0], device=x.device)[:, None] < lengths.to(x.device)  # type: ignore[no-any-return]


def _owner(step: Any, caller: FrameType) -> nn.Module | None:
    """The module under which `report` lists the step."""
    own = getattr(step, "__self__", step)
    if not isinstance(own, nn.Module) and caller.f_code.co_argcount:
        own = caller.f_locals.get(caller.f_code.co_varnames[0])
    if not isinstance(own, nn.Module):
        cells = [cell for cell in getattr(step, "__closure__", None) or () if cell != type(cell)()]
        own = next((cell.cell_contents for cell in cells if isinstance(cell.cell_contents, nn.Module)), None)
    return own  # type: ignore[no-any-return]


def run(
    step: Any,
    xs: Any,
    state: Any,
    constants: tuple[Any, ...],
    live: Tensor | None,
    reverse: bool,
    backend: str,
    strict: bool,
    owner: nn.Module | None,
) -> tuple[Any, Sequence[Tensor]]:
    """The outputs, and the tensors of the last state."""
    inputs, start = nests.leaves(xs), nests.leaves(state)
    x, device = inputs[0], inputs[0].device.type
    transformed = torch_private.func_transforms_active() or torch_private.forward_ad_active()
    if (backend == "eager" and not overrides().interceptor) or transformed or x.shape[1] == 0:
        return _python_loop(step, xs, state, constants, live, reverse)
    autocast = (
        torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
    )
    kind = (
        getattr(function := tracing.function_of(step), "__code__", function),
        nests.outline((xs, state)),
        *[(_static(one.shape[2:]), one.dtype) for one in inputs],
        *[(_static(one.shape[1:]), one.dtype) for one in start],
        x.device,
        autocast,
    )
    batch = torch_private.size_hint(x.shape[1])
    request = Request(step, xs, state, constants, batch, autocast, torch.is_grad_enabled())
    entry, captured = _find(kind, request, inputs, strict or backend != "auto")
    outcome, has_lengths = entry.outcome, live is not None
    if has_lengths not in entry.sources:
        entry.sources[has_lengths] = StepSource(
            tracing.name_of(step), outcome.traced, outcome.reason, has_lengths
        )
    binding = owners.binding(owner, entry.sources[has_lengths], backend, strict)
    if outcome.traced is None:
        return _fall_back(binding, outcome, (step, xs, state, constants, live, reverse))
    results = runtime.run(binding, _operands(outcome.traced, inputs, start, captured, live), True, (reverse,))
    return nests.rebuilt(outcome.traced.y_outline, iter(results)), results[-len(start) :]


def _static(shape: Sequence[int]) -> tuple[int, ...]:
    """A compiler may have made any size symbolic. A trace is for one width."""
    return tuple(map(int, shape))


def _find(
    kind: Hashable, request: Request, inputs: Sequence[Tensor], insists: bool
) -> tuple[_Entry, Sequence[Tensor]]:
    """A trace whose guard holds, and the tensors that the step reads now."""
    traces, batch, learning = _traces.get(kind), inputs[0].shape[1], [x.requires_grad for x in inputs]
    if traces is None:
        if len(_traces) >= _MOST_STEPS:
            _traces.pop(next(iter(_traces)), None)
        traces = _traces.setdefault(kind, _Traces())
    for entry in traces.entries:
        guard, only = entry.outcome[:2]
        if (
            entry.fits(learning, request.grad_enabled)
            and (only is None or only == batch)
            and (found := guard(request.step, request.constants, batch)) is not None
        ):
            if entry is not traces.entries[0]:
                traces.entries = [entry, *(other for other in traces.entries if other is not entry)]
            traces.misses = 0
            return entry, found
    traces.misses += 1
    tries_again = traces.misses.bit_count() == 1  # at each power of two
    if traces.misses > _MOST_MISSES and not (tries_again or insists):
        reason = (
            f"{tracing.who(request.step)} reads a Python value that changes on every call, "
            "and each needs a new trace; keep the value in a tensor"
        )
        traces.fallback = traces.fallback or _Entry(Outcome(always, None, None, reason), ())
        return traces.fallback, ()
    entry = _Entry(tracing.trace(request, _REFUSED), learning, request.grad_enabled)
    traces.entries = [entry, *traces.entries[: _MOST_TRACES - 1]]
    found = entry.outcome.guard(request.step, request.constants, batch)
    if found is None and entry.outcome.traced:
        raise FormulaError(f"{tracing.who(request.step)} was changed by another thread while it was traced")
    return entry, found or ()


def _operands(
    traced: Traced,
    inputs: Sequence[Tensor],
    start: Sequence[Tensor],
    captured: Sequence[Tensor],
    live: Tensor | None,
) -> dict[str, Tensor]:
    x, real = inputs[0], traced.lowered.step.real
    tensors = {
        leaf.name: tensor for leaf, tensor in zip(traced.inputs, (*inputs, *start, *captured), strict=True)
    }
    tensors["x"] = (x.contiguous() if x.dim() > 3 else x) if x.is_floating_point() else x.to(real)
    for leaf in traced.inputs[len(inputs) + len(start) :]:
        if not leaf.shape and not x.is_cpu:  # torch lets a number on the CPU meet any tensor
            tensors[leaf.name] = tensors[leaf.name].to(x.device)
    for leaf, draw in traced.noise.items():
        tensors[leaf.name] = getattr(torch, draw)(*x.shape[:2], *leaf.shape, dtype=real, device=x.device)
    if live is not None:
        tensors[LIVE] = live.to(real)
    return tensors


def _fall_back(
    binding: Binding, outcome: Outcome, arguments: tuple[Any, ...]
) -> tuple[Any, Sequence[Tensor]]:
    error, (step, xs, state, *_) = FormulaError(outcome.reason), arguments
    if torch_private.exporting() and torch.onnx.is_in_onnx_export():
        raise FormulaError(f"{error}. An exported loop would have a fixed length")
    if not outcome.fails:
        binding.fall_back(error)
    try:
        results = _python_loop(*arguments)
    except (RuntimeError, ValueError, TypeError, IndexError) as cause:
        if not outcome.fails:
            raise
        where = tracing.users_line(cause) or tracing.who(step).partition(": ")[0]
        raise FormulaError(
            f"{where}: {tracing.name_of(step)} fails with {type(cause).__name__}: {cause}\n"
            f"It got one step of xs {nests.sketch(xs)}, which is [T, B, ...], "
            f"and the state {nests.sketch(state)}."
        ) from cause
    binding.fall_back(error)
    count(binding, "eager")
    return results


def _python_loop(
    step: Any, xs: Any, state: Any, constants: tuple[Any, ...], live: Tensor | None, reverse: bool
) -> tuple[Any, Sequence[Tensor]]:
    outlines, who, inputs = (
        [nests.outline(xs), nests.outline(state), None],
        tracing.who(step),
        nests.leaves(xs),
    )

    def flat(x: Sequence[Tensor], old: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        given = nests.rebuilt(outlines[1], iter(old))
        y, new = nests.split_result(
            step(nests.rebuilt(outlines[0], iter(x)), given, *constants), given, who, len(old[0])
        )
        outlines[2] = nests.outline(y)
        return nests.leaves(y), new

    ys, final = loop(flat, inputs, nests.leaves(state), live, reverse)
    return nests.rebuilt(outlines[2], iter(ys)), final


_SWAPPED = (
    "it calls a swapped layer; leave the layers within a step as they are, since the step is fused whole"
)
_REFUSED = {
    run.__code__: "it calls ls.unroll itself",
    dispatch.run.__code__: _SWAPPED,
    Binding.program.__code__: _SWAPPED,
}
