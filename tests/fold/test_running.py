"""A folded model when things are not as the plan found them, and under the tools that models meet."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import layerswap as ls
from tests.fold.models import (
    NormAct,
    Residual,
    Reversed,
    assert_alike,
    block,
    formulas,
    image,
    notes,
    pair,
    separable,
    step,
)
from tests.swap.models import swap


def in_a_forward():
    return block("return self.act(self.norm(self.conv(x)))", conv=separable()[0])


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
        assert one is stock or at == 0 or "hooked" in str(notes(model))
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
    model(image())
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
    "an eps for a while": with_eps_for_a_while,
}


@BOTH
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_swap_takes_effect(build, change):
    """On the kernels, whose warm calls are replayed."""
    model, x = build(), image()
    put(model, nn.LeakyReLU(0.1))
    results = []
    for one in pair(model.eval(), backend="cpp"):
        with torch.no_grad():
            one(x), one(x)
            CHANGES[change](one)
            results.append([one(x), one(x)])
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
    assert "synchronised" in notes(model)["1"]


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
    model, stock = pair(block("r = self.other(x); return (r + self.norm(x)).relu()", other=other))
    assert_alike(model, stock, modes=[True])
    assert model(x := image()).stride() == stock(x).stride()
    assert "not folded" in notes(model)["norm"]


@pytest.mark.parametrize(
    "line",
    [
        "return y.relu(), y",
        "self.kept = y",
        "self.kept = torch.tensor(y.tolist())",
        "return x",
        "y = Reversed.apply(y)",
        "y = y * self.norm.running_mean.sum()",
        "y = checkpoint(torch.sin, y, use_reentrant=False)",
        "self.norm.options.update(max_r=1.0)",
        "with torch.no_grad(): y = y.relu() + x",
    ],
)
def test_a_path_that_the_plan_did_not_see_gets_the_stock_values(line):
    line = line.replace(": y", ":\n        y").replace("max_r", next(iter(ls.builtin.batch_renorm.defaults)))
    body = f"y = self.norm(x)\nif self.strays:\n    {line}\nreturn y.relu() * x"
    model, unfolded = pair(block(body, strays=False, kept=None), {"use": "batch_renorm", "fold": True})
    model.strays = swap(unfolded, "batch_renorm").strays = True
    assert_alike(model, unfolded, modes=[True])
    assert_close(model.kept, unfolded.kept)
    assert formulas(model) == {"norm": "batch_renorm+relu"} and "not folded" in notes(model)["norm"]


def test_an_input_may_change_after_the_layer_in_inference_mode():
    body = "y = self.norm(x)\nif self.shift is not None:\n    x += self.shift\nreturn F.relu(y) * x"
    (model, stock), x = pair(block(body, shift=None).eval()), image()
    for shift in (None, 1.0):
        model.shift = stock.shift = shift
        with torch.inference_mode():
            assert_close(model(x.clone()), stock(x.clone()))
        assert bool(notes(model)) == bool(shift)


def test_a_forward_that_stops_early_has_moved_the_statistics():
    model, stock = pair(Residual())
    for one, x in zip((model, stock), [image()] * 2, strict=True):
        one.shortcut[0].register_forward_hook(lambda *call: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            one(x)
    assert_close(list(model.buffers()), list(stock.buffers()))
    assert model.bn2.num_batches_tracked == 1


@BOTH
@pytest.mark.parametrize(
    ("home", "name"),
    [(F, "relu"), (torch, "relu"), (nn.ReLU, "forward"), (nn.BatchNorm2d, "forward"), (None, "forward")],
)
def test_a_patch_takes_effect(build, home, name, monkeypatch):
    (model, stock), x = pair(build().eval()), image()
    model(x)
    monkeypatch.setattr(
        home or type(stock), name, lambda *args, **_: next(filter(torch.is_tensor, args)).sin()
    )
    assert_close(model(x), stock(x))


def test_a_layer_on_its_own_and_a_slice_are_stock():
    model, stock = pair(separable().eval())
    x = image()
    assert_close([model[1](x), model[:2](x), model[:1](x)], [stock[1](x), stock[:2](x), stock[:1](x)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_the_fold(reentrant):
    body = f"return checkpoint(self.inner, x, use_reentrant={reentrant})"
    model, stock = pair(block(body, inner=Residual(), norm=None))
    assert_close(step(model, x := image())[:3], step(stock, x)[:3])
    assert formulas(model)["inner.bn1"] == "batch_norm+relu" and not notes(model)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    "watcher",
    [
        lambda model: model.bn1.register_forward_hook(lambda *call: None),
        lambda model: model.shortcut.register_forward_hook(lambda *call: None),
        lambda model: FlopCounterMode(display=False),
    ],
    ids=["layer", "sequence", "mode"],
)
def test_a_recomputation_does_what_its_forward_did(watcher, is_late):
    x, grads = image().float().requires_grad_(), []
    for one in pair(Residual(), "fast", "cpp", torch.float32):
        one(x)
        with nullcontext() if is_late else watcher(one):
            y = checkpoint(one, x, use_reentrant=False)
        with watcher(one) if is_late else nullcontext():
            y.square().sum().backward()
        grads.append([x.grad, *(parameter.grad for parameter in one.parameters())])
        x.grad = None
    assert_close(*grads, rtol=1e-4, atol=1e-4)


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


def test_tracing_and_exporting_run_the_layers_unfolded():
    model, stock = pair(nn.Sequential(Residual(), separable()).eval())
    x, program = image(), torch.export.export(model, (image(),))
    for run in (fx.symbolic_trace(model), program.module()):
        assert_close(run(x), stock(x))
    assert_close(torch.func.vmap(model)(x[None])[0], stock(x))
    assert "aten.relu" in str(program.graph) and "not folded" in notes(model)["0.bn1"]


@pytest.mark.parametrize("training", [True, False])
def test_a_compiled_model_stays_folded(training):
    model, stock = pair(nn.Sequential(Residual(), separable(), NormAct(4)).train(training))
    model, graphs = copy.deepcopy(model), []  # which has never run

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_close(step(compiled, x := image()), step(stock, x))
    (graph,) = graphs
    assert not [node for node in graph.graph.nodes if "relu" in node.name or "iadd" in node.name]
    assert not notes(model) and all(row.calls == 1 for row in ls.report(model))


def test_like_blocks_share_a_graph_and_an_option_changes_none():
    rules = [{"use": use, "fold": True} for use in ("central_difference", "l1_norm")]
    model, unfolded = pair(nn.Sequential(in_a_forward(), in_a_forward()).eval(), rules)
    swap(unfolded, ["central_difference", "l1_norm"])
    for one in model:
        one.compile(backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
        for theta in (0.7, 0.2):
            model[1].conv.theta = unfolded[1].conv.theta = theta
            assert_close(model(x := image()), unfolded(x))
    assert [row.calls for row in ls.report(model)] == [2] * 4 and not notes(model)


def test_a_graph_break_may_come_anywhere():
    body = "y = self.norm(x)\nif self.breaks:\n    torch._dynamo.graph_break()\nreturn self.act(y)"
    inner = block("torch._dynamo.graph_break(); return x * 2", norm=None)
    members = [block(body, breaks=False), *separable(), inner, block(body, breaks=False)]
    model, stock = pair(nn.Sequential(*members).eval())
    model[0].breaks = True
    assert_close(torch.compile(model, backend="eager")(x := image()), stock(x))
    assert list(notes(model)) == ["0.norm"]


def test_side_inputs_and_inference_mode():
    model, unfolded = pair(separable(), {"use": "masked_norm", "fold": True})
    swap(unfolded, "masked_norm")
    x, mask = image(), torch.rand(3, 5, 5).round().double()
    with ls.feed(model, mask=mask), ls.feed(unfolded, mask=mask):
        assert_alike(model, unfolded, modes=[True])
        with torch.inference_mode():
            assert_close(model(x), unfolded(x))
    assert (formulas(model), notes(model)) == ({"1": "masked_norm+relu"}, {})


def test_threads_share_a_model():
    model, stock = pair(nn.Sequential(Residual(), separable()).eval())
    inputs = [image() for _ in range(8)]
    model(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), list(map(stock, inputs)))


def test_no_input_outlives_its_use_and_no_cycle_holds_the_model():
    body = """
        y = self.conv(x)
        y = F.relu(self.norm(y))
        self.is_freed = self.between() is None
        return self.rest(y)
    """
    model, x = (
        pair(block(body, rest=separable(), between=bool), "fast", "cpp", torch.float32)[0],
        image().float(),
    )
    owner = weakref.proxy(model)
    model.conv.register_forward_hook(lambda _, args, y: setattr(owner, "between", weakref.ref(y)))
    swap(model.rest[0], "fast")  # eagerly, which spares a compile
    with torch.no_grad():
        model(x), gc.collect(), model(x)
    assert model.is_freed
    weight = weakref.ref(model.rest[1].weight)
    assert "+" in formulas(model)["norm"]
    del model
    assert weight() is None
