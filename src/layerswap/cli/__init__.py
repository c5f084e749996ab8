"""The command line. Commands import torch inside their bodies, so that `--help` answers at once."""

from __future__ import annotations

import sys

import typer

from layerswap.cli.devices import devices
from layerswap.cli.plan import plan
from layerswap.cli.rules import rules
from layerswap.errors import LayerSwapError

app = typer.Typer(
    help="Run your own maths for BatchNorm, LSTM and depthwise convolution as fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _root() -> None:
    pass


app.command()(devices)
app.command()(plan)
app.command()(rules)


def main() -> None:
    """Exit with 0 on success, 1 where a check fails, and 2 on unusable input."""
    try:
        app(prog_name="layerswap")
    except LayerSwapError as error:
        print(f"layerswap: {error}", file=sys.stderr)
        sys.exit(2)
