"""Fake tensors and symbolic sizes, on which formulas and steps are traced."""

from __future__ import annotations

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from layerswap.torch_private import private

T = TypeVar("T")
without_dispatch_modes: Callable[[], Any] = private("torch.utils._python_dispatch._disable_current_modes")


def isolated(fn: Callable[[], T]) -> T:
    """Run `fn` free of the caller's modes (no_grad, autocast, fake tensors, a compiler's tracing).

    Another thread has none of them, except those of `torch.export`, which are global.
    """
    with without_dispatch_modes():
        return _tracing_thread(os.getpid()).submit(modes_restored()(fn)).result()


@contextmanager
def modes_restored() -> Iterator[None]:
    """Dynamo's graphs switch gradients and autocast by plain calls, which an error leaves unpaired."""
    with torch.set_grad_enabled(torch.is_grad_enabled()), torch._C._PreserveDispatchKeyGuard():
        yield


@cache
def _tracing_thread(process: int) -> ThreadPoolExecutor:
    # Only one, since make_fx patches globals. It must stay alive: without a GPU, torch 2.11 keeps a pointer
    # into the first thread that made fake tensors.
    return ThreadPoolExecutor(1, thread_name_prefix="layerswap-trace")


def symbolic_sizes(hints: Mapping[str, int]) -> tuple[Any, dict[str, Any]]:
    """A fake tensor mode, and a symbolic size in it for each name."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    example = torch.empty(tuple(hints.values()), device="meta")
    return mode, dict(zip(hints, mode.from_tensor(example, static_shapes=False).shape, strict=True))


def forget_symbolic_sizes(shape_env: Any) -> None:
    """Its caches lie on the class or lead back to it through C++, and would keep it alive for ever."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shape_env.fake_tensor_cache.clear()
    for method in vars(ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()


def on_size_decision(shape_env: Any, callback: Callable[[str], None]) -> None:
    """Call `callback`, with the file that asks, whenever a symbolic size decides a Python value."""
    stock, inside = shape_env.evaluate_sym_node, (torch.__file__, torch.fx.experimental.sym_node.__file__)

    def evaluate(node: Any, *args: Any, **kwargs: Any) -> Any:
        if node.hint is not None and node.expr.free_symbols:
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
            callback(next(file for file in files if file not in inside))
        return stock(node, *args, **kwargs)

    shape_env.evaluate_sym_node = evaluate


@contextmanager
def symbolic_friendly() -> Iterator[None]:
    """Use the forms of operations that take symbolic sizes, and differentiate views without their strides."""
    from torch._dispatch.python import enable_python_dispatcher

    with enable_python_dispatcher(), torch.autograd.grad_mode._force_original_view_tracking(True):
        yield


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions())


def is_fake(tensor: torch.Tensor) -> bool:
    from torch._subclasses.fake_tensor import is_fake

    return is_fake(tensor)


def is_subclass(tensor: torch.Tensor) -> bool:
    """Whether its class computes in a way of its own, as a DTensor's does. Those of tracing do not."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    return type(tensor) not in (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each shape error, even one that is caught."""
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()
    logger.addFilter(of_other_threads := lambda record: record.thread != thread)
    try:
        yield
    finally:
        logger.removeFilter(of_other_threads)


def needs_real_data(error: BaseException) -> bool:
    """Whether `error` says that a fake tensor cannot stand in for a real one."""
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(
        error,
        GuardOnDataDependentSymNode
        | fake_tensor.DataDependentOutputException
        | fake_tensor.DynamicOutputShapeException
        | fake_tensor.UnsupportedOperatorException,
    )


def mutates(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def named_arguments(node: Any) -> dict[str, Any]:
    """Those of a call of an ATen op in a graph, with the defaults of the rest."""
    defaults = {argument.name: argument.default_value for argument in node.target._schema.arguments}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def size_hint(size: Any) -> int:
    """A symbolic size's value in the example, without fixing it. One that depends on data gets any."""
    hint = size if isinstance(size, int) else size.node.hint
    return 2 if hint is None else int(hint)
