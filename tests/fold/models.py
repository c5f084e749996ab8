"""Blocks as people write them, and the comparison of a folded model with its stock twin."""

import copy
import itertools
import linecache
import sys
import textwrap
import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import layerswap as ls
from tests.swap.models import swap

_HEAD = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from tests.fold.models import Delegating, NormAct, Reversed
"""
_NUMBERS = itertools.count()


def module_from(text):
    """As if it had been imported from a file, whose source a fold needs."""
    name, text = f"generated_{next(_NUMBERS)}", _HEAD + text
    module = sys.modules[name] = types.ModuleType(name)
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), vars(module))
    return module


def block(body, **children):
    """A convolution, a norm and a ReLU, in a module whose `forward(self, x)` is `body`."""
    lines = textwrap.indent(textwrap.dedent(body), " " * 8)
    module = module_from(f"class Block(nn.Module):\n    def forward(self, x):\n{lines}\n").Block()
    usual = {"conv": nn.Conv2d(4, 4, 1), "norm": nn.BatchNorm2d(4), "act": nn.ReLU(inplace=True)}
    for name, child in (usual | children).items():
        setattr(module, name, child)
    return module


class Residual(nn.Module):
    """One ReLU for two places, and a shortcut that is computed after the last norm."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.shortcut(x)
        return self.relu(out)


class NormAct(nn.BatchNorm2d):
    """As timm's."""

    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.act = nn.Identity(), nn.ReLU(inplace=True)

    def forward(self, x):
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)
        return self.act(self.drop(x))


class Delegating(nn.BatchNorm2d):
    def forward(self, x):
        return F.silu(super().forward(x))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def separable(activation=None, channels=4):
    conv = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
    return nn.Sequential(conv, nn.BatchNorm2d(channels), activation or nn.ReLU())


def pair(stock, rules="fast", backend="eager", dtype=torch.float64):
    """The folded model and the stock one, with norms that do not start as the identity."""
    with torch.no_grad():
        for name, tensor in stock.to(dtype).state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.5, 0.5)))
    return swap(copy.deepcopy(stock), rules, backend), stock


def image(*shape):
    return torch.randn(shape or (3, 4, 5, 5), dtype=torch.float64)


def step(model, x):
    """The output, all gradients and the buffers."""
    x = x.clone().requires_grad_()
    with torch.random.fork_rng(devices=[]):
        y = model(x)
    y = torch.stack(y) if isinstance(y, tuple) else y
    weights = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape)
    model.zero_grad()
    (y * weights).sum().backward()
    return y, x.grad, [p.grad for p in model.parameters()], list(model.buffers())


def assert_alike(model, stock, x=None, modes=(True, False), **tolerance):
    """Twice in each mode, since a warm call takes another way."""
    x = image() if x is None else x
    for training in modes:
        for _ in range(2):
            assert_close(step(model.train(training), x), step(stock.train(training), x), **tolerance)
        for _ in range(2):
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                got = model(x)
            with torch.no_grad():
                assert_close(got, stock(x), **tolerance)


def formulas(model):
    return {row.name: row.formula.replace("stock_", "") for row in ls.report(model)}


def notes(model):
    return {row.name: row.reason for row in ls.report(model) if row.reason}
