import dataclasses
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from triton.runtime.errors import OutOfResources

import layerswap as ls
from layerswap import ops
from layerswap.backends import eager
from layerswap.backends.triton import first_use, kernel_for, load, module_for
from layerswap.backends.triton.trial import Trial
from layerswap.builtin import FORMULAS
from layerswap.ops.execute import eager_gradients


@pytest.fixture(autouse=True)
def checking(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERSWAP_CACHE", str(tmp_path))
    monkeypatch.setenv("LAYERSWAP_TUNE", "0")
    monkeypatch.setattr(first_use, "ON_CPU", True)


def fresh(name):
    """A built-in formula that shares no kernels with other tests."""
    fn = FORMULAS[name].fn

    def formula(*args, **options):
        return fn(*args, **options)

    return dataclasses.replace(FORMULAS[name], fn=formula)


def layer_and_input(formula, device, dtype=torch.float32, size=4, **how):
    layer, shape = {
        "batch_norm": (nn.BatchNorm2d(size), (3, size, 5, 5)),
        "depthwise_conv": (nn.Conv2d(size, size, 3, padding=1, groups=size), (2, size, 5, 5)),
        "lstm": (nn.LSTM(3, size), (2, 2, 3)),
    }[formula.kind]
    return ls.swap_layers(layer.to(device, dtype), formula, **how), torch.randn(shape).to(device, dtype)


def call_of(name, device, **how):
    """A call for which no kernel has been chosen yet, as in a new process."""
    layer, x = layer_and_input(FORMULAS[name], device, **how)
    calls = []
    with ops.intercepted(lambda binding, call: calls.append(call) or eager.run(call)):
        layer(x)
    return dataclasses.replace(calls[0], program=dataclasses.replace(calls[0].program, kernels={}))


class Planted:
    """A variant that runs the formula eagerly, then lets `spoil(name, tensor)` change each result."""

    def __init__(self, name, spoil=lambda name, tensor: tensor):
        self.name, self.source, self.spoil, self.runs = name, name, spoil, 0

    def forward(self, call, save):
        self.runs += 1
        return {name: self.spoil(name, value.clone()) for name, value in eager.run(call).items()}, []

    def backward(self, call, saved, grads, needs):
        found = eager_gradients(call, grads, needs, False)
        return {name: self.spoil(f"d{name}", grad.clone()) for name, grad in found.items()}


def choose(call, variants):
    return first_use.choose(call, "key", lambda: variants)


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


pytestmark = pytest.mark.filterwarnings("ignore:.*can get no gradient")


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
def test_one_wrong_element_gives_way_to_the_next_variant(name, result, device):
    variants = [Planted("wrong", last_element(result)), Planted("right"), Planted("unneeded")]
    assert choose(call_of(name, device), variants).name == "right"
    assert not variants[2].runs


def test_a_fault_that_moves_with_the_data_is_no_excuse(device):
    moving = Planted("moving", lambda name, t: t.where(t < t.quantile(0.7), 0) if name == "dx" else t)
    assert "the gradient of x" in Trial(call_of("funnel", device)).fault(moving)
    rare = Planted("rare", lambda name, t: t.where(t < t.max(), 0) if name == "y" else t)
    assert Trial(call_of("peephole", device)).fault(rare) == "disagrees with the formula in y"


@pytest.mark.full
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_built_in_formula_is_wrongly_refused(name, dtype, device):
    call = call_of(name, device, dtype=dtype)
    with torch.no_grad():
        assert Trial(call).fault(module_for(call.program.formula.kind).variants(call)[0]) == ""


def test_jumps_in_16_bits_do_not_refuse_a_right_kernel(device):
    class Rounding(Planted):
        """Its gates are off by as much as a 16-bit h makes them, so some cross the jump."""

        def forward(self, call, save):
            return super().forward(self.shaken(call), save)

        def backward(self, call, *rest):
            return super().backward(self.shaken(call), *rest)

        def shaken(self, call):
            return call.with_tensors({"weight_hh": call.tensors["weight_hh"].float() * (1 + 2**-8)})

    kernel = Rounding("right")
    assert Trial(call_of("choice_lstm", device, dtype=torch.bfloat16, size=256)).fault(kernel) == ""
    assert kernel.runs > 4  # it took more than one draw


def test_a_formula_that_needs_positive_input_is_still_checked(device, monkeypatch):
    root = ls.depthwise_conv(lambda x, layer: ((x - 0.4).abs() + x.amin().sqrt() * layer.weight).sum())
    monkeypatch.setitem(FORMULAS, "root", root)
    doubled = Planted("doubled", lambda name, tensor: tensor.where(tensor.isfinite().all(), 0) * 2)
    assert "y" in Trial(call_of("root", device)).fault(doubled)


def test_verdicts_outlast_the_process_but_errors_do_not(device):
    def variants():
        return [
            Planted("wrong", last_element("y")),
            Planted("large", raising(OutOfResources(2, 1, "shared memory"))),
            Planted("unlucky", raising(RuntimeError("the assembler was killed"))),
            Planted("right"),
        ]

    call = call_of("l1_norm", device)
    chosen = first_use.choose(call, "key", variants)
    assert chosen.name == "right"
    assert first_use.choose(call, "key", pytest.fail) is chosen
    choose(call_of("l1_norm", device), again := variants())
    assert [variant.runs for variant in again] == [0, 0, 1, 0]
    again[3].source += "changed"
    choose(call_of("l1_norm", device), again)
    assert again[3].runs


@pytest.mark.parametrize("text", ["", "[]", '{"faults": 1, "seconds": {}}', '{"faults": {"right": ""}'])
def test_a_damaged_verdict_is_made_again(text, device, tmp_path):
    choose(call_of("l1_norm", device), [Planted("right")])
    (path,) = tmp_path.rglob("*.json")
    path.write_text(text)
    assert choose(call_of("l1_norm", device), [Planted("right")]).runs


def test_nothing_is_checked_during_a_capture(device, monkeypatch):
    call, variants = call_of("l1_norm", device), [Planted("right")]
    with monkeypatch.context() as capture:
        capture.setattr(first_use, "_capturing", lambda device: True)
        with pytest.raises(ls.BackendError, match="run the model once before the capture"):
            choose(call, variants)
    assert not variants[0].runs
    assert choose(call, variants) is variants[0]
    monkeypatch.setattr(first_use, "_capturing", lambda device: True)
    assert choose(call_of("l1_norm", device), variants) is variants[0]


def test_a_triton_that_cannot_start_is_a_backend_error_and_is_tried_once(device, monkeypatch):
    limits = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr(first_use, "limits", limits)
    call = call_of("peephole", device)
    for _ in range(2):
        with pytest.raises(ls.BackendError, match=r"cannot start: .*Failed to find C compiler"):
            kernel_for(call)
    assert limits.call_count == 1


@pytest.mark.parametrize("name", ["l1_norm", "funnel", "peephole"])
def test_parameters_of_another_dtype_get_their_own_check(name, device):
    call = call_of(name, device)
    key = module_for(call.program.formula.kind).variant_key
    assert key(call.with_tensors({"bias": call.tensors["bias"].half()})) != key(call)


def test_running_out_of_memory_is_not_a_verdict(device):
    call = call_of("l1_norm", device)
    with pytest.raises(torch.OutOfMemoryError):
        choose(call, [Planted("only", raising(torch.OutOfMemoryError()))])
    assert choose(call, [Planted("only")]).name == "only"


@pytest.mark.parametrize("name", ["l1_norm", "funnel", "zoneout"])
def test_real_kernels_pass_and_leave_no_trace(name, device, monkeypatch, tmp_path):
    def step():
        torch.manual_seed(1)
        layer, x = layer_and_input(fresh(name), device, backend="triton")
        y = checkpoint(lambda x: layer(x)[0], x, use_reentrant=False)
        y.sum().backward()
        grads = [weight.grad for weight in layer.parameters()]
        return y, torch.rand(3, device=device), layer.state_dict(), grads, ls.report(layer)[0].calls

    checked = step()
    assert len(list(tmp_path.rglob("*.json"))) == 1
    monkeypatch.setattr(first_use, "_decide", lambda call, key, offer, effort: offer()[0])
    torch.testing.assert_close(checked, step(), rtol=0, atol=0)


def test_the_check_runs_under_inference_mode_and_autocast(device):
    call = call_of("peephole", device)
    with torch.inference_mode(), torch.autocast(device):
        assert choose(call, [Planted("right")]).name == "right"


@pytest.mark.parametrize("strict", [False, True])
def test_a_fault_in_the_template_never_serves_data(strict, device, monkeypatch):
    template, lstm = load.template, module_for("lstm")
    right, wrong = "dh[0] + carried[0])", "dh[0])"
    assert right in template("lstm")
    monkeypatch.setattr(load, "template", lambda name: template(name).replace(right, wrong))
    monkeypatch.setattr(lstm, "tilings", lambda *args, offer=lstm.tilings: offer(*args)[:1])
    monkeypatch.setattr("layerswap.backends.triton.trial._DRAWS", 2)
    monkeypatch.setattr("layerswap.backends.kernel_for", lambda backend, call: kernel_for(call))
    layer, x = layer_and_input(fresh("stock_lstm"), device, strict=strict)
    message = "no Triton kernel for stock_lstm passed its check .* disagrees with the formula in the gradient"
    with pytest.raises(ls.BackendError, match=message) if strict else pytest.warns(match=message):
        y, _ = layer(x)
    if not strict:
        assert ls.report(layer)[0].backend == "eager"
        torch.testing.assert_close(y, ls.restore(layer)(x)[0], rtol=0, atol=1e-3)
