import signal

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from layerswap.swap import optimizers
from tests.swap.models import Functional, block, doubled_conv, image, shifted_norm, swap


class MyNorm(nn.BatchNorm2d):
    pass


class Net(nn.Module):
    """Something for each way in which a swap changes a model."""

    def __init__(self):
        super().__init__()
        self.graph, self.calls = torch.fx.symbolic_trace(block()), Functional()
        self.norm, self.relu, self.lstm = nn.BatchNorm2d(4), nn.ReLU(), nn.LSTM(6, 3)

    def forward(self, x):
        x = self.relu(self.norm(self.relu(self.calls(self.graph(x)))))
        return self.lstm(x[0])[0]


RULES = [
    {"match": {"name": "graph.*"}, "use": shifted_norm, "fold": True},
    {"match": {"name": "norm", "type": "BatchNorm2d"}, "use": MyNorm},
    {"match": {"name": "relu", "type": "ReLU"}, "use": "layerswap.builtin.frelu:frelu"},
    shifted_norm,
    doubled_conv,
    "coupled_lstm",
]


def everything(model, optimizer):
    modules = [
        (name, id(m), type(m), sorted(vars(m)), len(m._forward_pre_hooks))
        for name, m in model.named_modules()
    ]
    tensors = [(name, id(tensor)) for name, tensor in model.state_dict(keep_vars=True).items()]
    trained = [*map(id, optimizer.param_groups[0]["params"]), *map(id, optimizer.state)]
    return modules, tensors, trained, model.graph.code, str(ls.report(model)), ls.rules_of(model)


@pytest.mark.parametrize("restoring", [False, True])
def test_ctrl_c_at_the_last_moment_undoes_everything(restoring, monkeypatch):
    model, x = Net(), image()
    optimizer = torch.optim.Adam(model.parameters())

    def swap_it():
        swap(model, RULES, optimizer=optimizer, example_inputs=x)

    if restoring:
        swap_it()
    job = (lambda: ls.restore(model, optimizer=optimizer)) if restoring else swap_it
    model(x).sum().backward()
    optimizer.step()
    expected, before = model(x), everything(model, optimizer)

    def interrupted(*args, exchange=optimizers.exchange):
        exchange(*args)
        signal.default_int_handler(signal.SIGINT, None)

    handler = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optimizers, "exchange", interrupted)
        job()
    assert everything(model, optimizer) == before and signal.getsignal(signal.SIGINT) is handler
    assert_close(model(x), expected)
    job()
    assert bool(ls.report(model)) != restoring and model(x).isfinite().all()


def test_an_error_halfway_undoes_the_layers_before_it():
    left = [1] * 4  # the plan tries it once for each of three layers

    def scarce(tensor):
        if not left:
            raise MemoryError
        left.pop()

    formula = ls.batch_norm(params={"shift": ls.Param(init=scarce)})(shifted_norm)
    model = nn.Sequential(*(nn.BatchNorm2d(4) for _ in range(3)))
    with pytest.raises(MemoryError):
        swap(model, formula)
    assert {type(layer) for layer in model} == {nn.BatchNorm2d} and not ls.report(model)
    assert not hasattr(model[0], "shift")
