"""Folds on the kernels, against the stock layers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from tests.fold.models import Residual, assert_alike, block, formulas, image, notes, pair, separable

GPU = pytest.mark.gpu
FULL = [GPU, pytest.mark.full]
NORMS = {
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "instance_norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "layer_norm": lambda: nn.LayerNorm(5),
    "rms_norm": lambda: nn.RMSNorm(5, eps=1e-5),
}


def check(build, device, x, layout=torch.contiguous_format, **how):
    """The stock twin stays on the CPU."""
    backend = "cpp" if device == "cpu" else "triton"
    model, stock = pair(build(), "fast", backend, torch.float32)
    model.to(device).register_forward_pre_hook(lambda _, args: args[0].to(device, memory_format=layout))
    with torch.backends.cudnn.flags(enabled=False):
        assert_alike(model, stock, x.float(), rtol=1e-4, atol=1e-4, check_device=False, **how)
    assert {row.backend for row in ls.report(model)} == {backend} and not notes(model)
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_a_residual_block(device):
    check(Residual, device, image(), modes=[True])


@pytest.mark.parametrize(
    ("device", "layout"),
    [
        ("cpu", torch.contiguous_format),
        ("cpu", torch.channels_last),
        pytest.param("cuda", torch.contiguous_format, marks=FULL),
        pytest.param("cuda", torch.channels_last, marks=FULL),
    ],
)
def test_a_convolution_its_norm_and_its_activation(device, layout):
    model = check(lambda: separable(nn.SiLU(), 20), device, image(2, 20, 5, 6), layout, modes=[False])
    assert formulas(model)["0"] == "depthwise_conv+batch_norm+silu"
    assert not any(one.plans for one in model[1]._layerswap.binding.fold.bindings.values())  # none of its own


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("group_norm", "cpu"),
        ("layer_norm", "cpu"),
        *(pytest.param(kind, "cuda", marks=FULL) for kind in NORMS),
    ],
)
def test_every_kind_of_norm(kind, device):
    body = "return F.relu(x + self.norm(self.conv(x)))"
    model = check(lambda: block(body, norm=NORMS[kind]()), device, image(), modes=[True])
    assert formulas(model) == {"norm": f"{kind}+add+relu"}


def saved_bytes(model, x):
    sizes = {}

    def pack(tensor):
        if tensor.numel() == x.numel():
            sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    return sum(sizes.values())


OVERWRITTEN = "r = x * 2; y = self.norm(self.conv(x)) + r; return y + r.zero_()"


@pytest.mark.parametrize("build", [Residual, lambda: block(OVERWRITTEN)])
def test_a_residual_is_not_saved_and_second_derivatives_are_right(build):
    model, stock = pair(build(), "fast", "cpp", torch.float32)
    x, results = image().float().requires_grad_(), []
    assert saved_bytes(model, x) == saved_bytes(stock, x)
    for one in (model, stock):
        (grad,) = torch.autograd.grad(one(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(grad.sin().sum(), [x, *one.parameters()], materialize_grads=True))
    assert_close(*results, rtol=1e-3, atol=1e-3)
    assert "+add" in str(formulas(model))


def test_a_saved_tensor_hook_may_keep_the_result_of_a_step_in_place():
    model, stock = pair(Residual(), "fast", "cpp", torch.float32)
    with torch.autograd.graph.save_on_cpu():
        assert_alike(model, stock, image().float(), modes=[True], rtol=1e-4, atol=1e-4)
    assert not notes(model)


def test_verify_checks_the_folded_kernels_too():
    model = pair(Residual(), "fast", "cpp", torch.float32)[0]
    result = ls.verify(model, image().float())
    assert result.ok and max(row.from_stock for row in result) < 1e-5
    assert any(one.visits for one in model.bn1._layerswap.binding.fold.bindings.values())
    assert not any(row.calls for row in ls.report(model))
