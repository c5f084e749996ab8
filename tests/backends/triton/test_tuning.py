import pytest
import torch
from triton.runtime.errors import OutOfResources

from layerswap.backends.triton import first_use, module_for, tuning
from tests.backends.triton.test_first_use import Planted, call_of, choose, last_element, raising


@pytest.fixture(autouse=True)
def tuning_on(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYERSWAP_CACHE", str(tmp_path))
    monkeypatch.delenv("LAYERSWAP_TUNE", raising=False)
    monkeypatch.setattr(first_use, "ON_CPU", True)


@pytest.fixture
def timed(monkeypatch):
    """A clock by which each variant takes as long as its name says. The names that it has timed."""
    names = []
    monkeypatch.setattr(
        tuning, "_seconds", lambda kernel, call: names.append(kernel.name) or float(kernel.name)
    )
    return names


def chosen(device, *variants):
    variants = [Planted(variant) if isinstance(variant, str) else variant for variant in variants]
    return choose(call_of("l1_norm", device), variants).name


def test_the_fastest_right_variant_wins_and_is_remembered(timed, device):
    variants = ("3", Planted("0.5", last_element("dx")), "1", "2", "0.1")
    assert chosen(device, *variants) == "1"
    assert set(timed) == {"3", "1", "2"}
    timed.clear()
    assert chosen(device, *variants) == "1"
    assert not timed


def test_a_gain_within_the_noise_changes_nothing():
    assert tuning.fastest([1.0, 0.97]) == 0
    assert tuning.fastest([1.0, 0.9, 0.89]) == 1
    assert tuning.fastest([None, None]) == 0


def test_a_last_resort_is_not_even_compiled_while_another_is_right(timed, device):
    last = Planted("1")
    last.last_resort = True
    assert chosen(device, "2", last) == "2"
    assert not last.runs and not timed
    assert chosen(device, Planted("3", last_element("y")), last) == "1"


def test_no_clock_has_a_say_when_results_must_repeat(timed, device, monkeypatch):
    assert chosen(device, "2", "1") == "1"
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert chosen(device, "2", "1") == "2"
    monkeypatch.setenv("LAYERSWAP_TUNE", "0")
    assert chosen(device, "2", "1") == "2"


def test_a_watched_process_checks_the_rivals_but_leaves_the_timing_for_later(timed, device):
    call, variants = call_of("l1_norm", device), [Planted("3", last_element("y")), Planted("2"), Planted("1")]
    with first_use.watched("check"):
        assert choose(call, variants).name == "2"
    runs = variants[2].runs
    assert runs and not timed
    with first_use.watched("time") as choices:
        assert choose(call, variants).name == "1"
    refused = {"3": "disagrees with the formula in y"}
    assert choices == [{"variant": "1", "refused": refused, "seconds": {"2": 2, "1": 1}}]
    assert variants[2].runs == runs


def test_without_room_to_time_the_first_serves(device, monkeypatch):
    def full(kernel, call):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(tuning, "_seconds", full)
    assert chosen(device, "2", "1") == "2"


@pytest.mark.parametrize("error", [OutOfResources(2, 1, "shared memory"), RuntimeError("too many blocks")])
def test_a_variant_that_fails_at_the_real_size_loses(error, device):
    variants = {"large": Planted("large", raising(error)), "ok": Planted("ok")}
    assert tuning.fastest(list(tuning.measure(call_of("l1_norm", device), variants).values())) == 1


@pytest.mark.parametrize("name", ["l1_norm", "funnel", "peephole"])
def test_real_kernels_are_timed_without_changing_an_operand(name, device, monkeypatch):
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    call = call_of(name, device)
    before = {key: tensor.clone() for key, tensor in call.tensors.items()}
    kernel = module_for(call.program.formula.kind).variants(call)[0]
    with torch.no_grad():
        assert tuning.measure(call, {"only": kernel}).keys() == {"only"}
    torch.testing.assert_close(call.tensors, before, rtol=0, atol=0)
