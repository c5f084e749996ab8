"""`layerswap plan`: what a swap would do."""

from __future__ import annotations

from typing import Annotated

import typer

from layerswap.cli.targets import Args, Inputs, Target, load_model, make_inputs

_RULES = "A rules file, a shipped set, a built-in formula or file.py:FORMULA."


def plan(
    model: Target,
    rules: Annotated[str | None, typer.Argument(help=f"{_RULES} Default: stock.", show_default=False)] = None,
    option: Annotated[str | None, typer.Option("--rules", metavar="RULES", help="The same as RULES.")] = None,
    args: Args = None,
    inputs: Inputs = None,
) -> None:
    """List what would be swapped, what not, and why. Exits with 1 if the swap would be refused."""
    from layerswap import swap

    if rules and option:
        raise typer.BadParameter("give the rules once, as RULES or with --rules")
    example = make_inputs(inputs) or None
    planned = swap.plan(load_model(model, args), rules or option or "stock", example_inputs=example)
    print(planned)
    if not planned.ok:
        raise typer.Exit(1)
