"""What `fold: true` gains: the same traced model with its activations outside and inside the kernels.

    python benchmarks/fold.py [--device cuda] [--rounds 9]

The two are timed in turns. Each ratio is folded over unfolded within one round, so below 1 is a gain; the
table gives the median and the range. "saved" is the size of the tensors kept for the backward pass.
"""

import argparse
import copy
import statistics
import time

import steady  # noqa: F401
import torch
import torchvision
from torch import fx, nn

import layerswap as ls
from layerswap.text import table

CASES = {
    "BatchNorm, ReLU": (lambda: nn.Sequential(nn.BatchNorm2d(128), nn.ReLU(inplace=True)), (32, 128, 28, 28)),
    "BatchNorm, SiLU": (lambda: nn.Sequential(nn.BatchNorm2d(128), nn.SiLU()), (32, 128, 28, 28)),
    "depthwise 3x3, GELU": (
        lambda: nn.Sequential(nn.Conv2d(96, 96, 3, padding=1, groups=96), nn.GELU()),
        (16, 96, 56, 56),
    ),
    "MobileNetV2": (torchvision.models.mobilenet_v2, (8, 3, 128, 128)),
    "EfficientNet-B0": (torchvision.models.efficientnet_b0, (8, 3, 128, 128)),
}


def swapped(model, fold):
    rules = [
        {"use": use, "fold": fold, "optional": True} for use in ("stock_batch_norm", "stock_depthwise_conv")
    ]
    return ls.swap_layers(fx.symbolic_trace(copy.deepcopy(model)), rules, strict=True)


def step(model, x):
    with torch.set_grad_enabled(model.training):
        y = model(x)
        if model.training:
            torch.autograd.grad(y, [x, *model.parameters()], y.detach())


def seconds(model, x, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        step(model, x)
    if x.is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def saved_bytes(model, x):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    return sum(sizes.values())


def measure(model, x, rounds):
    pair = [swapped(model, fold) for fold in (False, True)]
    for one in pair:
        seconds(one, x, 2)  # compiles
    repeats = max(1, round(0.1 / seconds(pair[0], x, 1)))
    times = [[seconds(one, x, repeats) for one in pair] for _ in range(rounds)]
    ratios = [folded / plain for plain, folded in times]
    saved = f"{saved_bytes(pair[1], x) / saved_bytes(pair[0], x):.2f}" if model.training else "-"
    return (
        sum("+" in row.formula for row in ls.report(pair[1])),
        f"{1e3 * statistics.median(plain for plain, _ in times):.1f}",
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        saved,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    rows = []
    for name, (build, shape) in CASES.items():
        x = torch.randn(shape, device=options.device, requires_grad=True)
        for mode in ("train", "eval"):
            model = build().to(options.device).train(mode == "train")
            rows.append((name, "x".join(map(str, shape)), mode, *measure(model, x, options.rounds)))
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads, float32")
    print(table(("model", "input", "mode", "folds", "unfolded ms", "time", "saved"), rows))


if __name__ == "__main__":
    main()
