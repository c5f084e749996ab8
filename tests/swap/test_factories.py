import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from tests.swap.models import block, image, names, swap, twins


def test_a_class_takes_the_place_of_a_type():
    model, stock = twins(block().eval())
    swap(model, [{"match": {"type": "ReLU"}, "use": "torch.nn:LeakyReLU", "with": {"negative_slope": 0.5}}])
    x = image()
    assert_close(model(x), F.leaky_relu(stock[:2](x), 0.5))
    assert not model[2].training
    assert [(row.name, row.kind, row.formula) for row in ls.report(model)] == [("2", "module", "LeakyReLU")]
    assert_close(ls.restore(model)(x), stock(x))


def test_a_factory_reads_the_old_layer_and_its_parameters_reach_the_optimizer():
    model, stock = twins(block().double())
    optimizer = torch.optim.SGD(model.parameters())
    rules = [{"match": {"type": nn.BatchNorm2d}, "use": lambda num_features: nn.GroupNorm(2, num_features)}]
    with pytest.warns(ls.LayerSwapWarning, match="drops the tensors running_mean"):
        swap(model, rules, optimizer=optimizer)
    assert model[1].num_channels == 4 and model[1].weight.dtype == torch.float64
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    ls.load_stock_state(model, stock.state_dict())


def test_a_factory_may_wrap_the_old_layer():
    model, stock = twins(block())
    swap(model, [{"match": {"type": "Conv2d"}, "use": lambda module: nn.Sequential(module, nn.Tanh())}])
    x = image()
    assert_close(model[0](x), stock[0](x).tanh())
    assert_close(ls.restore(model)(x), stock(x))


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda channels: nn.PReLU(channels), "give example_inputs"),
        (lambda colour: nn.ReLU(), "needs 'colour'"),
        (lambda: 3, "gives a int"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_factory_that_cannot_build_is_refused(use, words):
    model = block()
    with pytest.raises(ls.RuleError, match=words):
        swap(model, ["stock", {"match": {"type": "ReLU"}, "use": use}])
    assert not ls.report(model)


@pytest.fixture
def bottleneck():
    resnet = pytest.importorskip("torchvision.models.resnet")
    return twins(resnet.Bottleneck(8, 2).double())


def test_frelu_gets_its_own_weights_at_each_call_of_a_shared_relu(bottleneck):
    model, stock = bottleneck
    x = image(3, 8, 5, 5).double()
    swap(model, "frelu", example_inputs=x)
    assert_close({key: model.state_dict()[key] for key in stock.state_dict()}, dict(stock.state_dict()))

    def frelu(x, index):
        own = model.relu.get_submodule(str(index))
        window = F.conv2d(x, own.conv.weight, padding=1, groups=x.shape[1])
        return torch.maximum(x, F.batch_norm(window, None, None, own.norm.weight, own.norm.bias, True))

    y = frelu(stock.bn2(stock.conv2(frelu(stock.bn1(stock.conv1(x)), 0))), 1)
    expected = frelu(stock.bn3(stock.conv3(y)) + x, 2)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for same in (model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled, compiled):
        assert_close(same(x), expected)
    assert names(ls.report(model), calls=4) == [
        f"relu.{i}.{part}" for i in range(3) for part in ("conv", "norm")
    ]

    weight = model.relu.get_submodule("0.conv").weight
    recomputed = checkpoint(model, x, use_reentrant=False)
    assert_close(*(torch.autograd.grad(y.square().sum(), weight) for y in (recomputed, expected)))

    ls.load_stock_state(model, stock.state_dict())
    assert_close(ls.restore(model)(x), stock(x))
    assert not model._forward_pre_hooks


def test_more_calls_than_the_example_made_are_an_error(bottleneck):
    model, _ = bottleneck
    x = image(3, 8, 5, 5).double()
    swap(model, "frelu", example_inputs=x)(x)
    with pytest.raises(ls.LayerSwapError, match="called 3 times"):
        model.relu(x)


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.head, self.unused = nn.ReLU(), nn.ReLU(), nn.ReLU()

    def forward(self, x):
        return self.head(self.act(x).mean(-1))


def test_frelu_follows_the_spatial_axes_and_lists_what_it_leaves():
    model, x = Headed(), image(3, 4, 5)
    assert [row.action for row in ls.plan(model, "frelu", example_inputs=x)] == ["replace", "keep", "skip"]
    with pytest.warns(ls.LayerSwapWarning, match="unused: not swapped"):
        swap(model, "frelu", example_inputs=x)
    assert model(x).shape == (3, 4) and isinstance(model.act.conv, nn.Conv1d)


def test_threads_take_their_own_turns(bottleneck):
    model, x = bottleneck[0].eval(), image(3, 8, 5, 5).double()
    expected = swap(model, "frelu", example_inputs=x)(x)

    def interrupt(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(model, x).result(), expected)

    hook = model.conv2.register_forward_hook(interrupt)
    assert_close(model(x), expected)


def test_an_original_without_values_is_not_restored():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4))
        ls.swap_layers(model, {"match": {"type": "Linear"}, "use": lambda: nn.Sequential(nn.Linear(4, 4))})
    model.to_empty(device="cpu")
    with pytest.raises(ls.LayerSwapError, match="has no values for weight"):
        ls.restore(model)
    assert isinstance(model[0], nn.Sequential)
