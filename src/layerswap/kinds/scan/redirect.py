"""Copies of a method and of the helpers that it calls, in which each scan function is another.

The originals and their modules stay as they are, so other instances of the class run as before.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from layerswap.bytecode import closure_of, instructions_of, names_in
from layerswap.kinds.scan.published import Published, package_of, published
from layerswap.kinds.scan.table import FORMS, PACKAGES

LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}  # their globals lead to no scan
_ONLY_DISPATCH = ("transformers", "kernels", "torch", *PACKAGES)  # their decorators leave the maths alone
# Where a function finds a value: the number of a cell of its closure, or a global's name and attributes.
Place = int | tuple[str, ...]


class Target(NamedTuple):
    """A scan function, as the code refers to it."""

    outer: Any  # with its decorators
    function: Published
    has_kernel: bool  # whether on CUDA it leads to a hand-written one


class Reached:
    """What `method` refers to, as far as a scan function."""

    def __init__(self, method: FunctionType) -> None:
        self.method = method
        self.refers: dict[Any, dict[Place, Any]] = {}
        self.targets: dict[Any, Target] = {}
        self.names: set[str] = set()  # of all globals and attributes in that code
        self.troubles: list[str] = []
        waiting: list[Any] = [method]
        while waiting:
            value = waiting.pop()
            if value in self.refers or value in self.targets:
                continue
            if value is not method and (target := _as_target(value)):
                self.targets[value] = target
            else:
                self.refers[value] = self._referred_to_by(value)
                waiting += self.refers[value].values()
        self.on_the_way = set(self.targets)
        while (
            more := {f for f, own in self.refers.items() if self.on_the_way & {*own.values()}}
            - self.on_the_way
        ):
            self.on_the_way |= more
        self.troubles += [
            target.function.trouble for target in self.targets.values() if target.function.trouble
        ]
        self.troubles += [
            f"its {function.__name__} assigns to a global, which a copy of it could not"
            for function in self._with_other_globals()
            if any(step.opname == "STORE_GLOBAL" for step in instructions_of(function))
        ]

    def _referred_to_by(self, value: Any) -> dict[Place, Any]:
        if not isinstance(value, FunctionType):
            return {0: inner} if is_code(inner := inner_of(value)) else {}
        cells = enumerate(value.__closure__ or ())
        found: dict[Place, Any] = {at: cell.cell_contents for at, cell in cells if cell != CellType()}
        if package_of(value) not in LIBRARIES:
            self.names |= (names := names_in(value))
            found.update(paths := dict[Any, Any](_members(value.__globals__, names, ())))
            if names & FORMS.keys():
                others = {
                    step.argval
                    for step in instructions_of(value)
                    if step.opname != "LOAD_GLOBAL" and step.opcode in dis.hasname
                }
                self.troubles += [
                    f"it gets {name} from an attribute, or an import in {value.__name__}; make it a global"
                    for name in sorted(others & FORMS.keys() - {path[-1] for path in paths if path[1:]})
                ]
        return {place: one for place, one in found.items() if is_code(one)}

    def _with_other_globals(self) -> Iterator[FunctionType]:
        for function, own in self.refers.items():
            if any(isinstance(place, tuple) and one in self.on_the_way for place, one in own.items()):
                yield function

    def globals_read(self) -> list[tuple[dict[str, Any], str, Any]]:
        """Each scope, name and value that the copies would no longer see change."""
        read = ((f.__globals__, names_in(f)) for f in self._with_other_globals())
        return [(scope, name, scope[name]) for scope, names in read for name in names & scope.keys()]

    def copy(self, stand_in: Callable[[Target], Any]) -> Any:
        """The method, with `stand_in(target)` in the place of each scan function."""
        copies = {value: stand_in(target) for value, target in self.targets.items()}
        functions = [f for f in self.on_the_way - copies.keys() if isinstance(f, FunctionType)]
        own_globals = set(self._with_other_globals())
        copies |= {f: self._unfilled(f, f in own_globals) for f in functions}

        def copy_of(value: Any) -> Any:
            if value in copies:
                return copies[value]
            inner = copy_of(self.refers[value][0])
            return partial(inner, *value.args, **value.keywords) if isinstance(value, partial) else inner

        for function in functions:
            twin = copies[function]
            for place, value in self.refers[function].items():
                if value in self.on_the_way and isinstance(place, int):
                    twin.__closure__[place].cell_contents = copy_of(value)
                elif value in self.on_the_way:
                    _put(twin.__globals__, place, copy_of(value))  # type: ignore[arg-type]
            for name, value in vars(function).items():  # such as `__wrapped__`, which compilers follow
                vars(twin)[name] = copy_of(value) if is_code(value) and value in self.on_the_way else value
        return copies[self.method]

    def _unfilled(self, function: FunctionType, own_globals: bool) -> FunctionType:
        scope = function.__globals__
        # Given a module's name, Dynamo would read that module's globals and not the copy's.
        scope = {name: value for name, value in scope.items() if name != "__name__"} if own_globals else scope
        cells = tuple(
            CellType() if self.refers[function].get(at) in self.on_the_way else cell
            for at, cell in enumerate(function.__closure__ or ())
        )
        twin = FunctionType(
            _new_code(function.__code__), scope, function.__name__, function.__defaults__, cells
        )
        twin.__kwdefaults__, twin.__module__ = function.__kwdefaults__, function.__module__
        twin.__qualname__ = function.__qualname__
        return twin


def wraps_a_function(value: object) -> bool:
    """The `kernels` package wraps a function in a module, to exchange it for a kernel from the hub."""
    return type(value).__init__ is nn.Module.__init__ and hasattr(type(value), "kernel_layer_name")


def is_code(value: object) -> bool:
    return isinstance(value, FunctionType | partial) or wraps_a_function(value)


def inner_of(value: Any) -> Any:
    """The function of a partial, or of a module that wraps one."""
    if isinstance(value, partial):
        return value.func
    cells = getattr(type(value).forward, "__closure__", None) or ()
    held = (cell.cell_contents for cell in cells if cell != CellType())
    return next((one for one in held if isinstance(one, FunctionType)), None)


def _as_target(outer: Any) -> Target | None:
    function, has_kernel = inner_of(outer) if isinstance(outer, nn.Module) else outer, False
    if not (isinstance(function, FunctionType) and function.__name__ in FORMS):
        return None
    while isinstance(inner := getattr(function, "__wrapped__", None), FunctionType):
        if package_of(function) not in _ONLY_DISPATCH:
            return None  # the user's own decorator stays, around our function
        held = closure_of(function).values()
        has_kernel |= any(str(getattr(one, "__module__", "")).partition(".")[0] in PACKAGES for one in held)
        function = inner
    if package_of(function) not in PACKAGES and names_in(function) & FORMS.keys() - {function.__name__}:
        return None  # it only hands the work on
    return Target(outer, published(function), has_kernel or package_of(function) in PACKAGES)


def _new_code(code: CodeType) -> CodeType:
    """Dynamo keeps what it has compiled with the code object, and must not take a copy for its original."""
    return code.replace(
        co_consts=tuple(_new_code(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    )


def _members(
    scope: dict[str, Any], names: set[str], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The values that dotted names made of `names` could stand for."""
    for name in names & scope.keys() - {*path}:
        yield (*path, name), (value := scope[name])
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in LIBRARIES:
            yield from _members(vars(value), names, (*path, name))


def _put(scope: dict[str, Any], path: tuple[str, ...], value: Any) -> None:
    for name in path[:-1]:
        module = ModuleType(scope[name].__name__)
        vars(module).update(vars(scope[name]))
        scope[name], scope = module, vars(module)
    scope[path[-1]] = value
