"""A tape and autograd's backward of it, as one graph of ATen operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerswap import torch_private
from layerswap.kinds.recurrent.engine.step import Per
from layerswap.kinds.recurrent.unroll.tape import Tape
from layerswap.trace.decompose import decompositions
from layerswap.trace.tracer import record

aten = torch.ops.aten


class Leaf(NamedTuple):
    """A tensor that goes into a step or comes out of it. Only one that is `Per.CALL` has no batch axis."""

    name: str
    per: Per
    shape: tuple[int, ...]  # without the axes of time and batch
    dtype: torch.dtype
    learns: bool = False


class Joint(NamedTuple):
    """The graph takes the inputs, the noise and the outputs' gradients.

    It gives the outputs, then gradients.
    """

    module: torch.fx.GraphModule
    reached: list[Leaf]  # the inputs that get one


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Matrix products stay whole here."""
    table = {
        op: rule for op, rule in decompositions().items() if op not in (aten.mm.default, aten.bmm.default)
    }

    def added(product: Any) -> Callable[..., Tensor]:
        def rule(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
            found: Tensor = product(a, b) if alpha == 1 else alpha * product(a, b)
            return found if beta == 0 else found + (c if beta == 1 else beta * c)

        return rule

    return table | {
        aten.addmm.default: added(torch.mm),
        aten.baddbmm.default: added(torch.bmm),
        aten.mv.default: lambda a, b: torch.mm(a, b[:, None])[:, 0],
    }


def joint(
    tape: Tape,
    inputs: Sequence[Leaf],
    noise: Sequence[Leaf],
    outputs: Sequence[Leaf],
    batch: Any,
    real: torch.dtype,
    watching: Callable[[], Any],
) -> Joint:
    """Call it in the fake mode of `batch`. All floats become `real`, on the CPU.

    The user's own code, such as a Function's, runs within the context manager `watching()`.
    """
    reached: list[Leaf] = []

    @watching()  # type: ignore[untyped-decorator]
    def both_passes(*tensors: Tensor) -> list[Tensor]:
        given = [t.detach().requires_grad_(leaf.learns) for t, leaf in zip(tensors, inputs, strict=False)]
        drawn, arriving = tensors[len(inputs) : -len(outputs)], tensors[-len(outputs) :]
        results = tape.replay(given, drawn, real, marking=True)
        live = [at for at, result in enumerate(results) if result.requires_grad]
        learning = [(leaf, t) for leaf, t in zip(inputs, given, strict=True) if leaf.learns]
        roots, leaves = [results[at] for at in live], [t for _, t in learning]
        grads = (
            torch.autograd.grad(roots, leaves, [arriving[at] for at in live], allow_unused=True)
            if live
            else ()
        )
        reached[:] = [leaf for (leaf, _), grad in zip(learning, grads, strict=False) if grad is not None]
        return [*results, *(grad for grad in grads if grad is not None)]

    def fake(leaf: Leaf) -> Tensor:
        shape = leaf.shape if leaf.per is Per.CALL else (batch, *leaf.shape)
        return torch.empty(shape, dtype=real if leaf.dtype.is_floating_point else leaf.dtype, device="cpu")

    with torch_private.without_function_modes():
        fakes = [*map(fake, (*inputs, *noise, *outputs))]
    return Joint(record(both_passes, fakes, _decompositions()), reached)
