"""Time exported models in ONNX Runtime on the CPU, against torch's own export of the stock model.

Prints the table in docs/performance.md. With --profile it prints where each swapped file spends its time.
"""

import argparse
import copy
import json
import logging
import os
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import onnxruntime
import torch
import torchvision
from torch import nn

import layerswap as ls
from layerswap.backends.timing import in_turns
from layerswap.checks.machine import machine

SECONDS = 2.0  # for each file


def depthwise() -> nn.Module:
    return nn.Conv2d(96, 96, 3, padding=1, groups=96)


# The model, its input, and its swaps.
CASES = {
    "ResNet-18": (torchvision.models.resnet18, (1, 3, 224, 224), ["l1_norm"]),
    "MobileNetV2": (torchvision.models.mobilenet_v2, (1, 3, 224, 224), ["stock"]),
    "Depthwise 3×3": (depthwise, (8, 96, 56, 56), ["funnel", "dilation"]),
    "LSTM, H256": (
        partial(nn.LSTM, 256, 256),
        (100, 8, 256),
        ["stock_lstm", "peephole", "choice_lstm", "slstm", "layer_norm_lstm"],
    ),
}


def runner(path: Path, x: torch.Tensor, profiled: bool = False) -> partial:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_profiling, options.profile_file_prefix = profiled, str(path)
    # Each session has its own threads, which must not spin through the others' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {session.get_inputs()[0].name: x.numpy()})


def profile(path: Path, x: torch.Tensor) -> str:
    """Each op's share of the time. A `Scan`'s own time is that of the ops inside it."""
    run = runner(path, x, profiled=True)
    for _ in range(20):
        run()
    times = Counter()
    for event in json.loads(Path(run.func.__self__.end_profiling()).read_text()):
        if event["cat"] == "Node" and event["args"]["op_name"] != "Scan":
            times[event["args"]["op_name"]] += event["dur"]
    return ", ".join(f"`{op}` {time / times.total():.0%}" for op, time in times.most_common(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("swaps", nargs="*", help="only these, such as dilation")
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1))
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.swaps).difference(*(swaps for _, _, swaps in CASES.values())):
        parser.error(f"no row has the swap {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    print(f"ONNX Runtime {onnxruntime.__version__}, on {machine(torch.device('cpu'))['hardware']}.\n")
    print("| Model | Input | Swap | Stock, ms | Swapped, ms | Ratio |\n|---|---|---|---|---|---|")
    profiles = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (build, shape, swaps) in CASES.items():
            chosen = [rules for rules in swaps if rules in (arguments.swaps or swaps)]
            if not chosen:
                continue
            stock, x, path = build().eval(), torch.randn(shape), Path(folder) / "model.onnx"
            torch.onnx.export(stock, (x,), path, dynamo=True, external_data=False, verbose=False)
            runs = {"": runner(path, x)}
            for rules in chosen:
                ls.export_onnx(ls.swap_layers(copy.deepcopy(stock), rules), x, path, provider="cpu")
                runs[rules] = runner(path, x)
                if arguments.profile:
                    profiles.append(f"{name}, `{rules}`: {profile(path, x)}")
            times = in_turns(runs, seconds=SECONDS * len(runs))
            for rules in chosen:
                cells = [name, "×".join(map(str, shape)), f"`{rules}`"]
                cells += [f"{times[key] * 1e3:.2f}" for key in ("", rules)]
                cells += [f"{times[rules] / times['']:.2f}"]
                print(f"| {' | '.join(cells)} |", flush=True)
    print("", *profiles, sep="\n")


if __name__ == "__main__":
    main()
