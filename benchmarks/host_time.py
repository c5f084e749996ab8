"""The host's time for swapped layers, as a multiple of that for the stock ones, with the quartiles.

python benchmarks/host_time.py                              on the CPU: twenty tiny layers in a row
python -m tests.mock_gpu --idle benchmarks/host_time.py     on the mock GPU, where launches do nothing

Words on the command line keep the rows that mention them. On the mock, each gives the worst built-in too.
"""

import copy
import itertools
import os
import sys
import warnings
from functools import partial
from statistics import median

import steady  # noqa: F401
import torch
import torchvision
from torch import nn

import layerswap as ls
from layerswap.backends.timing import ratio, turns
from layerswap.builtin import FORMULAS
from layerswap.checks.steps import step_of

COUNT = 20
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def timed(stock, rule, make_step, seconds=2.0, backend="auto"):
    swapped = ls.swap_layers(copy.deepcopy(stock), rule, backend=backend, strict=True)
    return turns({"stock": make_step(stock), "swapped": make_step(swapped)}, seconds=seconds)


def row(title, stock, make_step, layers=COUNT, kind=None):
    if not all(word in title for word in sys.argv[1:]):
        return
    times = timed(stock, "stock_all", make_step, backend="triton" if kind else "auto")
    cells = [title, f"{1e6 * median(times['stock']) / layers:.0f}", ratio(times["swapped"], times["stock"])]
    if kind:
        each = {f: timed(stock, f, make_step, 0.5, "triton") for f in built_ins(kind)}
        worst = max(each, key=lambda f: median(each[f]["swapped"]) / median(each[f]["stock"]))
        times = timed(stock, worst, make_step, backend="triton")
        cells += [f"`{worst.name}`", ratio(times["swapped"], times["stock"])]
    print(f"| {' | '.join(cells)} |", flush=True)


def built_ins(kind):
    """Its own, and for a norm that has but one, `l1_norm` too."""
    own = [formula for formula in FORMULAS.values() if formula.kind == kind]
    return [*own, getattr(ls, kind)(FORMULAS["l1_norm"])] if kind.endswith("norm") and len(own) < 3 else own


def chained(x, training, model):
    return step_of(partial(model.train(training), x), [x, *model.parameters()], training)


def stepped(xs, training, cell):
    def forward():
        state = None
        for x in xs:
            state = cell(x, state)
        return state

    return step_of(forward, [*xs, *cell.parameters()], training)


def side_by_side(inputs, layers):
    return step_of(
        lambda: [layer(x) for layer, x in zip(layers, inputs, strict=True)],
        [*inputs, *layers.parameters()],
        True,
    )


def ever_new(layer):
    """More batch sizes in turn than a layer keeps plans for."""
    inputs = itertools.cycle([torch.randn(batch, 16, 4, 4, requires_grad=True) for batch in range(2, 72)])
    return lambda: layer(next(inputs)).sum().backward()


def on_cpu():
    x = torch.randn(2, 16, 4, 4, requires_grad=True)
    for training, mode in ((True, "training"), (False, "inference")):
        on_channels = nn.BatchNorm2d(16), nn.GroupNorm(4, 16), nn.InstanceNorm2d(16, affine=True)
        for norm in (*on_channels, nn.LayerNorm(4), nn.RMSNorm(4)):
            norms = nn.Sequential(*(copy.deepcopy(norm) for _ in range(COUNT)))
            row(f"`{type(norm).__name__}`, {mode}", norms, partial(chained, x, training))
        convs = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1, groups=16) for _ in range(COUNT)))
        row(f"Depthwise `Conv2d`, {mode}", convs, partial(chained, x, training))
        for hidden in (16, 512):
            xs = [torch.randn(4, hidden, requires_grad=True) for _ in range(COUNT)]
            title = f"`LSTMCell`, H{hidden}, {mode}"
            row(title, nn.LSTMCell(hidden, hidden), partial(stepped, xs, training))
    row("`BatchNorm2d`, training, a new batch size each call", nn.BatchNorm2d(16), ever_new, 1)


def layers_of(model, wanted, layout):
    """The layers that `wanted` picks, each with an input like the one that it gets at batch 32."""
    layers, inputs = nn.ModuleList(filter(wanted, model.modules())), []
    hooks = [
        layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].shape[1:])) for layer in layers
    ]
    model.eval()(torch.zeros(1, 3, 224, 224))
    for hook in hooks:
        hook.remove()
    inputs = [
        torch.empty(32, *shape, device="cuda", memory_format=layout, requires_grad=True) for shape in inputs
    ]
    return layers.to("cuda", memory_format=layout).train(), inputs


def on_idle_gpu():
    from layerswap.backends.triton.first_use import Choice

    Choice._decide = lambda choice, call: choice.variants[0]  # no kernel can pass its check without running
    warnings.filterwarnings("ignore", ".*(can get no gradient|once per sequence)")
    for name, layout in LAYOUTS.items():
        norms, inputs = layers_of(
            torchvision.models.resnet50(), lambda m: isinstance(m, nn.BatchNorm2d), layout
        )
        row(f"ResNet-50's norms, {name}", norms, partial(side_by_side, inputs), len(norms), "batch_norm")
    for kind, norm, shape in (
        ("group_norm", nn.GroupNorm(32, 320), (4, 320, 48, 48)),
        ("instance_norm", nn.InstanceNorm2d(64, affine=True), (8, 64, 72, 72)),
        ("layer_norm", nn.LayerNorm(768), (32, 197, 768)),
        ("rms_norm", nn.RMSNorm(768), (32, 197, 768)),
    ):
        norms = nn.ModuleList(copy.deepcopy(norm) for _ in range(COUNT)).cuda()
        inputs = [torch.empty(shape, device="cuda", requires_grad=True)] * COUNT
        row(f"`{type(norm).__name__}`", norms, partial(side_by_side, inputs), kind=kind)
    xs = [torch.empty(32, 512, device="cuda", requires_grad=True) for _ in range(COUNT)]
    for kind in ("lstm", "gru", "rnn"):
        cell = getattr(nn, f"{kind.upper()}Cell")(512, 512).cuda()
        row(f"`{type(cell).__name__}`, H512", cell, partial(stepped, xs, True), kind=kind)
    torch.backends.cudnn.enabled = False  # the mock has none of its convolutions
    for name, layout in LAYOUTS.items():
        convs, inputs = layers_of(
            torchvision.models.mobilenet_v2(), lambda m: getattr(m, "groups", 1) > 1, layout
        )
        title = f"MobileNetV2's depthwise layers, {name}"
        row(title, convs, partial(side_by_side, inputs), len(convs), "depthwise_conv")


if __name__ == "__main__":
    if "MOCK_GPU_DEVICES" in os.environ:
        print("| Work | Stock, µs a layer | Stock maths | Worst built-in | Its ratio |")
        print("|---|---:|---:|---|---:|")
        on_idle_gpu()
    else:
        print("| Work | Stock, µs a layer | Swapped / stock |\n|---|---:|---:|")
        on_cpu()
