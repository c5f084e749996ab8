"""A copy of a method that makes its calls of children, activations and sums through a `Folder`.

    y = self.norm(x)              y = folder.child(self.norm, x)
    if self.logs:                 if folder.tested(self.logs):
        print(y)                      folder.settle() or print(folder.read(y))
    return F.relu(y)              return folder.done(folder.child(F.relu, y))

A layer's call may then give a `Held` in the place of its result. Two rules keep that from all other code:

1. A variable that may be a `Held` is unwrapped wherever it is read, except by a step that is its last reader.
2. The held layer runs before anything else does, but for the lookup of a name or an attribute.
"""

from __future__ import annotations

import ast
import inspect
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from layerswap.fold.sources import definition_of, function_from
from layerswap.fold.spellings import ACTIVATIONS, BINARY, SPELLINGS
from layerswap.layers.calls import STOCK_FUNCTIONS

FOLDER = "_layerswap_folder"  # the keyword argument that the copy gains
_METHODS = {name + suffix for name in (*ACTIVATIONS, *BINARY) for suffix in ("", "_")}
_SEE_LOCALS = {"locals", "vars", "eval", "exec", "breakpoint", "_getframe", "currentframe"}
_GETTERS = ("__getattr__", "__getattribute__")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@lru_cache(maxsize=1024)
def rewritten(cls: type, method: FunctionType) -> FunctionType | None:
    """None if the method cannot be copied."""
    code = method.__code__
    if code.co_flags & _SUSPENDS or not code.co_argcount or _SEE_LOCALS.intersection(code.co_names):
        return None
    if hasattr(method, "__wrapped__") or (definition := definition_of(method)) is None:
        return None
    rewriter = _Rewriter(cls, method, definition)
    definition.body = [*rewriter.block(definition.body, set()), _settle()]
    definition.args.kwonlyargs.append(ast.arg(FOLDER))
    definition.args.kw_defaults.append(None)
    try:
        copy = function_from(definition, method)
    except (SyntaxError, ValueError):  # a variable stands where no call may, as in a pattern
        return None
    has_private_names = {*code.co_names} <= {*copy.__code__.co_names, *_METHODS}  # such as `_Block__x`
    return copy if has_private_names else None


def _folder(method: str, *args: ast.expr, at: ast.AST | None = None) -> ast.Call:
    call = ast.Call(ast.Attribute(ast.Name(FOLDER, ast.Load()), method, ast.Load()), [*args], [])
    return ast.copy_location(call, at) if at else call


def _settle() -> ast.stmt:
    return ast.Expr(_folder("settle"))


def _reads(nodes: Iterable[ast.AST]) -> Counter[str]:
    every = [inner for node in nodes for inner in ast.walk(node)]
    names = [node for node in every if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    names += [n.target for n in every if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)]
    return Counter(name.id for name in names)


def _assigned(node: ast.AST) -> str | None:
    """The one variable that a statement assigns."""
    targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
    is_assignment = isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None
    return targets[0].id if is_assignment and len(targets) == 1 and type(targets[0]) is ast.Name else None


class _Unwrapping(ast.NodeTransformer):
    """Rule 1, for code that takes no part in a fold."""

    def __init__(self, held: set[str]) -> None:
        self.held = held

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_held = node.id in self.held and isinstance(node.ctx, ast.Load)
        return _folder("read", node, at=node) if is_held else node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if (name := _assigned(node)) not in self.held:
            return node
        unwrap = ast.Assign(
            [node.target], self.visit(ast.copy_location(ast.Name(str(name), ast.Load()), node))
        )
        return [ast.copy_location(unwrap, node), node]


class _Rewriter:
    def __init__(self, cls: type, method: FunctionType, definition: ast.FunctionDef) -> None:
        code, nodes = method.__code__, [*ast.walk(definition)]
        self.cls, self.globals = cls, method.__globals__
        self.locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        assigned = {name for name in map(_assigned, nodes) if name}
        self.own = code.co_varnames[0]  # `self`
        # An inner function could read a cell variable at any time.
        self.held = assigned.intersection(code.co_varnames) - {*code.co_cellvars, self.own}
        self.unwrap = _Unwrapping(self.held).visit
        self.last_read: set[str] = set()  # the variables that nothing reads after the current statement

    def block(self, body: list[ast.stmt], later: set[str]) -> list[ast.stmt]:
        """`later` are the variables that may be read after the block."""
        live = [later.union(_reads(body[at + 1 :])) for at in range(len(body))]
        return [new for old, after in zip(body, live, strict=True) for new in self._statement(old, after)]

    def _statement(self, node: ast.stmt, later: set[str]) -> list[ast.stmt]:
        name, once = _assigned(node), {name for name, count in _reads([node]).items() if count == 1}
        self.last_read = once - (later - {name})
        match node:
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value) if name in self.held:
                node.value = self._lazy(value)
            case ast.AugAssign(op=ast.Add()) if name in self.held:
                old = ast.copy_location(ast.Name(str(name), ast.Load()), node)
                new = _folder("iadd", self._lazy(old), self._lazy(node.value), at=node)
                node = ast.copy_location(ast.Assign([node.target], new), node)
            case ast.Assign(value=value) | ast.Return(value=ast.expr() as value):
                node.value = self._finished(value)
                if isinstance(node, ast.Assign):
                    node.targets = [*map(self.unwrap, node.targets)]
            case ast.If():
                node.test = self._test(node.test)
                node.body, node.orelse = self.block(node.body, later), self.block(node.orelse, later)
            case ast.For(orelse=[]):
                body = self.block(node.body, later.union(_reads(node.body)))
                node.target, node.iter = self.unwrap(node.target), self.unwrap(node.iter)
                node.body = [*body, _settle()]
                return [_settle(), node]
            case _:  # within `try` and `with` too, a layer must raise where it is called
                new = self.unwrap(node)
                return [_settle(), *(new if isinstance(new, list) else [new])]
        return [node]

    def _lazy(self, node: ast.expr) -> ast.expr:
        """Its value may be a `Held`."""
        match node:
            case ast.Name(id=name) if name in self.last_read:
                return node
            case ast.BinOp(left, ast.Add(), right):
                return _folder("add", self._lazy(left), self._lazy(right), at=node)
            case ast.Call(ast.Attribute(tensor, name), args) if name in _METHODS and self._is_value(tensor):
                call = _folder("method", ast.Constant(name), *self._arguments([tensor, *args]), at=node)
            case ast.Call(callee, [_, *_] as args) if self._may_fold(callee):
                is_simple = len(args) == 1 and not (node.keywords or isinstance(args[0], ast.Starred))
                call = _folder(
                    "child" if is_simple else "call", self.unwrap(callee), *self._arguments(args), at=node
                )
            case _:
                return self._plain(node)
        for word in node.keywords:  # `**` unpacks, which may run code
            call.keywords.append(
                ast.keyword(word.arg, (self._plain if word.arg else self._finished)(word.value))
            )
        return call

    def _arguments(self, args: list[ast.expr]) -> list[ast.expr]:
        return [*map(self._lazy, args[:2]), *map(self._plain, args[2:])]

    def _plain(self, node: ast.expr) -> ast.expr:
        """Its value is the one that the user's code expects."""
        if self._is_lookup(node):
            return self.unwrap(node)  # type: ignore[no-any-return]
        holder: Any
        place: int | str
        # The part that Python evaluates first may finish a fold, as in `F.relu(y).flatten(1)`.
        match node:
            case ast.Call(callee, [first, *_]) if self._is_lookup(callee):
                holder, place = node.args, 0
            case ast.Tuple([first, *_] as holder) | ast.List([first, *_] as holder):
                place = 0
            case ast.Call(func=first) if not self._is_lookup(first):  # and Dynamo needs `super()` as it is
                holder, place = vars(node), "func"
            case ast.BinOp(left=first):
                holder, place = vars(node), "left"
            case ast.Attribute(first) | ast.Subscript(first) | ast.Starred(first):
                holder, place = vars(node), "value"
            case _:
                return ast.BoolOp(ast.Or(), [_folder("settle"), self.unwrap(node)])
        finished = self._finished(first)
        holder[place] = ast.Constant(None)
        self.unwrap(node)
        holder[place] = finished
        return node

    def _finished(self, node: ast.expr) -> ast.expr:
        """As `_plain`, and no layer is left held."""
        is_starred = isinstance(node, ast.Starred)
        return self._plain(node) if is_starred else _folder("done", self._lazy(node), at=node)

    def _test(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.BoolOp(values=values):
                node.values = [*map(self._test, values)]
            case ast.UnaryOp(ast.Not(), operand):
                node.operand = self._test(operand)
            case ast.Compare(left, _, others) if all(map(self._is_lookup, (left, *others))):
                node.left, node.comparators = self._test(left), [*map(self._test, others)]
            case _:
                self.last_read = set()
                return _folder("tested", self._plain(node), at=node)
        return node

    def _is_lookup(self, node: ast.expr) -> bool:
        """Whether evaluating it runs no code of the user's, and reads no tensor's values."""
        match node:
            case ast.Attribute(ast.Name(id=self.own), name):
                is_computed = hasattr(inspect.getattr_static(self.cls, name, None), "__get__")
                return not is_computed and all(
                    getattr(self.cls, n) is getattr(nn.Module, n) for n in _GETTERS
                )
            case ast.Attribute(owner):
                return isinstance(self._global(owner), ModuleType)
        return isinstance(node, ast.Name | ast.Constant)

    def _is_value(self, node: ast.expr) -> bool:
        """Whether it may be a layer's result."""
        return node.id in self.held if isinstance(node, ast.Name) else isinstance(node, ast.Call | ast.BinOp)

    def _may_fold(self, callee: ast.expr) -> bool:
        match callee:
            case ast.Attribute(ast.Call(ast.Name("super"), []), "forward"):
                return True
            case ast.Name(name) if name in self.locals:
                return True
        return self._is_child(callee) or any(
            self._global(callee) is f for f in (*SPELLINGS, *STOCK_FUNCTIONS)
        )

    def _is_child(self, node: ast.expr) -> bool:
        match node:
            case ast.Attribute(ast.Name(id=self.own)):
                return self._is_lookup(node)
            case ast.Subscript(owner, index):
                return self._is_child(owner) and self._is_lookup(index)
        return False

    def _global(self, node: ast.expr) -> object:
        """What a name such as `F.relu` stands for now."""
        match node:
            case ast.Name(name) if name not in self.locals:
                return self.globals.get(name)
            case ast.Attribute(owner, name) if isinstance(module := self._global(owner), ModuleType):
                return vars(module).get(name)
        return None
