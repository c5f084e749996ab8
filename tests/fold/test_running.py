"""A folded model when things are not as the plan found them, and under the tools that models meet."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from tests.fold.models import (
    Block,
    Residual,
    Reversed,
    assert_alike,
    formulas,
    image,
    notes,
    pair,
    separable,
    step,
)
from tests.swap.models import swap


def in_a_forward():
    return Block(lambda self, x: self.act(self.norm(self.conv(x))), conv=separable()[0])


def parts(model):
    return list(model) if isinstance(model, nn.Sequential) else [model.conv, model.norm, model.act]


def put(model, activation):
    setattr(model, "2" if isinstance(model, nn.Sequential) else "act", activation)


BOTH = pytest.mark.parametrize("build", [separable, in_a_forward])


@BOTH
@pytest.mark.parametrize("at", [0, 1, 2])
def test_a_later_hook_sees_the_stock_value_until_it_is_removed(build, at):
    model, stock = pair(build())
    assert_alike(model, stock, modes=[False])
    seen = {model: [], stock: []}
    for one, log in seen.items():
        module, note = parts(one)[at], lambda *call, log=log: log.append(call[-1][0].clone())
        hooks = [module.register_forward_pre_hook(note), module.register_forward_hook(note)]
        hooks.append(module.register_forward_hook(lambda *call: Reversed.apply(call[-1]) * 2))
        log.append(step(one, torch.linspace(-2, 2, 300).double().view(3, 4, 5, 5)))
        assert one is stock or "a hook on" in str(notes(model))
        for hook in hooks:
            hook.remove()
    assert len(seen[model]) == 3
    assert_close(seen[model], seen[stock])
    assert_alike(model, stock, modes=[False])
    assert not notes(model)


@BOTH
def test_a_global_hook_fires_for_every_module(build):
    model, x, seen = pair(build())[0].eval(), image(), []
    with torch.no_grad():
        model(x)
        with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
            model(x)
    assert seen == [*parts(model), model]


class Reversing(nn.Module):
    def forward(self, x):
        return Reversed.apply(x) * 1


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def with_tanh_inserted(model):
    first, *rest = model._modules.items()
    model._modules = dict([first, ("tanh", nn.Tanh()), *rest])


def with_eps_for_a_while(model):
    parts(model)[1].eps = 0.5
    copy.copy(model)(image())
    parts(model)[1].eps = 1e-5


CHANGES = {
    "another activation": lambda model: put(model, nn.Tanh()),
    "a Function": lambda model: put(model, Reversing()),
    "a slope": lambda model: setattr(parts(model)[2], "negative_slope", 0.5),
    "inplace": lambda model: setattr(parts(model)[2], "inplace", True),
    "eps": lambda model: setattr(parts(model)[1], "eps", 0.5),
    "padding": lambda model: setattr(parts(model)[0], "padding", (0, 0)),
    "no bias": lambda model: setattr(parts(model)[0], "bias", None),
    "a new weight": lambda model: setattr(
        parts(model)[1], "weight", nn.Parameter(torch.arange(4.0).double())
    ),
    "a norm that trains": lambda model: parts(model)[1].train(),
    "pruning": lambda model: prune.l1_unstructured(parts(model)[1], "weight", 2),
    "a parametrization": lambda model: parametrize.register_parametrization(
        parts(model)[0], "weight", Doubled()
    ),
    "pruning for good": lambda model: prune.remove(  # which puts the weight after the bias
        prune.l1_unstructured(parts(model)[1], "weight", 2), "weight"
    ),
    "another table of children": with_tanh_inserted,
    "an eps that a copy used": with_eps_for_a_while,
}


@BOTH
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_swap_takes_effect(build, change):
    model, x = build(), image()
    put(model, nn.LeakyReLU(0.1))
    results = []
    for one in pair(model.eval()):
        with torch.no_grad():
            one(x), one(x)
            CHANGES[change](one)
            results.append([one(x), one(x)])
        results[-1].append(step(one, x))
    assert_close(*results)


def test_an_attribute_that_a_subclass_computes_is_read_on_every_call():
    schedule = {"eps": 1e-5}

    class Scheduled(nn.BatchNorm2d):
        eps = property(lambda self: schedule["eps"], lambda self, value: None)

    model, stock = pair(nn.Sequential(Scheduled(4), nn.ReLU()))
    with torch.no_grad():
        for eps in (1e-5, 0.5):
            schedule["eps"] = eps
            assert_close(model(x := image()), stock(x))
    assert (formulas(model), notes(model)) == ({"0": "batch_norm+relu"}, {})


def test_a_function_mode_sees_the_activation():
    class Tanh(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            is_models = func is F.relu and args[0].dim() == 4  # and not an eager formula's
            return args[0].tanh() if is_models else func(*args, **(kwargs or {}))

    model, stock = pair(separable())
    assert_alike(model, stock, modes=[False])
    with torch.no_grad(), Tanh():
        assert_close(model(x := image()), stock(x))


def test_a_norm_that_is_swapped_again_leaves_its_convolution():
    model, unfolded = pair(separable())
    assert_alike(swap(model, "l1_norm"), swap(unfolded, "l1_norm"), modes=[False])
    assert notes(model) == {"0": "not folded: 1 was swapped again"}


def test_a_synchronised_call_is_not_folded():
    """Or else a hook on one rank would change what that rank sends."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model, stock = pair(separable(nn.SiLU()))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert_alike(model, stock)
    assert not notes(model)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        model.train()(image())
    finally:
        dist.destroy_process_group()
    assert "not folded: it is synchronised" in notes(model)["1"]


def test_an_option_takes_effect():
    rules = [{"use": use, "fold": True} for use in ("central_difference", "l1_norm")]
    model, unfolded = pair(separable(), rules)
    swap(unfolded, ["central_difference", "l1_norm"])
    assert_alike(model, unfolded)
    for one in (model, unfolded):
        one[0].theta, one[1].scale = 0.1, 3.0
    assert_alike(model, unfolded, modes=(False, True))


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x[:1],
        lambda x: x.float(),
        lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
        lambda x: x.sum(),
    ],
    ids=["shape", "dtype", "layout", "number"],
)
def test_a_sum_that_broadcasts_or_promotes_is_the_stock_one(other):
    def body(self, x):
        r = other(x)
        return (r + self.norm(x)).relu()

    model, stock = pair(Block(body))
    assert_alike(model, stock, modes=[True])
    assert model(x := image()).stride() == stock(x).stride()
    assert notes(model) == {"norm": "not folded: the other operand differs in shape, dtype or layout"}


class Optional(nn.Module):
    """The plan sees only the path of the default."""

    way = None

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.norm(x)
        return y.relu() if self.way is None else self.way(self, x, y)


def returned_too(self, x, y):
    return y.relu(), y


def stored(self, x, y):
    self.kept = y
    return x


def without_gradient(self, x, y):
    with torch.no_grad():
        z = y.relu()
    return z * y


@pytest.mark.filterwarnings("ignore:.*ran twice")
@pytest.mark.parametrize("formula", ["stock_batch_norm", "batch_renorm"])
@pytest.mark.parametrize(
    "way",
    [
        returned_too,
        stored,
        without_gradient,
        lambda self, x, y: x,
        lambda self, x, y: y.relu() * y,
        lambda self, x, y: torch.cat([y, x]),
        lambda self, x, y: checkpoint(lambda x: y.relu() * x, x, use_reentrant=False),
    ],
)
def test_a_path_that_the_plan_did_not_see_gets_the_stock_values(way, formula):
    model, unfolded = pair(Optional(), {"use": formula, "fold": True})
    model.way = swap(unfolded, formula).way = way
    assert_alike(model, unfolded, modes=[True])
    assert_close(model(x := image()), unfolded(x))
    assert way is not stored or (type(model.kept) is torch.Tensor and torch.equal(model.kept, unfolded.kept))
    assert "norm" in notes(model)


@pytest.mark.parametrize(
    ("way", "words"),
    [
        (lambda self, x, y: Reversed.apply(y), "autograd.Function"),
        (lambda self, x, y: x.zero_() + y, "in place"),
        (lambda self, x, y: self.norm.bias.detach().add_(1).sum() * y, "in place"),
        (lambda self, x, y: self.norm.options.update(scale=2.0) or y, "in place"),
    ],
)
def test_what_cannot_be_made_good_is_an_error(way, words):
    model = pair(Optional(), {"use": "l1_norm", "fold": True})[0]
    model.way = way
    with pytest.raises(ls.LayerSwapError, match=words):
        model(image())


def test_a_result_that_the_gradient_does_not_pass_through_is_warned_of():
    model = pair(Optional())[0]
    model.way = returned_too
    with pytest.warns(ls.LayerSwapWarning, match="only a part of the gradient"):
        model(image())


def test_a_flag_that_is_set_later_leaves_the_layer_unfolded():
    model, stock = Optional(), Optional()
    model.way = None
    swap(model.double(), "fast").way = stock.double().way = lambda self, x, y: Reversed.apply(y).relu()
    assert_alike(model, stock, modes=[True])
    assert notes(model) == {"norm": "not folded: Optional.way was changed after the swap"}


def test_a_layer_on_its_own_and_a_slice_are_stock():
    model, stock = pair(separable().eval())
    x = image()
    assert_close([model[1](x), model[:2](x), model[:1](x)], [stock[1](x), stock[:2](x), stock[:1](x)])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", [lambda self: self, lambda self: lambda x: self.act(self.norm(x))])
def test_checkpoints_of_the_whole_and_of_a_part(part, reentrant):
    def body(self, x):
        if part(self) is self:
            return self.act(self.norm(x))
        return checkpoint(part(self), x, use_reentrant=reentrant) if self.saves else part(self)(x)

    inner = Block(body, saves=False)
    model, stock = pair(
        Block(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=inner, norm=None)
    )
    model.inner.saves = stock.inner.saves = True
    assert_close(step(model, x := image())[:3], step(stock, x)[:3])
    assert formulas(model) == {"inner.norm": "batch_norm+relu"}


def test_a_hook_may_be_removed_before_a_checkpoint_recomputes():
    (model, stock), x, grads = pair(Residual()), image().requires_grad_(), []
    for one in (model, stock):
        with one.bn1.register_forward_hook(lambda *call: None):
            y = checkpoint(one, x, use_reentrant=False)
        grads.append(torch.autograd.grad(y.square().sum(), [x, *one.parameters()]))
    assert_close(*grads)
    checkpoint(model, x, use_reentrant=False)
    assert not notes(model)


def test_the_model_keeps_its_class_and_keys_and_copies_and_is_restored():
    model, stock = pair(nn.Sequential(Residual(), separable()))
    assert isinstance(model[0], Residual) and type(model[0]).__name__ == "Residual"
    assert inspect.signature(model[0].forward) == inspect.signature(stock[0].forward)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert_alike(model, stock, modes=[False])
    again = swap(copy.deepcopy(stock), ls.rules_of(model))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), again):
        assert_alike(twin, stock, modes=[False])
        assert formulas(twin) == formulas(model) and not notes(twin)
    assert type(swap(again, "stock")[0]) is Residual and "+" not in str(formulas(again))
    assert list(map(type, ls.restore(model).modules())) == list(map(type, stock.modules()))
    assert_alike(model, stock, modes=[True])


def test_tracing_compiling_and_exporting_run_the_layers_unfolded():
    model, stock = pair(nn.Sequential(Residual(), separable()).eval())
    x = image()
    for run in (fx.symbolic_trace(model), torch.export.export(model, (x,)).module()):
        assert_close(run(x), stock(x))
    assert_close(torch.func.vmap(model)(x[None])[0], stock(x))
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), stock(x))
    assert notes(model)["0.bn1"] == "not folded: it is compiled or exported"


def broken(self, x):
    y = self.norm(x)
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break()
    return self.act(y)


def test_graph_breaks_leave_nothing_pending_in_compiled_code():
    model, stock = pair(
        nn.Sequential(Block(broken), *separable(), Block(broken).requires_grad_(False)).eval()
    )
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_close(torch.compile(model, backend="eager")(x := image()), stock(x))
    assert all("+" in formula for formula in formulas(model).values())


def test_side_inputs_and_inference_mode():
    model, unfolded = pair(separable(), {"use": "masked_norm", "fold": True})
    swap(unfolded, "masked_norm")
    x, mask = image(), torch.rand(3, 5, 5).round().double()
    with ls.feed(model, mask=mask), ls.feed(unfolded, mask=mask):
        assert_alike(model, unfolded, modes=[True])
        with torch.inference_mode():
            assert_close(model(x), unfolded(x))
    assert (formulas(model), notes(model)) == ({"1": "masked_norm+relu"}, {})


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x, shift=None):
        y = self.norm(x)
        if shift is not None:
            x += shift
        return F.relu(y) * x


class Jittering(Embedding):
    def __init__(self):
        super().__init__()
        self.shift = 0.0

    def forward(self, x):
        y = self.norm(x)
        if self.shift > 0:
            x += self.shift
        return F.relu(y) * x


def test_inference_mode_folds_only_where_no_other_path_could_change_the_input():
    (embedding, stock), x = pair(Embedding().eval()), torch.randn(2, 4, 3, 3, dtype=torch.float64)
    jittering, _ = pair(Jittering().eval())
    jittering.load_state_dict(stock.state_dict())
    with torch.inference_mode():
        assert_close(embedding(x.clone(), 1.0), stock(x.clone(), 1.0))
        assert_close(jittering(x.clone()), stock(x.clone()))
        assert notes(jittering) == {}
        jittering.shift = 1.0
        assert_close(jittering(x.clone()), stock(x.clone(), 1.0))
    assert "in inference mode" in notes(embedding)["norm"] and "in inference mode" in notes(jittering)["norm"]


def test_threads_share_a_model():
    model, stock = pair(nn.Sequential(Residual(), separable()).eval())
    inputs = [image() for _ in range(8)]
    model(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), list(map(stock, inputs)))


def test_no_input_outlives_its_use_and_no_cycle_holds_the_model():
    def body(self, x):
        y = self.conv(x)
        self.between = weakref.ref(y) if isinstance(y, torch.Tensor) else lambda: None
        y = F.relu(self.norm(y))
        self.is_freed = self.between() is None
        return self.rest(y)

    model, x = pair(Block(body, rest=separable()), "fast", "cpp", torch.float32)[0], image().float()
    swap(model.rest[0], "fast")  # eagerly, which spares a compile
    with torch.no_grad():
        model(x), gc.collect(), model(x)
    assert model.is_freed
    weight = weakref.ref(model.rest[1].weight)
    assert "+" in formulas(model)["norm"]
    del model
    assert weight() is None


@pytest.mark.parametrize(("rows", "is_folded"), [(4, False), (1 << 16, True)])
def test_in_inference_a_lone_sum_folds_if_it_is_large(rows, is_folded, monkeypatch):
    monkeypatch.undo()

    class Summed(nn.Sequential):
        def forward(self, x):
            return self[0](x) + x

    stock, x = Summed(nn.BatchNorm1d(4)).eval(), torch.randn(rows, 4)
    model = ls.swap_layers(copy.deepcopy(stock), "fast")
    with torch.no_grad():
        torch.testing.assert_close(model(x), stock(x))
    assert (ls.report(model)[0].reason is None) == is_folded
