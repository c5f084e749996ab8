"""The buffers that a norm read, for its backward and for when activation checkpointing calls it again.

A formula such as batch renormalisation reads a buffer and moves it. Recomputed from the moved buffer, it
would give the gradients of another function than the one that ran.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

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


@dataclass(eq=False)
class _Reading:
    """On the host, since a CUDA graph's memory pool may hold nothing that outlives its call."""

    sample: Tensor  # of the input, by which the recomputation knows its call
    buffers: list[Tensor]
    node: int = field(default_factory=torch_private.next_node_number)
    # The non-reentrant checkpoints around the call.
    frames: WeakSet[object] = field(default_factory=lambda: WeakSet(torch_private.checkpoint_frames()[1]))


@dataclass(eq=False)
class _Recomputation:
    """The latest one of a running backward pass."""

    owner: object = None  # a non-reentrant checkpoint, or the number of a reentrant one's node
    taken: dict[_Reading, _Reading] = field(default_factory=dict)  # and each as it was made again


_readings: WeakKeyDictionary[Binding, deque[_Reading]] = WeakKeyDictionary()
_recomputations: WeakValueDictionary[int | None, _Recomputation] = WeakValueDictionary()  # by backward pass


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
        readings.append(_Reading(sample, copies))
        return [buffer.clone() for buffer in buffers]
    sample = sample.cpu()  # which also waits for the earlier copies
    if alike := [one for one in readings if one.sample.shape == sample.shape]:
        gaps = (torch.stack([one.sample for one in alike]) - sample).abs().nansum(1)
        if gaps.min() <= _ROUNDING * sample.abs().nansum():
            equal = [alike[at] for at in (gaps == gaps.min()).nonzero()[:, 0].tolist()]
            return [buffer.to(x.device, copy=True) for buffer in _take(equal, node).buffers]
    raise LayerSwapError(
        f"{problem} none of its last {_REMEMBERED} calls had this input. "
        "Leave the layer out of the checkpoint."
    )


def _take(equal: list[_Reading], node: int) -> _Reading:
    """Of the calls with this input, oldest first, the one that the backward of `node` is making again."""
    task, frame = torch_private.backward_task(), torch_private.checkpoint_frames()[0]
    if (now := _recomputations.get(task)) is None:
        now = _recomputations[task] = _Recomputation()
        torch_private.keep_during_backward(now)
    if now.owner != (frame or node):
        now.owner, now.taken = frame or node, {}
    # A backward within a reentrant checkpoint's knows only the calls that the recomputation made.
    outer = [each.taken for each in _recomputations.values() if each is not now]
    calls = next((again for taken in reversed(outer) if (again := _made_again(equal, taken))), equal)
    # A reentrant checkpoint's node is made before its calls.
    own = [one for one in calls if (frame in one.frames if frame else one.node > node)] or calls[-1:]
    found = next((one for one in own if one not in now.taken), own[0])
    now.taken[found] = _Reading(found.sample, found.buffers)
    return found


def _made_again(equal: list[_Reading], taken: dict[_Reading, _Reading]) -> list[_Reading]:
    return [again for again in taken.values() if any(again.buffers is one.buffers for one in equal)]


@torch.library.custom_op("layerswap::first_read", mutates_args=())
def _first_read_op(layer_id: int, x: Tensor, buffers: list[Tensor]) -> list[Tensor]:
    binding = BINDINGS.get(layer_id)
    return _first_read(binding, x, buffers) if binding else [buffer.clone() for buffer in buffers]


@_first_read_op.register_fake
def _fake_first_read(layer_id: int, x: Tensor, buffers: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(buffer) for buffer in buffers]
