import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from layerswap.layers.classes import rebuild
from tests.layers.twins import randn, reference_net, swapped_net

SAVED = Path(__file__).parents[1] / "compat" / "v1"

FORMULA = """
import layerswap as ls
SHIFT = {shift}

@ls.batch_norm(params={{"gain": ls.Param(init=3.0)}})
def shifted(x, layer, *, scale=1.0):
    return x * layer.gain * scale + SHIFT
"""

SAVE = """
import torch
from torch import nn

rules = [
    {"match": {"name": "0"}, "use": shifted, "with": {"scale": 2.0}},
    {"match": {"name": "1"}, "use": "by_path.py:shifted"},
    {"match": {"name": "2"}, "use": "importable:shifted"},
]
model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in rules))
torch.save(ls.swap_layers(model, rules, backend="eager"), "model.pt")
Shifted = ls.layer_class(nn.BatchNorm1d, shifted, backend="eager")
torch.save((Shifted(2, scale=2.0), Shifted), "built.pt")
"""

LOAD = """
import torch
model, lstm = (torch.load(name, weights_only=False) for name in ("model.pt", "lstm.pt"))
y = torch.compile(lstm, backend="eager")(torch.ones(3, 2))[0]
built, cls = torch.load("built.pt", weights_only=False)
assert type(built) is cls and built.scale == 2
assert [layer(torch.ones(3, 2)).mean() for layer in (built, cls(2, scale=5))] == [3 * 2 + 1, 3 * 5 + 1]

exported = torch.export.load("program.pt2").module()(torch.eye(2))
torch.save((model(torch.ones(3, 2)), y, exported), "result.pt")
"""


def test_a_new_process_loads_formulas_from_main_a_path_a_module_and_an_export(tmp_path):
    (tmp_path / "by_path.py").write_text(FORMULA.format(shift=10))
    (tmp_path / "importable.py").write_text(FORMULA.format(shift=100))
    subprocess.run([sys.executable, "-c", FORMULA.format(shift=1) + SAVE], cwd=tmp_path, check=True)
    # The first two travel in the file; the third is imported again.
    (tmp_path / "by_path.py").unlink()
    (tmp_path / "importable.py").write_text(FORMULA.format(shift=1000))
    lstm = ls.swap_layers(nn.LSTM(2, 3), ls.builtin.coupled_lstm, backend="eager")
    torch.save(lstm, tmp_path / "lstm.pt")
    norm = ls.swap_layers(nn.BatchNorm1d(2), "l1_norm").eval()
    torch.export.save(torch.export.export(norm, (torch.eye(2),)), tmp_path / "program.pt2")
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)
    expected = torch.full((3, 2), ((1 * 3 * 2 + 1) * 3 + 10) * 3 + 1000.0)
    assert_close(
        torch.load(tmp_path / "result.pt"), (expected, lstm(torch.ones(3, 2))[0], norm(torch.eye(2)))
    )


def test_a_loaded_model_keeps_its_settings_and_can_be_restored():
    net, x = swapped_net(backend="eager").eval(), randn(3, 4, 6)
    net.norm.options["scale"] = 2.0
    torch.save(net, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(loaded.train()(x), reference_net(net.train(), x))
    assert [row.backend for row in ls.report(loaded)] == ["eager"] * 3
    ls.restore(loaded)
    assert [type(layer) for layer in loaded.children()] == [nn.Conv1d, nn.BatchNorm1d, nn.LSTM]


# These two files stand for what users have on disk. If a change breaks them, mend the change.
def test_a_model_pickled_by_the_first_release_still_runs():
    model, x = torch.load(SAVED / "model_v1.pt", weights_only=False), randn(3, 4, 6)
    net = swapped_net()
    net.norm.options["scale"] = 1.5
    net.load_state_dict(torch.load(SAVED / "checkpoint_v1.pt"))
    assert_close(model["net"](x), reference_net(net, x))
    assert [row.formula for row in ls.report(model["others"])] == ["l1_norm", "funnel", "funnel", "slstm"]
    assert list(model["state"].extra) == ["n", "m"]


def test_a_later_format_is_refused():
    with pytest.raises(ls.LayerSwapError, match="upgrade"):
        rebuild(2, nn.LSTM)
