"""Swap every model in zoo.csv, and run some of them.

    python benchmarks/zoo.py            all models, on the meta device where they build there
    python benchmarks/zoo.py --run      the models in RUN, on the CPU

A model passes the sweep if no key changes, no Parameter is replaced, every norm, LSTM and depthwise layer
is swapped or listed with a reason, and `restore` gives the stock classes back. One that is run must
also give the stock outputs under `stock_all`. Then each layer's formula is changed in a way that the stock
layer can imitate by its weights, and the two must agree again, with a call counted for each layer that the
stock model used. Only --pretrained downloads anything. The U-Net needs `pip install diffusers`.
"""

import argparse
import copy
import csv
import sys
import time
import warnings
from collections import Counter
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import layerswap as ls
from layerswap.builtin import stock_batch_norm, stock_depthwise_conv, stock_lstm

IMAGE = (2, 3, 64, 64)
ON_IMAGES = """
    resnet18 mobilenet_v2 mobilenet_v3_small efficientnet_b0 convnext_tiny shufflenet_v2_x0_5 mnasnet0_5
    regnet_y_400mf googlenet quantized_mobilenet_v2 lraspp_mobilenet_v3_large ssdlite320_mobilenet_v3_large
    fasterrcnn_mobilenet_v3_large_320_fpn tf_efficientnet_b0 mixnet_s resnetblur18 convnext/convnext_atto
    ghostnet/ghostnet_050 mobilevit/mobilevit_xxs resnetv2/resnetv2_18 repvit/repvit_m1 starnet/starnet_s1
    inception_next/inception_next_atto sequencer/sequencer2d_s ResNet MobileNetV1 MobileNetV2
    ConvNext Segformer
"""
RUN = {
    **dict.fromkeys(ON_IMAGES.split(), IMAGE),
    "r3d_18": (2, 3, 4, 32, 32),
    "Wav2Vec2Conformer": (2, 2000),
    "Encodec": (1, 1, 2000),
    "Mamba": (2, 12),
    "Mamba2": (2, 12),
    "ConvBert": (2, 12),
    "GPT2": (2, 12),
    "vit_b_16": (1, 3, 224, 224),
    "Whisper": (1, 80, 3000),
    "UNet2D": (2, 3, 16, 16),
}
# Language and speech models are run with two narrow layers.
SMALL = {
    "Mamba": {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 64},
    "Mamba2": {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 64, "num_heads": 8, "head_dim": 8}
    | {"n_groups": 1, "state_size": 8, "chunk_size": 4},
    "ConvBert": {"num_hidden_layers": 2, "vocab_size": 64},
    "GPT2": {"n_layer": 2, "vocab_size": 64},
    "Whisper": {"encoder_layers": 1, "decoder_layers": 1},
    "UNet2D": {"block_out_channels": (32, 64, 64, 64)},
    "Wav2Vec2Conformer": {"apply_spec_augment": False, "num_hidden_layers": 2},
}
ARGUMENTS = {"Whisper": {"decoder_input_ids": torch.arange(5)[None]}, "UNet2D": {"timestep": 10}}
SHIFT = 0.05
NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


@ls.batch_norm
def shifted_norm(x, layer):
    return stock_batch_norm(x, layer) + SHIFT


@ls.depthwise_conv
def scaled_conv(x, layer):
    return stock_depthwise_conv(x, layer) * (1 + SHIFT)


@ls.lstm
def shifted_lstm(gates, state, layer):
    return stock_lstm(gates + SHIFT, state, layer)


CHANGED = [shifted_norm, ls.group_norm(shifted_norm), ls.layer_norm(shifted_norm), scaled_conv, shifted_lstm]


@torch.no_grad()
def imitate(model, row):
    """Change a stock layer's weights so that it does what the changed formula does."""
    parent, _, child = row.name.rpartition(".")
    layer = getattr(model.get_submodule(parent), child, None)
    if layer is None:  # a functional call: these models' are blurs, with the filter as their one tensor
        next(model.get_submodule(parent).buffers()).mul_(1 + SHIFT)
    elif isinstance(layer, NORMS):
        layer.bias.add_(SHIFT)
    else:
        for name, tensor in layer.named_parameters():
            if row.kind == "depthwise_conv":
                tensor.mul_(1 + SHIFT)
            elif name.startswith("bias_ih"):
                tensor.add_(SHIFT)


def models():
    with Path(__file__).with_name("zoo.csv").open() as file:
        return [(row["source"], row["name"]) for row in csv.DictReader(file)]


def build(source, name, small=False):
    if source == "transformers":
        import transformers

        settings = SMALL.get(name, {}) if small else {}
        if name == "Detr":
            settings = {"backbone_config": transformers.ResNetConfig(out_features=["stage4"])}
        return getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**settings))
    if source == "diffusers":
        import diffusers

        return getattr(diffusers, f"{name}Model")(**(SMALL[name] if small else {}))
    if source.startswith("timm"):
        import timm

        return timm.create_model(name.rpartition("/")[2])
    import torchvision

    settings = {"weights_backbone": None} if source.endswith(("detection", "segmentation")) else {}
    if name.endswith(("googlenet", "inception_v3")):
        settings = {"init_weights": False}
    return torchvision.models.get_model(name, **settings)


def build_without_memory(source, name):
    try:
        with torch.device("meta"):
            return build(source, name)
    except (RuntimeError, NotImplementedError):  # its constructor reads the values of a tensor
        with MetaParameters():
            return build(source, name)


class MetaParameters(torch.overrides.TorchFunctionMode):
    """Layers make their weights with `torch.empty`."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **{**(kwargs or {}), **({"device": "meta"} if func is torch.empty else {})})


def targets(model):
    """The layers to account for, found without layerswap."""
    for name, module in model.named_modules():
        is_conv = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        if isinstance(module, (*NORMS, nn.LSTM, nn.LSTMCell)) or (
            is_conv and module.groups == module.in_channels > 1
        ):
            yield name


def sweep(source, name):
    model = build_without_memory(source, name)
    keys, parameters = list(model.state_dict()), list(map(id, model.parameters()))
    classes, wanted = list(map(type, model.modules())), set(targets(model))
    start = time.perf_counter()
    plan = ls.plan(model, "stock_all")
    seconds = time.perf_counter() - start
    left = [row for row in plan if row.action != "swap"]
    assert all(row.reason for row in left), "a layer is left without a reason"
    if len(left) < len(plan):
        keep = [{"match": {"name": row.name}, "use": "keep"} for row in left if row.action == "refuse"]
        ls.swap_layers(model, [*keep, "stock_all"])
    swapped = {row.name for row in ls.report(model)}
    scans = {row.name for row in ls.report(model) if row.kind in ("ssm", "delta_rule")}
    assert wanted <= swapped | {row.name for row in left}, "a layer is neither swapped nor listed"
    assert list(model.state_dict()) == keys, "the keys changed"
    assert list(map(id, model.parameters())) == parameters, "a Parameter was replaced"
    assert list(map(type, ls.restore(model).modules())) == classes, "restore left something"
    counts = Counter(layers=len(wanted), swapped=len(wanted & swapped), sites=len(swapped - wanted - scans))
    counts["scans"] = len(scans)
    counts.update(f"listed, {row.type}: {row.reason}" for row in left)
    return (
        counts,
        f"{counts['swapped']}/{len(wanted)} +{counts['sites']} calls, {len(left)} listed, {seconds:.2f} s",
    )


def outputs(model, x, name=None):
    """Every floating-point output. A detector's boxes hang on ties, so take what its parts give instead."""
    seen = []
    parts = [getattr(model, part) for part in ("backbone", "head") if hasattr(model, part)]
    is_detector = hasattr(model, "transform")
    hooks = [part.register_forward_hook(lambda *call: seen.append(call[2])) for part in parts if is_detector]
    with torch.no_grad():
        result = model(x, **ARGUMENTS.get(name, {}))
        if hasattr(model, "quantizer"):  # a codec rounds to a code book, and an untrained one has one entry
            result = result, model.encoder(x)
    for hook in hooks:
        hook.remove()
    return [t for t in tree_leaves(seen or result) if torch.is_tensor(t) and t.is_floating_point()]


def distance(got, wanted):
    return max(
        float((a - b).abs().max() / b.abs().max().clamp_min(1e-30)) for a, b in zip(got, wanted, strict=True)
    )


@torch.no_grad()
def liven(model):
    """Untrained models start with zero gains and heads and tiny layer scales, which hide whole branches."""
    for name, parameter in model.named_parameters():
        if parameter.abs().max() < 1e-3 and not name.endswith("bias"):
            parameter.uniform_(0.25, 0.75)


def example(name):
    tokens = name in ("Mamba", "Mamba2", "ConvBert", "GPT2")
    return torch.randint(64, RUN[name]) if tokens else torch.rand(RUN[name], dtype=torch.float64)


def run(source, name, backend):
    torch.manual_seed(0)
    stock = build(source, name, small=True).eval().double()
    liven(stock)
    x = example(name)
    model = ls.swap_layers(copy.deepcopy(stock), "stock_all", backend=backend)
    called = set()
    for path in targets(stock):
        stock.get_submodule(path).register_forward_hook(lambda *_, path=path: called.add(path))
    before = outputs(stock, x, name)
    same = distance(outputs(model, x, name), before)

    kinds = {row.kind for row in ls.report(model)}
    changed = [formula for formula in CHANGED if formula.kind in kinds]
    got = outputs(ls.swap_layers(model, changed, backend=backend), x, name)
    rows = ls.report(model)
    for row in rows:
        imitate(stock, row)
    imitated, moved = distance(got, outputs(stock, x, name)), distance(got, before)
    ran = {row.name for row in rows if row.calls}
    # Mamba computes parts in float32, whatever the model's dtype.
    assert max(same, imitated) < (1e-5 if "Mamba" in name else 1e-9), f"outputs differ: {same}, {imitated}"
    assert moved > 100 * imitated and moved > 0, "the changed formulas changed nothing"
    assert ran and called <= ran, f"the formula did not run in {sorted(called - ran)[:3]}"
    line = f"stock {same:.0e}, changed {imitated:.0e}, moved by {moved:.0e}, {len(ran)}/{len(rows)} ran"
    return Counter(f"ran on {row.backend}" for row in rows if row.calls), line


def pretrained(backend):
    """distilgpt2's largest change of a logit under `stock_all`, as a share of the largest logit."""
    import transformers

    name = "distilbert/distilgpt2"
    stock = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    model = ls.swap_layers(copy.deepcopy(stock), "stock_all", backend=backend, strict=True)
    words = transformers.AutoTokenizer.from_pretrained(name)(
        "A norm divides by a spread.", return_tensors="pt"
    )
    with torch.no_grad():
        found = distance([model(**words).logits], [stock(**words).logits])
    print(f"{name}: {sum(row.calls for row in ls.report(model))} norms ran, logits differ by {found:.0e}")
    return int(found > 1e-5)


def each(check, globs, only_run):
    """Prints a line for each model, and returns the sum of the counts that `check` gives."""
    totals = Counter()
    for source, name in models():
        if not any(fnmatch(name, glob) for glob in globs) or (only_run and name not in RUN):
            continue
        try:
            counts, line = check(source, name)
        except Exception as error:
            counts, line = Counter(failed=1), f"FAILED: {type(error).__name__}: {str(error)[:300]}"
        totals += counts + Counter(models=1)
        print(f"{source:28} {name:48} {line}", flush=True)
    print()
    for what, count in totals.items():
        print(f"{count:7}  {what}")
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="globs; all models by default")
    parser.add_argument("--run", action="store_true", help="compare outputs on the CPU")
    parser.add_argument(
        "--pretrained", action="store_true", help="download distilgpt2 and compare its logits"
    )
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.pretrained:
        return pretrained(options.backend)
    totals = each(partial(run, backend=options.backend) if options.run else sweep, options.names, options.run)
    return int(totals["failed"] > 0 or totals["swapped"] < 0.99 * totals["layers"] or not totals["models"])


if __name__ == "__main__":
    sys.exit(main())
