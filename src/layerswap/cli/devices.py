"""`layerswap devices`: where the tensors of a model or a checkpoint live."""

from __future__ import annotations

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerswap.cli.targets import (
    SPELLINGS,
    Args,
    AsJson,
    Inputs,
    Rules,
    RulesOption,
    Weights,
    load_model,
    make_inputs,
    one_of,
)
from layerswap.cli.weights import swap_and_load
from layerswap.errors import LayerSwapError
from layerswap.text import first_few, printable, table

if TYPE_CHECKING:
    from torch import nn

    from layerswap.devices.report import Placement

_COLOURS = {"good": "green", "bad": "red", "odd": "yellow"}
_COLUMNS = ("name", "formula", "device", "backend", "reason")


def devices(
    target: Annotated[
        str,
        typer.Argument(
            help=f"A checkpoint, a downloaded model's folder, or a model: {SPELLINGS}.", show_default=False
        ),
    ],
    rules: Rules = None,
    option: RulesOption = None,
    args: Args = None,
    weights: Weights = None,
    to: Annotated[str | None, typer.Option(metavar="DEVICE", help="Simulate model.to(DEVICE).")] = None,
    inputs: Inputs = None,
    expect: Annotated[
        str | None, typer.Option(metavar="DEVICE", help="Exit with 1 if anything is elsewhere.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor.")] = False,
    as_json: AsJson = False,
    unpickle: Annotated[
        bool, typer.Option("--unpickle", help="Let a checkpoint that you trust run its pickled code.")
    ] = False,
) -> None:
    """Show where every tensor lives, and what .to() would leave behind. Rules add the back ends."""
    from layerswap.devices import placement
    from layerswap.devices.checkpoint import read_checkpoint
    from layerswap.devices.folders import INDEX, SUFFIXES
    from layerswap.devices.rows import parse_device

    for device in (to, expect):
        if device is not None:
            parse_device(device)
    rules, layers = one_of(rules, option), None
    with redirect_stdout(sys.stderr):  # the model may print
        if target.lower().endswith((*SUFFIXES, INDEX)) or (
            os.path.exists(target) and not target.endswith(".py")
        ):
            given = {"--arg": args, "--weights": weights, "--to": to, "--input": inputs, "--rules": rules}
            if flag := next((flag for flag, value in given.items() if value), None):
                raise LayerSwapError(f"{flag} needs a model; name one, and give the checkpoint as --weights")
            sys.path.append(os.getcwd())  # where the classes of a pickled model are likely to be
            report = read_checkpoint(Path(target), unpickle=unpickle)
        else:
            example = make_inputs(inputs) or None
            model = load_model(target, args)
            swap_and_load(model, rules, weights)
            report = placement(model, to=to, example_inputs=example)
            layers = None if rules is None else _layers(model, report)

    failure = None if expect is None else _failure(report, expect)
    if as_json:
        print(json.dumps(report.to_dict() | ({} if layers is None else {"layers": layers})))
    else:
        _print(report, everything, layers)
    if failure:
        print(printable(f"layerswap: expected {expect}, but {failure}"), file=sys.stderr)
        raise typer.Exit(1)


def _layers(model: nn.Module, report: Placement) -> list[dict[str, str | None]]:
    """The back end that each swapped layer would use on the device of its tensors."""
    from layerswap import swap
    from layerswap.backends import expected_backend
    from layerswap.devices.tree import main_device
    from layerswap.layers import settings_of

    owners: dict[str, str | None] = {}
    for tensor in report.tensors:
        owners.setdefault(tensor.name.rpartition(".")[0], tensor.device)
    usual = report.to or main_device(report.tensors) or "cpu"
    modules = dict(model.named_modules())
    layers = []
    for row in swap.report(model):
        device = owners.get(row.name) or usual
        # The row's own reason also carries warnings that have no bearing on the back end.
        settings = settings_of(modules[row.name]) if row.name in modules else None
        reason = settings.binding.reason if settings else None
        backend = None if settings is None else "eager" if reason else expected_backend(device)
        layers.append(dict(zip(_COLUMNS, (row.name, row.formula, device, backend, reason), strict=True)))
    return layers


def _failure(report: Placement, expect: str) -> str | None:
    if others := report.elsewhere(expect):
        more = f" and {len(others) - 1:,} more are elsewhere" if len(others) > 1 else ""
        return f"{others[0].name} is on {others[0].device}{more}"
    if report.forward and report.forward.problem:
        return report.forward.problem.problem
    if report.forward and report.forward.stopped:
        return f"the fake forward did not finish: {report.forward.stopped}"
    return None


def _print(report: Placement, everything: bool, layers: list[dict[str, str | None]] | None) -> None:
    from layerswap.devices.report import lines

    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    shown = lines(report, everything)
    typer.echo("\n".join(typer.style(t, fg=_COLOURS[tone]) if tone and colour else t for t, tone in shown))
    if not layers:
        return
    alike: dict[tuple[str | None, ...], list[str]] = {}
    for index, layer in enumerate(layers):
        key = (layer["formula"], layer["device"], layer["backend"] or "-", str(index) if everything else None)
        alike.setdefault(key, []).append(layer["name"] or "(model)")
    cells = [(first_few(names, 1), *key[:3]) for key, names in alike.items()]
    typer.echo("\n" + table(("layer", "formula", "device", "back end"), cells))
    for formula, reason in dict.fromkeys((layer["formula"], layer["reason"]) for layer in layers):
        if reason:
            typer.echo(printable(f"{formula} runs eagerly: {reason}"))
