"""`vmap` for any formula, including those with a `torch.autograd.Function` that was not written for it."""

from __future__ import annotations

import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd import Function

from layerswap.programs.call import Tensors

_STOCK_APPLY = vars(Function)["apply"]
_inside: list[int] = []  # the threads that are in a formula, once for each level
_lock = threading.Lock()
# The users' Functions that `vmap` has refused. Each has an `apply` of ours for as long as a formula runs.
_refused: WeakSet[Any] = WeakSet()


def mapped(fn: Callable[[Tensors], Tensors]) -> Callable[[Tensors], Tensors]:
    """`fn` over the first dimension of each operand."""

    def over(operands: Tensors) -> Tensors:
        try:
            with inside_formula():
                return torch.vmap(fn, randomness="different")(operands)
        except RuntimeError as error:
            if not any(word in str(error) for word in ("vmap", "functorch", "Batching rule", "have storage")):
                raise
            functions = _unadapted_functions(error)
        if functions:
            with _lock:
                _refused.update(functions)
            return over(operands)
        # Boolean indexing and .item() have no batched form.
        rows = zip(*(tensor.unbind() for tensor in operands.values()), strict=True)
        results = [fn(dict(zip(operands, row, strict=True))) for row in rows]
        return {name: torch.stack([result[name] for result in results]) for name in results[0]}

    return over


def _unadapted_functions(error: BaseException) -> set[Any]:
    """The Functions that the failing code names. torch's error does not say which it refused."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    named: list[Any] = []
    for frame in frames[-2:]:  # in torch 2.11 the last is that of `Function.apply`
        names = frame.f_code.co_names
        holders = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
        named += [
            *holders,
            *(inspect.getattr_static(holder, name, None) for holder in holders for name in names),
        ]
    functions = {cls for cls in named if isinstance(cls, type) and issubclass(cls, Function)}
    return {
        cls
        for cls in functions - {Function, *_refused}
        if not _is_ready(cls) and "apply" not in vars(cls) and not cls.__module__.startswith("torch.")
    }


def _is_ready(cls: Any) -> bool:
    return bool(cls.generate_vmap_rule or cls.vmap is not Function.vmap)


def in_formula() -> bool:
    return threading.get_ident() in _inside


@contextmanager
def inside_formula() -> Iterator[None]:
    with _lock:
        _inside.append(threading.get_ident())
        for cls in _refused:
            cls.apply = classmethod(_apply)
    try:
        yield
    finally:
        with _lock:
            _inside.remove(threading.get_ident())
            for cls in () if _inside else _refused:
                if "apply" in vars(cls):
                    del cls.apply


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_ready(cls) or not in_formula():
        return _STOCK_APPLY.__get__(None, cls)(*args, **kwargs)
    return _apply_adapted(cls, args, kwargs)


class _Context(SimpleNamespace):
    """Stands in for autograd's `ctx`, and remembers what was put on it."""

    saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.__constant__ = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Gradients are always materialised here, which every backward accepts."""


def _apply_adapted(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `cls` in the form that `vmap` accepts: all it keeps is among its inputs and outputs."""
    notes = _Context(needs_input_grad=tuple(isinstance(arg, Tensor) for arg in args))
    shape = SimpleNamespace()

    def forward(*inputs: Any) -> tuple[Any, ...]:
        if cls.setup_context is Function.setup_context:
            result = cls.forward(notes, *inputs, **kwargs)
        else:
            result = cls.forward(*inputs, **kwargs)
            cls.setup_context(notes, inputs, result)
        shape.single = not isinstance(result, tuple)
        results = (result,) if shape.single else result
        shape.results, shape.saved = len(results), len(notes.saved_tensors)
        shape.attributes = [name for name, value in vars(notes).items() if isinstance(value, Tensor)]
        kept = [*notes.saved_tensors, *(vars(notes).pop(name) for name in shape.attributes)]
        known = [*inputs, *results]
        extra = [t for t in kept if t is not None and not any(t is other for other in known)]
        places = {id(value): at for at, value in reversed(list(enumerate([*known, *extra])))}
        shape.places = [None if tensor is None else places[id(tensor)] for tensor in kept]
        shape.constant = [places[id(t)] for t in (*vars(notes).pop("__constant__", ()), *extra)]
        notes.saved_tensors = ()
        return tuple(value.clone() for value in (*results, *extra))

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        everything = [*inputs, *output]
        ctx.mark_non_differentiable(*(everything[at] for at in shape.constant))
        ctx.save_for_backward(*(everything[at] for at in shape.places if at is not None))

    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved = iter(ctx.saved_tensors)
        kept = [None if at is None else next(saved) for at in shape.places]
        context = _Context(**vars(notes), **dict(zip(shape.attributes, kept[shape.saved :], strict=True)))
        context.saved_tensors = tuple(kept[: shape.saved])
        return cls.backward(context, *grads[: shape.results])

    functions: list[Callable[..., Any]] = [forward, setup_context, backward]
    methods = {fn.__name__: staticmethod(fn) for fn in functions}
    results = type(cls.__name__, (Function,), {"generate_vmap_rule": True, **methods}).apply(*args)  # type: ignore[attr-defined]
    return results[0] if shape.single else results[: shape.results]
