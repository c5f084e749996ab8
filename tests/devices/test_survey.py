import copy
import dataclasses
import json
import warnings
from collections import deque, namedtuple
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune

import layerswap as ls
from tests.devices import models


def holding(**attributes):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    vars(model).update(attributes)
    return model


def problems(model, **options):
    return {problem.name: problem for problem in ls.placement(model, **options).problems}


def rows(model, **options):
    return {row.name: row for row in ls.placement(model, **options).tensors}


def test_rows_agree_with_the_state_dict():
    model = models.odd()
    found, parameters = rows(model), dict(model.named_parameters())
    assert list(found) == list(model.state_dict())
    for name, tensor in model.state_dict(keep_vars=True).items():
        row = found[name]
        assert (row.device, row.shape, row.bytes) == (str(tensor.device), tensor.shape, tensor.nbytes)
        assert (getattr(torch, row.dtype), row.trainable) == (tensor.dtype, tensor.requires_grad)
        assert row.role == ("parameter" if name in parameters else "buffer")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_and_shared_storage_counts_once(device):
    with torch.device(device):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    model[1].weight = model[0].weight
    model.register_buffer("row", model[2].weight.detach()[1])
    report = ls.placement(model)
    assert report.totals == {device: 2 * 16 * 4}
    assert {row.name: row.shares for row in report.tensors if row.shares} == {
        "1.weight": "0.weight",
        "2.weight": "row",
    }
    assert not report.problems


def test_the_simulated_move_agrees_with_a_real_one():
    model = models.Leaky()
    simulated = {name: row.device for name, row in rows(model, to="meta").items()}
    assert ls.device_of(model) == torch.device("cpu")
    model.to("meta")
    assert simulated == {name: row.device for name, row in rows(model).items()}
    assert set(simulated.values()) == {"cpu", "meta"}


def test_each_stray_comes_with_its_path_and_fix():
    fixes = {name: problem.fix for name, problem in problems(models.Leaky()).items()}
    assert list(fixes) == ["heads[0]", "heads[1]", "gains['a.b'][0]", "mask", "mean"]
    assert "nn.ModuleList" in fixes["heads[0]"]
    assert "nn.ParameterList" in fixes["gains['a.b'][0]"]
    assert "register_buffer" in fixes["mask"]
    assert "norm.running_mean" in fixes["mean"]


def test_strays_at_any_depth_and_in_any_holder():
    @dataclasses.dataclass(slots=True)
    class Settings:
        scale: torch.Tensor

    nested = inner = []
    for _ in range(3000):
        inner.append(inner := [])
    inner.append(torch.ones(1))
    model = holding(
        nested=nested,
        outer={"k": [holding(inner=deque([nn.PReLU()]))]},
        pair=namedtuple("Pair", "low high")(0, torch.ones(1)),
        settings=Settings(torch.ones(1)),
        prior=torch.distributions.Normal(torch.zeros(2), torch.ones(2)),
    )
    assert set(problems(model)) == {
        "nested" + "[0]" * 3001,
        "outer['k'][0]",
        "outer['k'][0].inner[0]",
        "pair.high",
        "settings.scale",
        "prior.loc",
        "prior.scale",
    }


def test_aliases_of_registered_things_and_cycles_are_no_problem():
    model = holding(activations=[nn.ReLU()])
    model.append(nn.LSTM(2, 2))
    loop = [model, model[0], model[0].weight, nn.Sequential(model[1])]
    loop.append({"again": loop})
    model[0].loop = loop
    model[1].parent = model
    model.optimizer = torch.optim.SGD(model.parameters())
    report = ls.placement(model, to="cuda")
    assert not report.problems
    assert len(report.tensors) == len([*model.parameters(), *model.buffers()])


def test_a_view_of_a_parameter_goes_stale():
    model = holding()
    model.transposed = model[0].weight.detach().T
    assert "alias of 0.weight" in problems(model)["transposed"].problem


def test_weights_that_a_hook_recomputes_are_no_problem():
    model = nn.Sequential(nn.Linear(2, 2), nn.utils.spectral_norm(nn.Linear(2, 2)))
    prune.l1_unstructured(model[0], "weight", 0.5)
    assert not problems(model, to="cuda", example_inputs=torch.ones(1, 2))


def test_a_module_may_move_its_own_attributes():
    class ByApply(nn.Linear):
        def _apply(self, fn):
            self.grid = fn(self.grid)
            return super()._apply(fn)

    class ByTo(nn.Linear):
        def to(self, device):
            self.grid, self.where = self.grid.to(device), device
            return super().to(device)

    by_apply, by_to = ByApply(2, 2), ByTo(2, 2)
    by_apply.grid, by_to.grid = torch.ones(2), torch.ones(2)
    assert not problems(by_to, to="cuda")
    assert not hasattr(by_to, "where")
    assert list(problems(nn.Sequential(by_apply, by_to), to="cuda")) == ["1.grid"]


def test_meta_and_offloaded_weights():
    model = holding()
    model[0].to("meta")
    assert "no data" in problems(model)["0"].problem
    assert rows(model, to="cuda")["0.weight"].device == "meta"
    model[0]._hf_hook = SimpleNamespace(offload=True, weights_map={"weight": torch.ones(2, 2)})
    assert not problems(model)
    assert "2 offloaded" in ls.placement(model).verdict
    assert "offloaded" in problems(model, to="cuda")["(model)"].problem


def test_lazy_sparse_and_scripted_modules():
    model = nn.Sequential(nn.LazyLinear(2))
    model.register_buffer("graph", torch.eye(100).to_sparse())
    found = rows(model, example_inputs=torch.ones(1, 3))
    assert (found["0.weight"].note, found["graph"].bytes) == ("lazy", 100 * (2 * 8 + 4))
    assert isinstance(model[0], nn.LazyLinear)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(nn.Linear(2, 2))
    assert list(rows(scripted)) == ["weight", "bias"]


@pytest.fixture
def four_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("note", ["DTensor", "FSDP shard"])
def test_shards_count_what_this_rank_holds(note, four_ranks):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    model = nn.Linear(8, 16, bias=False)
    if note == "DTensor":
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (4,)))
    else:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    report = ls.placement(model)
    (row,) = report.tensors
    assert (row.bytes, report.totals, report.problems) == (4 * 8 * 4, {"cpu": 4 * 8 * 4}, [])
    assert note in row.note


def test_optimizer_state_stays_behind():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert not problems(model, optimizer=optimizer)
    assert set(problems(model, optimizer=optimizer, to="cuda")) == {
        f"optimizer.{name}.{key}" for name in ("weight", "bias") for key in ("exp_avg", "exp_avg_sq")
    }
    model.bias = nn.Parameter(torch.ones(2))
    report = ls.placement(model, optimizer=optimizer)
    assert [problem.name for problem in report.problems] == ["optimizer.param_groups[0][1]"]
    assert "bias" in report.notes[0]


def test_elsewhere_matches_any_index_unless_given_one():
    report = ls.placement(nn.Linear(2, 2), to="cuda:1")
    assert [len(report.elsewhere(device)) for device in ("cuda", "cuda:1", "cuda:0", "cpu")] == [0, 0, 2, 2]


def test_the_report_copies_and_turns_into_json():
    report = ls.placement(models.Tagger(), to="cuda", example_inputs=torch.ones(3, 2, dtype=torch.long))
    assert copy.deepcopy(report) == report
    assert json.loads(json.dumps(report.to_dict()))["forward"]["operation"] == "lstm"


def test_device_of():
    assert ls.device_of(holding().to("meta")) == torch.device("meta")
    with pytest.raises(ls.PlacementError, match=r"meta has blocks\.17\.0\.bias"):
        ls.device_of(models.odd())
    with pytest.raises(ls.PlacementError, match=r"cpu has heads\[0\]\.weight"):
        ls.device_of(models.Leaky().to("meta"))
    with pytest.raises(ls.PlacementError, match="no tensors"):
        ls.device_of(nn.ReLU())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({}, {}, "not a dict"),
        (nn.ReLU(), {"to": "gpu"}, "not a device"),
        (nn.ReLU(), {"optimizer": 1}, "Optimizer"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(ls.PlacementError, match=message):
        ls.placement(model, **options)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_that_accelerate_offloads_has_nothing_to_fix(layer):
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(nn.Sequential(layer(4, 8)).eval(), "cpu")
    for _ in range(2):
        assert not problems(model) and ls.placement(model).verdict.startswith("All offloaded (4 tensors")
        model(torch.randn(3, 2, 4))


def test_a_replaced_layer_that_is_kept_for_restore_is_no_part_of_the_model():
    model = ls.swap_layers(holding(), {"match": {"type": "BatchNorm1d"}, "use": nn.BatchNorm1d}).to("meta")
    assert not problems(model) and ls.device_of(model) == torch.device("meta")
