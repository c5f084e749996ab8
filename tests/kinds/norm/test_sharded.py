"""Swapped norms on `DTensor`s, in two gloo processes, against plain tensors in one."""

import copy
import itertools
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import layerswap as ls
from tests.layers.twins import randn, shaken


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def sequence_parallel(compiled=False):
    """A block as tensor parallelism lays it out, against the stock block. tests/layers runs it too."""
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        SequenceParallel,
        parallelize_module,
    )

    stock = shaken(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Linear(6, 4), nn.RMSNorm(4)).double())
    x, found = randn(3, 6, 4), []
    for model in (copy.deepcopy(stock), ls.swap_layers(copy.deepcopy(stock), "stock_all", backend="cpp")):
        plan = {
            "0": SequenceParallel(),
            "1": ColwiseParallel(input_layouts=Shard(1)),
            "2": RowwiseParallel(output_layouts=Shard(1)),
            "3": SequenceParallel(use_local_output=True),
        }
        parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
        mine = x.chunk(2, 1)[dist.get_rank()].detach().requires_grad_()
        y = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(mine)
        grads = torch.autograd.grad(y.sin().sum(), [mine, *model.parameters()])
        if not compiled:
            with CommDebugMode() as collectives:
                model(mine)
        found.append((y, [*map(whole, grads)], compiled or collectives.get_total_counts()))
    assert_close(*found)
    assert_close(y, stock(x).chunk(2, 1)[dist.get_rank()])
    assert [row.backend for row in ls.report(model)] == ["cpp"] * 2


def each_placement(mesh, stock, rules, free, sides=(), shape=(3, 4, 5), backend="eager"):
    """Shards are uneven. `free` are the dimensions that must stay sharded."""
    from torch.distributed.tensor import (
        DTensor,
        Partial,
        Replicate,
        Shard,
        distribute_module,
        distribute_tensor,
    )

    plain = shaken(ls.swap_layers(stock.double(), rules, backend=backend))
    for placement, replicated in itertools.product(
        [*map(Shard, range(3)), Replicate(), Partial()], (True, False)
    ):
        reference, layer = copy.deepcopy(plain), copy.deepcopy(plain)
        layer = distribute_module(layer, mesh) if replicated else layer
        x, weights = randn(*shape), randn(*shape)
        given = {name: randn(*size) if name != "mask" else torch.rand(size) > 0.3 for name, size in sides}
        learning = [side for side in given.values() if side.requires_grad]
        expected = reference(x, **given)
        wanted = torch.autograd.grad(expected, [x, *learning, *reference.parameters()], weights)

        leaf = distribute_tensor(x.detach(), mesh, [Replicate() if placement.is_partial() else placement])
        leaf.requires_grad_()
        halves = placement.is_partial() and leaf.to_local(grad_placements=[placement]) / 2
        y = layer(DTensor.from_local(halves, mesh, [placement]) if placement.is_partial() else leaf, **given)
        grads = torch.autograd.grad(y.full_tensor(), [leaf, *learning, *layer.parameters()], weights)
        assert y.placements == (placement if getattr(placement, "dim", None) in free else Replicate(),)
        assert_close([y.full_tensor(), *map(whole, grads)], [expected, *wanted])
        assert_close([*map(whole, layer.buffers())], [*reference.buffers()])


def each_norm(mesh):
    rule = {"match": {"kind": "layer_norm"}, "use": "modulated_norm"}
    each_placement(mesh, nn.LayerNorm(5), [rule], (0, 1), [("gain", (3, 1, 5)), ("shift", (3, 4))])
    each_placement(mesh, nn.BatchNorm1d(4), "l1_norm", (1,))
    tracking = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
    for backend in ("eager", "cpp"):
        for stock, rules, free, *rest in [
            (nn.LayerNorm((4, 5)), "stock_layer_norm", (0,)),
            (nn.RMSNorm(5), "stock_rms_norm", (0, 1), (), (1, 4, 5)),  # a rank without rows
            (nn.GroupNorm(2, 4), "evonorm_s0", (0,)),
            (nn.InstanceNorm1d(4, affine=True), "stock_instance_norm", (0, 1)),
            (tracking, "stock_instance_norm", (1,)),
            (nn.BatchNorm1d(4), "masked_norm", (1,), [("mask", (3, 5))]),
            (nn.GroupNorm(2, 4), "stock_group_norm", (0,), (), (0, 4, 5)),
            (nn.BatchNorm1d(4).eval(), "batch_renorm", (1,)),
            (nn.BatchNorm1d(4), "batch_renorm", (1,)),
            (nn.BatchNorm1d(1), [{"use": "ghost_norm", "with": {"chunk_size": 2}}], (1,), (), (4, 1, 5)),
        ]:
            each_placement(mesh, copy.deepcopy(stock), rules, free, *rest, backend=backend)


@pytest.mark.full
def test_two_ranks_equal_one_process(tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.kinds.norm.test_sharded", str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[3], env=env) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    store, rank = sys.argv[1:]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, int(rank))
    sequence_parallel(compiled=True)
    each_norm(init_device_mesh("cpu", (2,)))
    dist.barrier()
    dist.destroy_process_group()
