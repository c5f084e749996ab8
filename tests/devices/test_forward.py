import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import layerswap as ls
from tests.devices import models

TABLE = torch.ones(4)


class Probe(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("shift", torch.ones(4))
        self.alias = self.shift
        self.step = step

    def forward(self, x):
        return self.step(self, self.linear(x))


def run(model, inputs, to="cuda"):
    return ls.placement(model, to=to, example_inputs=inputs).forward


def assigned(target, index, value):
    target[index] = value
    return target


def swallowed(x):
    try:
        return x + torch.ones(4)
    except Exception:
        return x


MIXES = {
    "factory": ("add", "torch.zeros", lambda m, x: x + torch.zeros(4)),
    "derived": ("mul", "torch.arange", lambda m, x: x * torch.arange(4).float().exp()[None]),
    "large": ("matmul", "torch.ones", lambda m, x: x @ torch.ones(4, 1 << 36)),
    "list": ("cat", "torch.ones", lambda m, x: torch.cat([x, torch.ones(1, 4)])),
    "global": ("add", "not part of the model", lambda m, x: x + TABLE),
    "numpy": ("add", "not part of the model", lambda m, x: x + torch.from_numpy(np.ones(4))),
    "alias": ("sub", "from alias", lambda m, x: x + m.shift - m.alias),
    "cpu": ("add", "moved there", lambda m, x: x + x.cpu()),
    "type": ("add", "moved there", lambda m, x: x + x.type(torch.FloatTensor)),
    "other gpu": ("add", "cuda:1", lambda m, x: x + torch.ones(4, device="cuda:1")),
    "index": ("getitem", "torch.ones", lambda m, x: torch.ones(9)[x.long()]),
    "accumulate": ("add_", "torch.tensor", lambda m, x: torch.tensor(0.0).add_(x.sum())),
    "masked write": ("setitem", "torch.ones", lambda m, x: assigned(x, torch.tensor([0]), torch.ones(4))),
    "to numpy": ("numpy", "needs a CPU tensor", lambda m, x: x.detach().numpy()),
    "swallowed": ("add", "torch.ones", lambda m, x: swallowed(x)),
    "after a branch": ("add", "torch.ones", lambda m, x: x if x.isnan().any() else x + torch.ones(4)),
    "after a sort": ("add", "torch.ones", lambda m, x: x.sort(dim=1).values + torch.ones(4)),
}
SOUND = {
    "device": lambda m, x: x + torch.zeros(4, device=x.device) + m.shift,
    "own device": lambda m, x: x + torch.zeros(4).to(next(m.parameters()).device),
    "moves": lambda m, x: x + TABLE.cuda() + TABLE.to(x) + TABLE.type_as(x) + TABLE.to("cuda", torch.half),
    "by type": lambda m, x: x + TABLE.type(x.type()),
    "as_tensor": lambda m, x: x + torch.as_tensor(TABLE, device=x.device) + (TABLE + torch.ones(4)).to(x),
    "like": lambda m, x: x + torch.ones_like(x) + x.new_zeros(4) + x.new_tensor([1.0]) + x.new(4),
    "scalar": lambda m, x: torch.tensor(2.0) * x / torch.ones(3).sum(),
    "cpu index": lambda m, x: x[torch.tensor([0, 1])][:, torch.tensor([True, False, True, True])],
    "slice write": lambda m, x: assigned(x, 0, torch.ones(4)) + assigned(torch.ones(3, 4), 0, x[0]).to(x),
    "copy": lambda m, x: x.clone().copy_(TABLE) + TABLE.expand_as(x).to(x.device),
    "is_cuda": lambda m, x: x + (TABLE.cuda(x.get_device()) if x.is_cuda else TABLE),
    "values": lambda m, x: (x.sum().item(), x.tolist(), x[x > 0].sum(), x.detach().cpu().numpy(), f"{x}"),
    "gradient": lambda m, x: torch.autograd.grad(x.square().sum(), x)[0] + x,
    "vmap": lambda m, x: torch.vmap(lambda row: row * m.shift)(x) + x,
    "attention": lambda m, x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
}


@pytest.mark.parametrize("case", MIXES)
def test_names_the_operation_and_the_origin(case):
    operation, origin, step = MIXES[case]
    forward = run(Probe(step), torch.ones(3, 4))
    assert (forward.operation, forward.file) == (operation, __file__)
    assert origin in forward.problem.problem


@pytest.mark.parametrize("case", SOUND)
def test_sound_code_passes(case):
    forward = run(Probe(SOUND[case]), torch.ones(3, 4))
    assert (forward.problem, forward.stopped) == (None, None)


@pytest.mark.parametrize("to", ["cuda", "cuda:3", "mps"])
def test_names_the_module_and_the_users_line(to):
    forward = run(models.Tagger(), {"tokens": torch.ones(5, 2, dtype=torch.long)}, to)
    assert (forward.operation, forward.module, forward.file) == ("lstm", "encoder.lstm", models.__file__)
    assert forward.source == "return self.lstm(x, (start, start))[0]"
    assert f"models.py:{forward.line - 1}" in forward.problem.problem


def test_a_layer_in_a_list_is_blamed():
    forward = run(models.Leaky(), torch.ones(3, 8))
    assert forward.module == "heads[0]"
    assert "heads[0].weight" in forward.problem.problem


def test_without_a_move_the_inputs_stay_where_they_are():
    assert run(models.Leaky(), torch.ones(3, 8), to=None).problem is None
    assert "inputs" in run(models.Leaky().to("meta"), torch.ones(3, 8), to=None).problem.problem


@pytest.mark.parametrize("sorts", [True, False])
@pytest.mark.parametrize(
    ("lengths_of", "origin"),
    [
        (lambda x: torch.tensor([5, 3], device=x.device), "was made at"),
        (lambda x: torch.tensor([5, 3]).to(x.device), "was moved there"),
        (lambda x: x.isfinite().all(2).sum(0), "comes from the inputs"),
    ],
)
def test_lengths_on_the_gpu_cannot_be_packed(lengths_of, origin, sorts):
    model = Probe(lambda m, x: pack_padded_sequence(x, lengths_of(x), enforce_sorted=not sorts))
    with pytest.raises(RuntimeError, match="CPU int64 tensor"):  # torch's own rule
        pack_padded_sequence(torch.ones(5, 2, 4), torch.tensor([5, 3], device="meta"))
    forward = run(model, torch.ones(5, 2, 4))
    assert (forward.operation, forward.file) == ("pack_padded_sequence", __file__)
    assert f"lengths on the CPU, but the tensor on cuda:0 {origin}" in forward.problem.problem
    assert forward.problem.fix == "pass lengths.cpu()"


def test_the_indices_of_a_split_stay_on_the_cpu():
    def splitting(device):
        return Probe(lambda m, x: x.tensor_split(torch.tensor([1], device=device)))

    assert run(splitting("cuda"), torch.ones(2, 4)).problem.fix == "pass indices.cpu()"
    assert run(splitting("cpu"), torch.ones(2, 4)).problem is None


def test_packed_sequences_run_to_the_end():
    class Packed(nn.LSTM):
        def forward(self, x, lengths):
            self.flatten_parameters()
            packed = pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
            y, _ = pad_packed_sequence(super().forward(packed)[0])
            return y + torch.ones(4, 2, 6)

    assert run(Packed(3, 6), (torch.ones(5, 2, 3), torch.tensor([2, 4]))).operation == "add"
    forward = run(nn.LSTM(3, 6), pack_padded_sequence(torch.ones(5, 2, 3), [5, 2]))
    assert (forward.problem, forward.stopped) == (None, None)


def test_a_loop_on_values_ends():
    def spin(model, x):
        while not x.any():
            pass

    assert "keeps reading values" in run(Probe(spin), torch.ones(4)).stopped


def test_inputs_of_the_wrong_shape_are_an_error():
    with pytest.raises(ls.PlacementError, match="failed on these inputs"):
        run(models.Leaky(), torch.ones(3, 5))


@pytest.mark.parametrize("ending", [lambda x: x, lambda x: x + torch.ones(4)])
def test_nothing_changes(ending):
    def meddle(model, x):
        model.calls += 1
        model.history.append(x)
        model.cache = x
        model.shift += 1
        model.linear.weight.data.zero_()
        model.register_buffer("late", x)
        TABLE.mul_(torch.rand(4))
        model.eval()
        return ending(model.norm.train()(x))

    model = Probe(meddle)
    model.calls, model.history, model.norm = 0, [], nn.BatchNorm1d(4, momentum=None)
    state, names, rng = copy.deepcopy(model.state_dict()), set(vars(model)), torch.get_rng_state()
    assert run(model, torch.ones(3, 4)).stopped is None
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.calls, model.history, set(vars(model)), model.training) == (0, [], names, True)
    assert model.alias is model.shift
    assert torch.equal(TABLE, torch.ones(4)) and torch.equal(torch.get_rng_state(), rng)


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("to", ["cpu", "cuda"])
def test_swapped_layers_neither_run_nor_change(backend, to):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.conv, self.lstm = nn.BatchNorm1d(4), nn.Conv1d(4, 4, 3, groups=4), nn.LSTM(4, 4)

        def forward(self, x):
            return self.lstm(self.conv(self.norm(x)).permute(2, 0, 1))[0]

    model = ls.swap_layers(Net(), "stock", backend=backend)
    state = copy.deepcopy(model.state_dict())
    report = ls.placement(model, to=to, example_inputs=torch.randn(2, 4, 5))
    assert (report.problems, report.forward.stopped) == ([], None)
    assert [row.name for row in report.tensors] == list(state)
    assert [(row.backend, row.calls) for row in ls.report(model)] == [(None, 0)] * 3
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_formula_that_runs_eagerly_is_not_counted():
    with pytest.warns(ls.LayerSwapWarning):
        model = ls.swap_layers(nn.BatchNorm1d(4), ls.batch_norm(lambda x, layer: x - x.median()))
    assert run(model, torch.randn(3, 4)).problem is None
    assert [(row.backend, row.calls) for row in ls.report(model)] == [(None, 0)]


def test_a_mix_inside_a_swapped_layer():
    model = ls.swap_layers(models.Tagger(), "stock")
    forward = run(model, torch.ones(5, 2, dtype=torch.long))
    assert (forward.module, forward.source) == ("encoder.lstm", "return self.lstm(x, (start, start))[0]")
