"""`Trainer(sync_batchnorm=True)` converts the norms when `fit` starts, and back when it ends."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from tests.layers.twins import assert_same_step, randn, shaken
from tests.swap.models import swap

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning.pytorch")


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("settings", [{}, {"affine": False, "track_running_stats": False}])
def test_the_way_back_keeps_the_formula(lightning, settings, alone):
    norm, plugin = nn.BatchNorm1d(3, **settings).double(), lightning.plugins.TorchSyncBatchNorm()
    model = shaken(swap(norm if alone else nn.Sequential(norm), "evonorm_b0"))
    twin, tensors = copy.deepcopy(model), model.state_dict(keep_vars=True)
    for _ in range(2):
        model = plugin.revert(plugin.apply(model))
    assert not any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(tensors) and all(after[key] is tensors[key] for key in after)
    assert_same_step(copy.deepcopy(model), twin, randn(5, 3, 2))
    assert [(row.formula, row.lost) for row in ls.report(model)] == [("evonorm_b0", False)]


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    # DDP refuses a SyncBatchNorm on the CPU, where only a swapped one works.
    monkeypatch.setattr(
        nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None
    )
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    with mock.patch.dict(os.environ):  # which Lightning writes to
        yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*workers")
def test_fit_ends_with_what_a_plain_loop_trains(lightning, one_rank, tmp_path):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = swap(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)).double(), "evonorm_b0")

        def training_step(self, x):
            self.was_synchronised = isinstance(self.net[1], nn.SyncBatchNorm)
            return self.net(x).sin().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    task, batches = Task(), list(3 * torch.randn(3, 8, 4, 5, dtype=torch.float64))
    plain = copy.deepcopy(task)
    optimizer = plain.configure_optimizers()
    for x in batches:
        optimizer.zero_grad()
        plain.training_step(x).backward()
        optimizer.step()
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=1,
        sync_batchnorm=True,
        max_epochs=1,
        use_distributed_sampler=False,
        **quiet,
    )
    trainer.fit(task, torch.utils.data.DataLoader(batches, batch_size=None))
    assert task.was_synchronised and not isinstance(task.net[1], nn.SyncBatchNorm)
    assert not torch.equal(task.net[1].v, torch.ones_like(task.net[1].v))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    for trained in (task, Task.load_from_checkpoint(tmp_path / "last.ckpt")):
        assert_close(trained.state_dict(), plain.state_dict())
        assert_close(trained.net.eval()(x), plain.net.eval()(x))
