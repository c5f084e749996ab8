"""Trace one module's `forward` with torch.fx, its children as leaves.

The trace runs on a replica whose tensors are on the meta device, so a `forward` with side effects changes
nothing of the model's. It is only ever read: the user's `forward` stays the one that runs.
"""

from __future__ import annotations

import copy
import inspect
import math
import operator
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from io import StringIO
from typing import Any

import torch
from torch import fx, nn
from torch.fx.proxy import GraphAppendingTracer
from torch.nn.utils import parametrize

from layerswap.find.calls import FunctionCall, Watch
from layerswap.layers.reach import users_class

_ATTEMPTS = 12
_MAX_NODES = 20_000
_MAX_BRANCHES = 200
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
Adapt = Callable[[nn.Module], Any]  # given the replica, what to trace in the place of its `forward`


@dataclass
class Trace:
    graph: fx.Graph  # as far as the trace got
    calls: list[FunctionCall]
    finished: bool
    guessed: bool  # it took one side of a branch on a tensor, so there are other paths


class _Proxy(fx.Proxy):
    def __iadd__(self, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operator.iadd, (self, other), {})

    def __ceil__(self) -> fx.Proxy:  # as "same" padding is worked out
        return self.tracer.create_proxy("call_function", math.ceil, (self,), {})


class _Tracer(GraphAppendingTracer):
    """Answers each branch on a tensor from `answers`, then with False."""

    def __init__(self, answers: list[bool]) -> None:
        super().__init__(fx.Graph())
        self.answers = answers
        self.asked = 0
        self.watch: Watch | None = None

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        self.asked += 1
        if self.asked > _MAX_BRANCHES:
            raise fx.proxy.TraceError("the forward loops on a tensor's value")
        if self.asked > len(self.answers):
            self.answers.append(False)
        return self.answers[self.asked - 1]

    def create_arg(self, a: Any) -> Any:
        if len(self.graph.nodes) > _MAX_NODES:
            raise fx.proxy.TraceError("the forward does not end")
        if isinstance(a, torch.Tensor) and self.watch:
            origins = self.watch.lineage.origins(a) or ("constant",)
            return self.create_node("get_attr", str(origins[0]), (), {}, name="tensor")
        try:
            return super().create_arg(a)
        except NotImplementedError:  # an object that a graph cannot hold, and that nobody will run
            return None

    def call_child(self, name: str, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.create_proxy("call_module", name, args, kwargs)


def trace(module: nn.Module) -> Trace:
    """One path through `module.forward`: the first that ends without an error, or else the longest."""
    if isinstance(module, fx.GraphModule):
        return Trace(module.graph, [], finished=True, guessed=False)
    attempts = []
    for attempt in paths(module):
        if attempt.finished:
            return attempt
        attempts.append(attempt)
    return max(attempts, key=lambda attempt: len(attempt.graph.nodes))


def paths(module: nn.Module, *, training: bool | None = None, adapt: Adapt | None = None) -> Iterator[Trace]:
    """A trace for each way through the branches on tensors, up to a dozen."""
    answers: list[bool] = []
    for _ in range(_ATTEMPTS):
        with _quietly():
            attempt = _attempt(module, training, answers, adapt)
        yield attempt
        while answers and answers[-1]:
            answers.pop()
        if not answers:
            return
        answers[-1] = True


def _attempt(module: nn.Module, training: bool | None, answers: list[bool], adapt: Adapt | None) -> Trace:
    tracer = _Tracer(answers)
    finished = False
    with suppress(Exception):  # the user's code meets proxies, and may fail in any way
        root = _replica(module, tracer, training)
        forward = adapt(root) if adapt else partial(users_class(module).forward, root)
        args = [tracer.create_proxy("placeholder", name, (), {}) for name in _required(forward)]
        tracer.watch = Watch(root)
        with tracer.watch:
            result = forward(*args)
        result = dict(result) if isinstance(result, dict) else result
        tracer.create_node("output", "output", (tracer.create_arg(result),), {})
        finished = True
    return Trace(tracer.graph, tracer.watch.calls if tracer.watch else [], finished, tracer.asked > 0)


def _required(forward: Any) -> list[str]:
    """The arguments without defaults, or else the first. The rest keep theirs, as `hx=None` must."""
    parameters = inspect.signature(forward).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [p.name for p in positional if p.default is p.empty] or [p.name for p in positional[:1]] or ["x"]


def _replica(root: nn.Module, tracer: _Tracer, training: bool | None) -> nn.Module:
    modules = list(root.named_modules())
    memo: dict[int, Any] = {id(module): object.__new__(_plain_class(module)) for _, module in modules}
    for name, module in modules:
        state = vars(memo[id(module)])
        own = vars(nn.Module() if _is_scripted(module) else module)
        state.update({key: {} if key in _HOOKS else _copy(item, memo) for key, item in own.items()})
        state.pop("_compiled_call_impl", None)
        if training is not None:
            state["training"] = training
        # A parametrisation computes a weight; it is not a step of the forward.
        if name and "parametrizations" not in name.split("."):
            state["forward"] = partial(tracer.call_child, name)
    return memo[id(root)]  # type: ignore[no-any-return]


def _plain_class(module: nn.Module) -> Any:
    if _is_scripted(module):
        return nn.Module
    cls = users_class(module)
    if parametrize.is_parametrized(module) and cls is not type(module):  # its weights are properties
        properties = {
            name: value for name, value in vars(type(module)).items() if isinstance(value, property)
        }
        return type(cls.__name__, (cls,), properties)
    return cls


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, torch.Tensor):
        shape = (0,) if nn.parameter.is_lazy(value) else value.shape
        dtype = torch.float32 if value.is_quantized else value.dtype
        return memo.setdefault(id(value), torch.empty(shape, dtype=dtype, device="meta"))
    if isinstance(value, dict | list | set | tuple) and not value and not hasattr(value, "_fields"):
        return copy.copy(value)
    if type(value) is dict:
        return {key: _copy(item, memo) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(item, memo) for item in value)
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # a lock, a file or a process group: better out of reach than changed
        return None


@contextmanager
def _quietly() -> Iterator[None]:
    state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), redirect_stdout(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(state)
