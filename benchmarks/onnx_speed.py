"""Time exported models in ONNX Runtime on the CPU, against torch's own export of the stock model.

Prints the table in docs/onnx.md.
"""

import copy
import logging
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path

import onnxruntime
import torch
import torchvision
from torch import nn

import layerswap as ls
from layerswap.backends.timing import in_turns
from layerswap.checks.machine import machine

THREADS = min(2, os.cpu_count() or 1)
SECONDS = 2.0  # for each file


def depthwise() -> nn.Module:
    return nn.Conv2d(96, 96, 3, padding=1, groups=96)


# The model, its input, and the goal for each swap.
CASES = {
    "ResNet-18": (torchvision.models.resnet18, (1, 3, 224, 224), {"l1_norm": 1.05}),
    "MobileNetV2": (torchvision.models.mobilenet_v2, (1, 3, 224, 224), {"stock": 1.05}),
    "Depthwise 3×3": (depthwise, (8, 96, 56, 56), {"funnel": 1.5, "dilation": None}),
    "LSTM, H256": (
        partial(nn.LSTM, 256, 256),
        (100, 8, 256),
        {"stock_lstm": None, "peephole": 2, "choice_lstm": 2, "slstm": 2, "layer_norm_lstm": 2},
    ),
}


def runner(path: Path, x: torch.Tensor) -> partial:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Each session has its own threads, which must not spin through the others' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {session.get_inputs()[0].name: x.numpy()})


def main() -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    print(f"ONNX Runtime {onnxruntime.__version__}, on {machine(torch.device('cpu'))['hardware']}.\n")
    print("| Model | Input | Swap | Stock, ms | Swapped, ms | Ratio | Goal |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (build, shape, goals) in CASES.items():
            stock, x, path = build().eval(), torch.randn(shape), Path(folder) / "model.onnx"
            torch.onnx.export(stock, (x,), path, dynamo=True, external_data=False, verbose=False)
            runs = {"": runner(path, x)}
            for rules in goals:
                ls.export_onnx(ls.swap_layers(copy.deepcopy(stock), rules), x, path, provider="cpu")
                runs[rules] = runner(path, x)
            times = in_turns(runs, seconds=SECONDS * len(runs))
            for rules, goal in goals.items():
                cells = [name, "×".join(map(str, shape)), f"`{rules}`"]
                cells += [f"{times[key] * 1e3:.2f}" for key in ("", rules)]
                cells += [f"{times[rules] / times['']:.2f}", f"≤ {goal}" if goal else "–"]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
