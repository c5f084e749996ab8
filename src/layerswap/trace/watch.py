"""Watch a formula while it is traced, for all that a trace would miss or freeze."""

from __future__ import annotations

import os
import random
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

from layerswap.errors import FormulaError
from layerswap.formula import Formula
from layerswap.torch_private.modes import version_of
from layerswap.torch_private.tracing import is_fake
from layerswap.torch_private.trees import tree_leaves
from layerswap.trace.arrays import Unsupported
from layerswap.trace.decompose import WITH_TENSOR_EPS
from layerswap.trace.shapes import Cut, cut_by

_HERE = Path(__file__).parent
LIBRARIES = (
    os.path.join(torch.__path__[0], ""),
    *(os.path.join(_HERE.with_name(part), "") for part in ("trace", "kinds", "torch_private")),
)
CAPTURED = "uses a tensor from outside, which would not be saved, moved or trained; declare it in params="
SIZE_AS_NUMBER = (
    "it needs a size as a Python number; keep sizes in tensor arithmetic, "
    "as in torch.full_like(mean, x.numel()).log()"
)
_READS_VALUE = {"item", "tolist", "numpy", "__float__", "__int__", "__index__", "__array__"}


class NeedsNumber(Unsupported):
    """Tracing needs the values of these run-time numbers."""

    def __init__(self, names: frozenset[str]) -> None:
        super().__init__(f"it needs {' and '.join(sorted(names))} as a Python number; use torch functions")
        self.names = names


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first of `frames`, which run outward, that lies in the formula or in what it calls of its own."""
    for frame, line in frames:
        file = frame.f_code.co_filename
        if frame.f_code.co_name in ("joint", "record") and file.startswith(LIBRARIES):
            break
        if not file.startswith(LIBRARIES):
            return f"{file}:{line}"
    return None


class Watch(TorchFunctionMode):
    """Marks each operation with the user's line, and stops at what no kernel can do."""

    def __init__(self, formula: Formula, guards: list[Any]) -> None:
        super().__init__()
        self.formula, self.guards = formula, guards
        self.where = formula.where
        self.first_guard: str | None = None
        self.cut: Cut | None = None
        # Tensors made from run-time numbers alone, by id, with the names of those numbers.
        self._numbers: dict[int, tuple[Tensor, frozenset[str]]] = {}

    @contextmanager
    def over(self, numbers: Mapping[str, Tensor]) -> Iterator[None]:
        self._numbers = {id(tensor): (tensor, frozenset({name})) for name, tensor in numbers.items()}
        with self, no_outside_randomness():
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.where = users_line(traceback.walk_stack(sys._getframe(1))) or self.where
        fx_traceback.set_stack_trace([self.where])
        tensors = [arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, Tensor)]
        if not all(map(is_fake, tensors)):
            raise FormulaError(f"{self.where}: {self.formula.name} {CAPTURED}")
        sources = [self._numbers.get(id(tensor), (tensor, frozenset()))[1] for tensor in tensors]
        names = frozenset().union(*sources) if all(sources) else frozenset()

        name = getattr(func, "__name__", "")
        if names and name in (*_READS_VALUE, "__bool__"):
            raise NeedsNumber(names)
        if name == "__bool__":
            raise FormulaError(
                f"{self.where}: {self.formula.name} branches on the values of a tensor; use torch.where"
            )
        if name in _READS_VALUE:
            raise Unsupported("it turns a tensor into a Python number; keep it a tensor")
        if name == "__format__":  # so that print works while tracing
            return repr(args[0])
        if getattr(getattr(func, "__self__", None), "__name__", "") == "data":
            if name == "__set__":  # which no trace records
                raise Unsupported("it assigns to .data; write y + (new - y).detach()")
            func = Tensor.detach  # the same, but changes through it are seen

        result = WITH_TENSOR_EPS.get(func, func)(*args, **(kwargs or {}))
        if sources and sources[0] and version_of(tensors[0]):
            raise NeedsNumber(sources[0])  # `p *= 2` must not change other names for p
        if names and isinstance(result, Tensor):
            self._numbers[id(result)] = result, names
        self.cut = self.cut or cut_by(name, self.where, result)
        if self.guards and self.first_guard is None:
            self.first_guard = self.where
        return result


@contextmanager
def no_outside_randomness() -> Iterator[None]:
    before = _generators()
    yield
    if _generators() != before:
        raise Unsupported("it draws random numbers outside PyTorch, which a kernel would draw only once")


def _generators() -> tuple[Any, ...]:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position
