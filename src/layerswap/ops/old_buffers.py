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
from layerswap.backends.call import Tensors
from layerswap.errors import LayerSwapError
from layerswap.ops.binding import SITES, Binding
from layerswap.trace.program import Program
from layerswap.trace.view import buffer_names

_REMEMBERED = 256  # calls per layer; each is a few numbers per channel
_ROUNDING = 2e-2  # a recomputed input may differ by a few steps of bfloat16


class _Call(NamedTuple):
    node: int
    sample: Tensor  # of the input, by which the recomputation knows its call
    buffers: list[Tensor]


_calls: WeakKeyDictionary[Binding, deque[_Call]] = WeakKeyDictionary()


def as_first_read(binding: Binding, program: Program, tensors: Tensors) -> None:
    """In a recomputation, put into `tensors` the buffers that the first call read."""
    if torch_private.running_node_number() is None and torch_private.checkpoint_context() == (None, True):
        return
    if program.trace is None:
        names = list(buffer_names(binding.formula))
    else:
        names = [name for name in program.outputs if name in program.reads]
    names = [name for name in names if name in tensors]
    if names and not torch_private.func_transforms_active():
        old = _first_read(binding, tensors["x"], [tensors[name] for name in names])
        tensors.update(zip(names, old, strict=True))


def _first_read(binding: Binding, x: Tensor, buffers: list[Tensor]) -> list[Tensor]:
    sample = x.detach().take(torch.arange(0, x.numel(), x.numel() // 61 + 1, device=x.device))
    sample = sample.to(torch.promote_types(x.dtype, torch.float32))
    calls = _calls.setdefault(binding, deque(maxlen=_REMEMBERED))
    node = torch_private.running_node_number()
    if node is None:
        calls.appendleft(_Call(torch_private.next_node_number(), sample, [t.clone() for t in buffers]))
        return buffers
    # The same batch may have come before, so of equal calls the nearest in the graph wins.
    alike = [call for call in calls if (call.sample.shape, call.sample.device) == (sample.shape, x.device)]
    alike.sort(key=lambda call: abs(call.node - node))
    if alike:
        gaps = (torch.stack([call.sample for call in alike]) - sample).abs().nansum(1)
        best = int(gaps.argmin())
        if gaps[best] <= _ROUNDING * sample.abs().nansum():
            return alike[best].buffers
    raise LayerSwapError(
        f"{binding.formula.name} reads a buffer and moves it, so a checkpoint needs the old value, but none "
        f"of its last {_REMEMBERED} calls had this input. Leave the layer out of the checkpoint."
    )


@torch.library.custom_op("layerswap::old_buffers", mutates_args=())
def _old_buffers(site: Tensor, x: Tensor, buffers: list[Tensor]) -> list[Tensor]:
    binding = SITES.get(float(site))
    return [buffer.clone() for buffer in (_first_read(binding, x, buffers) if binding else buffers)]


@_old_buffers.register_fake
def _fake_old_buffers(site: Tensor, x: Tensor, buffers: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(buffer) for buffer in buffers]
