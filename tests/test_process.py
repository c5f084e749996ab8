"""layerswap leaves the process as it was, but for the registrations that docs/limits.md lists."""

import copy
import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layerswap as ls

REGISTERED = {
    "torch.nn.modules.module._global_module_registration_hooks",
    "torch.nn.modules.module._global_buffer_registration_hooks",
}


def state_of_torch():
    """Every function and method of torch's, its settings, and its tables of global hooks."""
    found = {}
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] != "torch":
            continue
        if hasattr(type(module), "get_config_copy"):
            found |= {f"{path}.{name}": repr(value) for name, value in module.get_config_copy().items()}
        for name, value in list(vars(module).items()):
            if name.startswith("_global_") and isinstance(value, dict):
                found[f"{path}.{name}"] = len(value)
            elif type(value) in (types.FunctionType, types.BuiltinFunctionType):
                found[f"{path}.{name}"] = id(value)
            elif issubclass(type(value), type) and value.__module__ == path:
                methods = {key: one for key, one in vars(value).items() if hasattr(type(one), "__get__")}
                found |= {f"{path}.{name}.{key}": id(one) for key, one in methods.items()}
    backends = torch.backends
    switches = [
        backends.cudnn.enabled,
        backends.cudnn.rnn.fp32_precision,
        backends.cuda.matmul.fp32_precision,
    ]
    return found | {"switches": [*switches, torch.get_default_dtype(), torch.get_num_threads()]}


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


def changed_by_a_session():
    # PyTorch changes some things itself when it first compiles or steps.
    torch.compile(nn.Linear(2, 2), backend="aot_eager")(torch.ones(2)).sum().backward()
    before, inside = state_of_torch(), []

    @ls.batch_norm
    def formula(x, layer):
        inside.append(vars(torch.autograd.Function)["apply"])
        return Rounded.apply(x)

    model = nn.Sequential(nn.Conv1d(4, 4, 3, groups=4), nn.BatchNorm1d(4), nn.LSTM(6, 4))
    ls.swap_layers(model, [formula, "stock"], backend="eager")(torch.randn(2, 4, 8))[0].sum().backward()
    ls.unroll(nn.GRUCell(3, 4), torch.randn(2, 2, 3), torch.randn(2, 4), strict=True)[0].sum().backward()
    ls.restore(model)
    assert {*map(id, inside)} == {before["torch.autograd.function.Function.apply"]} and "apply" not in vars(
        Rounded
    )
    after = state_of_torch()
    return {name for name in before if after.get(name) != before[name]}


def test_nothing_else_changes():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=True)
    assert set(done.stdout.split()) == REGISTERED


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_registration_hook_leaves_torchscript_alone():
    ls.swap_layers(nn.BatchNorm2d(4), "stock")
    traced = torch.jit.trace(nn.Sequential(nn.Linear(4, 4)), x := torch.randn(2, 4))
    expected = traced(x)
    traced.add_module("0", getattr(traced, "0"))
    assert_close(traced(x), expected)


def test_a_swapped_lstm_breaks_the_graph_as_a_stock_one_does_and_stays_on_the_kernels():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.out = nn.LSTM(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.out(self.lstm(x.sin())[0])

    stock, x = Net(), torch.randn(5, 2, 4, requires_grad=True)
    swapped = ls.swap_layers(copy.deepcopy(stock), "stock")
    ys = [torch.compile(net, backend="aot_eager")(x) for net in (swapped, stock)]
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in ys))
    assert [(row.backend, row.calls) for row in ls.report(swapped)] == [("cpp", 1)]


def test_a_compiled_step_whose_checkpoint_has_a_graph_break():
    def gradient(model):
        def block(x):
            if x.isnan().any():
                raise ValueError
            return model(x)

        def train(x):
            checkpoint(block, x, use_reentrant=False).square().sum().backward()

        torch.compiler.reset()
        torch.compile(train, backend="aot_eager")(given := x.clone().requires_grad_())
        return given.grad

    stock, x = (
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()).double(),
        torch.randn(2, 4, 3, 3).double(),
    )
    assert_close(gradient(ls.swap_layers(copy.deepcopy(stock), "stock")), gradient(stock))


if __name__ == "__main__":
    print(*changed_by_a_session())
