"""Whole models under `stock`, and a sample of the sweep in benchmarks/zoo.py."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import layerswap as ls
from benchmarks import zoo
from tests.swap.models import twins

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")


def pretrained_resnet():
    try:
        return timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")


def mobilenet():
    return torchvision.models.mobilenet_v2(dropout=0.0)


# In float64, so that no ReLU falls on the other side of zero and the tolerance can be tight.
@pytest.mark.parametrize(("build", "count"), [(pretrained_resnet, 20), (mobilenet, 69)])
def test_stock_rules_give_the_stock_model_on_fused_kernels(build, count):
    model, stock = twins(build().double())
    ls.swap_layers(model, "stock")
    x, labels = torch.randn(4, 3, 64, 64, dtype=torch.float64, requires_grad=True), torch.arange(4)
    for training in (True, False):
        results = []
        for one in (model, stock):
            y = one.train(training)(x)
            gradients = torch.autograd.grad(F.cross_entropy(y, labels), [x, *one.parameters()])
            results.append((y, gradients, one.state_dict()))
        assert_close(*results, rtol=1e-7, atol=1e-9)
    assert [(row.backend, row.calls) for row in ls.report(model)] == [("cpp", 2)] * count


@pytest.mark.parametrize(
    ("source", "name", "layers", "sites"),
    [
        ("timm_extra", "tf_efficientnet_b0", 65, 0),
        ("timm_extra", "resnetblur18", 20, 4),
        ("timm", "sequencer/sequencer2d_s", 73, 0),
        ("torchvision_detection", "ssdlite320_mobilenet_v3_large", 101, 0),
        ("transformers", "Mamba", 32, 0),
    ],
)
def test_every_layer_of_a_zoo_model_is_swapped(source, name, layers, sites):
    pytest.importorskip(source.partition("_")[0])
    counts, _ = zoo.sweep(source, name)
    assert [counts[key] for key in ("layers", "swapped", "sites")] == [layers, layers, sites]


def test_a_changed_formula_takes_effect_in_a_zoo_model():
    counts, _ = zoo.run("timm_extra", "resnetblur18", backend="eager")
    assert counts == {"ran on eager": 24}
