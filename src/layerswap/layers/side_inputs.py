"""The side inputs of one layer, now and when activation checkpointing calls it again."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from layerswap.errors import LayerSwapError
from layerswap.formula import Formula
from layerswap.runtime.recall import note, recall
from layerswap.text import suggest
from layerswap.torch_private.compiling import dynamic_int
from layerswap.torch_private.modes import is_exporting, version_of
from layerswap.torch_private.recomputing import checkpoints, is_compiled_graph

SideValue = Tensor | PackedSequence
Sides = dict[str, SideValue]

_KEYS = itertools.count(2)  # compilers treat 0 and 1 as constants
_BY_KEY: weakref.WeakValueDictionary[int, SideInputs] = weakref.WeakValueDictionary()
_OTHER_THREAD = "ls.feed was entered in another thread; feed in the one that calls the model"


class UnknownKeyword(LayerSwapError, TypeError):
    """The stock layers raise TypeError for one."""


class Feed:
    """One `with feed(...)`."""

    def __init__(self, values: Sides) -> None:
        self.values, self.thread, self.around = values, threading.get_ident(), checkpoints()


class _Noted(NamedTuple):
    value: SideValue
    version: int


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.values: Sides | None = None  # None outside this thread's blocks
        self.traced: tuple[str, ...] = ()  # the names that compiled code has fed itself


class SideInputs:
    """What has been fed to one layer or call site."""

    def __init__(self) -> None:
        self.own = _OfThread()  # compiled code looks at this and the next four alone
        self.of_all_threads: Sides = {}
        self.used = False
        self.key = next(_KEYS)
        self.key_input = dynamic_int(self.key)  # so that like blocks share one graph
        _BY_KEY[self.key] = self
        self.open: list[Feed] = []

    def enter(self, feed: Feed) -> None:
        self.open.append(feed)
        self.used = True
        self._publish()

    def leave(self, feed: Feed) -> None:
        self.open.remove(feed)
        self._publish()

    def _of_this_thread(self) -> list[Feed]:
        return [feed for feed in self.open if feed.thread == threading.get_ident()]

    def _publish(self) -> None:
        mine = self._of_this_thread()
        self.own.values, self.of_all_threads = _merge(mine) if mine else None, _merge(self.open)

    @property
    def now(self) -> Sides:
        """A GPU's backward, and so its recomputation, runs in a thread that has no block of its own."""
        return self.of_all_threads if self.own.values is None else self.own.values

    def read(self, inputs: Mapping[str, float], device: torch.device) -> Sides:
        """The values of a formula's `inputs` for the call being made."""
        if not torch.compiler.is_compiling():
            values = self.of_this_call()
        elif self.used and not is_exporting():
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

    def of_this_call(self, name: str | None = None) -> Sides:
        """What is fed now, or in a recomputation what was fed then. Compiled code asks for one `name`."""
        around, feeds, key = checkpoints(), self._of_this_thread(), (self, name)
        recalled: dict[str, _Noted] | None = recall(around, key)
        if around.recomputed is not None:  # which enters again the feeds that lie inside the checkpoint
            feeds = [feed for feed in feeds if feed.around.recomputation == around.recomputation]
            if recalled is None and self.used and not (feeds or name):
                raise LayerSwapError(
                    "a backward calls a layer that has side inputs, and cannot tell what its forward "
                    "was fed. Call ls.feed inside the checkpointed function."
                )
        elif self.open and not feeds:
            raise LayerSwapError(_OTHER_THREAD)
        for checkpoint in around.running:
            outside = _merge(feed for feed in feeds if checkpoint not in feed.around.running)
            noted = {name: _Noted(value, version_of(_data(value))) for name, value in outside.items()}
            note(checkpoint, key, (recalled or {}) | noted)
        return {name: _unchanged(name, noted) for name, noted in (recalled or {}).items()} | _merge(feeds)


def _merge(feeds: Iterable[Feed]) -> Sides:
    return {name: value for feed in feeds for name, value in feed.values.items()}


def _data(value: SideValue) -> Tensor:
    return value.data if isinstance(value, PackedSequence) else value


def _unchanged(name: str, noted: _Noted) -> SideValue:
    if version_of(_data(noted.value)) != noted.version:
        raise LayerSwapError(
            f"checkpointing needs the side input {name!r} again, but it has been changed in place since the "
            "forward pass. Keep the tensor unchanged until backward has run."
        )
    return noted.value


def with_keywords(formula: Formula, fed: Sides, keywords: Mapping[str, Any]) -> Sides:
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


def _guarded(key: int, name: str, value: SideValue | None, default: float, device: torch.device) -> SideValue:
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
    recomputed = checkpoints().recomputed
    if (fed := _BY_KEY.get(key)) and not is_compiled_graph(recomputed):  # a graph saves what it read
        then = fed.of_this_call(name).get(name)
        if recomputed is not None and _address(then) != _address(value):
            raise LayerSwapError(
                f"a checkpoint around compiled code cannot recall the side input {name!r}. "
                "Run backward inside the ls.feed block, or put the checkpoint inside the compiled code."
            )
    return torch.zeros((), dtype=torch.bool, device=device)


def _address(value: SideValue | None) -> int | None:
    return None if value is None else _data(value).data_ptr()


@_check_feed.register_fake
def _fake_check_feed(key: int, name: str, value: Tensor | None, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.bool, device=device)


def is_one(size: int) -> bool:
    """Not if it is dynamic, and only an export's example has 1."""
    if not torch.compiler.is_compiling():
        return size == 1
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which loads sympy

    return statically_known_true(size == 1)


def fit(name: str, value: SideValue, shape: tuple[int, ...], axes: str) -> Tensor:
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
