"""The buffers that a norm read, for when activation checkpointing calls it again.

A formula such as batch renormalisation reads a buffer and moves it. Recomputed from the moved buffer, it
would give the gradients of another function than the one that ran.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from layerswap import torch_private
from layerswap.errors import LayerSwapError
from layerswap.layers.side_inputs import checkpoint_context
from layerswap.ops import Binding

_REMEMBERED = 256  # calls per layer; each is a few numbers per channel


class _Call(NamedTuple):
    node: int
    sample: Tensor  # of the input, by which the recomputation knows its call
    buffers: dict[str, Tensor]


_calls: WeakKeyDictionary[Binding, deque[_Call]] = WeakKeyDictionary()


def as_first_read(binding: Binding, input: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` for a training call; in a recomputation, with the buffers that the first call read."""
    if torch.compiler.is_compiling():
        return tensors
    node = torch_private.running_node_number()
    if node is None and checkpoint_context() == (None, True):
        return tensors
    program = binding.program(True, input.dtype, ("x", *tensors))
    names = [name for name in program.outputs[1:] if program.trace is None or name in program.reads]
    if not names or input.is_meta or torch_private.func_transforms_active():
        return tensors
    flat = input.detach().flatten()
    sample = flat[:: len(flat) // 61 + 1].to(torch.float32, copy=True)
    calls = _calls.setdefault(binding, deque(maxlen=_REMEMBERED))
    if node is None:
        buffers = {name: tensors[name].clone() for name in names}
        calls.appendleft(_Call(torch_private.next_node_number(), sample, buffers))
        return tensors
    # The same batch may have come before, so the nearest call in the graph is tried first.
    for call in sorted(calls, key=lambda call: abs(call.node - node)):
        alike = (call.sample.shape, call.sample.device) == (sample.shape, sample.device)
        if alike and torch.allclose(call.sample, sample, rtol=1e-3, atol=1e-5, equal_nan=True):
            return tensors | call.buffers
    raise LayerSwapError(
        f"{binding.formula.name} reads {', '.join(names)} and moves it, so a checkpoint needs the old value, "
        f"but none of its last {_REMEMBERED} calls had this input. Leave the layer out of the checkpoint."
    )
