"""The side inputs of one layer, now and when activation checkpointing calls it again.

A recomputation runs inside backward, often after its `feed` block has ended, or within another one.
Autograd numbers its nodes in the order of their making. So each block notes the span of numbers that it
covered, and the node whose backward asks for the recomputation tells which blocks were open back then.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from layerswap import torch_private
from layerswap.errors import LayerSwapError
from layerswap.formula import Formula
from layerswap.text import suggest

Value = Tensor | PackedSequence
Values = dict[str, Value]

_REMEMBERED = 4096  # ended blocks per layer; each is a few numbers and weak references
_ORDER = itertools.count()
_KEYS = itertools.count(2)  # compilers treat 0 and 1 as constants
_BY_KEY: weakref.WeakValueDictionary[int, SideInputs] = weakref.WeakValueDictionary()
_CURE = "Call ls.feed inside the checkpointed function."
_OTHER_THREAD = "ls.feed was entered in another thread; feed in the one that calls the model"


class UnknownKeyword(LayerSwapError, TypeError):
    """The stock layers raise TypeError for one."""


class _Weak:
    """A fed value that is not kept alive, and that knows whether it has changed."""

    def __init__(self, value: Value) -> None:
        self.packed = isinstance(value, PackedSequence)
        tensors = value if isinstance(value, PackedSequence) else (value,)
        self.parts = [None if t is None else (weakref.ref(t), torch_private.version(t)) for t in tensors]

    def backs(self, value: Tensor | None) -> bool:
        """Whether `value` is this tensor or an alias of it."""
        tensor = self.parts[0] and self.parts[0][0]()
        return tensor is not None and value is not None and tensor.data_ptr() == value.data_ptr()

    def get(self, name: str) -> Value:
        tensors: list[Any] = [part and part[0]() for part in self.parts]
        for tensor, part in zip(tensors, self.parts, strict=True):
            if part and (tensor is None or torch_private.version(tensor) != part[1]):
                raise LayerSwapError(
                    f"checkpointing needs the side input {name!r} again, but it has been "
                    f"{'freed' if tensor is None else 'changed in place'} since the forward pass. "
                    "Keep the tensor, unchanged, until backward has run."
                )
        return PackedSequence(*tensors) if self.packed else tensors[0]


class Block:
    """One `with feed(...)`."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.order = next(_ORDER)
        self.weak = {name: _Weak(value) for name, value in values.items()}
        self.thread = threading.get_ident()
        self.task = torch_private.backward_task()
        self.context = torch_private.checkpoint_context()
        # A block inside a checkpoint is entered again by the recomputation, and needs no recalling.
        self.recall = self.context == (None, True)
        self.start = torch_private.next_node_number()
        self.end = math.inf

    def close(self) -> None:
        self.values = {}
        self.context = (None, False)
        self.end = torch_private.next_node_number()


@dataclass(eq=False)
class _Replay:
    """The latest recomputation of a running backward pass, for checkpoints nested inside it."""

    task: int
    node: int
    values: Values | None  # None where its calls were fed differently


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.values: Values | None = None  # None outside this thread's blocks
        self.traced: tuple[str, ...] = ()  # the names that compiled code has fed itself


class SideInputs:
    """What has been fed to one layer or call site."""

    def __init__(self) -> None:
        self.own = _OfThread()  # compiled code looks at this and the next four alone
        self.of_all_threads: Values = {}
        self.used = False
        self.key = next(_KEYS)
        self.key_input = torch_private.dynamic_int(self.key)  # so that like blocks share one graph
        _BY_KEY[self.key] = self
        self.open: list[Block] = []
        self.ended: deque[Block] = deque(maxlen=_REMEMBERED)
        self.threads: set[int] = set()
        self.replays: list[weakref.ref[_Replay]] = []

    def enter(self, block: Block) -> None:
        self.open.append(block)
        self.used = True
        self._publish()

    def leave(self, block: Block) -> None:
        self.open.remove(block)
        self._publish()
        if block.recall and block.task is None:
            self.ended.append(block)
            self.threads.add(block.thread)

    def _of_this_thread(self) -> list[Block]:
        return [block for block in self.open if block.thread == threading.get_ident()]

    def _publish(self) -> None:
        mine = self._of_this_thread()
        self.own.values, self.of_all_threads = _merge(mine) if mine else None, _merge(self.open)

    @property
    def now(self) -> Values:
        """A GPU's backward, and so its recomputation, runs in a thread that has no block of its own."""
        return self.of_all_threads if self.own.values is None else self.own.values

    def read(self, inputs: Mapping[str, float], device: torch.device) -> Values:
        """The values of a formula's `inputs` for the call being made."""
        if not torch.compiler.is_compiling():
            node = torch_private.running_node_number()
            values = self._current() if node is None else self._recall(node)
        elif self.used and not torch_private.exporting():
            now, key = self.now, self.key_input
            return {
                name: now[name]
                if name in self.own.traced
                else _guarded(key, name, now.get(name), start, device)
                for name, start in inputs.items()
            }
        else:
            values = self.now
        return {name: values[name] for name in inputs if name in values}

    def _current(self) -> Values:
        mine = self._of_this_thread()
        if self.open and not mine:
            raise LayerSwapError(_OTHER_THREAD)
        for block in mine:
            block.recall |= block.context != torch_private.checkpoint_context()
        return _merge(mine)

    def open_at(self, node: int) -> list[Block]:
        """The blocks that were open when `node` was made, outermost first."""
        blocks = [block for block in self.open if block.recall and block.task is None]
        blocks += itertools.takewhile(
            lambda block: node < block.end or len(self.threads) > 1, reversed(self.ended)
        )
        return sorted((block for block in blocks if block.start <= node < block.end), key=lambda b: b.order)

    def _recall(self, node: int) -> Values:
        task = torch_private.backward_task()
        assert task is not None
        if len(self.ended) == _REMEMBERED and node < self.ended[0].end and len(self.threads) == 1:
            raise LayerSwapError(f"checkpointing needs side inputs from {_REMEMBERED} feeds ago. {_CURE}")
        inside, then = [block for block in self.open if block.task == task], self.open_at(node)
        # Each thread numbers its own nodes, so the spans of two threads cannot be told apart.
        if then and len(self.threads | {block.thread for block in self.open if block.task is None}) > 1:
            raise LayerSwapError(f"checkpointing cannot tell which thread's side inputs it needs. {_CURE}")
        running = [replay for ref in self.replays if (replay := ref())]
        outer = [replay for replay in running if replay.task != task]
        values: Values = {}
        if outer and not then:
            if outer[-1].values is None:
                raise LayerSwapError(f"nested checkpoints cannot tell which side inputs they need. {_CURE}")
            values.update(outer[-1].values)
        weak = {name: value for block in then for name, value in block.weak.items()}
        values.update({name: value.get(name) for name, value in weak.items()})
        values.update(_merge(inside))

        replay = next((replay for replay in running if replay.task == task), None)
        if replay is None:
            replay = _Replay(task, node, values)
            torch_private.keep_during_backward(replay)
            self.replays = [weakref.ref(each) for each in (*running, replay)]
        elif replay.node != node:
            replay.node, replay.values = node, values
        elif replay.values is not None and _identities(replay.values) != _identities(values):
            replay.values = None
        return values


def _merge(blocks: Iterable[Block]) -> Values:
    return {name: value for block in blocks for name, value in block.values.items()}


def _identities(values: Values) -> dict[str, int]:
    return {name: id(v.data if isinstance(v, PackedSequence) else v) for name, v in values.items()}


def with_keywords(formula: Formula, fed: Values, keywords: Mapping[str, Any]) -> Values:
    """A layer's side inputs, in the formula's order. A keyword wins over what was fed, unless it is None."""
    for name, value in keywords.items():
        if name not in formula.inputs:
            known = f"it takes {', '.join(formula.inputs)}" if formula.inputs else "it declares no inputs="
            raise UnknownKeyword(
                f"{formula.name} has no side input {name!r}; {known}.{suggest(name, formula.inputs)}"
            )
        if not (value is None or isinstance(value, (Tensor, PackedSequence))):
            raise LayerSwapError(f"the side input {name!r} must be a tensor, not a {type(value).__name__}")
    given = fed | {name: value for name, value in keywords.items() if value is not None}
    return {name: given[name] for name in formula.inputs if name in given}


def keep_alive(values: Values, result: Tensor) -> None:
    """Let `values` live as long as the graph of `result`, whose recomputation may need them."""
    if values and not torch.compiler.is_compiling():
        if hasattr(result, "when_computed"):  # a folded layer's
            result.when_computed(partial(keep_alive, values))
            return
        node = (result if result._base is None else result._base).grad_fn
        if node is not None:
            node.metadata["layerswap.fed"] = values  # type: ignore[index]


def _guarded(key: int, name: str, value: Value | None, default: float, device: torch.device) -> Value:
    """What compiled code reads. It cannot recall, so a checkpoint around it must find the same feed open."""
    if value is None:
        return torch.full((), default, dtype=torch.float64, device=device).add(
            _check_feed(key, name, None, device)
        )
    if isinstance(value, PackedSequence):
        return value
    return value.add(_check_feed(key, name, value.detach(), value.device))


@torch.library.custom_op("layerswap::check_feed", mutates_args=())
def _check_feed(key: int, name: str, value: Tensor | None, device: torch.device) -> Tensor:
    """False, to be added to the value so that no compiler drops the check."""
    node, fed = torch_private.running_node_number(), _BY_KEY.get(key) or SideInputs()
    if node is None:
        blocks = [block for block in fed.open if name in block.weak]
        threads = {block.thread for block in blocks if block.weak[name].backs(value)}
        if threads and threading.get_ident() not in threads:
            raise LayerSwapError(_OTHER_THREAD)
    elif not any(block.task is not None for block in fed.open):
        then = [block.weak[name] for block in fed.open_at(node) if name in block.weak]
        now = [block.weak[name] for block in fed.open if name in block.weak]
        if not any(one.backs(value) for one in then) and (then or any(one.backs(value) for one in now)):
            raise LayerSwapError(
                f"a checkpoint around compiled code cannot recall the side input {name!r}. "
                "Run backward inside the ls.feed block, or put the checkpoint inside the compiled code."
            )
    return torch.zeros((), dtype=torch.bool, device=device)


@_check_feed.register_fake
def _fake_check_feed(key: int, name: str, value: Tensor | None, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.bool, device=device)


def is_one(size: int) -> bool:
    """Not if it is dynamic, and only an export's example has 1."""
    if not torch.compiler.is_compiling():
        return size == 1
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which loads sympy

    return statically_known_true(size == 1)


def fit(name: str, value: Value, shape: tuple[int, ...], axes: str) -> Tensor:
    """`value` expanded to `shape`, or an error that says what was expected."""
    if isinstance(value, PackedSequence):
        raise LayerSwapError(f"the side input {name!r} is packed, but the layer's input is not")
    if value.dim() not in (0, len(shape)) or any(
        not (is_one(size) or size == wanted or size == 1)
        for size, wanted in zip(value.shape, shape, strict=False)
    ):
        raise LayerSwapError(
            f"side input {name!r} has shape {list(value.shape)}, but this layer needs {list(shape)}: {axes}"
        )
    return value.expand(shape)
