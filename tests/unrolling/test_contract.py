from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import layerswap as ls
from layerswap.backends.cpp import build
from layerswap.runtime import forced
from layerswap.unrolling import cache
from tests.backends.agreement import DEVICES, assert_agrees
from tests.backends.triton.variants import sampled
from tests.onnx.running import assert_same, bodies
from tests.unrolling.looping import (
    both_backends,
    check_unroll,
    copied,
    loop,
    loop_each_sample,
    with_gradients,
)
from tests.unrolling.steps import STEPS, ResetBefore, weight

pytestmark = pytest.mark.usefixtures("without_tf32")


@both_backends
@pytest.mark.parametrize("reverse", [False, True])
def test_padding_reaches_no_result_and_no_gradient(reverse, backend):
    step, xs, state = STEPS["layer_norm_over_all_gates"](t=5, b=4)
    lengths = [2, 5, 0, 3]
    xs[torch.arange(5)[:, None] >= torch.tensor(lengths)] = torch.nan
    check_unroll(step, xs, state, lengths=lengths, reverse=reverse, backend=backend)


def test_in_the_loop_a_sample_without_steps_gives_no_nan():
    def step(x, h, w):
        return h + (x * w) / (x * w).square().sum(1, True).sqrt()

    arguments = (step, randn(3, 2, 4), randn(2, 4), randn(4, requires_grad=True))
    assert_close(
        *(
            with_gradients(partial(run, lengths=[0, 2]), arguments)
            for run in (partial(ls.unroll, backend="eager"), loop_each_sample)
        )
    )


def test_the_eager_back_end_and_batch_first():
    step, xs, state = STEPS["reset_before_the_product"]()
    xs[3, 1] = torch.nan
    results = [
        with_gradients(
            lambda *given, backend=backend: ls.unroll(
                *given, lengths=[4, 3, 4], batch_first=True, backend=backend
            ),
            (step, xs.transpose(0, 1).requires_grad_(), state),
        )
        for backend in ("eager", "cpp")
    ]
    assert_close(*results)
    assert_close(results[0][0][0], loop(step, xs[:, :1], state[:1])[0][:, 0])


@both_backends
@pytest.mark.parametrize(
    "dtype", sampled([torch.float64, torch.float16, torch.bfloat16], [torch.bfloat16]), ids=str
)
def test_dtypes(dtype, backend):
    check_unroll(*STEPS["reset_before_the_product"](t=6, i=6), dtype=dtype, backend=backend)


@both_backends
@pytest.mark.parametrize("given", sampled([torch.float32, torch.bfloat16], [torch.float32]), ids=str)
def test_autocast_gives_the_dtypes_of_the_loop(given, backend):
    device = DEVICES[backend]
    step, xs, state, *weights = copied(STEPS["five_gates"](t=6), torch.float32, device=device)
    arguments = (step, xs, (state[0], state[1].to(given)), *weights)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (
            with_gradients(run, arguments) for run in (lambda *a: ls.unroll(*a, strict=True), loop)
        )
    assert [one.dtype for one in ours] == [one.dtype for one in theirs]
    for one, exact in zip(ours, with_gradients(loop, arguments), strict=True):
        assert_agrees(one, exact, torch.bfloat16)


def test_second_derivatives_keep_a_surrogate_gradient():
    def penalty(run, step, xs, state, u, leak):
        (grad,) = torch.autograd.grad(run(step, xs, state, u, leak)[0].square().sum(), xs, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (xs, u, leak))

    arguments = copied(STEPS["spiking"](), torch.float32, device="cpu")
    assert_close(penalty(ls.unroll, *arguments), penalty(loop, *arguments))


def test_torch_func():
    step, xs, state, *weights = STEPS["five_gates"]()
    grads = [
        torch.func.grad(lambda xs, run=run: run(step, xs, state, *weights)[0].sum())(xs)
        for run in (ls.unroll, loop)
    ]
    assert_close(*grads)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.u, self.drop = nn.Parameter(weight(64, 64)), nn.Dropout(0.25)

    def forward(self, x, h):
        mask = self.drop(torch.ones_like(h))
        return mask, torch.tanh(x + (mask * h) @ self.u)


class TestDropout:
    @both_backends
    def test_each_step_has_its_own_mask_in_both_passes(self, backend):
        cell, xs, h = copied(
            (Dropping(), randn(20, 8, 64), randn(8, 64)), torch.float32, device=DEVICES[backend]
        )
        masks, final = ls.unroll(cell, xs, h, backend=backend)
        assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
        assert (masks == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
        assert (masks[1:] != masks[:-1]).float().mean().item() == pytest.approx(2 * 0.25 * 0.75, abs=0.03)
        expected = loop(lambda xm, h: torch.tanh(xm[0] + (xm[1] * h) @ cell.u), (xs, masks.detach()), h)[1]
        for order in (False, True):
            ours, theirs = (
                torch.autograd.grad(one.sum(), (xs, cell.u), retain_graph=True, create_graph=order)
                for one in (final, expected)
            )
            assert_close(ours, theirs, atol=1e-4, rtol=1e-4)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing_draws_the_same_again(self, reentrant):
        cell, xs, grads = Dropping(), randn(5, 8, 64, requires_grad=True), []
        for run in (lambda f: f(xs), lambda f: checkpoint(f, xs, use_reentrant=reentrant)):
            torch.manual_seed(1)
            run(lambda xs: ls.unroll(cell, xs, torch.ones(8, 64), strict=True)[1]).sum().backward()
            grads.append((xs.grad, cell.u.grad))
            xs.grad = cell.u.grad = None
        assert_close(*grads, atol=0, rtol=0)

    def test_eval_draws_nothing(self):
        cell, xs, h = Dropping(), randn(5, 8, 64, requires_grad=True), randn(8, 64)
        ls.unroll(cell, xs, h, strict=True)
        before = torch.get_rng_state()
        assert_close(ls.unroll(cell.eval(), xs, h, strict=True), loop(cell, xs, h))
        assert torch.equal(torch.get_rng_state(), before)


def test_no_length_batch_size_instance_or_lambda_traces_or_compiles_again(monkeypatch):
    def run(steps, batch):
        cell, xs, h = ResetBefore(5, 19), randn(steps, batch, 5), randn(batch, 19)
        assert_close(ls.unroll(lambda x, h: cell(x, h), xs, h, strict=True), loop(cell, xs, h))

    run(4, 3)
    monkeypatch.setattr(cache, "capture", None)
    monkeypatch.setattr(build, "load", None)
    for sizes in ((1, 1), (9, 19), (2, 0), (40, 5)):
        run(*sizes)


def test_it_saves_no_more_than_the_loop():
    def saved(run, steps):
        found, arguments = {}, copied(STEPS["five_gates"](t=steps, b=4), torch.float32, device="cpu")

        def note(tensor):
            found[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            run(*arguments)
        return sum(storage.nbytes() for storage in found.values())

    ours = [saved(ls.unroll, steps) for steps in (10, 20, 30)]
    assert ours[2] - ours[1] == ours[1] - ours[0] and ours[2] < saved(loop, 30)


def test_flops_are_those_of_the_loop():
    arguments, counts = copied(STEPS["five_gates"](), torch.float32, device="cpu"), []
    for run in (ls.unroll, loop):
        with FlopCounterMode(display=False) as counter:
            with_gradients(run, arguments)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.gain, self.leak = ResetBefore(5, 19), nn.Parameter(randn(19)), 0.5

    def forward(self, xs, lengths):
        context = xs[0].sum(1, keepdim=True)

        def step(x, h):
            h = self.cell(x, h) * self.gain.sigmoid() + self.leak * context
            return (F.normalize(h.view(h.shape[0], 1, 19), dim=2), x), h

        return ls.unroll(step, xs, xs.new_zeros(xs.shape[1], 19), lengths=lengths, reverse=True, strict=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiles_to_one_op_at_any_size(backend):
    torch.compiler.reset()  # Dynamo remembers which sizes have varied
    model, graphs = Model(), []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    for steps, batch in ((4, 3), (6, 2), (9, 7)):
        arguments = (model, randn(steps, batch, 5, requires_grad=True), torch.randint(1, steps, (batch,)))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found = with_gradients(lambda _, *given: compiled(*given), arguments)
        assert_close(found, with_gradients(lambda _, *given: model(*given), arguments))
    assert len(graphs) == 2
    assert [event.name for event in profile.events() if "layerswap" in event.name] == [
        "layerswap::unroll_forward",
        "layerswap::unroll_backward",
    ]


def test_a_compiled_step_may_work_in_place_and_read_a_number_that_changes():
    def step(x, h, bias, unused, leak):
        y, _ = x + leak * h, unused.sigmoid()
        y.add_(bias)
        return y.tanh()

    compiled = torch.compile(ls.unroll, fullgraph=True, backend="eager")
    for leak in (0.5, 0.25, 0.75):
        arguments = (step, randn(3, 2, 4), randn(2, 4), randn(4), randn(4), leak)
        with forced("eager"):
            assert_close(compiled(*arguments, strict=True), loop(*arguments))


@pytest.mark.full
def test_a_compiled_surrogate_gradient():
    check_unroll(*STEPS["spiking"](), through=torch.compile(ls.unroll, fullgraph=True, backend="aot_eager"))


def test_onnx_with_a_dynamic_length(tmp_path):
    model, path = Model(), tmp_path / "m.onnx"
    shapes = ({0: "steps", 1: "batch"}, {0: "batch"})
    result = ls.export_onnx(model, (randn(4, 3, 5), torch.tensor([4, 1, 3])), path, dynamic_shapes=shapes)
    assert result.ops == {"step": 1} and "Scan" in bodies(path)["step"]
    assert_same(path, model, randn(9, 2, 5), torch.tensor([7, 9]))


@pytest.mark.full
@pytest.mark.parametrize("name", STEPS)
def test_onnx_of_every_step(name, tmp_path):
    step, xs, state, *constants = STEPS[name]()

    class Unrolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.step, self.constants = step, nn.ParameterList(constants)

        def forward(self, xs):
            return ls.unroll(self.step, xs, state, *self.constants)

    assert ls.export_onnx(Unrolled(), (xs,), tmp_path / "m.onnx").max_error < 1e-5


def test_report_and_verify_see_the_step():
    model, inputs = nn.ModuleDict({"encoder": Model()}), (randn(4, 3, 5), torch.tensor([4, 1, 3]))
    model.forward = model["encoder"].forward
    (row,) = ls.verify(model, inputs)
    assert (row.name, row.kind, row.status, row.backend) == (
        "encoder",
        "unroll",
        "ok",
        "cpp",
    ) and row.gradients < 1e-5
    model(*inputs)
    assert [(row.name, row.formula, row.backend, row.calls) for row in ls.report(model)] == [
        ("encoder", "step", "cpp", 1)
    ]
