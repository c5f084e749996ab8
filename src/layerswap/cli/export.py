"""`layerswap export`: write a swapped model as a checked ONNX file."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from layerswap.cli.targets import (
    Args,
    Inputs,
    Rules,
    RulesOption,
    Target,
    Weights,
    load_model,
    make_inputs,
    one_of,
)
from layerswap.cli.weights import swap_and_load
from layerswap.errors import LayerSwapError


def export(
    target: Target,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    rules: Rules = None,
    option: RulesOption = None,
    inputs: Inputs = None,
    dynamic: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AXIS",
            help="An axis that may vary: 0, 0=batch, or 1:0=batch for the second input alone. Repeatable.",
        ),
    ] = None,
    args: Args = None,
    weights: Weights = None,
    inline: Annotated[bool, typer.Option("--inline", help="Write standard ops only.")] = False,
    provider: Annotated[str, typer.Option(metavar="NAME", help="Check on: auto, cpu or cuda.")] = "auto",
    tolerance: Annotated[
        float | None, typer.Option(help="The allowed error, as a share of each output's largest value.")
    ] = None,
) -> None:
    """Export to ONNX, and check the file in ONNX Runtime against PyTorch."""
    from layerswap.export.export import export_onnx, require_extra

    if not inputs:
        raise LayerSwapError("export needs an example: give --input SHAPE, as in --input 1x3x224x224")
    require_extra()
    example = make_inputs(inputs)
    shapes = _dynamic_shapes(dynamic, [tensor.ndim for tensor in example]) if dynamic else None
    with redirect_stdout(sys.stderr):  # the model may print
        model = load_model(target, args).eval()
        swap_and_load(model, one_of(rules, option), weights, example)
        result = export_onnx(
            model,
            example,
            output,
            dynamic_shapes=shapes,
            inline=inline,
            provider=provider,
            tolerance=tolerance,
        )
    print(result)


def _dynamic_shapes(specs: Sequence[str], ranks: Sequence[int]) -> tuple[dict[int, str], ...]:
    shapes: tuple[dict[int, str], ...] = tuple({} for _ in ranks)
    for spec in specs:
        found = re.fullmatch(r"(?:([0-9]+):)?([0-9]+)(?:=([A-Za-z_]\w*))?", spec)
        if not found:
            raise LayerSwapError(f"--dynamic takes [INPUT:]AXIS[=NAME], as in 0 or 1:0=batch, not {spec!r}")
        axis = int(found[2])
        chosen = [at for at, rank in enumerate(ranks) if axis < rank and int(found[1] or at) == at]
        if not chosen:
            raise LayerSwapError(f"--dynamic {spec}: no such axis; inputs and axes count from 0")
        for at in chosen:
            shapes[at][axis] = found[3] or f"input{at}_axis{axis}"
    return shapes
