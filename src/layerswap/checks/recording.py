"""Catch the calls that swapped layers make, with the very operands that their kernels get."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from layerswap import ops
from layerswap.backends.call import Call, Tensors, empty_outputs
from layerswap.ops.execute import execute


@contextmanager
def recorded() -> Iterator[list[tuple[ops.Binding, Call]]]:
    """Run the block without gradients, counts or `torch.compile`, and list a copy of each call in it."""
    calls = []

    def record(binding: ops.Binding, call: Call) -> Tensors:
        # The layer moves its buffers next, and the model may overwrite the input.
        copies = {name: tensor.detach().clone() for name, tensor in call.tensors.items()}
        calls.append((binding, call.with_tensors(copies)))
        return execute(binding, call)

    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for block in (torch.no_grad(), ops.uncounted(), ops.intercepted(record)):
            stack.enter_context(block)
        yield calls


def first_call(layer: torch.nn.Module, x: torch.Tensor) -> Call:
    """The call that a swapped layer makes for `x`. Nothing is computed, so the layer's buffers are spoilt."""
    calls = []

    def record(binding: ops.Binding, call: Call) -> Tensors:
        calls.append(call)
        return empty_outputs(call)

    with torch.no_grad(), ops.intercepted(record):
        layer(x)
    return calls[0]
