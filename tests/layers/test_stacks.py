"""A swapped model under each of the tools that people train with, against plain PyTorch references."""

import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from layerswap.builtin import batch_renorm, ghost_norm, slstm, stock_batch_norm, zoneout
from tests.layers.twins import loss_of, randn, reference_net, shaken, step, swapped, swapped_net

pytestmark = pytest.mark.usefixtures("allow_rnn")
QUICK = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}  # each takes seconds to set up


@pytest.fixture
def net():
    torch.compiler.reset()
    return swapped_net()


def assert_right(net, x, call):
    expected = step(net, x, call=partial(reference_net, net))
    found = step(net, x, call=call)
    assert_close((found["result"], found["grads"]), (expected["result"], expected["grads"]))


def calls(net):
    return [row.calls for row in ls.report(net)]


def test_a_deepcopy_is_on_its_own(net):
    twin, x = copy.deepcopy(net), randn(3, 4, 6)
    twin.norm.options["scale"] = 2.0
    assert_right(twin, x, twin)
    assert net.norm.options["scale"] == 1.2533 and net.norm.num_batches_tracked == 0
    assert calls(net) == [0, 0, 0] and calls(twin) == [1, 1, 1]


@pytest.mark.parametrize("training", [True, False])
def test_compile_with_fullgraph_at_several_sizes(net, training):
    counter = CompileCounterWithBackend("aot_eager")
    compiled, twin = torch.compile(net.train(training), fullgraph=True, backend=counter), copy.deepcopy(net)
    for shape in [(3, 4, 6), (5, 4, 7), (6, 4, 9)]:
        x = randn(*shape)
        assert_right(net, x, compiled)
        twin(x)
    assert_close(net.state_dict(), twin.state_dict())
    assert counter.frame_count == 2 and calls(net) == [3, 3, 3]


def test_inductor_keeps_the_buffers_that_each_forward_read():
    torch.compiler.reset()
    layer, x = shaken(swapped(nn.BatchNorm1d(3).double(), batch_renorm, backend="eager")), randn(5, 3, 2)
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True, options=QUICK)
    found = step(layer, x, call=lambda x: compiled(x) + compiled(x * x))
    assert_close(found, step(twin, x, call=lambda x: twin(x) + twin(x * x)))


def test_inductor_takes_each_new_momentum():
    layer, x = swapped(nn.BatchNorm1d(3).double(), stock_batch_norm, backend="eager"), randn(5, 3).detach()
    compiled = torch.compile(layer, fullgraph=True, options=QUICK)
    for layer.momentum in (0.1, 0.3, 0.6):
        layer.running_mean.zero_()
        with torch.no_grad():
            compiled(x)
        assert_close(layer.running_mean, layer.momentum * x.mean(0))


def test_a_float_option_changes_without_compiling_each_time(net):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(net, fullgraph=True, backend=counter)
    for scale in (1.1, 1.2, 1.3, 1.4, 1.5):
        net.norm.options["scale"] = scale
        assert_right(net, randn(3, 4, 6), compiled)
    assert counter.frame_count <= 2


def test_compiled_layers_keep_their_own_value_of_an_option_that_comes_to_specialise():
    @ls.batch_norm
    def gain(x, layer, *, factor=1.0, root=False):
        return x * (math.sqrt(factor) if root else factor)

    pair, x = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)), torch.randn(4, 3)
    ls.swap_layers(pair, gain, backend="eager")
    for layer, factor in zip(pair, (4.0, 9.0), strict=True):
        layer.options.update(factor=factor, root=True)
    assert_close(torch.compile(pair[1], backend="eager")(x), 3 * x)
    assert_close(torch.compile(pair, backend="eager")(x), 6 * x)


def test_repeated_blocks_share_one_compilation():
    torch.compiler.reset()
    counter, x = CompileCounterWithBackend("aot_eager"), randn(3, 4, 6)
    for net in [swapped_net() for _ in range(4)]:
        assert_right(net, x, torch.compile(net, fullgraph=True, backend=counter))
        assert calls(net) == [1, 1, 1]
    assert counter.frame_count <= 2


@pytest.mark.parametrize(
    ("stock", "formula", "shape"),
    [
        (nn.LSTM(3, 5, 2, bidirectional=True), zoneout, (6, 4, 3)),
        (nn.LSTM(3, 5), slstm, (6, 4, 3)),
        (nn.LSTMCell(3, 5), slstm, (4, 3)),
        (nn.BatchNorm1d(3, momentum=None), ghost_norm, (70, 3, 2)),
    ],
)
def test_compile_keeps_noise_states_and_chunks(stock, formula, shape):
    torch.compiler.reset()
    layer, x = shaken(swapped(stock.double(), formula, backend="eager")), randn(*shape)
    twin = copy.deepcopy(layer)
    torch.manual_seed(1)
    found = step(layer, x, call=torch.compile(layer, fullgraph=True, backend="aot_eager_decomp_partition"))
    torch.manual_seed(1)
    assert_close(found, step(twin, x))


@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_inside_or_around_compiled_code_reads_the_old_buffers(inside):
    layer, x = shaken(swapped(nn.BatchNorm1d(3).double(), batch_renorm, backend="eager")), randn(5, 3, 2)
    twin, compiled = copy.deepcopy(layer), partial(torch.compile, fullgraph=True, backend="aot_eager")
    inner = layer if inside else compiled(layer)

    def run(x):
        return checkpoint(inner, x, use_reentrant=False)

    assert_close(step(layer, x, call=compiled(run) if inside else run)["grads"], step(twin, x)["grads"])
    if not inside:
        twin.load_state_dict(layer.state_dict())
        found, expected = (
            step(layer, x, call=lambda x: run(x) * run(x)),
            step(twin, x, call=lambda x: twin(x) * twin(x)),
        )
        assert_close(found["grads"], expected["grads"])


def test_torchscript_refuses_rather_than_runs_the_stock_maths(net):
    for layer in net.children():
        with pytest.raises(Exception, match=r"Settings|layerswap"):
            torch.jit.script(layer)


def test_a_state_goes_in_and_out_of_compiled_and_exported_code():
    layer, x = swapped(nn.LSTM(3, 5).double(), slstm), randn(6, 4, 3)
    state = layer(x[:3])[1].detach()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for run in (compiled, torch.export.export(layer, (x[3:].detach(), state)).module()):
        y, end = run(x[3:].detach(), state)
        assert_close((y, end.extra), (layer(x)[0][3:], layer(x)[1].extra))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_sizes(net, strict):
    sizes = {"x": {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(net.eval(), (randn(3, 4, 6),), dynamic_shapes=sizes, strict=strict)
    assert sum("layerswap" in str(node.target) for node in program.graph.nodes) == 3
    torch.export.save(program, file := io.BytesIO())
    x = randn(5, 4, 9)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), reference_net(net, x))


def test_an_export_traces_a_formula_that_has_not_run_in_this_dtype():
    doubled = ls.depthwise_conv(lambda x, layer: 2 * (x * layer.weight).sum())
    stock, x = nn.Conv1d(4, 4, 3, groups=4, bias=False), randn(2, 4, 5)
    layer = swapped(copy.deepcopy(stock), doubled, backend="eager").double()
    exported = torch.export.export(layer, (x,)).module()
    with Recorder():  # a dispatch mode turns vmap off within the op
        assert_close(step(exported, x)["result"], [2 * stock.double()(x)])


def test_an_exported_training_step_moves_the_buffers(net):
    x, twin = randn(3, 4, 6), copy.deepcopy(net)
    exported = torch.export.export(net, (x,)).module()
    assert_close(exported(x), twin(x))
    assert_close(dict(exported.state_dict()), dict(twin.state_dict()))


def test_symbolic_trace_keeps_both_modes(net):
    traced = torch.fx.symbolic_trace(net)
    for training in (True, False):
        assert_right(net.train(training), randn(3, 4, 6), traced)


def test_autocast():
    net, x = swapped_net(dtype=torch.float32).eval(), torch.randn(3, 4, 6)
    with torch.autocast("cpu", torch.bfloat16):
        y = net(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and all(p.grad.dtype == torch.float32 for p in net.parameters())
    assert_close(y.float(), reference_net(net, x), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(net, reentrant):
    x = randn(3, 4, 6)
    loss_of(checkpoint(net, x, use_reentrant=reentrant)).backward()
    expected = step(net, x, call=partial(reference_net, net))["grads"]
    assert_close(tuple(t.grad for t in (x, *net.parameters())), expected)


@pytest.mark.parametrize("training", [True, False])
def test_inference_mode_first_and_training_after(net, training):
    x = randn(3, 4, 6)
    with torch.inference_mode():
        assert_close(net.train(training)(x), reference_net(net, x))
    assert_right(net, x, net)


def test_second_derivatives(net):
    x = randn(3, 4, 6)

    def penalty(run):
        return lambda x: torch.autograd.grad(loss_of(run(x)), x, create_graph=True)[0].square()

    assert_close(step(net, x, call=penalty(net)), step(net, x, call=penalty(partial(reference_net, net))))


def test_per_sample_gradients_with_torch_func(net):
    x, params = randn(3, 1, 4, 6), dict(net.eval().named_parameters())
    grad = torch.func.grad(lambda params, x: loss_of(torch.func.functional_call(net, params, x)))
    found = torch.func.vmap(grad, (None, 0))(params, x)
    for at, sample in enumerate(x):
        expected = torch.autograd.grad(loss_of(reference_net(net, sample)), list(params.values()))
        assert_close([value[at] for value in found.values()], list(expected))


def test_forward_mode(net):
    x, direction = randn(3, 4, 6), randn(3, 4, 6)
    expected = torch.func.jvp(partial(reference_net, net.eval()), (x,), (direction,))
    assert_close(torch.func.jvp(net, (x,), (direction,)), expected)


def test_the_meta_device_and_the_way_back(net):
    state = copy.deepcopy(net.state_dict())
    y = net.to("meta")(randn(3, 4, 6).to("meta"))
    assert y.shape == (3, 6, 5) and torch.autograd.grad(y.sum(), net.lstm.peep_l0)[0].is_meta
    with pytest.raises(ls.PlacementError, match="meta"):
        net(randn(3, 4, 6))
    net.to_empty(device="cpu").load_state_dict(state)
    assert_right(net, randn(3, 4, 6), net)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "layerswap":
            self.seen[op] = args
        return op(*args, **(kwargs or {}))


def test_opcheck(net):
    with Recorder() as recorder:
        step(net, randn(3, 4, 6))
    assert len(recorder.seen) == 6
    for op, args in recorder.seen.items():
        live = "backward" not in str(op)

        def leaf(tensor, live=live):
            return tensor.detach().requires_grad_(live and tensor.requires_grad)

        args = torch.utils._pytree.tree_map_only(torch.Tensor, leaf, args)
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
