"""Steps with a matrix state equal their own loop, in values and in all gradients."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import layerswap as ls
from benchmarks.matrix_steps import MATRIX_STEPS, DeltaLayer, gated_delta, mamba, mlstm, whole_layer
from layerswap.checks.recording import recorded
from layerswap.engine.tiled.recurrence import TiledRecurrence
from layerswap.unrolling import stretches
from tests.backends.agreement import DEVICES, assert_agrees
from tests.backends.triton.variants import sampled
from tests.onnx.running import assert_same
from tests.runtime.test_exported import Unrolled, without_source
from tests.unrolling.looping import both_backends, check_unroll, copied, loop, with_gradients
from tests.unrolling.steps import Spike, weight

full = pytest.mark.full
fused = partial(ls.unroll, strict=True)


def grid_of(*arguments):
    """The sizes of the axes along which it is tiled."""
    with recorded() as calls:
        fused(*arguments)
    recurrence = calls[0][1].program.recurrence
    assert isinstance(recurrence, TiledRecurrence)
    return sorted(recurrence.step.graph.sizes[axis] for axis in recurrence.step.grid)


@pytest.mark.parametrize("name", MATRIX_STEPS)
@pytest.mark.sample(2)
def test_on_the_cpu(name):
    check_unroll(*(arguments := MATRIX_STEPS[name]()))
    assert grid_of(*copied(arguments, torch.float32, device="cpu")) == {
        "mamba": [37],
        "mamba2": [2, 2, 19],
    }.get(name, [3, 19])


@pytest.mark.gpu
@pytest.mark.parametrize("name", sampled(MATRIX_STEPS, ["mamba"]))
def test_on_cuda(name):
    check_unroll(*MATRIX_STEPS[name](), backend="triton", reverse=True)


@full
@both_backends
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mamba", {"b": 1, "d": 1536, "n": 16}),
        ("gated_delta", {"t": 3, "b": 1, "heads": 32, "k": 128, "v": 128}),
        ("mamba2", {"b": 3, "heads": 6, "k": 67, "v": 131, "groups": 3}),
        ("rwkv7", {"b": 1, "heads": 1, "k": 64, "v": 64}),
        ("mlstm", {"t": 33, "b": 5, "heads": 1, "k": 1, "v": 70}),
    ],
    ids=str,
)
def test_real_and_odd_widths(name, sizes, backend):
    check_unroll(*MATRIX_STEPS[name](**sizes), backend=backend)


@both_backends
@pytest.mark.parametrize("make", sampled([mlstm, whole_layer], [mlstm]))
def test_padding_reaches_no_result_and_no_gradient(make, backend):
    (step, xs, state), lengths = make(t=20, b=3), [17, 0, 20]
    for x in tree_leaves(xs):
        x[torch.arange(20)[:, None] >= torch.tensor(lengths)] = torch.nan
    for reverse in (False, True):
        check_unroll(step, xs, state, lengths=lengths, reverse=reverse, backend=backend)


@both_backends
@pytest.mark.parametrize(
    "dtype", sampled([torch.float64, torch.float16, torch.bfloat16], [torch.bfloat16]), ids=str
)
def test_dtypes(dtype, backend):
    check_unroll(*gated_delta(), dtype=dtype, backend=backend)


@both_backends
def test_a_state_of_16_bits_is_summed_in_float32(backend):
    ones = partial(torch.ones, dtype=torch.bfloat16, device=DEVICES[backend])
    last = fused(lambda x, s: s + x[:, None], ones(1000, 1, 3), 0 * ones(1, 2, 3))[1]
    assert last.dtype == torch.bfloat16 and last.unique().tolist() == [1000]


@both_backends
@pytest.mark.parametrize("make", sampled([MATRIX_STEPS["rwkv7"], whole_layer], [whole_layer]))
def test_autocast_gives_the_dtypes_of_the_loop(make, backend):
    arguments = copied(make(t=5), torch.float32, device=DEVICES[backend])
    with torch.autocast(DEVICES[backend], torch.bfloat16):
        ours, theirs = (with_gradients(run, arguments) for run in (fused, loop))
    assert [one.dtype for one in ours] == [one.dtype for one in theirs]
    for one, exact in zip(ours, with_gradients(loop, arguments), strict=True):
        assert_agrees(one, exact, torch.bfloat16)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads(threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    check_unroll(*mamba(t=70, b=2, d=300))


def test_it_saves_one_state_in_sixteen():
    arguments, sizes = copied(mamba(t=64), torch.float32, device="cpu"), []
    given = {tensor.data_ptr() for tensor in tree_leaves(arguments[1:])}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append((t.data_ptr(), t.numel())) or t, lambda t: t
    ):
        fused(*arguments)
    assert sum(size for address, size in sizes if address not in given) == 4 * arguments[2].numel()


def test_only_the_last_state_or_only_the_outputs_are_used():
    step, xs, state, *constants = copied(mamba(), torch.float32, device="cpu")
    for at in (0, 1):
        found = (run(step, xs, state, *constants)[at].sum() for run in (fused, loop))
        leaves = (*xs, state, *constants)
        assert_close(
            *(torch.autograd.grad(loss, leaves, allow_unused=True) for loss in found), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("make", sampled([mamba, whole_layer], [whole_layer]))
@pytest.mark.parametrize("way", ["compile", "checkpoint"])
def test_compiled_and_checkpointed(make, way):
    torch.compiler.reset()
    compiled = torch.compile(ls.unroll, fullgraph=True, backend="aot_eager", dynamic=True)
    through = compiled if way == "compile" else partial(checkpoint, ls.unroll, use_reentrant=False)
    check_unroll(*make(), through=through)


class Net(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.step, _, state, *constants = make(b=1)
        self.state, self.constants = state, nn.ParameterList(constants)

    def forward(self, xs, lengths):
        start = [one.expand(lengths.shape[0], *one.shape[1:]) for one in tree_leaves(self.state)]
        return fused(
            self.step,
            xs,
            tuple(start) if start[1:] else start[0],
            *self.constants,
            lengths=lengths,
            reverse=True,
        )


@pytest.mark.parametrize("name", sampled(MATRIX_STEPS, ["whole_layer"]))
def test_verify_and_onnx_with_a_dynamic_length_and_batch(name, tmp_path):
    make, dims = MATRIX_STEPS[name], {0: "steps", 1: "batch"}
    model, xs, lengths = Net(make), make(t=4, b=3)[1], torch.tensor([4, 1, 3])
    assert [(row.status, row.backend) for row in ls.verify(model, (xs, lengths))] == [("ok", "cpp")]
    shapes = (tuple(dims for _ in xs) if isinstance(xs, tuple) else dims, {0: "batch"})
    result = ls.export_onnx(model, (xs, lengths), path := tmp_path / "m.onnx", dynamic_shapes=shapes)
    assert sum(result.ops.values()) == 1
    assert_same(path, model, make(t=9, b=2)[1], torch.tensor([7, 9]))


def test_flops_are_those_of_the_loop():
    arguments, counts = copied(MATRIX_STEPS["gated_linear_attention"](), torch.float32, device="cpu"), []
    for run in (fused, loop):
        with FlopCounterMode(display=False) as counter:
            with_gradients(run, arguments)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.5, 0.5)


def outer(k, v):
    return k[..., None] * v[..., None, :]


def read(q, s):
    return (q[..., None] * s).sum(-2)


# Of keys with 5 entries and values with 40: the step, and along which axes it can be tiled.
UNUSUAL = {
    "a surrogate gradient": (lambda k, v, s: (read(k, Spike.apply(s)), 0.9 * s + outer(k, v)), [40]),
    "a clipped share of a gradient": (lambda k, v, s: (read(k, s), 0.9 * s + outer(Clipped.apply(k), v)), []),
    "a norm of the whole state": (lambda k, v, s: (read(k, s), F.normalize(s + outer(k, v), dim=(1, 2))), []),
    "a norm of the output": (lambda k, v, s: (F.normalize(read(k, s), dim=1), 0.9 * s + outer(k, v)), [40]),
    "max-plus": (lambda k, v, s: ((s + k[..., None]).amax(1), torch.maximum(s - 0.1, outer(k, v))), [40]),
}


@both_backends
@pytest.mark.parametrize("name", sampled(UNUSUAL, ["a clipped share of a gradient", "max-plus"]))
def test_unusual_steps(name, backend):
    maths, grid = UNUSUAL[name]
    arguments = (lambda x, s: maths(*x, s), (randn(18, 2, 5), randn(18, 2, 40)), randn(2, 5, 40))
    check_unroll(*arguments, backend=backend, dtype=torch.float64)
    assert grid_of(*copied(arguments, torch.float64, device="cpu")) == grid


def test_a_state_that_is_kept_flat():
    def step(x, flat):
        s = 0.9 * flat.view(-1, 300, 4) + outer(*x)
        return read(x[0], s), s.flatten(1)

    check_unroll(step, (randn(3, 2, 300), randn(3, 2, 4)), randn(2, 1200))


def test_shared_weights_on_the_states_path_are_fused_in_rows_or_refused_for_that():
    def step(x, s, u):
        return read(x[0], s), torch.tanh(s @ u + outer(*x))

    check_unroll(step, (randn(3, 2, 4), randn(3, 2, 6)), randn(2, 4, 6), weight(6, 6))
    arguments = (step, (randn(3, 2, 300), randn(3, 2, 6)), randn(2, 300, 6), weight(6, 6))
    with pytest.warns(ls.LayerSwapWarning, match="product with shared weights"):
        assert_close(ls.unroll(*arguments), loop(*arguments))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_sequence_in_rows_is_saved_a_stretch_at_a_time(reverse, monkeypatch):
    def step(x, s, u):
        return read(x[0], s), torch.tanh(s @ u + outer(*x))

    monkeypatch.setattr(stretches, "_MOST_BYTES", 0)
    arguments, sizes = (step, (randn(40, 2, 12), randn(40, 2, 16)), randn(2, 12, 16), weight(16, 16) / 2), []
    check_unroll(*arguments, lengths=[40, 19], reverse=reverse, dtype=torch.float64)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        fused(*copied(arguments, torch.float32, device="cpu", dtype=torch.float64), lengths=[40, 19])
    assert sum(sizes) < 40 * arguments[2].numel() / 2


def test_a_stack_of_weights_by_matmul():
    check_unroll(
        lambda x, h, w: (x + (h[:, :, None] @ w[None])[:, :, 0]).tanh(),
        randn(3, 2, 4, 70),
        randn(2, 4, 70),
        weight(4, 70, 70) / 8,
    )


def test_work_around_the_matrix_may_be_anything():
    def step(x, s, table, context):
        tokens, v = x
        k = F.embedding(tokens, table).cumsum(-1)
        s = 0.9 * s + outer(k, v + context.cumsum(1))
        return read(k, s).sort(-1)[0], s

    check_unroll(step, (torch.randint(7, (5, 3)), randn(5, 3, 6)), randn(3, 4, 6), randn(7, 4), randn(3, 6))


@pytest.mark.parametrize(
    "mixed",
    [
        lambda v: v - v.mean(0),
        lambda v: v.flip(0),
        lambda v: v.cumsum(0),
        lambda v: v.softmax(0),
        lambda v: v / v.shape[0],
        lambda v: v + torch.arange(v.shape[0])[:, None],
        lambda v: v[v[:, 0].argsort()],
        lambda v: v @ v.T @ v,
    ],
)
@pytest.mark.sample(3)
def test_work_around_the_matrix_that_mixes_samples_takes_the_loop(mixed):
    def step(x, s, u):
        return read(x[0], s), 0.9 * s + outer(x[0], mixed(x[1] @ u))

    arguments = (step, (randn(4, 3, 5), randn(4, 3, 6)), randn(3, 5, 6), weight(6, 6))
    with pytest.warns(ls.LayerSwapWarning, match="mixes the samples|batch size as a number"):
        assert_close(ls.unroll(*arguments), loop(*arguments))


def random_step(seed):
    """Random operations on tensors with random subsets of up to four axes, each stored in a random order."""
    rng = random.Random(seed)
    sizes = {"h": rng.choice([1, 2, 3]), "k": rng.choice([2, 5, 16]), "v": rng.choice([3, 17, 70]), "q": 2}

    def some(most=2):
        return "".join(rng.sample("hkvq" if rng.random() < 0.2 else "hkv", rng.randint(0, most)))

    inputs = ["hk", "hv", *(some() for _ in range(rng.randint(0, 2)))]
    states = ["".join(rng.sample("hkv", 3)), *(some(3) for _ in range(rng.randint(0, 2)))]
    constants = [
        (some(3), rng.random() < 0.4) for _ in range(rng.randint(0, 2))
    ]  # and whether each sample has one
    layouts, program = [*inputs, *states, *(own for own, _ in constants)], []

    def aligned(value, own, wanted):
        value = value.permute(0, *(1 + own.index(axis) for axis in wanted if axis in own))
        return value[(slice(None), *(slice(None) if axis in own else None for axis in wanted))]

    def add(layout, operation, *picks):
        program.append((operation, picks))
        layouts.append(layout)
        return len(layouts) - 1

    def combined(f, a, b):
        first, second = layouts[a], layouts[b]
        both = "".join(rng.sample(sorted({*first, *second}), len({*first, *second})))
        return add(both, lambda u, v: f(aligned(u, first, both), aligned(v, second, both)), a, b)

    def reduced(f, a, axis):
        return add(layouts[a].replace(axis, ""), partial(f, dim=1 + layouts[a].index(axis)), a)

    def recent():
        return max(rng.randrange(len(layouts)), rng.randrange(len(layouts)))

    combined(torch.add, combined(torch.mul, 0, 1), len(inputs))
    for _ in range(rng.randint(3, 9)):
        a, b, choice = recent(), rng.randrange(len(layouts)), rng.randrange(6)
        if choice == 0:
            add(layouts[a], rng.choice([torch.tanh, torch.sigmoid, F.silu, torch.sin]), a)
        elif choice == 1 and layouts[a]:
            reduced(rng.choice([torch.mean, torch.mean, torch.amax]), a, rng.choice(layouts[a]))
        elif choice == 2 and (shared := sorted({*layouts[a]} & {*layouts[b]} - {"h"})):
            left = "".join(sorted({*layouts[a], *layouts[b]} - {shared[0]}))
            add(
                left,
                lambda u, v, text=f"b{layouts[a]},b{layouts[b]}->b{left}": torch.einsum(text, u, v) / 4,
                a,
                b,
            )
        else:
            combined(rng.choice([torch.add, torch.mul, torch.mul, torch.sub, torch.maximum]), a, b)

    def new_state(at):
        found, old = recent(), len(inputs) + at
        for axis in sorted({*layouts[found]} - {*states[at]}):
            found = reduced(torch.mean, found, axis)
        own = layouts[found]
        return add(states[at], lambda u, s: torch.tanh(aligned(u, own, states[at]) + 0.5 * s), found, old)

    y = len(layouts) - 1
    new = [*map(new_state, range(len(states)))]

    def step(x, state, *given):
        shared = [
            c if own else c.expand(x[0].shape[0], *c.shape)
            for c, (_, own) in zip(given, constants, strict=True)
        ]
        values = [*x, *state, *shared]
        for operation, picks in program:
            values.append(operation(*(values[at] for at in picks)))
        return {"y": values[y]}, tuple(values[at] for at in new)

    steps, batch = rng.choice([(1, 4), (5, 4), (18, 1), (33, 4)])
    settings = {"reverse": rng.random() < 0.5}
    if rng.random() < 0.3 and not any(own for _, own in constants):
        settings["lengths"] = [rng.randint(0, steps) for _ in range(batch)]

    def made(layout, *lead):
        return randn((*lead, *map(sizes.get, layout)))

    xs, state = tuple(made(one, steps, batch) for one in inputs), tuple(made(one, batch) for one in states)
    return (step, xs, state, *(made(one, *[batch] * own) for one, own in constants)), settings


@both_backends
@pytest.mark.parametrize("seed", sampled(range(60), [0, 1]))
def test_random_steps(seed, backend):
    arguments, settings = random_step(seed)
    check_unroll(*arguments, backend=backend, dtype=torch.float64, floor=1.0, **settings)


def linear_attention(x, s):
    q, k, v = x
    s = 0.9 * s + k[..., None] * v[..., None, :]
    return torch.einsum("bhk,bhkv->bhv", q, s), s


def attention_inputs(steps=5):
    return (randn(steps, 2, 3, 4), randn(steps, 2, 3, 4), randn(steps, 2, 3, 6)), randn(2, 3, 4, 6)


def by_gradient_mode(x, s):
    y, s = linear_attention(x, s)
    y = F.layer_norm(y, (6,))
    return (y if torch.is_grad_enabled() else y.sign()), s


def with_activation_in_place(x, s):
    y, s = linear_attention(x, s)
    return F.layer_norm(y, (6,)) + F.leaky_relu(x[2], 0.1, True), s


@pytest.mark.parametrize("step", [by_gradient_mode, pytest.param(with_activation_in_place, marks=full)])
def test_the_work_around_the_matrix_without_gradients(step):
    xs, s = attention_inputs()
    with torch.no_grad():
        assert_close(ls.unroll(step, xs, s), loop(step, tuple(x.clone() for x in xs), s), atol=1e-4, rtol=0)


def test_stacked_weights_in_a_step_that_cannot_be_tiled():
    def step(x, s, w):
        y, s = linear_attention(x, w @ s)
        return y + s.cumsum(-2)[:, :, 1], s

    with pytest.raises(ls.FormulaError, match="no operation 'cumsum'"):
        fused(step, *attention_inputs(), randn(3, 4, 4))


def test_export_with_a_dynamic_length():
    shapes = (((({0: torch.export.Dim("steps")},) * 3), None),)
    program = torch.export.export(Unrolled(linear_attention), attention_inputs(40), dynamic_shapes=shapes)
    arguments = attention_inputs(7)
    assert_close(without_source(program)(*arguments), loop(linear_attention, *arguments))


@full
@pytest.mark.parametrize("make", [mlstm, mamba, whole_layer])
def test_an_exported_program_carries_the_step(make):
    step, *arguments = copied(make(), torch.float32, device="cpu")
    loaded = without_source(torch.export.export(Unrolled(step, strict=True), tuple(arguments)))
    actual, expected = (with_gradients(run, arguments) for run in (loaded, partial(loop, step)))
    for one, other in zip(actual, expected, strict=True):
        assert_agrees(one, other.double(), torch.float32, "result")


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=full)])
def test_a_compiled_layer_is_cut_around_its_matrix(dynamic):
    layer, xs, s = DeltaLayer(16, 8, 64, 64), randn(5, 2, 16), randn(2, 8, 64, 64)
    compiled = torch.compile(lambda xs, s: fused(layer, xs, s), backend="aot_eager", dynamic=dynamic)
    assert_close(compiled(xs, s), loop(layer, xs, s), atol=1e-4, rtol=1e-4)


@full
def test_a_layer_that_names_its_batch_size_is_cut_too():
    def step(x, s, first, last):
        y, s = linear_attention(first(x).view(2, 8, 3 * 48).chunk(3, -1), s)
        return last(y.reshape(2, 8 * 48)), s

    check_unroll(step, randn(5, 2, 8), randn(2, 8, 48, 48), nn.Linear(8, 3 * 8 * 48), nn.Linear(8 * 48, 8))
