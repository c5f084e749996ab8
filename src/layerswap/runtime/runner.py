"""A runner runs programs on a back end for one layer or step: it holds their plans and counts the calls."""

from __future__ import annotations

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from layerswap import backends
from layerswap.backends.plan import CallPlan
from layerswap.errors import BackendError, FormulaError
from layerswap.programs.call import Call, CallKind
from layerswap.text import suggest
from layerswap.torch_private.compiling import dynamic_int
from layerswap.torch_private.modes import is_exporting

# A compiled graph holds no Python objects. It takes a `layer_id` as an input, so like blocks share one graph.
RUNNERS: weakref.WeakValueDictionary[int, Runner] = weakref.WeakValueDictionary()
PLANS = 64  # that each runner keeps
_ids = itertools.count(2)  # compilers treat 0 and 1 as constants


class Runner(ABC):
    kind: CallKind[Any]

    def __init__(self, name: str, backend: str, strict: bool) -> None:
        if backend not in backends.NAMES:
            names = ", ".join(backends.NAMES)
            raise BackendError(
                f"unknown back end {backend!r}; use one of {names}.{suggest(backend, backends.NAMES)}"
            )
        self.name = name
        self.backend = backend
        self.strict = strict
        self.calls = 0
        self.last_backend: str | None = None
        self.reason: str | None = None
        self.layer_id = next(_ids)
        self.layer_id_input = dynamic_int(self.layer_id)
        self.plans: dict[Hashable, list[CallPlan]] = {}
        self.warm_ops: dict[Hashable, list[Any]] = {}  # see warm_ops.py
        RUNNERS[self.layer_id] = self

    @property
    def insists(self) -> bool:
        """Whether the user has demanded a kernel."""
        return self.backend != "eager" and (self.strict or self.backend != "auto")

    def count(self, backend: str, calls: int) -> None:
        self.calls += calls
        self.last_backend = backend

    def fall_back(self, error: FormulaError | BackendError, topic: str | None = None) -> None:
        """Accept that the maths runs eagerly because of `error`, or raise it if a kernel was demanded."""
        if self.insists:
            raise error
        self.reason = str(error)
        self.warn(f"{error}. {self.name} runs eagerly instead, which is right but slow.", topic)

    @abstractmethod
    def warn(self, message: str, topic: str | None) -> None:
        """Warn once for each topic, or else for each message."""

    def protected(self, call: Call[Any]) -> Call:
        """A pure call on operands that will still be the same in its backward, and in a recomputation."""
        return self.kind.pure(call)

    def option_bits(self, names: Sequence[str]) -> list[int]:
        """Its float options, as the registered ops take them."""
        return []


def graph_takes_inputs() -> bool:
    """Whether the graph being traced may gain inputs. An exported one may not."""
    return torch.compiler.is_dynamo_compiling() and not is_exporting()


def layer_id_of(runner: Runner) -> int:
    return runner.layer_id_input if graph_takes_inputs() else runner.layer_id
