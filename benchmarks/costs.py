"""What a swap costs besides the kernels' own time: first calls, memory, and long sequences."""

import copy
import os
import subprocess
import sys
import tempfile

import torch
from cpu_speed import step
from torch import nn

import layerswap as ls
from layerswap.backends.timing import in_turns

FIRST_CALL = """
import time, torch, torchvision, layerswap as ls
from torch import nn
model, x = {model}, torch.randn({shape})
start = time.perf_counter()
ls.swap_layers(model, {rules!r})
swapped = time.perf_counter()
y = model(x)
(y[0] if isinstance(y, tuple) else y).sum().backward()
print(f"{{swapped - start:.2f}} | {{time.perf_counter() - swapped:.2f}}")
"""


def first_calls():
    print(
        "\n| Formula | Swap, s | First step, s | Swap again, s | First step, cached, s |\n|---|" + "---:|" * 4
    )
    cases = [
        ("`l1_norm`", "nn.BatchNorm2d(64)", (8, 64, 14, 14), "l1_norm"),
        ("`funnel`, 3×3", "nn.Conv2d(64, 64, 3, groups=64)", (8, 64, 14, 14), "funnel"),
        ("`funnel`, 51×51", "nn.Conv2d(16, 16, 51, padding=25, groups=16)", (1, 16, 14, 14), "funnel"),
        ("`peephole`", "nn.LSTM(64, 64)", (20, 8, 64), "peephole"),
        ("`layer_norm_lstm`", "nn.LSTM(64, 64)", (20, 8, 64), "layer_norm_lstm"),
        ("`stock`, MobileNetV2", "torchvision.models.mobilenet_v2()", (2, 3, 64, 64), "stock"),
    ]
    for title, model, shape, rules in cases:
        command = [sys.executable, "-c", FIRST_CALL.format(model=model, shape=shape, rules=rules)]
        with tempfile.TemporaryDirectory() as cache:
            settings = {
                "env": os.environ | {"LAYERSWAP_CACHE": cache},
                "stderr": subprocess.DEVNULL,
                "text": True,
            }
            cold, warm = (subprocess.check_output(command, **settings).strip() for _ in range(2))
        print(f"| {title} | {cold} | {warm} |", flush=True)


def pair(stock):
    return {"stock": stock, "swapped": ls.swap_layers(copy.deepcopy(stock), "stock")}


def saved_megabytes(layer, x):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    return sum(storages.values()) / 1e6


def long_sequences():
    print("\n| LSTM, B8 H64 | Saved, stock | swapped | Time, stock | swapped |\n|---|" + "---:|" * 4)
    layers = pair(nn.LSTM(64, 64))
    for steps in (200, 2000):
        x = torch.randn(steps, 8, 64)
        times = in_turns({name: step(one, one, x, True) for name, one in layers.items()}, seconds=1.5)
        cells = [f"{saved_megabytes(one, x):.1f} MB" for one in layers.values()]
        print(
            f"| T{steps} | {' | '.join(cells + [f'{t * 1e3:.1f} ms' for t in times.values()])} |", flush=True
        )


if __name__ == "__main__":
    first_calls()
    long_sequences()
