import dataclasses
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from triton.runtime.errors import OutOfResources

import layerswap as ls
from layerswap.backends import eager
from layerswap.backends.compare import Probes
from layerswap.backends.triton import first_use, kernel_for, load
from layerswap.backends.triton.launch import Variant
from layerswap.builtin import FORMULAS
from layerswap.checks.recording import first_call
from layerswap.engine import triton as lstm
from layerswap.ir import gradient
from tests.backends.triton.variants import offered

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*can get no gradient")]


@pytest.fixture(autouse=True)
def checking(monkeypatch, tmp_path, without_tf32):
    monkeypatch.setenv("LAYERSWAP_CACHE", str(tmp_path))
    monkeypatch.setenv("LAYERSWAP_TUNE", "0")


def fresh(name):
    """A built-in formula that shares no kernels with other tests."""
    fn = FORMULAS[name].fn

    def formula(*args, **options):
        return fn(*args, **options)

    return dataclasses.replace(FORMULAS[name], fn=formula)


def layer_and_input(formula, dtype=torch.float32, size=4, **how):
    image, sequence = (3, size, 5, 5), (2, 2, 3)
    layer, shape = {
        "batch_norm": (nn.BatchNorm2d(size), image),
        "depthwise_conv": (nn.Conv2d(size, size, 3, padding=1, groups=size), (2, size, 5, 5)),
        "lstm": (nn.LSTM(3, size), sequence),
        "gru": (nn.GRU(3, size), sequence),
        "rnn": (nn.RNN(3, size), sequence),
        "group_norm": (nn.GroupNorm(2, size), image),
        "instance_norm": (nn.InstanceNorm2d(size, affine=True), image),
        "layer_norm": (nn.LayerNorm(5), image),
        "rms_norm": (nn.RMSNorm(5), image),
    }[formula.kind]
    return ls.swap_layers(layer.to("cuda", dtype), formula, **how), torch.randn(shape).to("cuda", dtype)


def call_of(name, **how):
    """A call for which no kernel has been chosen yet, as in a new process."""
    layer, x = layer_and_input(FORMULAS[name], **how)
    call = first_call(layer, x)
    call.x.requires_grad_()
    return call.program.kind.pure(call)._replace(program=dataclasses.replace(call.program, kernels={}))


class Planted(Variant):
    """A variant that runs the formula eagerly, then lets `spoil(name, tensor)` change each result."""

    source = ""

    def __init__(self, name, spoil=lambda name, tensor: tensor):
        self.name, self.source, self.spoil, self.runs = name, name, spoil, 0

    def seen(self, call):
        return call

    def forward(self, stages, save):
        def run(call):
            self.runs += 1
            found = eager.run(self.seen(call))
            return [self.spoil(name, found[name].clone()) for name in names]

        names, specs = stages.call.program.outputs, stages.call.program.kind.saved(stages.call)
        outputs = stages.unpack(stages.add(run, stages.live_call()), len(names))
        return dict(zip(names, outputs, strict=True)), {
            ref: stages.zeros(spec) for ref, spec in specs.items()
        }

    def backward(self, stages, needs):
        def run(call, grads):
            unread = {
                name: call.x.new_ones(call.x.shape[1])
                for name in call.program.kind.buffers(call.program.formula)
            }
            found = eager.gradients(self.seen(call.with_tensors(unread)), grads, needs, False)
            return [self.spoil(f"d{name}", grad.clone()) for name, grad in zip(needs, found, strict=True)]

        grads = {name: stages.inputs[gradient(name)] for name in stages.call.program.differentiable}
        return dict(
            zip(needs, stages.unpack(stages.add(run, stages.live_call(), grads), len(needs)), strict=True)
        )


def probes(call):
    return Probes(call, call.learning)


def choose(call, variants):
    return first_use.Choice("key", variants, first_use._effort()).variant(call)


def last_element(of):
    def spoil(name, tensor):
        if name == of:
            tensor[(-1,) * tensor.ndim] += 1
        return tensor

    return spoil


def raising(error):
    def spoil(name, tensor):
        raise error

    return spoil


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("l1_norm", "y"),
        ("l1_norm", "running_var"),
        ("funnel", "dx"),
        ("funnel", "dweight"),
        ("peephole", "dpeep"),
        ("choice_lstm", "c"),
    ],
)
@pytest.mark.sample(3)
def test_one_wrong_element_gives_way_to_the_next_variant(name, result):
    variants = [Planted("wrong", last_element(result)), Planted("right"), Planted("unneeded")]
    assert choose(call_of(name), variants).name == "right"
    assert not variants[2].runs


@pytest.mark.full
def test_a_fault_that_moves_with_the_data_is_no_excuse():
    moving = Planted("moving", lambda name, t: t.where(t < t.quantile(0.7), 0) if name == "dx" else t)
    assert "gradient of x" in probes(call_of("funnel")).fault(moving)
    rare = Planted("rare", lambda name, t: t.where(t < t.max(), 0) if name == "y" else t)
    assert probes(call_of("peephole")).fault(rare) == "disagrees with the formula in y"


@pytest.mark.full
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_built_in_formula_is_wrongly_refused(name, dtype):
    call = call_of(name, dtype=dtype)
    assert probes(call).fault(offered(call)[0]) == ""


def test_jumps_in_16_bits_do_not_refuse_a_right_kernel():
    class Rounding(Planted):
        """Its gates are off by as much as a 16-bit h makes them, so some cross the jump."""

        def seen(self, call):
            return call.with_tensors({"weight_hh": call.tensors["weight_hh"].float() * (1 + 2**-8)})

    kernel = Rounding("right")
    assert probes(call_of("choice_lstm", dtype=torch.bfloat16, size=256)).fault(kernel) == ""


def test_a_formula_that_needs_positive_input_is_still_checked(monkeypatch):
    root = ls.depthwise_conv(lambda x, layer: ((x - 0.4).abs() + x.amin().sqrt() * layer.weight).sum())
    monkeypatch.setitem(FORMULAS, "root", root)
    doubled = Planted("doubled", lambda name, tensor: tensor.where(tensor.isfinite().all(), 0) * 2)
    assert "y" in probes(call_of("root")).fault(doubled)


@pytest.mark.full
def test_verdicts_outlast_the_process_but_errors_do_not():
    def variants():
        return [
            Planted("wrong", last_element("y")),
            Planted("large", raising(OutOfResources(2, 1, "shared memory"))),
            Planted("unlucky", raising(RuntimeError("the assembler was killed"))),
            Planted("right"),
        ]

    call = call_of("l1_norm")
    assert choose(call, variants()).name == "right"
    choose(call_of("l1_norm"), again := variants())
    assert [bool(variant.runs) for variant in again] == [False, False, True, False]
    again[3].source += "changed"
    choose(call_of("l1_norm"), again)
    assert again[3].runs


@pytest.mark.parametrize(
    "text", ["", "[]", '{"faults": 1, "binaries": {}, "seconds": {}}', '{"faults": {"right": ""}']
)
def test_a_damaged_verdict_is_made_again(text, tmp_path):
    choose(call_of("l1_norm"), [Planted("right")])
    (path,) = tmp_path.rglob("*.json")
    path.write_text(text)
    assert choose(call_of("l1_norm"), [Planted("right")]).runs


def test_nothing_is_checked_during_a_capture(monkeypatch):
    call, variants = call_of("l1_norm"), [Planted("right")]
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(ls.BackendError, match="run the model once before the capture"):
            choose(call, variants)
    assert not variants[0].runs
    assert choose(call, variants) is variants[0]
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert choose(call, variants) is variants[0]


def test_a_triton_that_cannot_start_is_a_backend_error_and_is_tried_once(monkeypatch):
    limits = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr(first_use, "limits", limits)
    monkeypatch.setattr(
        first_use, "_problem_starting", functools.cache(first_use._problem_starting.__wrapped__)
    )
    call = call_of("peephole")
    for _ in range(2):
        with pytest.raises(ls.BackendError, match=r"cannot start: .*Failed to find C compiler"):
            kernel_for(call)
    assert limits.call_count == 1


@pytest.mark.parametrize("name", ["l1_norm", "funnel", "peephole"])
def test_parameters_of_another_dtype_get_their_own_check(name):
    call = call_of(name)
    bias = "bias" if "bias" in call.tensors else "bias_ih"
    with mock.patch.object(first_use.Choice, "variant"):
        assert (
            kernel_for(call)
            is kernel_for(call)
            is not kernel_for(call.with_tensors({bias: call.tensors[bias].half()}))
        )


def test_running_out_of_memory_is_not_a_verdict():
    call = call_of("l1_norm")
    with pytest.raises(torch.OutOfMemoryError):
        choose(call, [Planted("only", raising(torch.OutOfMemoryError()))])
    assert choose(call, [Planted("only")]).name == "only"


@pytest.mark.parametrize("name", ["l1_norm", "funnel", "zoneout"])
def test_real_kernels_pass_and_leave_no_trace(name, monkeypatch, tmp_path):
    def step():
        torch.manual_seed(1)
        layer, x = layer_and_input(fresh(name), backend="triton")
        y = checkpoint(lambda x: layer(x)[0], x, use_reentrant=False)
        y.sum().backward()
        grads = [weight.grad for weight in layer.parameters()]
        return y, torch.rand(3, device="cuda"), layer.state_dict(), grads, ls.report(layer)[0].calls

    checked = step()
    assert len(list(tmp_path.rglob("*.json"))) == 1
    monkeypatch.setattr(first_use.Choice, "_decide", lambda self, call: self.variants[0])
    torch.testing.assert_close(checked, step(), rtol=0, atol=0)


def test_the_check_runs_under_inference_mode_and_autocast():
    call = call_of("peephole")
    with torch.inference_mode(), torch.autocast("cuda"):
        assert choose(call, [Planted("right")]).name == "right"


@pytest.mark.parametrize("strict", [False, True])
def test_a_fault_in_the_template_never_serves_data(strict, monkeypatch):
    template, right = load.template, 'cache_modifier=".cg").to(DTYPE)'
    monkeypatch.setattr(load, "template", lambda path: template(path).replace(right, f"{right} * 1.1"))
    monkeypatch.setattr(lstm, "tilings", lambda *args: [])
    layer, x = layer_and_input(fresh("stock_lstm"), strict=strict)
    message = "no Triton kernel for stock_lstm passed its check .* disagrees with the formula in .*gradient"
    with pytest.raises(ls.BackendError, match=message) if strict else pytest.warns(match=message):
        y, _ = layer(x)
    if not strict:
        assert ls.report(layer)[0].backend == "eager"
        torch.testing.assert_close(y, ls.restore(layer)(x)[0], rtol=0, atol=1e-3)
