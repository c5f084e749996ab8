"""From a function to its syntax tree, and back."""

from __future__ import annotations

import ast
import copy
import linecache
import warnings
from functools import lru_cache
from types import CodeType, FunctionType

from layerswap.bytecode import codes_in


def definition_of(function: FunctionType) -> ast.FunctionDef | None:
    """None unless its source is at hand and compiles to the code that runs: the file may have been edited."""
    code, line = function.__code__, function.__code__.co_firstlineno
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        tree, compiled = _read(text)
    except (SyntaxError, ValueError):
        return None
    for top in tree.body:
        for node in ast.walk(top) if line <= (top.end_lineno or 0) else ():
            if isinstance(node, ast.FunctionDef) and _first_line(node) == line:
                # A notebook compiles each statement of a cell on its own, which can give other bytecode.
                is_current = code in compiled or code in _compiled(ast.Module([top], []))
                return copy.deepcopy(node) if is_current else None
    return None


def function_from(definition: ast.FunctionDef, like: FunctionType) -> FunctionType:
    """With the globals, closure, defaults and line numbers of `like`."""
    code = like.__code__
    cells = dict(zip(code.co_freevars, like.__closure__ or (), strict=True))
    # Private names such as `__x` take the class's name, less its leading underscores.
    owner = "_" + ["", *code.co_qualname.replace("<locals>", "").split(".")][-2]
    module = ast.parse(f"def enclosing({', '.join(cells)}):\n class {owner}: pass")
    next(node for node in ast.walk(module) if isinstance(node, ast.ClassDef)).body = [definition]
    codes = _compiled(ast.fix_missing_locations(module), code.co_filename)
    new = next(one for one in codes if one.co_qualname == f"enclosing.<locals>.{owner}.{code.co_name}")
    closure = tuple(cells[name] for name in new.co_freevars)
    function = FunctionType(new, like.__globals__, like.__name__, like.__defaults__, closure)
    function.__kwdefaults__ = like.__kwdefaults__
    return function


def _first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


@lru_cache(maxsize=16)
def _read(text: str) -> tuple[ast.Module, list[CodeType]]:
    with warnings.catch_warnings(action="ignore"):  # the import has given them
        tree = ast.parse(text)
    return tree, _compiled(tree)


def _compiled(tree: ast.Module, file: str = "") -> list[CodeType]:
    with warnings.catch_warnings(action="ignore"):
        return [*codes_in(compile(tree, file, "exec", dont_inherit=True))]
