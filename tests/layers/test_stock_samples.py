"""PyTorch's own samples for each class, with the stock formula in the stock layer's place."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from layerswap.layers.kind import LayerKind
from tests.layers.twins import loss_of, swapped, tensors_in

FORMULAS = {
    cls: ls.builtin.FORMULAS[f"stock_{kind.name}"]
    for kind in LayerKind.all()
    for cls in vars(nn).values()
    if isinstance(cls, type) and issubclass(cls, tuple(kind.layers)) and "Lazy" not in cls.__name__
}


@pytest.fixture(scope="module")
def infos():
    pytest.importorskip("expecttest")  # torch's test helpers need it
    # Importing them forbids setting torch.backends' flags, which other tests do.
    flags = vars(torch.backends.m)
    allowed = flags["__allow_nonbracketed_mutation_flag"]
    try:
        from torch.testing._internal.common_modules import module_db
    finally:
        flags["__allow_nonbracketed_mutation_flag"] = allowed
    found = {info.module_cls: info for info in module_db}
    return found | {nn.SyncBatchNorm: found[nn.BatchNorm2d]}  # it has no samples of its own


def built(cls, sample, training):
    args, kwargs = sample.constructor_input.args, sample.constructor_input.kwargs
    if "Conv" in cls.__name__:  # the samples are dense
        args, kwargs = (args[0], 2 * args[0], *args[2:]), {**kwargs, "groups": args[0]}
    stock = cls(*args, **kwargs).train(training)
    return stock if "dtype" in kwargs else stock.double()


def step(layer, given):
    torch.manual_seed(1)
    result = layer(*given.args, **given.kwargs)
    inputs = tensors_in([*given.args, *given.kwargs.values()])
    leaves = [tensor for tensor in (*inputs, *layer.parameters()) if tensor.requires_grad]
    grads = torch.autograd.grad(loss_of(result), leaves, materialize_grads=True, retain_graph=True)
    return tensors_in(result), grads, list(layer.buffers())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("cls", FORMULAS)
@pytest.mark.sample(7)
def test_values_gradients_and_buffers(infos, cls, training):
    info = infos[cls]
    samples = info.module_inputs_func(info, "cpu", torch.float64, True, training)
    assert samples
    for sample in samples:
        stock = built(cls, sample, training)
        layer = swapped(stock, FORMULAS[cls])
        assert_close(step(layer, sample.forward_input), step(stock, sample.forward_input))


@pytest.mark.parametrize("cls", [cls for cls in FORMULAS if "Conv" not in cls.__name__])
def test_errors(infos, cls):
    info, made = infos[cls], ls.layer_class(cls, FORMULAS[cls])
    if info.module_error_inputs_func is None:
        pytest.skip("this torch has no such samples")
    for case in info.module_error_inputs_func(info, "cpu", torch.float32, False, True):
        given, call = case.module_error_input.constructor_input, case.module_error_input.forward_input
        with pytest.raises(case.error_type, match=case.error_regex):
            made(*given.args, **given.kwargs)(*call.args, **call.kwargs)


class Calling(nn.BatchNorm1d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(x, *statistics, training=self.training, eps=self.eps)


@pytest.mark.parametrize("cls", [nn.BatchNorm1d, Calling])
@pytest.mark.parametrize(("eps", "training"), [(0.0, True), (-1.0, True), (-1.0, False)])
def test_a_bad_eps_is_refused_on_a_warm_layer_too(cls, eps, training):
    layer, x = ls.swap_layers(cls(2).double().train(training), "stock"), torch.randn(3, 2).double()
    layer(x)
    layer.eps, before = eps, copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="eps must be"):
        layer(x)
    assert_close(layer.state_dict(), before)


def test_eval_takes_an_eps_of_zero():
    layer, x = ls.swap_layers(nn.BatchNorm1d(2, eps=0.0).double().eval(), "stock"), torch.randn(3, 2).double()
    assert_close(layer(x), x)


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize(
    ("stock", "shape"),
    [
        (nn.Conv2d(4, 4, 3, groups=4), (2, 4, 5, 5)),
        (nn.Conv2d(4, 4, 3, groups=4), (4, 5, 5)),
        (nn.Conv2d(4, 4, 1, groups=4), (2, 4, 5, 5)),
        (nn.Conv2d(4, 8, (3, 1), padding=1, groups=4, padding_mode="circular"), (2, 4, 5, 5)),
        (nn.Conv3d(4, 4, 3, groups=4), (2, 4, 5, 5, 5)),
    ],
)
def test_a_channels_last_weight_gives_the_stock_layout(stock, shape, backend):
    stock.to(memory_format=torch.channels_last if stock.weight.dim() == 4 else torch.channels_last_3d)
    x = torch.randn(shape)
    found, expected = ls.swap_layers(copy.deepcopy(stock), "stock", backend=backend)(x), stock(x)
    assert_close(found, expected, check_stride=True)


def test_a_channels_last_weight_compiles_and_maps():
    stock, x = nn.Conv2d(4, 4, 3, groups=4).to(memory_format=torch.channels_last), torch.randn(2, 4, 5, 5)
    layer = ls.swap_layers(copy.deepcopy(stock), "stock")
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), stock(x), check_stride=True)
    assert_close(torch.vmap(layer)(x), stock(x))
