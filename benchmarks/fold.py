"""Whole models with the set `fast`, as a multiple of the stock model in the same layout.

    python benchmarks/fold.py [words] [--compiled stock fast]  times and memory on the CPU
    python -m tests.mock_gpu benchmarks/fold.py            launches and bytes for CUDA; nothing is run
    python -m tests.mock_gpu --idle benchmarks/fold.py     the host's time for CUDA; launches do nothing

"unfolded" is the set `stock`. On the CPU, "floor" is the stock model's dense convolutions and linear layers
alone, which no fold touches. The CUDA tables leave out the dense convolutions.
"""

import argparse
import copy
import os
from functools import partial
from statistics import median
from typing import NamedTuple

import steady  # noqa: F401
import torch
import torchvision
from torch import nn

import layerswap as ls
from layerswap.backends.timing import ratio, turns
from layerswap.checks.steps import step_of

NAMES = {
    "MobileNetV2": "mobilenet_v2",
    "EfficientNet-B0": "efficientnet_b0",
    "ResNet-18": "resnet18",
    "ResNet-50": "resnet50",
}
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
RULES = {"fast": "fast", "unfolded": "stock"}


class Row(NamedTuple):
    model: str
    trains: bool
    layout: str

    def __str__(self):
        return f"{self.model}, {'training' if self.trains else 'inference'}, {self.layout}"

    def build(self, batch, device="cpu"):
        stock = torchvision.models.get_model(NAMES[self.model]).train(self.trains)
        models = {"stock": stock}
        models |= {way: ls.swap_layers(copy.deepcopy(stock), rules) for way, rules in RULES.items()}
        place = {"device": device, "memory_format": LAYOUTS[self.layout]}
        return {way: model.to(**place) for way, model in models.items()}, torch.randn(batch, 3, 224, 224).to(
            **place
        )

    def step(self, model, x):
        return step_of(partial(model, x), model.parameters(), self.trains)


def rows():
    for model in NAMES:
        for trains in (True, False):
            yield from (Row(model, trains, layout) for layout in LAYOUTS)


def saved_bytes(model, x):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = model(x)
    y.sum().backward()  # an output that is saved as it is would otherwise hold its own graph for ever
    return sum(sizes.values())


def is_dense(module):
    return isinstance(module, nn.Conv2d) and module.groups == 1


def floor(row, stock, x):
    steps = []

    def catch(layer, args):
        given = args[0].detach().clone().requires_grad_(row.trains and args[0] is not x)
        leaves = [given] * given.requires_grad + list(layer.parameters())
        steps.append(step_of(partial(layer, given), leaves, row.trains))

    layers = [module for module in stock.modules() if is_dense(module) or isinstance(module, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(catch) for layer in layers]
    with torch.no_grad():
        stock(x)
    for hook in hooks:
        hook.remove()
    return lambda: [step() and None for step in steps]


def on_cpu(row, options):
    models, x = row.build(8 if row.trains else 1)
    steps = {way: row.step(model, x) for way, model in models.items()}
    if options.compiled:
        torch.compiler.reset()
        for way in options.compiled:
            steps[f"{way}, compiled"] = row.step(torch.compile(copy.deepcopy(models[way])), x)
    steps["floor"] = floor(row, models["stock"], x)
    times = turns(steps, seconds=options.seconds * (1 if row.trains else 0.25))
    cells = {"Stock, ms": f"{1e3 * median(times['stock']):.3g}"}
    cells |= {way: ratio(found, times["stock"]) for way, found in times.items() if way != "stock"}
    saved = row.trains and saved_bytes(models["fast"], x) / saved_bytes(models["stock"], x)
    return cells | {"Saved for backward": f"{saved:.2f}" if saved else ""}


class Allocating(torch.autograd.Function):
    """A dense convolution that launches nothing."""

    @staticmethod
    def forward(ctx, x, weight, bias, conv, layout):
        ctx.like = [None if t is None else (t.shape, t.stride(), t.dtype) for t in (x, weight, bias)]
        sizes = [(size - 1) // stride + 1 for size, stride in zip(x.shape[2:], conv.stride, strict=True)]
        return torch.empty(
            (len(x), len(weight), *sizes), dtype=x.dtype, device=x.device, memory_format=layout
        )

    @staticmethod
    def backward(ctx, grad):
        empty = partial(torch.empty_strided, device=grad.device)
        return *(like and empty(*like[:2], dtype=like[2]) for like in ctx.like), None, None


def without_dense_layers(model, layout):
    model.classifier = model.fc = nn.Identity()
    for conv in filter(is_dense, model.modules()):
        conv._conv_forward = lambda *tensors, conv=conv: Allocating.apply(*tensors, conv, LAYOUTS[layout])


def on_mock(row, options):
    from layerswap.backends.triton.first_use import Choice

    Choice._decide = lambda choice, call: choice.variants[0]  # no kernel can pass its check without running
    models, x = row.build(32 if row.trains else 1, "cuda")
    for model in models.values():
        without_dense_layers(model, row.layout)
    steps = {way: row.step(model, x) for way, model in models.items()}
    if os.environ["MOCK_GPU_IDLE"]:
        # The mock has cuDNN's norms, but none of its convolutions.
        torch.backends.cudnn.enabled = all(getattr(m, "groups", 1) == 1 for m in models["stock"].modules())
        times = turns(steps, seconds=options.seconds / 4)
        cells = {way: ratio(times[way], times["stock"]) for way in RULES}
        return {"Stock, ms": f"{1e3 * median(times['stock']):.3g}", **cells}
    from tests.mock_gpu import gpu

    counts = {}
    for way, step in steps.items():
        with gpu.setting(executes=False):
            step()
            with gpu.watched() as counts[way]:
                step()
    launches = {f"Launches, {way}": str(len(found)) for way, found in counts.items()}
    return launches | {
        f"MB, {way}": f"{sum(one.bytes for one in found) / 1e6:,.0f}" for way, found in counts.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="keep the rows that mention all of these")
    parser.add_argument("--compiled", nargs="+", choices=["stock", *RULES], help="also time these compiled")
    parser.add_argument("--seconds", type=float, default=20, help="for each training row")
    options = parser.parse_args()
    measure, header = on_mock if "MOCK_GPU_DEVICES" in os.environ else on_cpu, None
    for row in rows():
        if all(word in str(row) for word in options.words):
            cells = measure(row, options)
            if header is None:
                print(header := f"| Work | {' | '.join(cells)} |\n|---|{'---:|' * len(cells)}")
            print(f"| {row} | {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
