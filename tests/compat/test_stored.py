"""These files stand for what users have on disk. If a change breaks one, mend the change."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from tests.compat import models
from tests.compat.exported import EXPORTED
from tests.layers.twins import unmarked

V1, V2 = (Path(__file__).with_name(name) for name in ("v1", "v2"))
FILES = sorted(V1.parent.glob("v*/*models.pt"))
MODELS = {name: stored for file in FILES for name, stored in torch.load(file)["models"].items()}
INPUT = torch.load(FILES[0])["input"]  # the same in each


def load(data):
    return torch.load(io.BytesIO(data), weights_only=False)


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_trains_as_it_did_and_can_be_saved_and_restored(name):
    if name.startswith("by value") and sys.version_info[:2] != (3, 11):
        pytest.skip("holds Python 3.11's bytecode")
    data, expected = MODELS[name]
    model = load(data)
    torch.save(model, again := io.BytesIO())
    for each in (model, load(again.getvalue())):
        outputs, state = models.trained(each, INPUT)
        assert_close((outputs, unmarked(state)), expected)
        changed = [row for row in ls.report(each) if row.kind != "module" and "stock_" not in row.formula]
        assert len(state) - len(expected[1]) == len(changed)  # its checkpoints now say what its maths is
        assert {row.backend for row in ls.report(each) if row.kind != "module"} == {"cpp"}
    if name != "graph through a swap":  # whose nodes name the swap itself
        ls.restore(model)(INPUT)
        assert not ls.report(model)


def test_a_stored_fold_still_folds():
    model = load(MODELS["folds"][0])
    model(INPUT)
    assert [row.formula for row in ls.report(model)][1:] == [
        "stock_batch_norm+relu",
        "stock_batch_norm+add+relu",
    ]
    assert [row.reason for row in ls.report(model)][1:] == [None, None]


@pytest.mark.parametrize("folder", [V1, V2], ids=["v1", "v2"])
def test_a_state_loads_with_weights_only(folder):
    assert ls.State
    state = torch.load(folder / "state.pt")
    assert isinstance(state, ls.State) and list(state.extra) == ["n", "m"]


@pytest.mark.parametrize("folder", [V1, V2], ids=["v1", "v2"])
def test_options_load_on_their_own(folder):
    options = torch.load(folder / "options.pt", weights_only=False)
    assert dict(options) == {"scale": 1.2533}
    options["scale"] = 2
    assert options["scale"] == 2.0


@pytest.mark.skipif(torch.__version__ < "2.14", reason="it was exported by a later torch")
def test_an_exported_program_runs():
    layers = nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), models.Recurrent()
    ls.swap_layers(nn.Sequential(*layers).double(), ["funnel", "l1_norm", "peephole"])
    exported = torch.export.load(V1 / "exported.pt2").module()
    assert_close(exported(INPUT), torch.load(V1 / "exported_output.pt"))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="they were exported by a later torch")
@pytest.mark.parametrize("name", EXPORTED)
def test_an_exported_program_of_version_2_runs(name):
    EXPORTED[name]().eval()(INPUT)  # so that this process knows its formulas and steps
    exported = torch.export.load(V2 / f"{name}.pt2").module()
    assert_close(exported(INPUT), torch.load(V2 / "exported_outputs.pt")[name])


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_process_that_has_not_imported_layerswap_loads_every_model(file):
    script = (
        "import io, sys, torch\n"
        "for name, (data, _) in torch.load(sys.argv[1])['models'].items():\n"
        "    if 'by value' not in name or sys.version_info[:2] == (3, 11):\n"
        "        torch.load(io.BytesIO(data), weights_only=False)\n"
    )
    subprocess.run([sys.executable, "-c", script, file], cwd=V1.parents[2], check=True)
