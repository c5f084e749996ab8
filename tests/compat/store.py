"""Store a model for everything that a pickle can name: `python -m tests.compat.store tests/compat/vN`.

Run it on the commit of a release that adds a format. Each folder holds what its release added, on
Python 3.11; v1/ comes from 5453a08, and v2/ from a7a31dc.
"""

import io
import sys
from pathlib import Path

import torch
from torch import fx, nn

import layerswap as ls
from tests.compat import models
from tests.compat.exported import EXPORTED, Subclassed

IMAGES = ["funnel", "l1_norm"]


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (4 * x).round() / 4

    @staticmethod
    def backward(ctx, grad):
        return grad


rounded = Rounded.apply


@ls.batch_norm(params={"gain": ls.Param(2, init=[1.0, 0.5])}, buffers={"peak": ls.Param()}, chunk_size=2)
def own_norm(x, layer, *, scale=1.0):
    layer.track(peak=x.amax())
    return ls.builtin.l1_norm(x, layer) * layer.gain[0] * scale + rounded(x) * layer.gain[1]


@ls.lstm(gates=3, states={"n": 1.0}, noise={"unused": ls.Noise()}, inputs={"reset": 0.0})
def own_cell(gates, state, layer):
    c = gates[0].sigmoid() * state[1] * (1 - layer.reset) + gates[1].tanh()
    return gates[2].sigmoid() * c / state[2], c, state[2] + 1


def block():
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4), nn.ReLU())


def swap(model, rules, **how):
    return ls.swap_layers(model.double(), rules, **how)


def of_v1(x):
    scaled = [{"use": own_norm, "with": {"scale": 2.0}}]
    folding = [{"use": "l1_norm", "fold": True}]
    return {
        "layers": swap(models.Volumes(), ["dilation", "batch_renorm"]),
        "cells": swap(models.Recurrent(), "slstm"),
        "subclass": swap(nn.Sequential(models.NormAct(4), models.Delegating(4)), "l1_norm"),
        "parent": swap(models.Borrower(), "funnel"),
        "call sites": swap(models.Functional(), IMAGES),
        "per call": swap(models.SharedActivation(), "frelu", example_inputs=x),
        "graph with call sites": swap(fx.symbolic_trace(models.Functional()), IMAGES),
        "graph through a swap": fx.symbolic_trace(
            swap(nn.Sequential(models.NormAct(4), models.Delegating(4), models.Functional()), IMAGES)
        ),
        "by value: folded graph": swap(fx.symbolic_trace(block()), folding),
        "by value: norm": swap(nn.BatchNorm2d(4), scaled),
        "by value: cell": swap(models.Recurrent(), own_cell),
    }


def of_v2(x):
    replacing = {"match": {"type": "BatchNorm2d"}, "use": models.Delegating, "then": {"use": "l1_norm"}}
    return {
        "other norms": swap(models.OtherNorms(), ["evonorm_s0", "stock_all"]),
        "gru and rnn": swap(models.Gated(), ["layer_norm_gru", "stock_rnn"]),
        "folds": swap(nn.Sequential(block(), models.Residual()), "fast"),
        "by value: graph that minds hooks": swap(
            fx.symbolic_trace(block()), {"use": "l1_norm", "fold": True}
        ),
        "layer class": nn.Sequential(ls.layer_class(nn.BatchNorm2d, "l1_norm")(4, scale=2.0)).double(),
        "inherited": swap(block(), replacing),
    }


def more_of_v2(x):
    """The names that version 2 gave to what version 1 had already."""
    restored = ls.restore(nn.Sequential(Subclassed(4)))
    return {
        "layers of v2": swap(models.Volumes(), ["dilation", "batch_renorm"]),
        "cells of v2": swap(models.Recurrent(), "slstm"),
        "formula of another kind": swap(nn.Sequential(nn.GroupNorm(2, 4)), ls.group_norm(ls.builtin.l1_norm)),
        "restored layer class": swap(restored.append(nn.GroupNorm(2, 4)), "stock_group_norm"),
    }


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def main(folder):
    torch.manual_seed(0)
    x = torch.randn(3, 4, 5, 6, dtype=torch.float64)
    parts = {"v1": {"models": of_v1}, "v2": {"models": of_v2, "more_models": more_of_v2}}[folder.name]
    for file, make in parts.items():
        found = make(x)
        stored = {name: (pickled(model), models.trained(model, x)) for name, model in found.items()}
        torch.save({"input": x, "models": stored}, folder / f"{file}.pt")
    if folder.name == "v2":
        outputs = {}
        for name, build in EXPORTED.items():
            model = build().eval()
            torch.export.save(torch.export.export(model, (x,)), folder / f"{name}.pt2")
            outputs[name] = model(x).detach()
        torch.save(outputs, folder / "exported_outputs.pt")
        torch.save(found["cells of v2"].lstm(x[0])[1].detach(), folder / "state.pt")
        torch.save(ls.swap_layers(nn.BatchNorm2d(4), "l1_norm").options, folder / "options.pt")
        return
    torch.save(found["cells"].lstm(x[0])[1].detach(), folder / "state.pt")
    torch.save(ls.swap_layers(nn.BatchNorm2d(4), "l1_norm").options, folder / "options.pt")

    net = nn.Sequential(*block(), models.Recurrent()).double()
    ls.swap_layers(net, [*IMAGES, "peephole"]).eval()
    torch.export.save(torch.export.export(net, (x,)), folder / "exported.pt2")
    torch.save(net(x).detach(), folder / "exported_output.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
