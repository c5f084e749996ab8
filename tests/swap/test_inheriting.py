"""Replacing a layer by a hand-written module: what it inherits, and what is said when it does not."""

import copy
import itertools
import pickle
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import layerswap as ls
from tests.swap.models import NormAct, block, image, names, shifted_norm, swap, twins

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")


def trained(layer):
    with torch.no_grad():
        for tensor in layer.state_dict().values():
            tensor.add_(torch.rand_like(tensor) if tensor.is_floating_point() else 3)
    return nn.Sequential(layer)


def rule(cls, use, **more):
    return {"match": {"type": cls}, "use": use, **more}


class MyNorm(nn.BatchNorm2d):
    pass


class Gained(nn.Conv2d):
    def __init__(self, *args, gain=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.gain = nn.Parameter(torch.tensor(gain))

    def forward(self, x):
        return self.gain * super().forward(x)


class Frozen(nn.Module):
    """No subclass, and its weights are buffers."""

    def __init__(self, num_features, eps=1e-5):
        super().__init__()
        self.eps = eps
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(num_features))

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


LAYERS = [
    (partial(nn.Conv2d, 4, 4, 3, 2, 1, groups=4, bias=False, padding_mode="reflect"), (2, 4, 7, 7)),
    (partial(nn.Conv1d, 4, 6, 3, padding="same", dilation=2), (2, 4, 7)),
    (partial(nn.ConvTranspose2d, 4, 2, 3, 2, output_padding=1), (2, 4, 3, 3)),
    (partial(nn.BatchNorm2d, 4, eps=0.1, momentum=None), (2, 4, 3, 3)),
    (partial(nn.BatchNorm1d, 4, affine=False, track_running_stats=False), (5, 4)),
    (partial(nn.GroupNorm, 2, 4, eps=0.1), (2, 4, 3)),
    (partial(nn.LayerNorm, 4, eps=0.1, bias=False), (2, 4)),
    (partial(nn.Linear, 4, 3, bias=False), (2, 4)),
    (partial(nn.LSTM, 4, 5, 2, batch_first=True, bidirectional=True, proj_size=3), (2, 3, 4)),
    (partial(nn.GRU, 4, 5, bias=False), (2, 3, 4)),
    (partial(nn.RNN, 4, 5, nonlinearity="relu"), (2, 3, 4)),
    (partial(nn.LSTMCell, 4, 5, bias=False), (2, 4)),
    (partial(nn.MaxPool2d, 3, 2, ceil_mode=True), (2, 4, 6, 6)),
    (partial(nn.LeakyReLU, 0.3), (2, 4)),
]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("build", "shape"), LAYERS, ids=[build.func.__name__ for build, _ in LAYERS])
def test_an_empty_subclass_is_the_layer_that_it_replaced(build, shape, training):
    model, stock = twins(trained(build()).double().train(training))
    tensors, mine = model.state_dict(keep_vars=True), type("Mine", (build.func,), {})
    swap(model, rule(build.func, mine), strict=True)
    assert type(model[0]) is mine and model[0].training == training
    assert model[0].extra_repr() == stock[0].extra_repr()
    assert {k: id(t) for k, t in model.state_dict(keep_vars=True).items()} == {
        k: id(t) for k, t in tensors.items()
    }
    x = torch.randn(shape, dtype=torch.float64)
    assert_close((model(x), model.state_dict()), (stock(x), stock.state_dict()), rtol=0, atol=0)


def test_options_win_and_new_tensors_join_the_old_in_dtype_and_optimizer():
    model, stock = twins(trained(nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=4)).double())
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())
    swap(model, rule("Conv2d", partial(Gained, gain=3.0), **{"with": {"stride": 1}}), optimizer=optimizer)
    x = image().double()
    assert_close(model(x), 3 * F.conv2d(x, stock[0].weight, stock[0].bias, padding=1, groups=4))
    assert model[0].gain.dtype == torch.float64 and not model[0].bias.requires_grad
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


def test_a_subclass_may_give_some_of_its_bases_arguments_itself():
    class Depthwise(nn.Conv2d):
        def __init__(self, in_channels, **kwargs):
            super().__init__(in_channels, in_channels, groups=in_channels, **kwargs)

    model, stock = twins(trained(nn.Conv2d(4, 4, 5, padding=2, groups=4)))
    x = image()
    assert_close(swap(model, rule("Conv2d", Depthwise))(x), stock(x))


def test_any_class_inherits_when_the_rule_says_so():
    model, stock = twins(trained(nn.BatchNorm2d(4, eps=0.1)).eval())
    with pytest.warns(ls.LayerSwapWarning, match="drops the tensor num_batches_tracked of BatchNorm2d$"):
        swap(model, rule("BatchNorm2d", Frozen, inherit=True))
    x = image().double()
    assert_close(model.double()(x), stock.double()(x))
    assert_close(ls.restore(model).state_dict(), stock.state_dict())
    assert isinstance(model[0].weight, nn.Parameter)


def test_a_container_inherits_its_childrens_tensors_and_modes():
    class Block(nn.Module):
        def __init__(self, width=4):
            super().__init__()
            self.width, self.norm = width, nn.BatchNorm1d(width)

    model = trained(Block(6))
    weight = model[0].norm.eval().weight
    swap(model, rule(Block, type("Mine", (Block,), {})))
    assert model[0].norm.weight is weight and model[0].training and not model[0].norm.training


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda *_: None)
    return layer


class Activated(nn.Linear):
    """It keeps no argument under its own name."""

    def __init__(self, in_features, out_features, gamma=1.0, act_layer=nn.ReLU, squash=torch.tanh):
        super().__init__(in_features, out_features)
        self.scale, self.act, self.last = 2 * gamma, act_layer(), squash


class Heir(Activated):
    pass


class Unstrided(nn.Conv2d):
    def __init__(self, in_channels, out_channels, kernel_size):
        super().__init__(in_channels, out_channels, kernel_size)


@pytest.mark.parametrize(
    ("build", "use", "more", "words"),
    [
        (
            partial(nn.BatchNorm2d, 4, eps=0.1),
            MyNorm,
            {"inherit": False},
            r"tensors weight, bias, running_mean.*setting eps=0.1 \(now 1e-05\).*inherit: true",
        ),
        (partial(nn.BatchNorm2d, 4, eps=0.1), Frozen, {}, "tensors weight, bias, running_mean.*eps=0.1"),
        (partial(nn.Conv2d, 4, 4, 3, 2), Unstrided, {}, r"drops the setting stride=\(2, 2\) \(now \(1, 1\)"),
        (partial(nn.Conv2d, 4, 4, 3), Gained, {"with": {"kernel_size": 5}}, "drops the tensor weight of"),
        (partial(nn.Conv2d, 4, 4, 3, bias=False), Unstrided, {}, r"bias=False \(now True\)"),
        (lambda: parametrizations.weight_norm(nn.Conv2d(4, 4, 3)), Gained, {}, "weight.original0"),
        (partial(nn.LeakyReLU, 0.3), nn.ReLU, {}, "negative_slope=0.3"),
        (partial(nn.MaxPool2d, 3), nn.Identity, {}, "kernel_size=3"),
        (lambda: swap(nn.BatchNorm2d(4), shifted_norm), MyNorm, {}, "tensor shift, and the formula shifted"),
        (partial(Activated, 4, 4, 3.0, nn.SiLU), Heir, {}, r"scale=6.0 \(now 2.0\), act=SiLU \(now ReLU"),
        (partial(Activated, 4, 4, squash=torch.sin), Heir, {}, r"last='sin' \(now 'tanh'"),
        (
            partial(Activated, 4, 4, act_layer=partial(nn.ELU, 0.5)),
            Heir,
            {"with": {"act_layer": nn.ELU}},
            r"setting act.alpha=0.5 \(now 1.0",
        ),
        (hooked, nn.GELU, {}, "drops the hooks"),
    ],
)
def test_what_is_dropped_is_in_the_plan_the_warning_and_the_report(build, use, more, words):
    model = trained(build())
    rules = {"match": {"name": "0", "type": "Module"}, "use": use, **more}
    (row,) = ls.plan(model, rules)
    with pytest.warns(ls.LayerSwapWarning, match=f"^0: {use.__name__} drops") as caught:
        swap(model, rules)
    said = str(caught.pop(ls.LayerSwapWarning).message).removeprefix("0: ")
    assert re.search(words, said)
    assert row.action == "replace" and said in row.reason
    assert [said in row.reason for row in ls.report(model)] == [True]


def test_a_rule_for_a_base_class_says_that_it_drops_a_subclasss_forward():
    model = nn.Sequential(NormAct(4))
    (row,) = ls.plan(model, rule("BatchNorm2d", MyNorm, inherit=True))
    assert row.reason == "inherits; MyNorm drops the forward of NormAct"
    assert ls.plan(model, rule("NormAct", MyNorm, inherit=True))[0].reason == "inherits"


def test_a_layer_class_inherits_and_keeps_its_formula():
    model, stock = twins(trained(nn.BatchNorm2d(4, eps=0.1)))
    swap(model, rule("BatchNorm2d", ls.layer_class(nn.BatchNorm2d, shifted_norm)))
    x = image()
    assert_close(model(x), stock(x) + 1)
    assert_close(ls.restore(model).state_dict(), stock.state_dict())


def copying(module):
    new = nn.Conv1d(4, 4, 1)
    new.weight.data.copy_(module.weight[..., None]), new.bias.data.copy_(module.bias)
    return new


@pytest.mark.parametrize(
    ("old", "use"),
    [
        (nn.ReLU(inplace=True), nn.GELU),
        (nn.LeakyReLU(), nn.ReLU),
        (nn.Linear(4, 4), copying),
        (nn.Conv2d(4, 4, 3, stride=2), lambda module: nn.Sequential(module, nn.Tanh())),
    ],
)
def test_nothing_is_said_where_nothing_is_dropped(old, use):
    assert ls.plan(trained(old), rule(type(old), use))[0].reason is None


@pytest.mark.parametrize(
    "same", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_restore_brings_back_what_was_learned_after_a_move(same):
    model, stock = twins(trained(nn.BatchNorm2d(4)))
    model, x = same(swap(model, rule("BatchNorm2d", MyNorm))).double(), image().double()
    assert not ls.placement(model).problems
    model(x), stock.double()(x)
    weight = model[0].weight
    assert_close(ls.restore(model).state_dict(), stock.state_dict())
    assert type(model[0]) is nn.BatchNorm2d and model[0].weight is weight


def test_a_stock_checkpoint_reaches_a_wrapped_layer():
    model, stock = block(), block()
    swap(model, rule("Conv2d", lambda module: nn.Sequential(module)))
    ls.load_stock_state(model, stock.state_dict())
    x = image()
    assert_close(model(x), stock(x))


def test_a_lazy_layer_has_nothing_to_inherit():
    with pytest.raises(ls.RuleError, match="run one forward first"):
        swap(nn.Sequential(nn.LazyLinear(3)), rule("Linear", nn.Linear, inherit=True))


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"use": "l1_norm", "inherit": True}, "only for a module class or factory"),
        ({"use": "l1_norm", "then": ["funnel"]}, "only for a module class or factory"),
        (rule("ReLU", nn.GELU, inherit="always"), "true or false"),
        (rule("ReLU", nn.GELU, inherits=True), "Did you mean 'inherit'"),
        (rule("ReLU", nn.GELU, then=None), "has no rules"),
        (rule("ReLU", nn.GELU, then="l1_nrom"), "Did you mean 'l1_norm'"),
        (rule("ReLU", nn.GELU, then="l1_norm"), "matches no layer"),
    ],
)
def test_bad_keys(rules, words):
    with pytest.raises(ls.RuleError, match=words):
        swap(block(), rules)


def test_calls_are_counted_but_not_those_of_checks_traces_or_the_copied_model():
    model, x = swap(block(), rule("BatchNorm2d", MyNorm)), image()
    assert "never ran" in ls.report(model)[0].reason
    model(x), model(x)
    ls.verify(model, x), ls.placement(model, example_inputs=x), ls.plan(model, "stock", example_inputs=x)
    twin = copy.deepcopy(model)
    twin(x)
    assert [ls.report(each)[0].calls for each in (model, twin)] == [2, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_counting_keeps_a_model_compilable_and_scriptable():
    model, x, graphs = swap(block().eval(), rule("Conv2d", Gained)), image(), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        assert_close(compiled(x), model(x))
    assert len(graphs) == 1
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    model = swap(block().eval(), rule("ReLU", nn.GELU))
    assert_close(torch.jit.trace(copy.deepcopy(model), x)(x), model(x))
    assert_close(torch.jit.script(model)(x), model(x))


def test_a_replaced_activation_still_folds():
    graph = swap(torch.fx.symbolic_trace(block()), rule("ReLU", nn.GELU))
    assert ls.plan(graph, {"use": shifted_norm, "fold": True})[1].formula == "shifted_norm+gelu"


def test_a_replacement_that_something_overwrote_is_lost():
    model = swap(block(), rule("BatchNorm2d", MyNorm))
    with pytest.warns(ls.LayerSwapWarning, match="MyNorm no longer runs"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert names(ls.report(model), lost=True) == ["1"]


class OwnLSTM(nn.LSTM):
    pass


def test_restore_hands_back_stock_gates():
    model = nn.Sequential(nn.LSTM(3, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rules in (rule("LSTM", OwnLSTM), "coupled_lstm"):
        swap(model, rules, optimizer=optimizer)
    nn.init.constant_(model[0].weight_hh_l0, 3)
    ls.restore(model, optimizer=optimizer)
    stock, x = nn.Sequential(nn.LSTM(3, 4)), torch.randn(5, 2, 3)
    stock.load_state_dict(model.state_dict())
    assert_close(model(x), stock(x))
    assert (model[0].weight_hh_l0[12:] == 3).all()
    assert [*map(id, optimizer.param_groups[0]["params"])] == [*map(id, model.parameters())]


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(x)


class OwnUnit(Unit):
    pass


class Doubled(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.inner = module

    def forward(self, x):
        return 2 * self.inner(x)


@pytest.mark.parametrize(
    ("outer", "order"),
    [(Doubled, "inner first"), *itertools.product([Doubled, OwnUnit], ["then", "outer first"])],
)
def test_nested_replacements_load_a_stock_checkpoint_and_are_restored(outer, order):
    model, stock, x = nn.Sequential(Unit()).eval(), trained(Unit()).eval().double(), image().double()
    rules = [rule("BatchNorm2d", Doubled), rule("Unit", outer)]
    for each in {"then": [rules[1] | {"then": rules[0]}], "inner first": rules, "outer first": rules[::-1]}[
        order
    ]:
        swap(model, each)
    ls.load_stock_state(model.double(), stock.state_dict())
    assert_close(model(x), stock(x) * (4 if outer is Doubled else 2))
    assert_close(ls.restore(model)(x), stock(x))


def test_restore_reaches_a_replacement_within_an_original():
    model = swap(nn.Sequential(Unit()), rule("BatchNorm2d", Doubled))
    with pytest.warns(ls.LayerSwapWarning, match="drops"):
        swap(model, rule("Unit", OwnUnit))
    assert [type(module) for module in ls.restore(model).modules()] == [nn.Sequential, Unit, nn.BatchNorm2d]
