"""A captured step and autograd's backward of it, as one graph of ATen operations."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerswap.engine.step import Per
from layerswap.trace.decompose import decompositions
from layerswap.trace.tracer import behind, record
from layerswap.unrolling import choices
from layerswap.unrolling.batch import varies
from layerswap.unrolling.captured import Captured

aten = torch.ops.aten
# Autograd's names for the commonest operations whose backward only moves and adds.
_ONLY_ADDS = re.compile(
    r".*AccumulateGrad|(Add|Sub|Neg|Sum|Mean|Cat|Stack|Clone|Alias|ToCopy|(Unsafe)?View|Expand|Permute|Transpose"
    r"|Squeeze|Unsqueeze|Slice|Select|Split\w*|Unbind)Backward"
)


class Leaf(NamedTuple):
    """A tensor that goes into a step or comes out of it. Only one that is `Per.CALL` has no batch axis."""

    name: str
    per: Per
    shape: tuple[int, ...]  # without the axes of time and batch
    dtype: torch.dtype
    learns: bool = False


class Reach(NamedTuple):
    """What the gradient of each output passes through, within one step."""

    inputs: dict[str, frozenset[str]]
    products: dict[str, frozenset[int]]  # the operations that multiply it, and so may turn a zero into NaN


class Joint(NamedTuple):
    """The graph takes the inputs, the noise and the outputs' gradients.

    It gives the outputs, then gradients.
    """

    module: torch.fx.GraphModule
    reached: list[Leaf]  # the inputs that get one
    reach: Reach
    squeezes_batch: bool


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

    def stacked(tensors: Sequence[Tensor], dim: int = 0) -> Any:
        """torch's own rule joins the new axis to the next, which may be the batch axis."""
        if dim < 0 or dim >= tensors[0].dim() or not varies(tensors[0].shape[dim]):
            return table[aten.stack.default](tensors, dim)
        return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

    return (
        table
        | choices.RULES
        | {
            aten.stack.default: stacked,
            aten.addmm.default: added(torch.mm),
            aten.baddbmm.default: added(torch.bmm),
            aten.mv.default: lambda a, b: torch.mm(a, b[:, None])[:, 0],
        }
    )


def fake_of(leaf: Leaf, batch: Any, real: torch.dtype) -> Tensor:
    """Call it in the fake mode of `batch`. All floats become `real`, on the CPU."""
    shape = leaf.shape if leaf.per is Per.CALL else (batch, *leaf.shape)
    return torch.empty(shape, dtype=real if leaf.dtype.is_floating_point else leaf.dtype, device="cpu")


def joint(
    graph: Captured,
    inputs: Sequence[Leaf],
    noise: Sequence[Leaf],
    outputs: Sequence[Leaf],
    unused: Collection[str],
    batch: Any,
    real: torch.dtype,
) -> Joint:
    """No gradient arrives at the outputs that are `unused`."""
    reached: list[Leaf] = []
    reach = Reach({}, {})

    def both_passes(*tensors: Tensor) -> list[Tensor]:
        given = [t.detach().requires_grad_(leaf.learns) for t, leaf in zip(tensors, inputs, strict=False)]
        drawn, arriving = tensors[len(inputs) : -len(outputs)], tensors[-len(outputs) :]
        results = graph.replay(given, drawn, real, marking=True)
        live = [
            at for at, leaf in enumerate(outputs) if results[at].requires_grad and leaf.name not in unused
        ]
        learning = {t: leaf for leaf, t in zip(inputs, given, strict=True) if leaf.learns}
        passed = {outputs[at].name: behind([results[at].grad_fn]) for at in live}
        for name, steps in passed.items():
            ends = (getattr(step, "variable", None) for step in steps)
            reach.inputs[name] = frozenset(learning[end].name for end in ends if end in learning)
            reach.products[name] = frozenset(id(step) for step in steps if not _ONLY_ADDS.match(step.name()))
        roots, weights = [results[at] for at in live], [arriving[at] for at in live]
        grads = torch.autograd.grad(roots, list(learning), weights, allow_unused=True) if live else ()
        reached[:] = [leaf for leaf, grad in zip(learning.values(), grads, strict=False) if grad is not None]
        return [*results, *(grad for grad in grads if grad is not None)]

    squeezed: list[Any] = []  # the sizes that a `squeeze` looked at

    def squeeze(tensor: Tensor, dim: Any = None) -> Tensor:
        dims = range(tensor.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
        squeezed.extend(tensor.shape[at] for at in dims if tensor.dim())
        return aten.squeeze.dims(tensor, [*dims])  # type: ignore[no-any-return]

    fakes = [fake_of(leaf, batch, real) for leaf in (*inputs, *noise, *outputs)]
    rules = _decompositions() | dict.fromkeys([aten.squeeze.default, aten.squeeze.dim], squeeze)
    module = record(both_passes, fakes, rules)
    return Joint(module, reached, reach, any(map(varies, squeezed)))
