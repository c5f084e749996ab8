"""Catch the calls that swapped layers make, with the very operands that their kernels get."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from layerswap import runtime
from layerswap.backends import eager
from layerswap.backends.compare import on_kernel
from layerswap.programs.call import Call, Tensors
from layerswap.runtime.library import choose


def execute(runner: runtime.Runner, call: Call) -> Tensors:
    """The outputs of the pure form of `call`, on the layer's back end."""
    kernel = choose(runner, call)[1]
    return eager.run(call) if kernel is None else on_kernel(kernel, runner.kind.pure(call))


@contextmanager
def recorded() -> Iterator[list[tuple[runtime.Runner, Call]]]:
    """Run the block without gradients, counts or `torch.compile`, and list a copy of each call in it."""
    calls = []

    def record(runner: runtime.Runner, call: Call) -> Tensors:
        # The layer moves its buffers next, and the model may overwrite the input.
        copies = {name: tensor.detach().clone() for name, tensor in call.tensors.items()}
        calls.append((runner, call.with_tensors(copies)))
        return execute(runner, call)

    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for block in (torch.no_grad(), runtime.uncounted(), runtime.intercepted(record)):
            stack.enter_context(block)
        yield calls


def first_call(layer: torch.nn.Module, x: torch.Tensor) -> Call[Any]:
    """The call that a swapped layer makes for `x`. Nothing is computed, so the layer's buffers are spoilt."""
    calls: list[Call[Any]] = []

    def record(runner: runtime.Runner, call: Call) -> Tensors:
        calls.append(call)
        return {name: spec.empty(x.device) for name, spec in runner.kind.outputs(call).items()}

    with torch.no_grad(), runtime.intercepted(record):
        layer(x)
    return calls[0]
