"""`ls.unroll`: its arguments, and their checks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from layerswap.errors import LayerSwapError, PlacementError
from layerswap.torch_private.modes import jit_tracing
from layerswap.unrolling import nests
from layerswap.unrolling.running import Settings, run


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
    if not torch.compiler.is_dynamo_compiling() and jit_tracing():
        raise LayerSwapError("torch.jit.trace cannot record ls.unroll; use torch.export or ls.export_onnx")
    inputs = _checked(step, xs, state, batch_first)
    live = None if lengths is None else _live(lengths, inputs[0])
    xs = nests.rebuilt(nests.outline(xs), iter(inputs))
    if torch.compiler.is_dynamo_compiling():
        from layerswap.unrolling.compiled import through_dynamo

        ys, final = through_dynamo(step, xs, state, constants, live, bool(reverse), backend, bool(strict))
    else:
        owner = _owner(step, sys._getframe(1))
        ys, final = run(
            step, xs, state, constants, Settings(live, bool(reverse), backend, bool(strict), owner)
        )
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
