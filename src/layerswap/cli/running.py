"""What the commands that run a model share."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from layerswap.cli.targets import load_model, make_inputs
from layerswap.errors import LayerSwapError
from layerswap.loading import describe

if TYPE_CHECKING:
    import torch


class Half(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"


class Mode(StrEnum):
    train = "train"
    eval = "eval"


Device = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="cpu or cuda. Default: the GPU if there is one."),
]
Autocast = Annotated[Half | None, typer.Option("--autocast", help="Run under torch.autocast.")]
ChannelsLast = Annotated[bool, typer.Option("--channels-last", help="Keep images' channels innermost.")]


def load(
    target: str,
    args: Sequence[str] | None,
    inputs: Sequence[str] | None,
    device: torch.device,
    channels_last: bool,
) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    """The model and its inputs on `device`, the same on every run."""
    import torch

    if not inputs:
        raise LayerSwapError("give the shape of each input, as in --input 8x3x224x224")
    example = [tensor.to(device) for tensor in make_inputs(inputs)]
    torch.manual_seed(0)
    model = load_model(target, args).to(device)
    if channels_last:
        for tensor in (*model.parameters(), *example):
            if tensor.ndim in (4, 5):
                layout = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
                tensor.data = tensor.data.contiguous(memory_format=layout)
    return model, tuple(example)


@contextmanager
def users_code(inputs: Sequence[str] | None) -> Iterator[None]:
    """Keep what the model prints out of the results, and turn what it raises into one message."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except LayerSwapError:
        raise
    except Exception as error:
        given = " ".join(f"--input {spec}" for spec in inputs or ())
        raise LayerSwapError(f"the model does not run on {given}: {describe(error)}") from error
