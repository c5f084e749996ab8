"""Example inputs, and trial forwards that leave the model as it was."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from layerswap.errors import LayerSwapError


def as_call(example_inputs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments that a tensor, a tuple or a dict of keywords stands for."""
    if isinstance(example_inputs, torch.Tensor | PackedSequence):
        return (example_inputs,), {}
    if isinstance(example_inputs, tuple):
        return tuple(example_inputs), {}
    if isinstance(example_inputs, Mapping) and all(isinstance(key, str) for key in example_inputs):
        return (), dict(example_inputs)
    raise LayerSwapError(
        "example_inputs is a tensor, a tuple of arguments or a dict of keywords, not this "
        f"{type(example_inputs).__name__}; to pass it as the one argument, write (value,)"
    )


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """On leaving, put back the model's buffers, each module's train or eval mode, and torch's generators."""
    modules = [(module, module.training, dict(module._buffers)) for module in model.modules()]
    # `.data` shares the memory but not the version counter, so a graph that saved a buffer stays usable.
    buffers = [(b, b.data, b.detach().clone()) for b in model.buffers() if not nn.parameter.is_lazy(b)]
    gpus = {t.device.index for t in (*model.parameters(), *model.buffers()) if t.is_cuda}
    try:
        with torch.random.fork_rng(devices=sorted(gpus), device_type="cuda"):
            yield
    finally:
        for module, training, table in modules:
            module.training = training
            for name in set(module._buffers.keys()) - table.keys():
                del module._buffers[name]
            for name, tensor in table.items():
                module._buffers[name] = tensor
        for buffer, memory, values in buffers:
            _put_back(buffer, memory, values)


def _put_back(buffer: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
    if buffer.is_meta:
        return
    with torch.inference_mode(buffer.is_inference()), torch.no_grad():
        if buffer.layout != torch.strided:
            buffer.copy_(values)
            return
        if not torch.equal(memory, values):  # an expanded buffer cannot be written, and has not been
            memory.copy_(values)
        if type(buffer) is torch.Tensor:
            buffer.data = memory  # observers resize their buffers, and some layers assign to `.data`
