import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from layerswap.builtin import episode_reset, masked_norm, modulated_norm
from tests.layers.twins import loss_of, randn, swapped
from tests.references import cells, norms

SORTS = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture
def norm():
    torch.compiler.reset()
    return swapped(nn.BatchNorm1d(3).double(), masked_norm)


def a_mask():
    return torch.rand(4, 6) > 0.3


def masked(x, mask=None):
    inputs = {} if mask is None else {"mask": mask}
    return norms.REFERENCES["masked_norm"](x, {}, {}, training=True, eps=1e-5, momentum=0.1, inputs=inputs)[0]


def with_resets(layer, x, reset):
    tensors = {name.removesuffix("_l0"): p for name, p in layer.named_parameters()}
    start, inputs = (x.new_zeros(x.shape[1], 5),) * 2, {"reset": reset}
    return cells.REFERENCES["episode_reset"](x, start, tensors, {}, training=True, noise={}, inputs=inputs)[0]


def assert_gradient(found, expected, x):
    loss_of(found).backward()
    assert_close(x.grad, torch.autograd.grad(loss_of(expected), x)[0])


def test_blocks_nest_and_end(norm):
    x, outer, inner = randn(4, 3, 6), a_mask(), a_mask()
    with ls.feed(nn.Sequential(norm), mask=outer):
        with pytest.raises(KeyError), ls.feed(norm, mask=inner[:, None]):
            assert_close(norm(x), masked(x, inner))
            raise KeyError
        assert_close(norm(x), masked(x, outer))
        assert_close(copy.deepcopy(norm)(x), masked(x))
    assert_close(norm(x), masked(x))


def test_nothing_is_kept_once_the_graph_is_gone(norm):
    mask = a_mask()
    with ls.feed(norm, mask=mask):
        norm(randn(4, 3, 6)).sum().backward()
    ref = weakref.ref(mask)
    del mask
    assert ref() is None


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_lstm_takes_values_laid_out_as_its_input(batch_first):
    layer = swapped(nn.LSTM(3, 5, batch_first=batch_first).double(), episode_reset)
    x, reset, lengths = randn(6, 4, 3), torch.rand(6, 4) > 0.6, [2, 5, 2, 4]
    expected = with_resets(layer, x, reset)
    turn = (lambda t: t.transpose(0, 1)) if batch_first else (lambda t: t)
    for value in (turn(reset), turn(reset)[..., None]):
        with ls.feed(layer, reset=value):
            assert_close(layer(turn(x))[0], turn(expected))
    with ls.feed(layer, reset=reset[:, 1]):
        assert_close(layer(x[:, 1])[0], expected[:, 1])
    pack = partial(pack_padded_sequence, lengths=lengths, enforce_sorted=False)
    for value in (turn(reset), pack(reset)):
        with ls.feed(layer, reset=value):
            assert_close(pad_packed_sequence(layer(pack(x))[0]), pad_packed_sequence(pack(expected)))
    with (
        ls.feed(layer, reset=pack(reset, lengths=[5, 2, 2, 4])),
        pytest.raises(ls.LayerSwapError, match="lengths"),
    ):
        layer(pack(x))


def test_a_cell_takes_one_value_per_sample():
    cell, x, reset = (
        swapped(nn.LSTMCell(3, 5).double(), episode_reset),
        randn(6, 4, 3),
        torch.rand(6, 4) > 0.6,
    )
    state = None
    for row, value in zip(x, reset, strict=True):
        with ls.feed(cell, reset=value):
            state = cell(row, state)
    assert_close(state[0], with_resets(cell, x, reset)[-1])


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ({"masks": a_mask()}, "Did you mean 'mask'"),
        ({"mask": [1, 0]}, "must be a tensor"),
        ({"mask": a_mask().T}, r"has shape \[6, 4\], but this layer needs \[4, 6\]"),
        ({"mask": torch.ones(6)}, r"needs \[4, 6\]"),
        ({"mask": torch.ones(4, 2, 6)}, r"needs \[4, 3, 6\]"),
    ],
)
def test_bad_values_are_refused(norm, values, text):
    with pytest.raises(ls.LayerSwapError, match=text), ls.feed(norm, **values):
        norm(randn(4, 3, 6))


def test_threads_never_see_each_others_values(norm):
    x, mine, theirs = randn(4, 3, 6), a_mask(), a_mask()

    def fed():
        with ls.feed(norm, mask=theirs):
            return norm(x)

    with ThreadPoolExecutor(1) as pool, ls.feed(norm, mask=mine):
        assert_close(pool.submit(fed).result(), masked(x, theirs))
        with pytest.raises(ls.LayerSwapError, match="another thread"):
            pool.submit(norm, x).result()


@SORTS
@pytest.mark.parametrize("fed_in_backward", [False, True])
def test_each_recomputation_gets_the_values_of_its_own_forward(norm, reentrant, fed_in_backward):
    x, masks, found = randn(4, 3, 6), [a_mask(), None, a_mask(), None], []
    for mask in masks:
        with nullcontext() if mask is None else ls.feed(norm, mask=mask):
            found.append(checkpoint(lambda x: norm(x).sin(), x, use_reentrant=reentrant))
    with ls.feed(norm, mask=a_mask()) if fed_in_backward else nullcontext():
        assert_gradient(torch.stack(found), torch.stack([masked(x, mask).sin() for mask in masks]), x)


@SORTS
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints(norm, reentrant, inner):
    x, mask = randn(4, 3, 6), a_mask()
    with ls.feed(norm, mask=mask):
        y = checkpoint(
            lambda x: checkpoint(norm, x * 2, use_reentrant=inner).sin(), x, use_reentrant=reentrant
        )
    assert_gradient(y, masked(x * 2, mask).sin(), x)


@SORTS
def test_a_feed_inside_the_checkpoint_covers_only_its_own_calls(norm, reentrant):
    x, mask = randn(4, 3, 6), a_mask()

    def twice(x):
        x = norm(x).sin()
        with ls.feed(norm, mask=mask.clone()):
            return norm(x)

    assert_gradient(checkpoint(twice, x, use_reentrant=reentrant), masked(masked(x).sin(), mask), x)


@SORTS
def test_the_graph_keeps_a_temporary_value_alive_and_no_longer(reentrant):
    layer, x, reset = swapped(nn.LSTM(3, 5).double(), episode_reset), randn(6, 4, 3), torch.rand(6, 4)
    with ls.feed(layer, reset=(fed := reset > 0.6)):
        y = checkpoint(lambda x: layer(x)[0], x, use_reentrant=reentrant)
    watched = weakref.ref(fed)
    del fed
    assert_gradient(y, with_resets(layer, x, reset > 0.6), x)
    del y
    gc.collect()
    assert watched() is None


def test_a_value_that_was_changed_is_an_error(norm):
    with ls.feed(norm, mask=(mask := a_mask())):
        y = checkpoint(norm, randn(4, 3, 6), use_reentrant=True)
    mask.logical_not_()
    with pytest.raises(ls.LayerSwapError, match="'mask' again, but it has been changed in place"):
        y.sum().backward()


@SORTS
def test_checkpoints_of_several_threads_each_get_their_own_values(norm, reentrant):
    def forward(mask):
        with ls.feed(norm, mask=mask):
            return checkpoint(lambda x: norm(x).sin(), x, use_reentrant=reentrant)

    x, masks = randn(4, 3, 6), [a_mask(), a_mask()]
    with ThreadPoolExecutor(1) as pool:
        found = [forward(masks[0]), pool.submit(forward, masks[1]).result()]
    assert_gradient(torch.stack(found), torch.stack([masked(x, mask).sin() for mask in masks]), x)


def test_a_librarys_own_checkpoint_gets_the_values_too(norm):
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return norm(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                x = ctx.saved_tensors[0].detach().requires_grad_()
                return torch.autograd.grad(norm(x), x, grad)

    x, mask = randn(4, 3, 6), a_mask()
    with ls.feed(norm, mask=mask):
        y = Recomputed.apply(x)
    assert_gradient(y, masked(x, mask), x)


def test_a_compiled_model_sees_each_new_value(norm):
    compiled, x = torch.compile(norm, fullgraph=True, backend="aot_eager"), randn(4, 3, 6)
    for mask in (a_mask(), a_mask(), None):
        with nullcontext() if mask is None else ls.feed(norm, mask=mask):
            assert_close(compiled(x), masked(x, mask))


def test_compiled_code_sees_the_values_of_its_own_thread(norm):
    compiled, x = torch.compile(norm, fullgraph=True, backend="aot_eager"), randn(4, 3, 6)
    mine, theirs, barrier = a_mask(), a_mask(), threading.Barrier(2)

    def hold_open():
        with ls.feed(norm, mask=theirs):
            y = compiled(x)
            barrier.wait(60), barrier.wait(60)
        return y

    with ThreadPoolExecutor(1) as pool:
        with ls.feed(norm, mask=mine):
            compiled(x)
            other = pool.submit(hold_open)
            barrier.wait(60)
            y = compiled(x)
        with pytest.raises(ls.LayerSwapError, match="another thread"):
            compiled(x)
        barrier.wait(60)
        assert_close((y, other.result()), (masked(x, mine), masked(x, theirs)))


@SORTS
def test_a_checkpoint_around_compiled_code_checks_a_value_that_learns_too(reentrant):
    norm, x = swapped(nn.BatchNorm1d(3).double(), modulated_norm, backend="eager"), randn(4, 3, 6)
    compiled, gain = torch.compile(norm, fullgraph=True, backend="aot_eager"), randn(4, 3, 1)
    with ls.feed(norm, gain=gain):
        loss_of(checkpoint(compiled, x, use_reentrant=reentrant)).backward()
        y = checkpoint(compiled, x, use_reentrant=reentrant)
    expected = torch.batch_norm(x, None, None, None, None, True, 0, 1e-5, False) * gain
    assert_close((x.grad, gain.grad), torch.autograd.grad(loss_of(expected), (x, gain)))
    with ls.feed(norm, gain=randn(4, 3, 1)), pytest.raises(ls.LayerSwapError, match="Run backward inside"):
        y.sum().backward()


def test_a_checkpoint_inside_compiled_code_minds_no_other_feed(norm):
    def fed(x, mask):
        with ls.feed(norm, mask=mask):
            return checkpoint(norm, x, use_reentrant=False)

    norm.track_running_stats = False
    other, x, mask = copy.deepcopy(norm), randn(4, 3, 6), a_mask()
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    with ls.feed(norm, mask=a_mask()):
        assert_gradient(compiled(fed)(x, mask), masked(x, mask), x)
    x.grad = None
    with ls.feed(other, mask=mask):
        assert_gradient(compiled(lambda x: checkpoint(norm, x, use_reentrant=False))(x), masked(x), x)


def test_a_feed_and_a_checkpoint_inside_compiled_code(norm):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def run(x, mask):
        with ls.feed(norm, mask=mask):
            return checkpoint(norm, x, use_reentrant=False)

    norm.track_running_stats = False
    x, mask = randn(4, 3, 6), a_mask()
    assert_gradient(run(x, mask), masked(x, mask), x)
    assert_close(norm(x), masked(x))


@SORTS
def test_a_checkpoint_around_compiled_code_is_right_or_refused(norm, reentrant):
    compiled, x, mask = torch.compile(norm, fullgraph=True, backend="aot_eager"), randn(4, 3, 6), a_mask()
    with ls.feed(norm, mask=mask):
        assert_gradient(checkpoint(compiled, x, use_reentrant=reentrant), masked(x, mask), x)
        y = checkpoint(compiled, x, use_reentrant=reentrant)
    with pytest.raises(ls.LayerSwapError, match="Run backward inside"):
        y.sum().backward()
    with ls.feed(norm, mask=a_mask()), pytest.raises(ls.LayerSwapError, match="Run backward inside"):
        y.sum().backward()
