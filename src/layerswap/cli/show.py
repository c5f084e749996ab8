"""`layerswap show`: the source that runs."""

from __future__ import annotations

import re
import sys
from contextlib import redirect_stdout
from enum import StrEnum
from importlib import import_module
from typing import Annotated

import typer

from layerswap.cli import running
from layerswap.cli.targets import parse_args, parse_shape
from layerswap.errors import LayerSwapError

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
    options: Annotated[
        list[str] | None, typer.Option("--with", metavar="NAME=VALUE", help="A formula's option. Repeatable.")
    ] = None,
) -> None:
    """Print the complete source of a formula's kernel, forward and backward. It needs no compiler or GPU."""
    import torch

    from layerswap import backends
    from layerswap.checks.recording import first_call
    from layerswap.checks.samples import Sample
    from layerswap.formula import Formula
    from layerswap.kinds.samples import samples_of
    from layerswap.rules import load_rules

    if backend == "triton":
        backends.require(backend)
    if bad := [pair for pair in options or () if not re.match(r"[^\W\d]\w*=", pair)]:
        raise LayerSwapError(f"--with takes NAME=VALUE, as in scale=1.5, not {bad[0]!r}")
    with redirect_stdout(sys.stderr):  # the formula may print while it is traced
        try:
            (rule,) = load_rules({"use": formula, "with": parse_args(options)})
        except LayerSwapError as error:
            raise LayerSwapError(str(error).replace("rule 1: ", "")) from None
        if not isinstance(rule.use, Formula):
            raise LayerSwapError(f"{formula!r} is not a formula; decorate it with ls.batch_norm or the like")
        sizes = parse_shape(shape) if shape else samples_of(rule.use.kind).shown
        geometry = (channels_last, kernel_size, stride, dilation)
        sample = Sample(rule.use, sizes, getattr(torch, dtype), *geometry, rule.options)
        layer = sample.swapped("cpu", "eager").train(mode == "train")
        with running.users_code(["x".join(map(str, sizes))]), sample.fed(layer, "cpu"):
            call = first_call(layer, sample.input("cpu"))
        source = import_module(f"layerswap.backends.{backend}").source(call)
    print(source.rstrip("\n"))
