"""Downloaded models, as their libraries lay them out."""

import json

import pytest
import torch
from huggingface_hub import save_torch_state_dict

import layerswap as ls
from layerswap.devices.checkpoint import read_checkpoint

STATE = {f"layers.{at}.weight": torch.ones(8, at + 1) for at in range(12)}
SHAPES = {name: tuple(tensor.shape) for name, tensor in STATE.items()}


def save(folder, size=1000, safe=True, state=STATE, **settings):
    folder.mkdir(exist_ok=True)
    save_torch_state_dict(state, folder, max_shard_size=size, safe_serialization=safe, **settings)


def shapes(path):
    rows = read_checkpoint(path).tensors
    assert len({row.name for row in rows}) == len(rows)
    return {row.name: row.shape for row in rows}


@pytest.mark.parametrize("size", [1000, 10**6], ids=["sharded", "whole"])
@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_a_models_weights_are_read_once_and_nothing_else(tmp_path, size, safe):
    save(tmp_path, 500, safe=False)  # many downloads hold both formats
    save(tmp_path, size, safe)
    torch.save(print, tmp_path / "training_args.bin")
    torch.save({"state": torch.ones(1)}, tmp_path / "optimizer.pt")
    (tmp_path / "config.json").write_text("{}")
    report = read_checkpoint(tmp_path)
    assert shapes(tmp_path) == SHAPES
    assert report.totals == {None if safe else "cpu": sum(t.nbytes for t in STATE.values())}
    assert report.notes[-1].startswith("Read from model" if safe else "Read from pytorch_model")


def test_an_index_can_be_named_or_be_missing(tmp_path):
    save(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    assert shapes(index) == SHAPES
    index.unlink()
    assert shapes(tmp_path) == SHAPES


def test_a_pipeline_has_a_model_in_each_subfolder(tmp_path):
    save(tmp_path / "unet", filename_pattern="diffusion_pytorch_model.fp16{suffix}.safetensors")
    index = tmp_path / "unet" / "diffusion_pytorch_model.fp16.safetensors.index.json"
    index.rename(index.with_name("diffusion_pytorch_model.safetensors.index.fp16.json"))
    save(tmp_path / "vae", state={"scale": torch.ones(2)})
    (tmp_path / "scheduler").mkdir()
    assert shapes(tmp_path) == {f"unet.{name}": shape for name, shape in SHAPES.items()} | {"vae.scale": (2,)}


def test_what_is_wrong_with_a_folder_is_named(tmp_path):
    def refused(message):
        with pytest.raises(ls.PlacementError, match=message):
            read_checkpoint(tmp_path)

    refused("holds no checkpoint")
    for name in ("first.pt", "last.pt"):
        torch.save(STATE, tmp_path / name)
    refused("several checkpoints, first.pt.*last.pt; name one")
    save(tmp_path)
    (shard := next(tmp_path.glob("model-00002-*"))).write_text("version https://git-lfs.github.com/spec/v1")
    refused("model-00002-.* is a Git LFS pointer")
    shard.unlink()
    refused("model-00002-.* does not exist")
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": 1}))
    refused("is not an index of shards")
    index.unlink()
    refused(r"has only \d of the \d shards of model.safetensors")
