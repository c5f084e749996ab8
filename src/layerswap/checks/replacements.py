"""How far the output of each replacing module lies from that of the layer which it replaced."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from layerswap import runtime
from layerswap.find.calls import named_tensors
from layerswap.inputs import preserved
from layerswap.loading import describe
from layerswap.swap import factories
from layerswap.torch_private.trees import map_tensors, tree_leaves


@dataclass
class Comparison:
    """Over all calls of one module. `distance` is the largest `‖y − old‖ / ‖old‖`."""

    calls: int = 0
    distances: list[float] = field(default_factory=list)
    trouble: str | None = None  # why a call could not be compared

    @property
    def distance(self) -> float | None:
        return max(self.distances, key=lambda d: math.inf if math.isnan(d) else d, default=None)


@contextmanager
def compared(model: nn.Module, comparisons: Mapping[nn.Module, Comparison]) -> Iterator[None]:
    """In this block, each call of these modules also runs a copy of the old layer, on the same input."""
    watchers = [_Watcher(model, module, comparison) for module, comparison in comparisons.items()]
    with ExitStack() as hooks:
        for module, watcher in zip(comparisons, watchers, strict=True):
            hooks.enter_context(module.register_forward_pre_hook(watcher.before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(watcher.after, prepend=True))
        yield


class _Watcher:
    def __init__(self, model: nn.Module, module: nn.Module, comparison: Comparison) -> None:
        self.comparison = comparison
        self.expected: list[list[Tensor] | None] = []
        self.old: nn.Module | None = None
        was = factories.replaced(module)
        assert was is not None
        try:
            copied = copy.deepcopy(
                was[0], {id(tensor): _alias(tensor) for _, tensor in named_tensors(was[0])}
            )
            self.old = factories.update_original(copied, module, model)
        except Exception as error:  # it holds a lock or a process group
            comparison.trouble = f"the old layer cannot be copied: {describe(error)}"

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.comparison.calls += 1
        self.expected.append(None)
        if self.old is None:
            return
        args, kwargs = map_tensors(torch.clone, (args, kwargs))  # it may work in place
        gpus = sorted({t.device.index for t in _tensors([args, kwargs]) if t.is_cuda})
        try:
            # Both draw the same noise.
            with preserved(self.old), torch.random.fork_rng(gpus), runtime.intercepted(None):
                self.expected[-1] = _tensors(self.old(*args, **kwargs))
        except Exception as error:
            self.comparison.trouble = f"the old layer fails on this input: {describe(error)}"

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if (expected := self.expected.pop()) is None:
            return
        actual = _tensors(output)[: len(expected)]  # it may return more, as a cell with extra states does
        shapes = [[list(tensor.shape) for tensor in tensors] for tensors in (actual, expected)]
        if shapes[0] != shapes[1]:
            new, old = (", ".join(map(str, some)) or "no tensor" for some in shapes)
            self.comparison.trouble = f"it returns {new}, where the old layer returns {old}"
        elif expected:
            self.comparison.distances += map(_distance, actual, expected)


def _alias(tensor: Tensor) -> Tensor:
    """Another object on the same memory, which can be moved while the original stays."""
    return nn.Parameter(tensor.detach(), False) if isinstance(tensor, nn.Parameter) else tensor.detach()


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _distance(actual: Tensor, expected: Tensor) -> float:
    expected = expected.to("cpu", torch.promote_types(expected.dtype, torch.float64))
    distance = (actual.cpu() - expected).norm()
    return float(distance / expected.norm()) if distance else 0.0
