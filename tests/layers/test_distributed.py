"""Two gloo processes on loopback, against one process on the joined batch. They are started once."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from tests import mock_gpu
from tests.kinds.norm.test_sharded import sequence_parallel
from tests.layers.twins import Net, randn, reference_net, shaken, swapped_net, unmarked
from tests.references.norms import REFERENCES

CHECKS, MORE_FORMULAS = {}, {}


def share(tensor, first):
    return tensor[:first] if dist.get_rank() == 0 else tensor[first:]


def summed(tensor):
    dist.all_reduce(total := tensor.clone())
    return total


def synchronised_norm(name, first, make=nn.SyncBatchNorm, rule=None, **settings):
    rule = {"match": {"kind": "batch_norm"}, "use": name, **(rule or {})}
    layer = shaken(ls.swap_layers(make(3, **settings).double(), [rule]))
    x, weights, fed = (
        randn(7, 3, 4),
        randn(7, 3, 4),
        {"mask": torch.rand(7, 4) > 0.3} if "mask" in name else {},
    )
    tensors = copy.deepcopy(layer).state_dict(keep_vars=True)
    settings = {"training": True, "eps": layer.eps, "momentum": layer.momentum, "inputs": fed}
    expected, buffers = REFERENCES[name](x, tensors, dict(layer.options), **settings)
    (expected * weights).sum().backward()

    mine = share(x, first).detach().requires_grad_()
    with ls.feed(layer, **{key: share(value, first) for key, value in fed.items()}):
        y = layer(mine)
    (y * share(weights, first)).sum().backward()
    grads = {key: summed(p.grad) for key, p in layer.named_parameters()}
    assert_close((y, mine.grad), (share(expected, first), share(x.grad, first)))
    assert_close(grads, {key: tensors[key].grad for key in grads})
    assert_close(unmarked(layer.named_buffers()), buffers)


for name in ("stock_batch_norm", "l1_norm", "batch_renorm", "range_norm", "evonorm_b0", "masked_norm"):
    checks = CHECKS if name in ("stock_batch_norm", "l1_norm") else MORE_FORMULAS
    for first in (1, 0):
        checks[f"{name}, {first} of 7 samples on rank 0"] = lambda n=name, f=first: synchronised_norm(n, f)
CHECKS["chunks"] = lambda: synchronised_norm("ghost_norm", 2, rule={"with": {"chunk_size": 3}}, momentum=None)
CHECKS["a rule's switch"] = lambda: synchronised_norm("l1_norm", 5, nn.BatchNorm1d, {"sync": True})


def check(fn):
    CHECKS[fn.__name__] = fn
    return fn


check(sequence_parallel)


def modulated(device, name="modulated_norm", first=3):
    """Returns the layer, and how many collectives its forward and its backward made."""
    layer = shaken(ls.swap_layers(nn.SyncBatchNorm(3).double(), name))
    joined = ls.swap_layers(nn.BatchNorm2d(3).double(), name, backend="eager")
    joined.load_state_dict(layer.state_dict())
    x, weights = randn(7, 3, 4, 5), randn(7, 3, 4, 5)
    sides = {"gain": randn(7, 3, 1, 1), "shift": randn(7, 1, 4, 5)} if name == "modulated_norm" else {}
    expected = joined(x, **sides)
    wanted = torch.autograd.grad(expected, [x, *sides.values(), *joined.parameters()], weights)
    own = [share(whole, first).detach().to(device).requires_grad_() for whole in (x, *sides.values())]
    layer.to(device)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        y = layer(own[0], **dict(zip(sides, own[1:], strict=True)))
        forward = all_reduce.call_count
        grads = torch.autograd.grad(y, [*own, *layer.parameters()], share(weights, first).to(device))
    found = [grad.cpu() if at < len(own) else summed(grad.cpu()) for at, grad in enumerate(grads)]
    wanted = [share(grad, first) if at < len(own) else grad for at, grad in enumerate(wanted)]
    assert_close(
        (y, found, layer.state_dict()),
        (share(expected, first), wanted, joined.state_dict()),
        check_device=False,
    )
    return layer, forward, all_reduce.call_count - forward


@check
def kernels_run_with_one_all_reduce_for_each_sweep(device="cpu"):
    for name, sweeps in (("modulated_norm", [1, 1]), ("l1_norm", [2, 1])):
        layer, *collectives = modulated(device, name)
        assert collectives == sweeps
        assert ls.report(layer)[0].backend == ("cpp" if device == "cpu" else "triton")
        modulated(device, name, first=0)


@check
def ranks_whose_data_lie_far_from_zero_and_from_each_other():
    for first, apart in ((2, 0.0), (5, 300.0), (0, 0.0)):
        x = 1e4 + torch.randn(7, 3, 500)
        x[:first] += apart
        layer = ls.swap_layers(nn.SyncBatchNorm(3, momentum=1.0), ls.builtin.stock_batch_norm)
        layer(share(x, first))
        assert_close(layer.running_var.double(), x.double().var((0, 2)), rtol=1e-5, atol=0)


@check
def a_conversion_after_the_swap_synchronises_the_formula():
    rule = {"use": "evonorm_b0", "sync": False}
    joined, x = shaken(ls.swap_layers(nn.Sequential(nn.BatchNorm1d(3)).double(), rule)), randn(7, 3, 4)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(joined))
    assert_close(model(share(x, 2)), share(joined(x), 2))
    assert_close(model.state_dict(), joined.state_dict())


@check
def one_value_per_channel_on_each_rank():
    layer, x = ls.swap_layers(nn.SyncBatchNorm(3).double(), ls.builtin.stock_batch_norm), randn(2, 3)
    assert_close(layer(share(x, 1)), share(nn.BatchNorm1d(3).double()(x), 1))


@check
def no_samples_on_any_rank():
    layer = ls.swap_layers(nn.SyncBatchNorm(3).double(), ls.builtin.stock_batch_norm)
    layer(randn(0, 3, 2)).sum().backward()
    assert layer.running_mean.tolist() == [0] * 3 and layer.weight.grad.tolist() == [0] * 3


@ls.batch_norm
def extremes(x, layer):
    return (x * x.amin(1, keepdim=True) - x.amin()) / x.abs().amax() * layer.weight + layer.bias


@cache
def synchronised_and_joined():
    """One swap for both, so that the formula is traced once."""
    return ls.swap_layers(
        nn.Sequential(nn.SyncBatchNorm(3), nn.BatchNorm1d(3)).double(), extremes, backend="eager"
    )


@check
def a_nan_on_one_rank_reaches_the_extremes_of_both():
    layer, joined = synchronised_and_joined()
    x = randn(5, 3, 4).detach()
    x[0, 0, 0] = x[4, 1, 0] = torch.nan
    for first in (0, 2):
        assert_close(layer(share(x, first)), share(joined(x), first), equal_nan=True)


@check
def second_derivatives():
    def penalty(layer, x):
        (slope,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, layer.weight])

    (layer, joined), x = synchronised_and_joined(), randn(5, 3, 4)
    expected = penalty(joined, x)
    for first in (0, 2):
        by_x, by_weight = penalty(layer, share(x, first))
        assert_close((by_x, summed(by_weight)), (share(expected[0], first), expected[1]))


@check
def eval_exchanges_nothing():
    layer, x = ls.swap_layers(nn.SyncBatchNorm(3).double(), ls.builtin.stock_batch_norm).eval(), randn(2, 3)
    if dist.get_rank() == 0:
        assert_close(layer(x), nn.BatchNorm1d(3).double().eval()(x))


def two_forwards_and_a_backward(wrap, net, joined):
    twin, batches = copy.deepcopy(net), randn(2, 7, 4, 6)
    wrapped = wrap(net)
    sum(wrapped(share(x, 3)).square().sum() for x in batches).backward()
    parts = [part for x in batches for part in ([x] if joined else [x[:3], x[3:]])]
    (sum(reference_net(twin, part).square().sum() for part in parts) / 2).backward()
    grads = [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in net.parameters()]
    assert_close(grads, [p.grad for p in twin.parameters()])


def synchronised_net():
    uses = {"depthwise_conv": "funnel", "batch_norm": "l1_norm", "lstm": "peephole"}
    rules = [{"match": {"kind": kind}, "use": use} for kind, use in uses.items()]
    rules[1]["sync"] = True  # DDP itself refuses a SyncBatchNorm on the CPU
    return shaken(ls.swap_layers(Net().double(), rules))


def sharded(net):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for module in (net.norm, net.lstm, net):
        fully_shard(module, mesh=mesh)
    return net


for name, wrap in {"DDP": nn.parallel.DistributedDataParallel, "FSDP2": sharded}.items():
    CHECKS[name] = lambda w=wrap: two_forwards_and_a_backward(w, swapped_net(), joined=False)
    CHECKS[f"{name}, synchronised"] = lambda w=wrap: two_forwards_and_a_backward(w, synchronised_net(), True)


def sharded_checkpoints_say_what_their_maths_is():
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as sharding

    def fresh(rules=("funnel", "l1_norm", "hard_sigmoid_lstm")):
        net = shaken(Net().double())
        return ls.swap_layers(net, list(rules), backend="eager") if rules else net

    whole, folder = sharding.StateDictOptions(full_state_dict=True), Path(sys.argv[1])
    for source in (fresh(), fresh(rules=())):
        expected, is_stock = copy.deepcopy(source.state_dict()), not ls.report(source)
        dcp.save(sharding.get_model_state_dict(sharded(source)), checkpoint_id=folder / str(is_stock))
        state = sharding.get_model_state_dict(net := sharded(fresh()))
        planner = dcp.DefaultLoadPlanner(allow_partial_load=is_stock)
        dcp.load(state, checkpoint_id=folder / str(is_stock), planner=planner)
        sharding.set_model_state_dict(net, state)
        gathered = sharding.get_model_state_dict(net, options=whole)
        assert_close(unmarked(gathered) if is_stock else gathered, dict(expected))
        broadcast = sharding.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        given = dict(expected) if dist.get_rank() == 0 else {}
        sharding.set_model_state_dict(net := sharded(fresh()), given, options=broadcast)
        assert_close(sharding.get_model_state_dict(net, options=whole), gathered)
    other = sharding.get_model_state_dict(sharded(fresh(["mean_only_norm"])))
    with pytest.raises(dcp.CheckpointException, match="formula_mean_only_norm"):
        dcp.load(other, checkpoint_id=folder / "False")
    with pytest.raises(RuntimeError, match="formula_l1_norm"):
        sharding.set_model_state_dict(sharded(fresh(rules=())), gathered, options=whole)
    wrapped = nn.parallel.DistributedDataParallel(fresh())
    with pytest.raises(RuntimeError, match=r"module.norm.formula_l1_norm"):
        nn.parallel.DistributedDataParallel(fresh(rules=())).load_state_dict(wrapped.state_dict())


MORE_FORMULAS["sharded checkpoints"] = sharded_checkpoints_say_what_their_maths_is


@check
def tensors_are_not_added_to_a_sharded_layer():
    with pytest.raises(ls.RuleError, match="swap before sharding"):
        ls.swap_layers(sharded(Net()), ls.builtin.peephole)


def main(folder, rank, part):
    torch.set_num_threads(1)
    store, patience = f"file://{folder}/store", timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=patience)
    on_gpu = {"kernels": lambda: kernels_run_with_one_all_reduce_for_each_sweep("cuda")}
    for name, run in {"cpu": CHECKS, "formulas": MORE_FORMULAS, "cuda": on_gpu}[part].items():
        print(f"rank {rank}: {name}", flush=True)
        torch.manual_seed(0)
        run()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "part",
    [
        "cpu",
        pytest.param("formulas", marks=pytest.mark.full),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full]),
    ],
)
def test_two_ranks_equal_one_process(tmp_path, part):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    python = [sys.executable, *["-m", "tests.mock_gpu"] * mock_gpu.ACTIVE]
    command = [*python, "-m", "tests.layers.test_distributed", str(tmp_path)]
    ranks = [
        subprocess.Popen([*command, rank, part], cwd=Path(__file__).parents[2], env=env) for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
