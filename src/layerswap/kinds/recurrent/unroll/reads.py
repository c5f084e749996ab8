"""What a step read from Python while it was traced, as a function that tells whether that is still the same.

While the step runs, a profiler notes each function that it enters. From the step, its constants and those
functions' globals, the guard then follows every attribute that any of that code names. It checks types and
values, not identities, so a new lambda or a second instance of a module passes it too, and it keeps no tensor
alive.
"""

from __future__ import annotations

import dis
import enum
import gc
import random
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from layerswap.frames import is_library, is_users
from layerswap.trace.arrays import Unsupported

_VALUES = (
    bool,
    int,
    str,
    bytes,
    complex,
    range,
    slice,
    frozenset,
    torch.dtype,
    torch.device,
    torch.Size,
    np.generic,
)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple", *_REGISTRIES}
_UNSEEN = {"environ", "getenv", "globals", "is_grad_enabled", "is_inference_mode_enabled"}
# Native state that moves as it is read.
_MOVING = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_PER_THREAD = (ContextVar, threading.local)  # a step is traced in a thread of its own
_CACHED = type(cache(len))
_CLOCKS = ("time", "datetime")
_MACHINERY = ("importlib", "logging", "warnings", "tqdm")  # fx runs a graph under a hidden progress bar
# Library classes whose reads are noted as they run, or that give a step no numbers.
_NOT_FOLLOWED = ("torch.nn.", "torch._", "torch.fx.", *_MACHINERY)
_MOST_CHECKS = 20_000

# From the step, its constants and the batch size.
Guard = Callable[[Any, tuple[Any, ...], Any], "tuple[Tensor, ...] | None"]


def always(*_: object) -> tuple[()]:
    return ()


class Wanted(NamedTuple):
    """How the trace treats a tensor that the step used."""

    tensor: Tensor
    batched: bool
    learns: bool


class Reads:
    """`refused` holds functions that a step cannot be traced through, and why."""

    def __init__(self, refused: Mapping[CodeType, str]) -> None:
        self.refused = refused
        self.seen: dict[CodeType, bool] = {}
        self.names: set[str] = set()
        self.users_names: set[str] = set()
        self.scopes: dict[CodeType, dict[str, Any]] = {}  # the globals of the user's functions that ran
        self.pinned: dict[int, Any] = {}  # what a replay reads again, and so must be the same object
        self.listed: dict[int, Any] = {}  # the modules whose children or parameters were gone through

    @contextmanager
    def watching(self, also: Callable[[FrameType, str, Any], None] | None = None) -> Iterator[None]:
        def on_event(frame: FrameType, event: str, arg: Any) -> None:
            if event == "call" and self.seen.get(frame.f_code, True):
                self._on_call(frame)
            if also:
                also(frame, event, arg)

        before, collecting = sys.getprofile(), gc.isenabled()
        gc.disable()  # its callbacks would be taken for the step's
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(before)
            if collecting:
                gc.enable()

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code not in self.seen:
            if code in self.refused:
                raise Unsupported(self.refused[code])
            if is_users(frame) and _serves_torch(frame):
                return
            self.seen[code] = self._note(frame)
        if self.seen[code]:
            own = frame.f_locals
            if code is nn.Module.__getattr__.__code__:
                self.names.add(own["name"])
            elif "self" in own:
                self.listed[id(own["self"])] = own["self"]

    def _note(self, frame: FrameType) -> bool:
        """Returns whether each call of this code reaches into a module's registries."""
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        if not (
            is_users(frame) or home.startswith("torch.nn.") or code.co_filename.startswith("<eval_with_key>")
        ):
            return False
        names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
        self.names |= names.difference(_REGISTRIES)
        if is_users(frame):
            self.users_names |= set(code.co_names)
            self.scopes[code] = frame.f_globals
        return code is nn.Module.__getattr__.__code__ or not names.isdisjoint(_REGISTRIES)

    def guard(
        self, step: Any, constants: tuple[Any, ...], wanted: list[Wanted]
    ) -> tuple[Guard, list[str] | None]:
        """The guard returns the `wanted` tensors. Their names come too, unless it cannot find them all."""
        writer = _Writer(self, wanted)
        self._write(writer, step, constants)
        found = [writer.visited.get(id(one.tensor)) for one in wanted]
        names = None if None in found else [one[1] for one in found if one]
        return writer.finished([one[0] for one in found if one]), names

    def partial_guard(self, step: Any, constants: tuple[Any, ...], wanted: list[Wanted]) -> Guard:
        """As far as it can be checked, which tells a refused step from others with the same code."""
        writer = _Writer(self, wanted)
        with suppress(Unsupported):
            self._write(writer, step, constants)
        return writer.finished([]) if len(writer.lines) <= _MOST_CHECKS else always

    def _write(self, writer: _Writer, step: Any, constants: tuple[Any, ...]) -> None:
        writer.visit("step", step, "step")
        writer.visit("constants", constants, "constants")
        for code, scope in self.scopes.items():
            writer.attributes(writer.constant(scope), scope, _globals(code), "")
            for name in sorted(_imports(code) & sys.modules.keys()):
                writer.visit(writer.constant(sys.modules[name]), sys.modules[name], name)
        hooks = vars(nn.modules.module)
        writer.attributes(
            writer.constant(hooks), hooks, {n for n in self.names if n.startswith("_global_")}, ""
        )

    @property
    def unseen(self) -> set[str]:
        """Sources of numbers that the step's code names, and that no guard can watch."""
        return self.users_names & _UNSEEN


def _serves_torch(frame: FrameType) -> bool:
    """Whether it runs for torch and not for the step, as an import hook or a log handler does."""
    for caller, _ in traceback.walk_stack(frame):
        home = str(caller.f_globals.get("__name__"))
        if home.partition(".")[0] in _MACHINERY:
            return True
        if home.startswith(__package__):
            break
    return False


def _globals(code: CodeType) -> set[str]:
    return {one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _reads_state(function: Any) -> bool:
    """Whether its result may depend on more than its arguments."""
    if not isinstance(function, FunctionType) or function.__closure__:
        return True
    scope = function.__globals__
    read = [scope[name] for name in _globals(function.__code__) & scope.keys()]
    return not all(isinstance(one, ModuleType) and is_library(one.__name__) for one in read)


def _imports(code: CodeType) -> set[str]:
    return {one.argval for one in dis.get_instructions(code) if one.opname == "IMPORT_NAME"}


def _memory(value: Any) -> bytes | None:
    """Of an `array.array`, a `bytearray` or a shared ctypes value."""
    try:
        return bytes(memoryview(value))
    except TypeError:
        return None


class _Writer:
    def __init__(self, reads: Reads, wanted: list[Wanted]) -> None:
        self.reads, self.wanted = reads, {id(one.tensor): one for one in wanted}
        self.everything = not reads.users_names.isdisjoint(_REFLECTION)  # a name may have been computed
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"Tensor": Tensor}
        self.visited: dict[int, tuple[str, str, Any]] = {}  # each object's variable and path, by its id

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def check(self, condition: str) -> None:
        if len(self.lines) > _MOST_CHECKS:
            raise Unsupported("it can reach too many Python objects to check them on each call")
        self.lines.append(f"if not ({condition}): return None")

    def finished(self, results: list[str]) -> Guard:
        body = "".join(
            f"    {line}\n" for line in (*self.lines, f"return ({''.join(f'{r}, ' for r in results)})")
        )
        text = f"def guard(step, constants, batch):\n  try:\n{body}"
        text += "  except (AttributeError, LookupError, ValueError):\n    return None"
        exec(compile(text, "<layerswap guard>", "exec"), self.constants)
        return self.constants["guard"]  # type: ignore[no-any-return]

    def visit(self, expression: str, value: Any, path: str) -> None:
        if value is None or isinstance(value, bool | enum.Enum) or value is Ellipsis:
            return self.check(f"{expression} is {self.constant(value)}")
        if isinstance(value, float):  # its text tells 0.0 from -0.0, and equals itself for NaN
            test = f"== {self.constant(value)}" if value == value != 0 else f".hex() == {value.hex()!r}"
            return self.check(f"isinstance({expression}, float) and {expression} {test}")
        if isinstance(value, _VALUES):
            return self.check(
                f"type({expression}) is {self.constant(type(value))} "
                f"and {expression} == {self.constant(value)}"
            )
        if id(value) in self.visited and type(value) is not tuple:
            return self.check(f"{expression} is {self.visited[id(value)][0]}")
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        self.lines.append(f"{(own := f'v{len(self.lines)}')} = {expression}")
        self.visited[id(value)] = own, path, value
        if isinstance(value, Tensor):
            return self._tensor(own, value, path)
        is_fixed = isinstance(value, type | ModuleType | BuiltinFunctionType)
        if not is_fixed:
            self.check(f"type({own}) is {self.constant(type(value))}")
        if isinstance(value, _MOVING) or home in _CLOCKS:
            raise Unsupported(
                f"it uses {path}, whose values a kernel would read only once; pass them as one of xs"
            )
        if isinstance(value, _PER_THREAD):
            raise Unsupported(
                f"it uses {path}, which each thread has for itself; pass the value as a constant"
            )
        if isinstance(value, _CACHED) and not is_library(str(home)) and _reads_state(value.__wrapped__):
            raise Unsupported(f"it uses {path}, whose cache no guard can see; pass the value as a constant")
        if is_fixed:
            return self._fixed(own, value, path)
        if isinstance(value, FunctionType):
            return self._function(own, value, path)
        if id(value) in self.reads.pinned and not isinstance(value, MethodType | partial):
            self.check(f"{own} is {self.constant(value)}")
        self._object(own, value, path)

    def _tensor(self, own: str, value: Tensor, path: str) -> None:
        self.check(f"isinstance({own}, Tensor)")
        if wanted := self.wanted.get(id(value)):
            sizes = tuple(map(int, value.shape[wanted.batched :]))
            self.check(f"{own}.shape == {f'(batch, *{sizes})' if wanted.batched else sizes}")
            self.check(
                f"{own}.dtype is {self.constant(value.dtype)} "
                f"and {own}.device == {self.constant(value.device)}"
            )
            if not wanted.learns or "requires_grad" in self.reads.users_names:
                self.check(f"{own}.requires_grad is {value.requires_grad}")
        names = self.reads.names if self.everything else self.reads.users_names & vars(value).keys()
        self.attributes(f"{own}.__dict__", vars(value), names.difference(dir(Tensor)), path)

    def _fixed(self, own: str, value: Any, path: str) -> None:
        if isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
            self.check(f"{own}.__name__ == {value.__name__!r}")  # such as `table.get`
            return self.visit(f"{own}.__self__", value.__self__, path)
        self.check(f"{own} is {self.constant(value)}")
        if isinstance(value, type):
            self._classes(value)
        elif isinstance(value, ModuleType) and not is_library(value.__name__):
            self.attributes(f"{own}.__dict__", vars(value), self.reads.users_names, path)

    def _classes(self, kind: type) -> None:
        for cls in kind.__mro__:
            if not is_library(cls.__module__) and id(cls.__mro__) not in self.visited:
                self.visited[id(cls.__mro__)] = "", "", cls
                names = self.reads.names | {name for name, item in vars(cls).items() if self._ran(item)}
                names |= {name for name in vars(cls) if self.everything and not name.startswith("_")}
                own = {name for name in names if not name.startswith("__") or self._ran(vars(cls).get(name))}
                self.attributes(f"{self.constant(cls)}.__dict__", vars(cls), own, cls.__name__)

    def _ran(self, item: Any) -> bool:
        return getattr(getattr(item, "__func__", item), "__code__", None) in self.reads.seen

    def _function(self, own: str, value: FunctionType, path: str) -> None:
        self.check(f"{own}.__code__ is {self.constant(value.__code__)}")
        if value.__code__ not in self.reads.seen or value.__module__ == "torch.nn.functional":
            return
        self.check(f"{own}.__globals__ is {self.constant(value.__globals__)}")
        for at, (name, cell) in enumerate(
            zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        ):
            if cell != type(cell)():
                self.visit(f"{own}.__closure__[{at}].cell_contents", cell.cell_contents, name)
        for name in ("__defaults__", "__kwdefaults__"):
            self.visit(f"{own}.{name}", getattr(value, name), path)
        self.attributes(f"{own}.__dict__", vars(value), self.reads.users_names, path)

    def _object(self, own: str, value: Any, path: str) -> None:
        parts = {
            MethodType: ("__func__", "__self__"),
            partial: ("func", "args", "keywords"),
            staticmethod: ("__func__",),
            classmethod: ("__func__",),
            property: ("fget",),
        }.get(type(value))
        if parts:
            for name in parts:
                self.visit(f"{own}.{name}", getattr(value, name), path)
            return
        if isinstance(value, weakref.ref):
            return self.visit(f"{own}()", value(), path)
        if isinstance(value, tuple | list | deque):
            self.check(f"len({own}) == {len(value)}")
            for at, item in enumerate(value):
                self.visit(f"{own}[{at}]", item, f"{path}.{at}")
        elif isinstance(value, dict | MappingProxyType):
            self._entries(own, value, path)
        elif isinstance(value, set):
            self.check(f"{own} == {self.constant(set(value))}")
        elif isinstance(value, np.ndarray):
            self.check(
                f"({own}.shape, {own}.dtype, {own}.tobytes()) "
                f"== {self.constant((value.shape, value.dtype, value.tobytes()))}"
            )
        elif (memory := _memory(value)) is not None:
            self.check(f"bytes({own}) == {self.constant(memory)}")
        elif not (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
            self.check(f"{own} is {self.constant(value)}")
        self._classes(type(value))
        names = self.reads.names | self._library_names(type(value))
        for name in sorted(dir(type(value)) if self.everything else names):
            slot = getattr(type(value), name, None)
            if isinstance(slot, MemberDescriptorType) and not name.startswith("__") and hasattr(value, name):
                self.visit(f"{own}.{name}", getattr(value, name), f"{path}.{name}")
        if isinstance(getattr(value, "__dict__", None), dict) and type(value).__name__ != "OrderedDict":
            self._instance(own, value, names, path)

    def _library_names(self, kind: type) -> set[str]:
        """What a library's object reads of itself, as a scheduler does for `get_last_lr`."""
        classes = [
            c for c in kind.__mro__ if is_library(c.__module__) and not c.__module__.startswith(_NOT_FOLLOWED)
        ]
        methods = (getattr(item, "fget", item) for cls in classes for item in vars(cls).values())
        ran = (one.__code__ for one in methods if isinstance(one, FunctionType) and self._ran(one))
        return {name for code in ran for name in code.co_names}

    def _instance(self, own: str, value: Any, names: set[str], path: str) -> None:
        fields, is_module = vars(value), isinstance(value, nn.Module)
        if (
            is_library(type(value).__module__)
            and callable(value)
            and not (is_module or "__wrapped__" in fields)
        ):
            self.check(f"{own} is {self.constant(value)}")
            return self.attributes(f"{own}.__dict__", fields, names & fields.keys(), path)
        everything = self.everything and not isinstance(value, torch.fx.GraphModule)
        if everything:
            self.check(f"len({own}.__dict__) == {len(fields)}")
        plain = {name for name in fields if name not in _REGISTRIES and everything}
        self.attributes(f"{own}.__dict__", fields, names | plain, path)
        for registry in _REGISTRIES if is_module else ():
            where = f"{own}.__dict__[{registry!r}]"
            if everything or id(value) in self.reads.listed:
                self._entries(where, fields[registry], path)
            else:
                self.attributes(where, fields[registry], names, path)

    def _entries(self, expression: str, value: Mapping[Any, Any], path: str) -> None:
        self.check(f"[*{expression}] == {self.constant([*value])}" if value else f"not {expression}")
        for key, item in value.items():
            self.visit(f"{expression}[{self.constant(key)}]", item, f"{path}.{key}")

    def attributes(self, expression: str, fields: Mapping[str, Any], names: set[str], path: str) -> None:
        """One that is missing now would hide another, such as a class's default, if it appeared."""
        if path and (missing := frozenset(names - fields.keys())):
            self.check(f"{self.constant(missing)}.isdisjoint({expression})")
        for name in sorted(names & fields.keys()):
            self.visit(f"{expression}[{name!r}]", fields[name], f"{path}.{name}".lstrip("."))
