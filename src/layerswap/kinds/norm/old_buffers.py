"""The buffers that a norm read, for its backward and for when activation checkpointing calls it again.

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
from layerswap.runtime.binding import BINDINGS, Binding
from layerswap.runtime.call import Call, Tensors
from layerswap.runtime.library import layer_id_of
from layerswap.runtime.plan import PLAIN

_REMEMBERED = 256  # calls per layer; each is a few numbers per channel
_ROUNDING = 2e-2  # a recomputed input may differ by a few steps of bfloat16


class _Reading(NamedTuple):
    """On the host, since a CUDA graph's memory pool may hold nothing that outlives its call."""

    node: int
    sample: Tensor  # of the input, by which the recomputation knows its call
    buffers: list[Tensor]


_readings: WeakKeyDictionary[Binding, deque[_Reading]] = WeakKeyDictionary()


def stand_ins(binding: Binding, call: Call) -> Tensors:
    """What a pure call takes in the place of the buffers, which move before its backward runs."""
    x, program, compiling = call.x, call.program, torch.compiler.is_dynamo_compiling()
    buffers = {
        name: call.tensors[name] for name in binding.kind.buffers(binding.formula) if name in call.tensors
    }
    found = {name: buffer.clone() for name, buffer in buffers.items()} if torch.is_grad_enabled() else {}
    if compiling:  # a compiler drops a plain copy
        found |= {
            n: torch.zeros_like(buffers[n])
            for n in buffers
            if n in program.outputs and n not in program.reads
        }
    elif not (program.signature.training and type(x) in PLAIN and not x.is_meta and _in_checkpoint()):
        return found
    untraced = not compiling and program.trace is None
    names = [name for name in buffers if untraced or (name in program.outputs and name in program.reads)]
    if not names:
        return found
    if compiling:
        old = torch.ops.layerswap.first_read(
            layer_id_of(binding), x.detach(), [buffers[name] for name in names]
        )
    else:
        old = _first_read(binding, x, [buffers[name] for name in names])
    return found | {name: old[at] for at, name in enumerate(names)}


def _in_checkpoint() -> bool:
    plain = torch_private.running_node_number() is None and torch_private.checkpoint_context() == (None, True)
    return not (plain or torch_private.func_transforms_active())


def _first_read(binding: Binding, x: Tensor, buffers: list[Tensor]) -> list[Tensor]:
    """Copies of `buffers`; in a recomputation, of what they held in the first call."""
    node, name = torch_private.running_node_number(), binding.formula.name
    problem = f"{name} reads a buffer and moves it, so a checkpoint needs the old value, but"
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        if node is not None or torch_private.recomputed_region()[0]:
            raise LayerSwapError(
                f"{problem} a CUDA graph cannot recall it. Leave the layer out of the checkpoint."
            )
        return [buffer.clone() for buffer in buffers]
    sample = x.detach().take(torch.arange(0, x.numel(), x.numel() // 61 + 1, device=x.device))
    sample = sample.to(torch.promote_types(x.dtype, torch.float32))
    readings = _readings.setdefault(binding, deque(maxlen=_REMEMBERED))
    if node is None:
        sample, *copies = (t.to("cpu", non_blocking=True, copy=True) for t in (sample, *buffers))
        readings.appendleft(_Reading(torch_private.next_node_number(), sample, copies))
        return [buffer.clone() for buffer in buffers]
    sample = sample.cpu()  # which also waits for the earlier copies
    # The same batch may have come before, so of equal calls the nearest in the graph wins.
    alike = sorted(
        (one for one in readings if one.sample.shape == sample.shape), key=lambda one: abs(one.node - node)
    )
    if alike:
        gaps = (torch.stack([one.sample for one in alike]) - sample).abs().nansum(1)
        best = int(gaps.argmin())
        if gaps[best] <= _ROUNDING * sample.abs().nansum():
            return [buffer.to(x.device, copy=True) for buffer in alike[best].buffers]
    raise LayerSwapError(
        f"{problem} none of its last {_REMEMBERED} calls had this input. "
        "Leave the layer out of the checkpoint."
    )


@torch.library.custom_op("layerswap::first_read", mutates_args=())
def _first_read_op(layer_id: int, x: Tensor, buffers: list[Tensor]) -> list[Tensor]:
    binding = BINDINGS.get(layer_id)
    return _first_read(binding, x, buffers) if binding else [buffer.clone() for buffer in buffers]


@_first_read_op.register_fake
def _fake_first_read(layer_id: int, x: Tensor, buffers: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(buffer) for buffer in buffers]
