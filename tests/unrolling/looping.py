"""The loop that `ls.unroll` must equal, written without it, and a comparison with that loop in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only, tree_structure

import layerswap as ls
from tests.backends.agreement import DEVICES, assert_agrees

both_backends = pytest.mark.parametrize(
    "backend", ["cpp", pytest.param("triton", marks=[pytest.mark.gpu, pytest.mark.full])]
)


def loop(step, xs, state, *constants, reverse=False):
    ys, steps = [], range(len(tree_leaves(xs)[0]))
    for time in reversed(steps) if reverse else steps:
        result = step(tree_map(lambda x, time=time: x[time], xs), state, *constants)
        is_state = tree_structure(result) == tree_structure(state)
        y, state = (tree_leaves(result)[0], result) if is_state else result
        ys.append(y)
    return tree_map(lambda *each: torch.stack(each), *(ys[::-1] if reverse else ys)), state


def loop_each_sample(step, xs, state, *constants, lengths, reverse=False):
    """No sample ever sees its padding."""
    steps, ys, finals = len(tree_leaves(xs)[0]), [], []
    for at, length in enumerate(lengths):
        own = tree_map(lambda x, at=at, length=length: x[: length or 1, at : at + 1].nan_to_num(), xs)
        start = tree_map(lambda t, at=at: t[at : at + 1], state)
        y, final = loop(step, own, start, *constants, reverse=reverse)
        ys.append(tree_map(lambda t, n=length: torch.cat([t[:n], t.new_zeros(steps - n, *t.shape[1:])]), y))
        finals.append(final if length else start)
    return tree_map(lambda *each: torch.cat(each, 1), *ys), tree_map(lambda *each: torch.cat(each), *finals)


def copied(arguments, rounding, **where):
    def moved(tensor):
        if not tensor.is_floating_point():
            return tensor.to(where["device"])
        return tensor.detach().to(rounding).to(**where).requires_grad_()

    modules = tree_map_only(
        nn.Module, lambda module: copy.deepcopy(module).to(rounding).to(**where), arguments
    )
    return tree_map_only(torch.Tensor, moved, modules)


def with_gradients(run, arguments, rounding=torch.float32):
    """The results, then the gradients of all arguments and parameters, for fixed arriving ones."""
    results, given = tree_leaves(run(*arguments)), tree_leaves(arguments)
    leaves = [t for t in given if isinstance(t, torch.Tensor) and t.requires_grad]
    leaves += [p for module in given if isinstance(module, nn.Module) for p in module.parameters()]
    generator, live = torch.Generator().manual_seed(1), [one for one in results if one.requires_grad]
    arriving = [torch.randn(one.shape, generator=generator).to(rounding).to(one) for one in live]
    return [*results, *torch.autograd.grad(live, leaves, arriving, materialize_grads=True)]


def check_unroll(
    step, *arguments, backend="cpp", dtype=torch.float32, through=ls.unroll, floor=0.0, **settings
):
    """`step` holds its tensors as a module, or takes them as constants."""
    ours = copied((step, *arguments), dtype, dtype=dtype, device=DEVICES[backend])
    theirs = copied((step, *arguments), dtype, dtype=torch.float64, device="cpu")
    reference = loop_each_sample if "lengths" in settings else loop
    actual = with_gradients(lambda *given: through(*given, backend=backend, **settings), ours, dtype)
    expected = with_gradients(lambda *given: reference(*given, **settings), theirs, dtype)
    for at, (one, other) in enumerate(zip(actual, expected, strict=True)):
        assert one.dtype == dtype and one.shape == other.shape
        assert_agrees(one, other, dtype, f"result {at}", floor)
