"""The buffers that a norm read, for its backward and for when activation checkpointing calls it again.

A formula such as batch renormalisation reads a buffer and moves it. Recomputed from the moved buffer, it
would give the gradients of another function than the one that ran.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable

import torch
from torch import Tensor

from layerswap.backends.plan import PLAIN
from layerswap.errors import LayerSwapError
from layerswap.programs.call import Tensors
from layerswap.programs.formulas import FormulaCall
from layerswap.runtime.binding import Binding, binding_with
from layerswap.runtime.library import Facts
from layerswap.runtime.recall import note, recall
from layerswap.runtime.runner import layer_id_of
from layerswap.torch_private.compiling import constant_when_compiled
from layerswap.torch_private.modes import func_transforms_active, is_exporting
from layerswap.torch_private.recomputing import checkpoints, is_compiled_graph

_SITES = itertools.count()


def stand_ins(binding: Binding, call: FormulaCall) -> Tensors:
    """What a pure call takes in the place of the buffers, which move before its backward runs."""
    x, program = call.x, call.program
    compiling = isinstance(program, Facts)  # even if Dynamo has left this one function to Python
    buffers = {
        name: call.tensors[name] for name in binding.kind.buffers(binding.formula) if name in call.tensors
    }
    found = {name: buffer.clone() for name, buffer in buffers.items()} if torch.is_grad_enabled() else {}
    if is_exporting():  # a saved program names only its one op, which takes `lasting_copies` itself
        return found
    if compiling:  # a compiler drops a plain copy, and saves the buffer for anything that reads it
        found |= {
            n: torch.zeros(buffers[n].shape, dtype=buffers[n].dtype, device=buffers[n].device)
            for n in buffers
            if n in program.outputs and n not in program.reads
        }
    elif not (
        program.signature.training and type(x) in PLAIN and not (x.is_meta or func_transforms_active())
    ):
        return found
    untraced = not compiling and program.trace is None
    names = [name for name in buffers if untraced or (name in program.outputs and name in program.reads)]
    if not names:
        return found
    moving = [buffers[name] for name in names]
    if compiling:
        old = torch.ops.layerswap.first_read(layer_id_of(binding), x.detach(), moving, _next_site())
    elif (old := _first_read(binding, x, moving)) is None:
        return found
    return found | {name: old[at] for at, name in enumerate(names)}


@constant_when_compiled
def _next_site() -> int:
    """Tells a compiled graph's calls of one layer apart, since its backward recomputes them in any order."""
    return next(_SITES)


def _first_read(binding: Binding, x: Tensor, buffers: list[Tensor], site: int = 0) -> list[Tensor] | None:
    """Copies of `buffers`; in a recomputation, of what they held in the first call. None if not needed."""

    def key(checkpoint: object) -> Hashable:
        return binding, site if is_compiled_graph(checkpoint) else None

    around = checkpoints()
    if not around.running and around.recomputed is None:
        return None
    problem = f"{binding.formula.name} reads a buffer and moves it, so a checkpoint needs the old value, but"
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        if around.recomputed is None and all(map(is_compiled_graph, around.running)):
            return None
        raise LayerSwapError(
            f"{problem} a CUDA graph cannot recall it. Leave the layer out of the checkpoint."
        )
    if around.recomputed is None:
        # On the host, since a CUDA graph's memory pool may hold nothing that outlives its call.
        noted = [buffer.to("cpu", non_blocking=True, copy=True) for buffer in buffers]
    elif (noted := recall(around, key(around.recomputed))) is None:
        raise LayerSwapError(
            f"{problem} its forward did not call the layer. Leave the layer out of the checkpoint."
        )
    for checkpoint in around.running:
        note(checkpoint, key(checkpoint), noted)
    return [buffer.to(x.device, copy=True) for buffer in (buffers if around.recomputed is None else noted)]


@torch.library.custom_op("layerswap::first_read", mutates_args=())
def _first_read_op(layer_id: int, x: Tensor, buffers: list[Tensor], site: int = 0) -> list[Tensor]:
    binding = binding_with(layer_id)
    return (binding and _first_read(binding, x, buffers, site)) or [buffer.clone() for buffer in buffers]


@_first_read_op.register_fake
def _fake_first_read(layer_id: int, x: Tensor, buffers: list[Tensor], site: int = 0) -> list[Tensor]:
    return [torch.empty_like(buffer) for buffer in buffers]
