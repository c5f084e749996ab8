"""`layerswap verify`: are the kernels right on this model?"""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import Annotated

import typer

from layerswap.cli import running
from layerswap.cli.options import With, set_options, with_options
from layerswap.cli.targets import All, Args, AsJson, Inputs, Rules, RulesOption, Target, Weights, one_of
from layerswap.cli.weights import swap_and_load


def verify(
    model: Target,
    rules: Rules = None,
    option: RulesOption = None,
    options: With = None,
    inputs: Inputs = None,
    args: Args = None,
    weights: Weights = None,
    mode: Annotated[running.Mode | None, typer.Option(help="Check this mode only, not both.")] = None,
    device: running.Device = None,
    autocast: running.Autocast = None,
    channels_last: running.ChannelsLast = False,
    everything: All = False,
    as_json: AsJson = False,
) -> None:
    """Compare each swapped layer's kernel with its formula. Exits with 1 if one differs or never runs."""
    import torch

    from layerswap import swap
    from layerswap.checks.machine import usable_device
    from layerswap.checks.verify import verify

    rules, place = one_of(rules, option), usable_device(device)
    built, example = running.load(model, args, inputs, place, channels_last)
    with running.users_code(inputs):
        if mode:
            built.train(mode == "train")
        if rules or not swap.report(built):
            swap_and_load(built, with_options(rules or "stock", options), weights, example)
        else:  # it came swapped
            swap_and_load(built, None, weights, example)
            set_options(built, options)
        dtype = getattr(torch, autocast) if autocast else None
        with torch.autocast(place.type, dtype, enabled=bool(autocast)):
            result = verify(built, example, modes=[mode] if mode else list(running.Mode))
    if as_json:
        layers = [{key: _plain(value) for key, value in asdict(row).items()} for row in result]
        print(json.dumps({"version": 1, "ok": result.ok, "layers": layers}))
    else:
        print(result.format(all=everything))
    if not result.ok:
        raise typer.Exit(1)


def _plain(value: object) -> object:
    """JSON has no NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
