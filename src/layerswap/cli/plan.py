"""`layerswap plan`: what a swap would do."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout

import typer

from layerswap.cli.options import With, with_options
from layerswap.cli.targets import (
    All,
    Args,
    Inputs,
    Rules,
    RulesOption,
    Target,
    load_model,
    make_inputs,
    one_of,
)


def plan(
    model: Target,
    rules: Rules = None,
    option: RulesOption = None,
    options: With = None,
    args: Args = None,
    inputs: Inputs = None,
    everything: All = False,
) -> None:
    """List what would be swapped, what not, and why. Exits with 1 if the swap would be refused."""
    from layerswap import swap

    rules, example = one_of(rules, option), make_inputs(inputs) or None
    with redirect_stdout(sys.stderr):  # the model may print
        built = load_model(model, args)
        planned = swap.plan(built, with_options(rules or "stock", options), example_inputs=example)
    print(planned.format(all=everything))
    if not planned.ok:
        raise typer.Exit(1)
