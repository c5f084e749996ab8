import argparse
import os
import warnings
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from layerswap import PlacementError
from layerswap.devices.checkpoint import read_checkpoint
from tests.devices import models
from tests.devices.saving import save_from

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
DTYPES = [torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int32, torch.bool]


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def described(report):
    return {row.name: (getattr(torch, row.dtype), row.shape, row.bytes) for row in report.tensors}


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_rows_agree_with_what_was_saved(form, tmp_path):
    state = {f"t{i}": torch.ones(i, 3).to(dtype) for i, dtype in enumerate(DTYPES)} | {"s": torch.tensor(1)}
    if form != "legacy":
        state["f8"] = torch.ones(2).to(torch.float8_e5m2)
    if form == "safetensors":
        save_file(state, tmp_path / "f", metadata={"format": "pt"})
    else:
        torch.save(state, tmp_path / "f", _use_new_zipfile_serialization=form == "zip")
    report = read_checkpoint(tmp_path / "f")
    assert described(report) == {name: (t.dtype, t.shape, t.nbytes) for name, t in state.items()}
    assert report.totals == {None if form == "safetensors" else "cpu": sum(t.nbytes for t in state.values())}


@FORMATS
def test_a_training_checkpoint_shows_where_each_tensor_was_saved_from(zipped, tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam([model.weight])
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    content = {
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "hyper_parameters": argparse.Namespace(out=tmp_path, tied=model.weight, best=np.float32(1), seen={1}),
        "rng_state": torch.get_rng_state(),
    }
    content["loop"] = content
    on_gpu = [model.weight, *(optimizer.state[model.weight][key] for key in ("exp_avg", "exp_avg_sq"))]
    tags = [(model.bias, "cuda:1"), *((tensor, "cuda:0") for tensor in on_gpu)]
    report = read_checkpoint(
        save_from(tags, content, tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped)
    )
    rows = {row.name: row for row in report.tensors}
    assert [row.name for row in report.elsewhere("cuda:0")] == ["state_dict.bias"]
    assert rows["state_dict.bias"].device == "cuda:1"
    assert rows["optimizer_states.0.state.0.exp_avg"].role == "optimizer state"
    tied = rows["hyper_parameters.tied"]
    assert (tied.role, tied.trainable, tied.shares) == ("parameter", True, "state_dict.weight")


def test_meta_sparse_and_scripted_tensors(tmp_path):
    torch.save({"m": torch.empty(5, device="meta"), "s": torch.eye(3).to_sparse()}, tmp_path / "a.pt")
    rows = read_checkpoint(tmp_path / "a.pt").tensors
    assert [(row.device, row.shape, row.bytes) for row in rows] == [("meta", (5,), 20), ("cpu", (3, 3), 60)]
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(nn.Sequential(nn.Linear(2, 3))).save(tmp_path / "b.pt")
    assert list(described(read_checkpoint(tmp_path / "b.pt"))) == ["0.weight", "0.bias"]


@FORMATS
def test_pickled_code_runs_only_on_request(zipped, tmp_path):
    content = {"w": torch.ones(2), "x": MakesFolder(tmp_path / "ran")}
    torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(PlacementError, match=r"mkdir.*--unpickle"):
        read_checkpoint(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()
    assert list(described(read_checkpoint(tmp_path / "a.pt", unpickle=True))) == ["w"]
    assert (tmp_path / "ran").exists()


@FORMATS
def test_an_unpickled_model_keeps_its_devices_and_its_problems(zipped, tmp_path):
    model = models.Leaky()
    tags = [(model.stem.bias, "cuda:2")]
    path = save_from(tags, {"model": model}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    report = read_checkpoint(path, unpickle=True)
    assert [(row.name, row.device) for row in report.elsewhere("cpu")] == [("model.stem.bias", "cuda:2")]
    assert "model.heads[0]" in [problem.name for problem in report.problems]


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_a_file_cut_anywhere_is_refused(form, tmp_path):
    path, state = tmp_path / "f", {"w": torch.ones(64)}
    if form == "safetensors":
        save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=form == "zip")
    whole = path.read_bytes()
    for length in (*range(0, len(whole), 37), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(PlacementError, match=r"truncated|empty|not a checkpoint"):
            read_checkpoint(path)


def test_files_that_are_no_checkpoint(tmp_path):
    (tmp_path / "lfs").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "text").write_text("hello")
    torch.save({"epoch": 3}, tmp_path / "bare")
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("a/b.txt", "")
    messages = {
        "lfs": "LFS",
        "text": "not a checkpoint",
        "bare": "no tensors",
        "zip": "zip",
        "gone": "not exist",
    }
    for name, message in messages.items():
        with pytest.raises(PlacementError, match=f"{name} .*{message}"):
            read_checkpoint(tmp_path / name)
