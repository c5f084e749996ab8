"""Steps that must run fused, and equal their own loop in values and in all gradients."""

import random

import pytest
import torch
import torch.nn.functional as F
import torchrecurrent
from torch import randn

import layerswap as ls
from layerswap.checks.recording import recorded
from layerswap.engine.recurrence import recurrence_of
from layerswap.engine.stages import Product, weights_of
from tests.backends.triton.variants import sampled
from tests.unrolling.looping import both_backends, check_unroll
from tests.unrolling.steps import STEPS, Spike, weight

pytestmark = pytest.mark.usefixtures("without_tf32")


def recurrence(*arguments):
    with recorded() as calls:
        ls.unroll(*arguments, strict=True)
    return recurrence_of(calls[0][1])


IN_CI = [
    "products_in_a_row",
    "heads",
    "layer_norm_over_all_gates",
    "trained_scalars",
    "static_input",
    "no_product",
]


@pytest.mark.parametrize("name", sampled(STEPS, IN_CI))
def test_on_the_cpu(name):
    check_unroll(*STEPS[name]())


@pytest.mark.gpu
@pytest.mark.parametrize("name", sampled(STEPS, ["heads"]))
def test_on_cuda(name):
    check_unroll(*STEPS[name](), backend="triton", reverse=True)


@pytest.mark.parametrize("name", ["AntisymmetricRNNCell", "TLSTMCell"])
def test_a_sample_of_torchrecurrent(name):
    cell, h = getattr(torchrecurrent, name)(7, 7), randn(3, 7)
    check_unroll(cell, randn(4, 3, 7), (h, randn(3, 7)) if cell.uses_double_state() else h)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("five_gates", {"t": 90, "b": 7, "h": 40}),  # threads split the samples, in several chunks
        ("five_gates", {"t": 12, "b": 3, "h": 301}),  # they split the weights
        ("five_gates", {"t": 300, "b": 1, "i": 64, "h": 48}),  # one runs the loop, and all the rest
        ("reset_before_the_product", {"t": 3, "b": 5, "i": 300, "h": 270}),
        ("layer_norm_over_all_gates", {"t": 6, "b": 5, "h": 200}),
    ],
    ids=str,
)
def test_each_way_to_share_out_the_work(name, sizes):
    check_unroll(*STEPS[name](**sizes))


def test_work_leaves_the_loop_where_it_can():
    cell, xs, h = STEPS["reset_before_the_product"](i=5, h=16)
    found = recurrence(cell, xs.requires_grad_(), h)
    forward, backward = found.scheduled(False, False), found.scheduled(True, False)
    assert (weights_of(forward.before), weights_of(forward.loop)) == (5 * 48, 16 * 48)
    assert (weights_of(backward.loop), weights_of(backward.after)) == (16 * 48, 5 * 48)


def test_products_of_one_vector_merge():
    def step(x, h, u):
        a, b, c = (h @ part.T for part in u.chunk(3))
        return (a + x).sigmoid() * b.tanh() + c

    found = recurrence(step, randn(2, 2, 8), randn(2, 8), randn(24, 8))
    for backward in (False, True):
        (product,) = (stage for stage in found.scheduled(backward, False).loop if isinstance(stage, Product))
        assert len(product.terms) == 1


def test_heads_spend_nothing_on_the_zeros():
    step, xs, state, blocks = STEPS["heads"]()
    found = recurrence(step, xs, state, blocks.requires_grad_())
    assert found.flops(1) == 2 * blocks.numel()
    assert (
        sum(outer.result.depth * outer.result.width for outer in found.scheduled(True, False).outers)
        == blocks.numel()
    )


def test_a_function_may_take_a_weight_and_hand_back_its_input():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(x, scale):
            return x

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.scale = inputs[1]

        @staticmethod
        def backward(ctx, grad):
            return -ctx.scale * grad, None

    def step(x, h, u, threshold):
        return torch.tanh(Reversed.apply(h, 0.5) @ Reversed.apply(u, 2.0) + x) * Spike.apply(threshold)

    check_unroll(step, randn(3, 2, 5), randn(2, 5), weight(5, 5), randn(5))


@pytest.mark.full
def test_a_function_may_sum_the_gradient_of_a_computed_weight():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v, scale):
            ctx.save_for_backward(v, scale)
            return v * scale

        @staticmethod
        def backward(ctx, grad):
            v, scale = ctx.saved_tensors
            return grad * scale, (grad * v).sum(0)

    def step(x, h, linear, scale):
        return Scaled.apply(x + linear(h), F.softplus(scale)).tanh()

    linear = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(5, 5))
    check_unroll(step, randn(3, 2, 5), randn(2, 5), linear, randn(5))


def test_a_step_that_names_its_batch_size():
    def step(x, h, u):
        return torch.cat([x, torch.ones(4, 1, dtype=x.dtype)], 1).view(4, 2, 3).flatten(1) + (h @ u).tanh()

    check_unroll(step, randn(3, 4, 5), randn(4, 6), weight(6, 6))


def random_step(seed):
    """A chain of random operations on vectors of random widths, with the weights that they need."""
    rng = random.Random(seed)
    inputs, states = ([rng.choice([1, 3, 8, 17, 20]) for _ in range(rng.randint(1, 2))] for _ in range(2))
    widths, program, weights = [*inputs, *states], [], []

    def add(width, operation, *picks):
        program.append((operation, picks))
        widths.append(width)
        return len(widths) - 1

    def learned(*shape):
        weights.append(weight(*shape))
        return len(weights) - 1

    def recent():
        return max(rng.randrange(len(widths)), rng.randrange(len(widths)))

    def product(a, width):
        if rng.random() < 0.5:
            w, b = learned(width, widths[a]), learned(width)
            return add(width, lambda ws, v: F.linear(v, ws[w], ws[b]), a)
        w = learned(widths[a] + 1, width + 2)
        return add(width, lambda ws, v: v @ ws[w][1:, 1:-1], a)

    def resized(a, width):
        if widths[a] <= width or rng.random() < 0.4:
            return a if widths[a] == width else product(a, width)
        start = rng.randint(0, widths[a] - width)
        return add(width, lambda ws, v: v[:, start : start + width], a)

    for _ in range(rng.randint(3, 12)):
        a, b, choice = recent(), recent(), rng.randrange(7)
        if choice == 0:
            product(a, rng.choice([1, 5, 16, 34]))
        elif choice == 1:
            f = rng.choice([torch.tanh, torch.sigmoid, F.silu, torch.sin])
            add(widths[a], lambda ws, v, f=f: f(v), a)
        elif choice in (2, 3):
            f = rng.choice([torch.add, torch.add, torch.mul, torch.sub, torch.maximum])
            add(widths[a], lambda ws, u, v, f=f: f(u, v), a, b if widths[b] == 1 else resized(b, widths[a]))
        elif choice == 4:
            add(widths[a] + widths[b], lambda ws, u, v: torch.cat([u, v], 1), a, b)
        elif choice == 5:
            f = rng.choice(
                [lambda v: v - v.mean(1, True), lambda v: v.softmax(1), lambda v: v * v.amax(1, True).tanh()]
            )
            add(widths[a], lambda ws, v, f=f: f(v), a)
        else:
            w = learned(widths[a])
            add(widths[a], lambda ws, v, w=w: v * ws[w].exp(), a)
    y, new = len(widths) - 1, [resized(recent(), width) for width in states]

    def step(x, state, *ws):
        values = [*x, *state]
        for operation, picks in program:
            values.append(operation(ws, *(values[at] for at in picks)))
        return {"y": values[y]}, tuple(
            values[at] if at < len(inputs + states) else values[at].tanh() for at in new
        )

    steps, batch = rng.choice([(1, 2), (4, 3), (5, 18)])
    settings = {"reverse": rng.random() < 0.5}
    settings |= {"lengths": [rng.randint(0, steps) for _ in range(batch)]} if rng.random() < 0.3 else {}
    xs, state = tuple(randn(steps, batch, n) for n in inputs), tuple(randn(batch, n) for n in states)
    return (step, xs, state, *weights), settings


@both_backends
@pytest.mark.parametrize("seed", sampled(range(40), [0, 1]))
def test_random_steps(seed, backend):
    arguments, settings = random_step(seed)
    check_unroll(*arguments, backend=backend, dtype=torch.float64, floor=1.0, **settings)
