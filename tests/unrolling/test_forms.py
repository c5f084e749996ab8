"""Everyday ways to write a step, each of which must fuse."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import distributions, nn, randn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import layerswap as ls
from tests.unrolling.looping import both_backends, check_unroll, loop, with_gradients
from tests.unrolling.steps import weight

fused = partial(ls.unroll, strict=True)


def test_a_state_that_is_changed_in_place():
    def in_place(x, h, u):
        h += x @ u
        h *= 0.5
        return h

    xs, h, u = randn(4, 3, 5), randn(3, 5, requires_grad=True), weight(5, 5).requires_grad_()
    before = h.detach().clone()
    expected = with_gradients(loop, (lambda x, h, u: (h + x @ u) * 0.5, xs, h, u))
    for backend in ("cpp", "eager"):
        assert_close(with_gradients(partial(ls.unroll, backend=backend), (in_place, xs, h, u)), expected)
    assert torch.equal(h, before)


def test_a_state_in_the_shape_of_nn_lstms_has_noise_of_its_own():
    def step(x, h):
        return F.dropout(torch.ones_like(h.unsqueeze(0)), 0.25).squeeze(0), h + x

    masks = fused(step, randn(20, 16, 32), torch.zeros(16, 32))[0]
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (masks[:, 1:] != masks[:, :-1]).float().mean().item() == pytest.approx(0.375, abs=0.03)


class Normed(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), norm

    def forward(self, x, h):
        return self.norm(x + self.linear(h)).tanh()


NORMS = {
    "layer": lambda: ls.swap_layers(nn.LayerNorm(6), ls.layer_norm(ls.builtin.l1_norm)),
    "group": lambda: ls.swap_layers(nn.GroupNorm(2, 6), ls.group_norm(ls.builtin.l1_norm)),
    "batch in eval": lambda: ls.swap_layers(nn.BatchNorm1d(6), "l1_norm").eval(),
}


@both_backends
@pytest.mark.parametrize("norm", NORMS)
def test_a_swapped_norm_fuses_with_its_formula(norm, backend):
    check_unroll(Normed(NORMS[norm]()), randn(4, 3, 6), randn(3, 6), backend=backend)


def test_a_swapped_layer_is_counted_and_takes_new_options():
    cell, xs, h = Normed(NORMS["layer"]()), randn(4, 3, 6), randn(3, 6)
    for cell.norm.options["scale"] in (1.0, 3.0):
        assert_close(fused(cell, xs, h), loop(copy.deepcopy(cell), xs, h))
    assert {row.name: (row.backend, row.calls) for row in ls.report(cell)}["norm"] == ("cpp", 8)


def test_a_swapped_norm_that_needs_the_batch_takes_the_loop():
    cell, xs, h = Normed(ls.swap_layers(nn.BatchNorm1d(6), "l1_norm")), randn(4, 3, 6), randn(3, 6)
    twin = copy.deepcopy(cell)
    with pytest.warns(ls.LayerSwapWarning, match="cannot run as a kernel"):
        assert_close(ls.unroll(cell, xs, h), loop(twin, xs, h))
    assert_close(cell.state_dict(), twin.state_dict())


@pytest.mark.parametrize("formula", ["peephole", "layer_norm_gru"])
def test_a_swapped_cell_fuses_with_its_formula(formula):
    is_lstm, h = formula == "peephole", randn(3, 6)
    cell = ls.swap_layers((nn.LSTMCell if is_lstm else nn.GRUCell)(5, 6), formula)
    for parameter in cell.parameters():
        nn.init.normal_(parameter, std=0.5)
    check_unroll(cell, randn(4, 3, 5), (h, randn(3, 6)) if is_lstm else h)


class Decoder(nn.Module):
    def __init__(self, lstm):
        super().__init__()
        self.lstm = lstm

    def forward(self, x, state):
        y, (h, c) = self.lstm(x[None], (state[0][None], state[1][None]))
        return y[0], (h[0], c[0])


@pytest.mark.parametrize("formula", [None, "coupled_lstm"])
def test_one_step_of_an_nn_lstm(formula):
    lstm = ls.swap_layers(nn.LSTM(5, 6), formula) if formula else nn.LSTM(5, 6)
    check_unroll(Decoder(lstm), randn(4, 3, 5), (randn(3, 6), randn(3, 6)))


@pytest.mark.full
def test_a_deep_nn_lstm_over_a_few_frames_of_each_step():
    def step(x, state, lstm):
        y, new = lstm(x, tuple(tensor.transpose(0, 1) for tensor in state))
        return y, tuple(tensor.transpose(0, 1) for tensor in new)

    lstm = nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True, proj_size=2)
    check_unroll(step, randn(3, 3, 2, 3), (randn(3, 4, 2), randn(3, 4, 5)), lstm)


def test_distributions_with_their_default_arguments():
    def step(x, h):
        prior, posterior = distributions.Normal(h, 1.0), distributions.Normal(0.5 * h + x, x.sigmoid())
        return (distributions.kl_divergence(posterior, prior), posterior.log_prob(h)), posterior.mean.tanh()

    check_unroll(step, randn(4, 3, 5), randn(3, 5))


def test_a_normal_sample_has_its_moments_and_its_gradient():
    def step(x, h, scale):
        return distributions.Normal(x, scale).rsample(), h

    xs, scale = torch.full((50, 100, 2), 3.0), torch.tensor([0.5, 2.0], requires_grad=True)
    ys = fused(step, xs, xs[0], scale)[0]
    assert_close((ys.mean((0, 1)), ys.std((0, 1))), (xs[0, 0], scale), atol=0.1, rtol=0)
    assert_close(torch.autograd.grad(ys.sum(), scale)[0], (ys - 3).sum((0, 1)) / scale, atol=1e-2, rtol=1e-4)


def one_hot(index):
    return F.one_hot(index, 4).float()


SAMPLERS = {
    "Categorical": lambda logits: one_hot(distributions.Categorical(logits=logits).sample()),
    "OneHotCategorical": lambda logits: distributions.OneHotCategoricalStraightThrough(
        logits=logits
    ).rsample(),
    "multinomial": lambda logits: one_hot(torch.multinomial(logits.softmax(-1), 1).squeeze(-1)),
    "gumbel_softmax": lambda logits: F.gumbel_softmax(logits, tau=0.7, hard=True),
    "argmax": lambda logits: one_hot((logits - (-torch.rand_like(logits).log()).log()).argmax(-1)),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_walks_a_markov_chain(name):
    moves = torch.tensor([[1, 2, 3, 4], [6, 1, 1, 2], [0, 5, 5, 0], [2, 2, 2, 4]]) / 10

    def step(x, h, logits):
        return SAMPLERS[name](x + h @ logits)

    start = one_hot(torch.arange(200) % 4)
    ys = fused(step, torch.zeros(100, 200, 4), start, moves.log().clamp(min=-50))[0].round()
    counts = torch.einsum("tbi,tbj->ij", ys[:-1], ys[1:])
    expected, possible = moves * counts.sum(1, keepdim=True), moves > 0
    assert counts.sum() == 99 * 200 and not counts[~possible].any()
    assert ((counts - expected) ** 2 / expected)[possible].sum() < 35.6  # χ² with 10 degrees, at p = 0.0001


def test_a_straight_through_sample_has_the_gradient_of_its_probabilities():
    xs, arriving = randn(5, 3, 4, requires_grad=True), randn(5, 3, 4)
    ys = fused(lambda x, h: (SAMPLERS["OneHotCategorical"](x), h), xs, xs[0].detach())[0]
    assert_close(*(torch.autograd.grad(y, xs, arriving) for y in (ys, xs.softmax(-1))))


def test_an_index_is_an_output_with_its_log_probability():
    def step(x, h):
        choice = distributions.Categorical(logits=x + h)
        return (index := choice.sample(), choice.log_prob(index)), h

    xs, h = randn(5, 3, 4), randn(3, 4)
    indices, logs = fused(step, xs, h)[0]
    assert indices.dtype == torch.int64
    assert_close(logs, (xs + h).log_softmax(-1).gather(-1, indices[..., None])[..., 0])


def test_argmax_takes_the_first_of_a_tie_and_counts_nan_as_largest():
    xs = torch.tensor([[[1.0, 3, 3], [math.nan, 5, math.nan], [0, -math.inf, 0]]])
    assert torch.equal(fused(lambda x, h: (x.argmax(1), h), xs, xs[0])[0], xs.argmax(2))


class Logged(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, h):
        z = (x + self.gate(h)).sigmoid()
        h = torch.lerp(h, x.tanh(), z)
        return (h, (1 - z).log(), self.head(h)), h


@pytest.mark.parametrize("way", ["plain", "second derivative", "dispatch mode", "compiled"])
@pytest.mark.parametrize("used", [lambda ys, h: ys[0].sum(), lambda ys, h: h.sum()], ids=["ys", "state"])
def test_an_unused_output_sends_back_no_gradient(used, way):
    cell, xs, h = Logged(), randn(6, 3, 4), torch.zeros(3, 4)
    xs[2, 0] = 20  # a saturated gate, whose log is infinite

    def gradients(run):
        with FlopCounterMode(display=False) if way == "dispatch mode" else nullcontext():
            loss = run(cell, xs, h)
        return torch.autograd.grad(
            loss, [*cell.parameters()], allow_unused=True, create_graph="second" in way
        )

    def ours(*arguments):
        return used(*fused(*arguments))

    found = gradients(torch.compile(ours, backend="aot_eager") if way == "compiled" else ours)
    assert_close(found, gradients(lambda *arguments: used(*loop(*arguments))))
    assert found[2:] == (None, None)


def test_placement_sees_through_a_step():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(4, 6)

        def forward(self, xs):
            return ls.unroll(self.cell, xs, xs.new_zeros(xs.shape[1], 6), lengths=[5, 2, 1])[0]

    report = ls.placement(Net(), to="cuda", example_inputs=randn(5, 3, 4))
    assert not report.problems and not report.forward.stopped


def test_a_sharded_cell_takes_the_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        plain, xs, h = Normed(nn.Identity()), randn(4, 3, 6), randn(3, 6)
        cell = fully_shard(copy.deepcopy(plain), mesh=dist.init_device_mesh("cpu", (1,)))
        with pytest.warns(ls.LayerSwapWarning, match="calls a sharded module"):
            (found := ls.unroll(cell, xs, h)[0]).sum().backward()
        (expected := loop(plain, xs, h)[0]).sum().backward()
        assert_close((found, cell.linear.weight.grad.full_tensor()), (expected, plain.linear.weight.grad))
    finally:
        dist.destroy_process_group()


def test_a_step_may_assign_into_its_state():
    def step(x, state):
        state["h"] = torch.tanh(x + state["h"])
        return state["h"], state

    xs, h = randn(5, 2, 4), randn(2, 4)
    assert_close(fused(step, xs, {"h": h}), loop(step, xs, {"h": h}))


def test_a_batch_of_one_that_the_step_names():
    def step(x, h):
        return torch.tanh(x.view(1, 2, 2) + h)

    xs, h = randn(5, 1, 4), randn(1, 2, 2)
    assert_close(fused(step, xs, h), loop(step, xs, h))


@pytest.mark.filterwarnings("ignore:.*removes the batch axis")
@pytest.mark.parametrize("batches", [(1, 2), (2, 1)])
def test_a_squeeze_that_meets_a_batch_of_one(batches):
    def step(x, h):
        return (x + h).squeeze(0).softmax(1).view_as(h)

    for batch in batches:
        xs, h = randn(5, batch, 3, 2 + batches[0]), randn(batch, 3, 2 + batches[0])
        assert_close(ls.unroll(step, xs, h, strict=batch > 1), loop(step, xs, h))


class Adapting(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.threshold, self.gain = change, nn.Buffer(torch.ones(4)), torch.ones(2, 4)

    def forward(self, x, h):
        self.change(self, x)
        return torch.tanh(x + h * self.threshold * self.gain)


def assign_data(cell, x):
    cell.threshold.data = cell.threshold * 0.9


def assign_rows(cell, x):
    cell.gain = torch.ones(x.shape[0], 4) * cell.threshold


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda cell, x: cell.threshold.data.mul_(0.9), "changes 'threshold' in place"),
        (assign_data, r"assigns to a tensor's \.data"),
        (assign_rows, "changes 'gain'"),
    ],
)
def test_changes_that_autograd_does_not_see(change, cause):
    xs, h, cells = randn(5, 3, 4), randn(3, 4), [Adapting(change), Adapting(change)]
    for cell in cells:
        cell.gain = torch.ones(4)
    with pytest.warns(ls.LayerSwapWarning, match=cause):
        assert_close(ls.unroll(cells[0], xs, h), loop(cells[1], xs, h))


def test_a_fed_cell_recalls_its_side_input_in_a_checkpoint():
    cell, attention = ls.swap_layers(nn.GRUCell(4, 4), ls.builtin.augru), torch.rand(2)
    xs, h = randn(5, 2, 4, requires_grad=True), randn(2, 4)
    with ls.feed(cell, attention=attention):
        (expected,) = torch.autograd.grad(loop(cell, xs, h)[0].sum(), xs)
        with pytest.warns(ls.LayerSwapWarning, match="side inputs from ls.feed"):
            ys = checkpoint(lambda xs: ls.unroll(cell, xs, h)[0], xs, use_reentrant=True)
    ys.sum().backward()
    assert_close(xs.grad, expected)
