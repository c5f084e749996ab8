"""The private names that a plain call, a checkpoint and a module need."""

import ctypes

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from layerswap.torch_private import compiling, cuda, modes, modules, plans, recomputing, trees

X = torch.ones(2, 3)


def within(run, ask):
    """What `ask` says within the function that `run` calls on a tensor."""
    answers = []
    run(lambda x: answers.append(ask(x)) or x * 2)
    return answers[0]


def test_modes():
    def active(_=None):
        return (
            bool(modes.dispatch_modes()),
            modes.jit_tracing(),
            modes.func_transforms_active(),
            modes.forward_ad_active(),
            modes.is_traced_or_transformed(),
        )

    assert not any(active()) and not modes.function_modes_active()
    with FlopCounterMode(display=False):
        assert active() == (True, False, False, False, True)
    assert within(lambda f: torch.jit.trace(f, X), active) == (False, True, False, False, True)
    assert within(lambda f: torch.vmap(f)(X), active) == (False, False, True, False, True)
    with forward_ad.dual_level():
        assert active() == (False, False, False, True, True)
    with torch.device("cpu"), TorchFunctionMode() as mode:
        assert modes.function_modes_active() and modes.function_modes() == [mode]


def test_exporting_is_told_from_compiling():
    class Asks(nn.Module):
        def forward(self, x):
            return x * (2 if modes.is_exporting() else 3)

    assert_close(torch.export.export(Asks(), (X,)).module()(X), X * 2)
    assert_close(torch.compile(Asks(), backend="eager")(X), X * 3)


def test_batched_gradients_versions_and_zeros():
    x, seen = X.clone().requires_grad_(), []
    (y := x * 2).register_hook(lambda grad: seen.append(modes.is_batched(grad)))
    torch.autograd.grad(y, x, X, retain_graph=True)
    torch.autograd.grad(y, x, X[None], is_grads_batched=True)
    assert seen == [False, True]
    assert modes.version_of(X.clone().add_(1)) == 1
    assert plans.is_zero_without_memory(torch.autograd.grad(x.sgn().sum(), x)[0])


def test_a_tensor_guard_sees_all_that_a_plan_depends_on():
    guard = plans.tensor_guard([X, X])
    assert guard(*[X.clone()] * 2) and not guard(X, X.clone())
    for other in (X.double(), X[:1], X.T.contiguous().T, X.clone().requires_grad_(), X.to("meta")):
        assert not guard(other, other)
    with torch.autocast("cpu"):
        assert not guard(X, X)


def test_the_short_ways_to_autograd_memory_and_openmp():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 5)

    x = X.clone().requires_grad_()
    assert_close(torch.autograd.grad(plans.direct_apply(Doubled)(x).sum(), x)[0], X * 5)
    empty = plans.raw_empty("cpu")((2, 3), (1, 2), torch.half)
    assert (empty.shape, empty.stride(), empty.dtype) == ((2, 3), (1, 2), torch.half)
    assert ctypes.CDLL(plans.extension_path()).omp_get_max_threads() == torch.get_num_threads()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_knows_its_checkpoint(reentrant):
    def block(x):
        seen.append(recomputing.checkpoints())
        regions.append((recomputing.recomputed_region(), recomputing.in_checkpoint()))
        return x.sin().sin()

    seen, regions, x = [], [], X.clone().requires_grad_()
    y = checkpoint(block, x, use_reentrant=reentrant).sum()
    y.backward(retain_graph=True)
    y.backward()
    forward, first, second = seen
    assert [*forward.running] == [first.recomputed] == [second.recomputed] and forward.recomputed is None
    assert first.recomputation != second.recomputation and not first.running
    assert not recomputing.is_compiled_graph(first.recomputed)
    assert regions[0][0] != recomputing.recomputed_region() == (None, True) and regions[0][1] != reentrant
    assert recomputing.checkpoints() == ([], None, None)


def test_a_region_that_began_since_a_call():
    def block(x):
        seen.extend(map(recomputing.entered_recomputed_region, ("block", "outer")))
        return x.sin()

    def outer(x):
        return checkpoint(block, x, use_reentrant=False)

    seen = []
    outer(X)
    assert seen == [False, True]


def test_a_compiled_graph_is_known_by_its_node():
    x = X.clone().requires_grad_()
    assert recomputing.is_compiled_graph(torch.compile(lambda x: x.sin(), backend="aot_eager")(x).grad_fn)


def test_global_hooks_and_the_cache_of_weights():
    home = nn.modules.module
    registers = (
        home.register_module_forward_hook,
        home.register_module_forward_pre_hook,
        home.register_module_full_backward_hook,
        home.register_module_full_backward_pre_hook,
    )
    for register, table in zip(registers, modules.global_module_hooks(), strict=True):
        with register(print):
            assert [*table.values()] == [print]
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    with nn.utils.parametrize.cached():
        assert [id(layer.weight)] == [*map(id, modules.parametrization_cache().values())]


def test_the_layer_that_is_being_synchronised():
    norm, seen = nn.BatchNorm1d(2), []
    with nn.modules.module.register_module_buffer_registration_hook(
        lambda *_: seen.append(modules.norm_being_converted())
    ):
        nn.SyncBatchNorm.convert_sync_batchnorm(norm)
    assert set(seen) == {norm} and modules.norm_being_converted() is None


@pytest.mark.parametrize("assign", [False, True])
def test_loading(assign):
    norm, seen = nn.BatchNorm1d(2), []
    norm.register_load_state_dict_pre_hook(lambda *args: seen.append(modules.is_assigning(args[3])))
    state = nn.Sequential(norm).state_dict()
    assert modules.metadata_of(state)["0"] == {"version": 2}
    nn.Sequential(norm).load_state_dict(state, assign=assign)
    assert seen == [assign]


def test_each_part_of_a_broken_graph_is_another_trace():
    def traces(x):
        first, same = compiling.current_trace(), compiling.current_trace()
        torch._dynamo.graph_break()
        return x + 1, first, same, compiling.current_trace()

    _, first, same, second = torch.compile(traces, backend="eager")(X)
    assert first == same != second and "None" not in (first, second)


def test_a_compiled_checkpoint_may_change_a_list_and_change_it_back():
    def block(x):
        compiling.with_side_effects(stack.append, 2.0)
        y = x * stack[-1]
        compiling.with_side_effects(stack.pop)
        return y

    stack = []
    run = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), backend="eager", fullgraph=True)
    assert_close(run(X.clone().requires_grad_()), 2 * X)
    assert not stack


def test_autocasts_rules_jagged_tensors_and_trees():
    assert "cuda" in modules.autocast_devices("layer_norm") and not modules.autocast_devices("relu")
    jagged = torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged)
    assert_close((modules.jagged_like(jagged, jagged.values() * 2) - jagged).values(), jagged.values())
    assert trees.tree_leaves({"a": (1, [2])}) == trees.tree_flatten([1, 2])[0] == [1, 2]
    assert trees.map_tensors(len, {"a": (X, "b")}) == {"a": (2, "b")}


@pytest.mark.gpu
def test_cudas_device_and_stream():
    (enter, leave), last = cuda.cuda_device_switches(), torch.cuda.device_count() - 1
    before = enter(last)
    assert torch.cuda.current_device() == last
    leave(before)
    assert torch.cuda.current_device() == before
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert cuda.cuda_stream_reader()(before) == stream.cuda_stream
    cuda.cuda_sleep(1)
