"""The command line. Commands import torch inside their bodies, so that `--help` answers at once."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated

import typer

from layerswap.cli.bench import bench
from layerswap.cli.cache import cache
from layerswap.cli.devices import devices
from layerswap.cli.export import export
from layerswap.cli.plan import plan
from layerswap.cli.rules import rules
from layerswap.cli.selftest import selftest
from layerswap.cli.show import show
from layerswap.cli.verify import verify
from layerswap.errors import LayerSwapError
from layerswap.version import __version__

app = typer.Typer(
    help="Run your own maths for norms, recurrences and depthwise convolutions as fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"layerswap {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


app.command()(bench)
app.command()(cache)
app.command()(devices)
app.command()(export)
app.command()(plan)
app.command()(rules)
app.command()(selftest)
app.command()(show)
app.command()(verify)


def main() -> None:
    """Exit with 0 on success, 1 where a check fails, and 2 on unusable input."""
    warnings.formatwarning = lambda message, *_, **__: f"layerswap: warning: {message}\n"
    try:
        app(prog_name="layerswap")
    except LayerSwapError as error:
        print(f"layerswap: {error}", file=sys.stderr)
        sys.exit(2)
