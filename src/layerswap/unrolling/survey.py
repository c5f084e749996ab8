"""Run a captured step with a symbolic batch size, to find its batch axes and its noise."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from layerswap.engine.step import Per
from layerswap.torch_private.modes import version_of
from layerswap.torch_private.tracing import modes_restored, needs_real_data, symbolic_friendly
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling import nests
from layerswap.unrolling.batch import BATCH_AS_NUMBER, MIXES, batch_axis, batch_multiple
from layerswap.unrolling.captured import (
    Captured,
    Interpreter,
    has_own_backward,
    line_of,
    note_example,
    rewritten,
)
from layerswap.unrolling.joint import Leaf, fake_of
from layerswap.unrolling.noise import Drawing, Noise, noise_for

_MOST_GUESSES = 18
_TAKE_SIZES = {"view", "reshape", "expand", "zeros", "ones", "full", "empty", "rand", "randn"}


class Survey(NamedTuple):
    graph: Captured
    inputs: list[Leaf]  # those that start with the batch axis are now `Per.SAMPLE`
    shapes: list[tuple[int, ...]]  # of the results, for a sample
    learning: list[bool]  # which of the results need a gradient
    first_decision: str | None  # the line at which PyTorch first asked about the batch size
    backward_on_weights: bool  # whether a Function or a hook takes a tensor without a batch axis
    squeezes_batch: bool = False  # whether a `squeeze` would remove the batch axis, were its size 1


class Guess(NamedTuple):
    batched: Collection[str]  # the tensors that start with the batch axis
    names_batch: bool  # whether a size that equals the batch size stands for it


def guesses(inputs: Sequence[Leaf], parameters: Collection[str], batch: int, fixed: bool) -> Iterator[Guess]:
    """A guess that runs is right, for at the real size it makes the very calls that the step makes.

    The graph is `fixed` if it was captured for one batch size, which it may then hold as a plain number.
    """
    candidates = [leaf.name for leaf in inputs if leaf.per is Per.CALL and leaf.shape[:1] == (batch,)]
    likely = tuple(name for name in candidates if name not in parameters)
    subsets = (itertools.combinations(candidates, count) for count in range(len(candidates) + 1))
    choices = dict.fromkeys([(), likely, *itertools.islice(itertools.chain(*subsets), _MOST_GUESSES)])
    return (Guess(choice, names_batch) for names_batch in {False, fixed} for choice in choices)


class WrongGuess(Unsupported):
    pass


def survey(
    graph: Captured, inputs: Sequence[Leaf], guess: Guess, batch: int, symbol: Any, real: torch.dtype
) -> Survey:
    """Call it in the fake mode of `symbol`, which stands for `batch`."""
    inputs = [
        leaf._replace(per=Per.SAMPLE, shape=leaf.shape[1:]) if leaf.name in guess.batched else leaf
        for leaf in inputs
    ]
    fakes = [fake_of(leaf, symbol, real).requires_grad_(leaf.learns).clone() for leaf in inputs]
    # The run changes this copy.
    module = rewritten(graph.module, lambda new, node, *given: new.create_node(node.op, node.target, *given))
    graph = replace(graph, module=module)
    run = _Run(graph, real, batch if guess.names_batch else None, dict(zip(inputs, fakes, strict=True)))
    with modes_restored(), symbolic_friendly(), Drawing(run.draw):
        results = run.run(*fakes)
    if any([*map(batch_multiple, result.shape)] != [1, *[0] * (result.dim() - 1)] for result in results):
        raise WrongGuess(MIXES)
    shapes = [tuple(map(int, result.shape[1:])) for result in results]
    learning = [result.requires_grad for result in results]
    graph = replace(graph, noise=run.noise)
    return Survey(graph, inputs, shapes, learning, run.first_decision, run.backward_on_weights)


class _Run(Interpreter):
    def __init__(
        self, captured: Captured, real: torch.dtype, named_batch: int | None, inputs: dict[Leaf, Tensor]
    ) -> None:
        super().__init__(captured.module)
        self.captured, self.where = captured, (real, torch.device("cpu"))
        self.named_batch, self.backward_on_weights = named_batch, False
        self.read = {leaf.name: t for leaf, t in inputs.items() if leaf.per in (Per.CALL, Per.SAMPLE)}
        self.noise: list[Noise] = []
        self.decisions = next(iter(inputs.values())).shape[0].node.shape_env.guards  # type: ignore[attr-defined]
        self.first_decision: str | None = None

    def draw(self, distribution: str, shape: Sequence[Any]) -> Tensor:
        self.noise.append(noise_for(distribution, shape))
        return torch.empty(shape, device="cpu")

    def fetch_attr(self, target: str) -> Any:
        return getattr(self.captured.on(*self.where), target)

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> Any:
        return fx.map_arg(self.captured.arguments_on((n.args, n.kwargs), *self.where), self.env.__getitem__)

    def run_node(self, node: fx.Node) -> Any:
        name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
        if self.named_batch and name.removeprefix("new_") in _TAKE_SIZES:
            self._free_batch_size(node, name, self.named_batch)
        try:
            result = super().run_node(node)
        except Unsupported as error:
            error.where = error.where or line_of(node)
            raise
        except Exception as error:
            if needs_real_data(error):
                raise Unsupported(
                    "it needs the values of a tensor; use torch.where", line_of(node)
                ) from error
            raise WrongGuess(BATCH_AS_NUMBER, line_of(node)) from error
        note_example(node, result)
        if self.decisions:
            self.first_decision = self.first_decision or line_of(node)
        if has_own_backward(node):
            given = nests.leaves([self.env[arg] for arg in node.all_input_nodes])
            self.backward_on_weights |= any(isinstance(t, Tensor) and batch_axis(t) is None for t in given)
        if changed := next((name for name, tensor in self.read.items() if version_of(tensor)), None):
            text = f"it changes {changed.partition('.')[0]!r} in place; keep what changes in the state"
            raise Unsupported(text, line_of(node))
        return result

    def _free_batch_size(self, node: fx.Node, name: str, batch: int) -> None:
        """In a shape such as `(8, 64)` or `(1, 8, 64)`, put the first input's length in the place of 8."""
        at = int(bool(node.args) and isinstance(node.args[0], fx.Node))
        source: Any = node.args[0] if node.args else None
        if at == len(node.args) or (name in ("view", "reshape") and batch_axis(self.env[source]) is None):
            return
        packed = isinstance(node.args[at], tuple | list)
        sizes: list[Any] = list(node.args[at] if packed else node.args[at:])  # type: ignore[arg-type]
        dim = next((dim for dim, size in enumerate(sizes) if size != 1 or batch == 1), None)
        if dim is None or type(sizes[dim]) is not int or sizes[dim] < 1 or sizes[dim] % batch:
            return
        with node.graph.inserting_before(node):
            length = node.graph.call_method("size", (next(iter(node.graph.nodes)), 0))
            sizes[dim] = node.graph.call_function(operator.mul, (length, sizes[dim] // batch))
        for added in (length, sizes[dim]):
            self.env[added] = super().run_node(added)
            note_example(added, self.env[added])
        node.args = (
            (*node.args[:at], tuple(sizes), *node.args[at + 1 :]) if packed else (*node.args[:at], *sizes)
        )
