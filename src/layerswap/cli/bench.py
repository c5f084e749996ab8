"""`layerswap bench`: what does the swap do to this model's time and memory?"""

from __future__ import annotations

import json
from typing import Annotated

import typer

from layerswap.cli import running
from layerswap.cli.options import With, with_options
from layerswap.cli.targets import Args, AsJson, Inputs, Rules, RulesOption, Target, Weights, one_of
from layerswap.cli.weights import load_weights


def bench(
    model: Target,
    rules: Rules = None,
    option: RulesOption = None,
    options: With = None,
    inputs: Inputs = None,
    args: Args = None,
    weights: Weights = None,
    mode: Annotated[running.Mode, typer.Option(help="In eval, only the forward.")] = running.Mode.train,
    device: running.Device = None,
    autocast: running.Autocast = None,
    channels_last: running.ChannelsLast = False,
    eager: Annotated[bool, typer.Option(help="Time the formulas in eager too, which can be slow.")] = True,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to measure each row.")] = 5.0,
    as_json: AsJson = False,
) -> None:
    """Time a model stock, swapped and with its formulas in eager: each kind of layer, and the whole."""
    import torch

    from layerswap.checks.bench import bench
    from layerswap.checks.machine import usable_device

    rules, place = one_of(rules, option), usable_device(device)
    stock, example = running.load(model, args, inputs, place, channels_last)
    if weights is not None:
        load_weights(stock, weights)
    with running.users_code(inputs):
        result = bench(
            stock,
            with_options(rules or "stock", options),
            example,
            mode=mode.value,
            autocast=getattr(torch, autocast) if autocast else None,
            eager=eager,
            seconds=seconds,
        )
    print(json.dumps(result.to_dict()) if as_json else result)
