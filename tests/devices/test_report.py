"""The printed reports. After a deliberate change, rerun with UPDATE_GOLDEN=1 and read the diff."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap.devices.checkpoint import read_checkpoint
from tests.devices import models
from tests.devices.saving import save_from


def checkpoint(folder):
    state = models.deep(6).state_dict()
    tags = [(tensor, "cuda:1" if name.startswith("blocks.5") else "cuda:0") for name, tensor in state.items()]
    return str(read_checkpoint(save_from(tags, {"state_dict": state, "epoch": 3}, folder / "last.ckpt")))


def stale_optimizer(_):
    model = models.deep(2)
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return str(ls.placement(model, optimizer=optimizer, to="cuda"))


REPORTS = {
    "uniform": lambda _: str(ls.placement(models.deep())),
    "odd": lambda _: str(ls.placement(models.odd())),
    "strays": lambda _: str(ls.placement(models.Leaky(), to="cuda")),
    "all": lambda _: ls.placement(models.deep(1)).format(all=True),
    "forward": lambda _: str(
        ls.placement(models.Tagger(), to="cuda", example_inputs=torch.ones(3, 2).long())
    ),
    "optimizer": stale_optimizer,
    "checkpoint": checkpoint,
}


@pytest.mark.parametrize("name", REPORTS)
def test_golden(name, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    text, golden = REPORTS[name](tmp_path) + "\n", Path("golden", f"{name}.txt")
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(text)
    assert text == golden.read_text()
    assert name == "all" or max(map(len, text.splitlines())) <= 80


def test_a_model_that_is_odd_everywhere_still_fits_a_screen():
    model = models.deep(300)
    for block in model.blocks:
        block[0].half()
    assert len(str(ls.placement(model)).splitlines()) <= 24


def test_names_print_as_text():
    model = nn.ModuleDict({"[red]a\x1b[2J\nb": nn.Linear(1, 1)})
    model.extra = {"\x07": torch.ones(1)}
    for text in (str(ls.placement(model)), ls.placement(model).format(all=True)):
        assert r"[red]a\x1b[2J\nb" in text
        assert all(line.isprintable() for line in text.split("\n"))
