"""What a model compiles for an H100 in its first training step, from empty caches and with tuning on.

    python -m tests.mock_gpu --idle benchmarks/cuda_first_use.py [words]

Launches do nothing, so the seconds are the compiler's and the host's. `taskset -c 0` gives it one core.
"""

import os
import sys
import tempfile
import warnings
from functools import partial
from time import perf_counter

import torch
import torchvision
import triton
from fold import LAYOUTS, without_dense_layers
from torch import nn

import layerswap as ls
from layerswap.backends import compare, timing


def image_model(name, layout):
    model = ls.swap_layers(torchvision.models.get_model(name), "fast", strict=True)
    without_dense_layers(model.to("cuda", memory_format=LAYOUTS[layout]), layout)
    return model, torch.empty(32, 3, 224, 224, device="cuda", dtype=torch.half, memory_format=LAYOUTS[layout])


def lstm():
    model = ls.swap_layers(nn.LSTM(512, 512, 2), "choice_lstm", strict=True).cuda()
    return model, torch.empty(100, 32, 512, device="cuda")


ROWS = {
    "ResNet-50, `fast`, channels-last": partial(image_model, "resnet50", "channels-last"),
    "MobileNetV2, `fast`, channels-last": partial(image_model, "mobilenet_v2", "channels-last"),
    "MobileNetV2, `fast`, contiguous": partial(image_model, "mobilenet_v2", "contiguous"),
    "Two-layer `choice_lstm`, H512": lstm,
}


def measure(build):
    compiled = set()
    triton.knobs.compilation.listener = lambda metadata, **_: compiled.add(metadata["hash"])
    model, x = build()
    start = perf_counter()
    with torch.autocast("cuda", enabled=x.dim() == 4):
        y = model(x)
    (y if x.dim() == 4 else y[0]).sum().backward()
    return len(compiled), perf_counter() - start


if __name__ == "__main__":
    if len(rows := [row for row in ROWS if all(word in row for word in sys.argv[1:])]) > 1:
        print("| Model | Binaries | Seconds |\n|---|---:|---:|", flush=True)
        for row in rows:  # each in a process of its own, since they have kernels in common
            os.spawnv(os.P_WAIT, sys.executable, [sys.executable, __file__, row])
        sys.exit()
    warnings.filterwarnings("ignore", ".*can get no gradient")
    # Nothing runs, so each result is taken to be right and each variant as fast as the next.
    compare.Reference._judge = lambda self, key, actual: compare.Difference(*key, 0.0, 0, 0.0, True)
    timing.in_turns = lambda steps, **how: dict.fromkeys(steps, 1.0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"LAYERSWAP_TUNE": "1", "LAYERSWAP_CACHE": folder, "TRITON_CACHE_DIR": folder}
        torch.backends.cudnn.enabled = rows[0].startswith("Two")  # the mock has none of its convolutions
        print("| {} | {} | {:.0f} |".format(rows[0], *measure(ROWS[rows[0]])), flush=True)
