"""`layerswap show`: the source that runs."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from enum import StrEnum
from typing import Annotated

import typer

from layerswap.cli import running
from layerswap.cli.options import With, options_for
from layerswap.cli.targets import parse_shape

_SHAPE = "The input, as in 8x64x32x32; TxBxH for a cell. It sets the rank, and Triton's template."


class Backend(StrEnum):
    cpp = "cpp"
    triton = "triton"


class Dtype(StrEnum):
    float32 = "float32"
    float64 = "float64"
    float16 = "float16"
    bfloat16 = "bfloat16"


def show(
    formula: Annotated[
        str, typer.Argument(help="A built-in formula, or file.py:FORMULA.", show_default=False)
    ],
    backend: Annotated[Backend, typer.Option(help="C++ for the CPU, or Triton for CUDA.")] = Backend.cpp,
    mode: Annotated[running.Mode, typer.Option(help="What layer.training is.")] = running.Mode.train,
    dtype: Annotated[Dtype, typer.Option(help="That of the layer and its input.")] = Dtype.float32,
    shape: Annotated[str | None, typer.Option("--input", metavar="SHAPE", help=_SHAPE)] = None,
    channels_last: running.ChannelsLast = False,
    kernel_size: Annotated[int, typer.Option(min=1, help="A convolution's size along each axis.")] = 3,
    stride: Annotated[int, typer.Option(min=1, help="A convolution's stride.")] = 1,
    dilation: Annotated[int, typer.Option(min=1, help="A convolution's dilation.")] = 1,
    options: With = None,
    maths: Annotated[
        bool, typer.Option("--maths", "--math", help="Only the formula's maths, without the template.")
    ] = False,
) -> None:
    """Print the complete source of a formula's kernel, forward and backward. It needs no compiler or GPU."""
    import torch

    from layerswap.checks.samples import Sample
    from layerswap.checks.show import formula_named, source
    from layerswap.kinds.samples import samples_of

    with redirect_stdout(sys.stderr):  # the formula may print while it is traced
        found = formula_named(formula)
        sizes = parse_shape(shape) if shape else samples_of(found.kind).shown
        geometry = (channels_last, kernel_size, stride, dilation)
        sample = Sample(found, sizes, getattr(torch, dtype), *geometry, options_for([found], options)[found])
        text = source(sample, backend, not maths, training=mode == "train")
    print(text)
