"""Two-layer models of transformers, swapped by rule, over the unswapped ones: width 256, B2 T256.

    python benchmarks/state_space.py [mamba mamba2 qwen3_5]

A training step is forward and backward. Memory is the peak of the tensors that it makes. A token is one
cached call of the swapped layer alone, at batch 1. "No scan" is the step with the recurrence left out.
"""

import copy
import sys
from functools import partial
from statistics import median
from unittest.mock import patch

import steady  # noqa: F401
import torch
from state_space_zoo import small
from transformers import DynamicCache

import layerswap as ls
from layerswap.backends.timing import ratio, turns
from layerswap.checks.memory import peak_bytes
from layerswap.checks.steps import step_of
from layerswap.kinds.scan.visits import Visit

LINEAR = {"linear_num_key_heads": 8, "linear_num_value_heads": 8, "linear_key_head_dim": 64}
MODELS = {
    "mamba": ({"state_size": 16, "intermediate_size": 512}, "zoh_ssm"),
    "mamba2": (
        {"num_heads": 8, "head_dim": 64, "state_size": 64, "n_groups": 1, "chunk_size": 256},
        "zoh_ssm",
    ),
    "qwen3_5": (LINEAR | {"linear_value_head_dim": 64, "intermediate_size": 512}, "comba"),
}


def built(name):
    sizes = {"hidden_size": 256, "vocab_size": 256, "initializer_range": 0.02} | MODELS[name][0]
    return small(name, **sizes | ({"layer_types": ["linear_attention"] * 2} if name == "qwen3_5" else {}))


def decoding(model, path):
    layer, cache = copy.deepcopy(model.get_submodule(path)).eval(), DynamicCache(config=model.config)
    with torch.no_grad():
        layer(torch.randn(1, 8, 256), cache)
    return step_of(partial(layer, torch.randn(1, 1, 256), cache), (), False)


def without_scan(step):
    """Each operand still gets a gradient, so the rest of the backward runs."""

    def skip(visit, operands):
        return operands["x"] + sum(one.sum() for name, one in operands.items() if name != "x"), operands[
            "state"
        ]

    return patch.object(Visit, "scan", skip)(step)


def rows(name):
    stock, tokens = built(name), torch.randint(256, (2, 256))
    models = {
        use: ls.swap_layers(copy.deepcopy(stock), use, strict=True)
        for use in ("state_space", MODELS[name][1])
    }
    models["stock"] = stock
    steps = {
        way: step_of(
            lambda model=model: model(tokens, labels=tokens, use_cache=False).loss, model.parameters(), True
        )
        for way, model in models.items()
    }
    steps["no scan"] = without_scan(steps["state_space"])
    times, peaks = turns(steps, seconds=20), {way: peak_bytes(step) / 1e6 for way, step in steps.items()}
    path = ls.report(models["state_space"])[0].name
    token = turns({way: decoding(model, path) for way, model in models.items()}, seconds=2)
    for way in list(models)[:-1]:
        cells = [
            f"{1e3 * median(times['stock']):.0f}",
            *(ratio(times[w], times["stock"]) for w in (way, "no scan")),
        ]
        cells += [f"{peaks[way]:.0f} of {peaks['stock']:.0f}", ratio(token[way], token["stock"])]
        yield f"| {type(stock).__name__} | `{way}` | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Model | Rules | Stock, ms | Step | No scan | MB | A token |\n|---|---|---:|---:|---:|---:|---:|")
    for name in sys.argv[1:] or MODELS:
        print(*rows(name), sep="\n", flush=True)
