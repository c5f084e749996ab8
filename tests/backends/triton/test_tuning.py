import copy

import pytest
import torch
from triton.runtime.errors import OutOfResources

import layerswap as ls
from layerswap.backends.triton import first_use
from layerswap.programs.stages import LaunchRefused
from tests.backends.triton.test_first_use import Planted, call_of, choose, last_element, raising
from tests.backends.triton.variants import offered

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def tuning_on(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERSWAP_CACHE", str(tmp_path))
    monkeypatch.delenv("LAYERSWAP_TUNE", raising=False)


@pytest.fixture
def timed(monkeypatch):
    """A clock by which each variant takes as long as its name says. The names that it has timed."""
    names = []

    def in_turns(steps, seconds, device, on_device):
        assert on_device
        names.extend(steps)
        return {name: float(name) for name in steps}

    monkeypatch.setattr(first_use.timing, "in_turns", in_turns)
    return names


def chosen(*variants):
    variants = [Planted(variant) if isinstance(variant, str) else variant for variant in variants]
    return choose(call_of("l1_norm"), variants).name


def test_the_fastest_right_variant_wins_and_is_remembered(timed):
    variants = ("3", Planted("0.5", last_element("dx")), "1", "2", "0.1")
    assert chosen(*variants) == "1"
    assert set(timed) == {"3", "1", "2"}
    timed.clear()
    assert chosen(*variants) == "1"
    assert not timed


def test_a_gain_within_the_noise_changes_nothing():
    assert first_use.fastest([1.0, 0.97]) == 0
    assert first_use.fastest([1.0, 0.9, 0.89]) == 1
    assert first_use.fastest([None, None]) == 0


def test_a_last_resort_is_not_even_compiled_while_another_is_right(timed):
    last = Planted("1")
    last.last_resort = True
    assert chosen("2", last) == "2"
    assert not last.runs and not timed
    assert chosen(Planted("3", last_element("y")), last) == "1"


def test_no_clock_has_a_say_when_results_must_repeat(timed, monkeypatch):
    assert chosen("2", "1") == "1"
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert chosen("2", "1") == "2"
    monkeypatch.setenv("LAYERSWAP_TUNE", "0")
    assert chosen("2", "1") == "2"


@pytest.mark.full
def test_a_watched_process_checks_the_rivals_but_leaves_the_timing_for_later(timed):
    call, variants = call_of("l1_norm"), [Planted("3", last_element("y")), Planted("2"), Planted("1")]
    with first_use.watched("check"):
        assert choose(call, variants).name == "2"
    assert variants[2].runs and not timed
    with first_use.watched("time") as choices:
        assert choose(call, variants).name == "1"
    refused = {"3": "disagrees with the formula in y"}
    assert choices == [{"variant": "1", "refused": refused, "seconds": {"2": 2, "1": 1}}]


def test_without_room_to_time_the_first_serves(monkeypatch):
    def full(*args, **how):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(first_use.timing, "in_turns", full)
    assert chosen("2", "1") == "2"


@pytest.mark.parametrize("error", [OutOfResources(2, 1, "shared memory"), LaunchRefused("too many blocks")])
def test_a_variant_that_fails_at_the_real_size_loses(error):
    large = Planted("large", raising(error))
    large.refused = isinstance(error, LaunchRefused)
    seconds = first_use._measure(call_of("l1_norm"), [large, Planted("ok")], ["x"])
    assert first_use.fastest(list(seconds.values())) == 1


@pytest.mark.parametrize("name", ["l1_norm", "funnel", "peephole"])
def test_real_kernels_are_timed_on_the_device_without_changing_an_operand(name, monkeypatch):
    monkeypatch.setattr("layerswap.kinds.recurrent.samples._TIMED_ROWS", 32)
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: 250.0)
    call = call_of(name)
    before = {key: tensor.clone() for key, tensor in call.tensors.items()}
    assert list(first_use._measure(call, offered(call)[:1], call.learning).values()) == [0.25]
    torch.testing.assert_close(call.tensors, before, rtol=0, atol=0, equal_nan=True)


def test_the_first_call_may_come_in_inference_mode():
    stock = torch.nn.BatchNorm2d(8).cuda().eval()
    norm = ls.swap_layers(copy.deepcopy(stock), "stock", strict=True)
    with torch.inference_mode():
        x = torch.randn(2, 8, 4, 4, device="cuda")
        torch.testing.assert_close(norm(x), stock(x))
