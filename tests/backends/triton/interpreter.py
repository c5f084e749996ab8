"""Make Triton's interpreter strict where it would hide a fault, and right where it is wrong.

Every access must fall inside a tensor that the launch was given. New tensors, and masked lanes without
`other`, hold NaN. bfloat16 rounds to nearest, and `dot` refuses the shapes that the compiler refuses.
"""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter, jit
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle


class OutOfRange(Exception):
    pass


@dataclasses.dataclass
class Launch:
    name: str
    grid: tuple
    spans: np.ndarray  # the first and one past the last address of each tensor
    loaded: int = 0  # bytes
    stored: int = 0

    def check(self, pointers, mask=None):
        addresses = (
            pointers.data
            if mask is None
            else pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        )
        if not addresses.size:
            return 0
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        low, high = addresses.min(), addresses.max() + np.uint64(size)
        if not ((self.spans[:, 0] <= low) & (high <= self.spans[:, 1])).any():
            raise OutOfRange(f"{self.name} reaches outside its tensors")
        return addresses.size * size


def _tensors(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor) and value.numel():
            yield value


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(data):
    return torch.from_numpy(np.array(data)).to(torch.bfloat16).view(torch.uint16).numpy()


def _poisoned(make):
    def poisoned(*args, **kwargs):
        tensor = make(*args, **kwargs)
        if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_floating_point():
            tensor.detach().fill_(float("nan"))
        return tensor

    return poisoned


@contextlib.contextmanager
def strict_interpreter():
    """Yields the list of launches, which grows as kernels run."""
    launches, stock, run = [], dict(vars(InterpreterBuilder)), GridExecutor.__call__

    def launch(self, *args, **kwargs):
        spans = np.array([_span(t) for t in _tensors([*args, *kwargs.values()])], np.uint64).reshape(-1, 2)
        launches.append(Launch(self.fn.__name__, self.grid, spans))
        with np.errstate(all="ignore"):
            return run(self, *args, **kwargs)

    def load(self, pointers, mask, other, *rest):
        launches[-1].loaded += launches[-1].check(pointers, mask)
        dtype = pointers.get_element_ty()
        if other is None and dtype.is_floating():
            other = cast(
                self, TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32), dtype
            )
        return stock["create_masked_load"](self, pointers, mask, other, *rest)

    def store(self, pointers, value, mask, *rest):
        launches[-1].stored += launches[-1].check(pointers, mask)
        return stock["create_masked_store"](self, pointers, value, mask, *rest)

    def atomic(self, op, pointers, value, mask, *rest):
        launches[-1].check(pointers, mask)
        return stock["create_atomic_rmw"](self, op, pointers, value, mask, *rest)

    def cast(self, source, target):
        source = _widened(source)
        if target.scalar == tl.bfloat16:
            return TensorHandle(_to_bfloat16(source.data), tl.bfloat16)
        return stock["cast_impl"](self, source, target)

    def binary(self, left, right, op):
        assert left.dtype.scalar != tl.bfloat16, "the interpreter has no bfloat16 arithmetic: upcast first"
        return stock["binary_op"](self, left, right, op)

    def dot(self, a, b, *rest):
        assert min(*a.data.shape[-2:], b.data.shape[-1]) >= 16, "every side of a dot must be 16 or more"
        return stock["create_dot"](self, _widened(a), _widened(b), *rest)

    def call(self, *args, **kwargs):
        # The stock call patches the whole language again, which takes most of a small test's time.
        return (
            InterpretedFunction(self.fn).rewrite()(*args, **kwargs)
            if self.fn not in known
            else known[self.fn](*args, **kwargs)
        )

    def patch_language(fn):
        # Triton's own functions, such as tl.sum, see the language as tl.core.
        fn.__globals__.setdefault("core", tl.core)
        return stock_patch(fn)

    def patch_tensor(tensor, scope):
        stock_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # 3.6 with NumPy 2.4

    known, builder = InterpretedFunction.rewritten_fn, interpreter.interpreter_builder
    stock_patch, stock_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setattr(GridExecutor, "__call__", launch)
        patch.setattr(InterpretedFunction, "__call__", call)
        patch.setattr(jit.JITFunction, "__call__", call)  # for a Triton that was imported before the switch
        patch.setattr(interpreter, "_patch_lang", patch_language)
        patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        patch.setattr(InterpreterBuilder, "create_masked_load", load)
        patch.setattr(InterpreterBuilder, "create_masked_store", store)
        patch.setattr(InterpreterBuilder, "create_atomic_rmw", atomic)
        patch.setattr(InterpreterBuilder, "cast_impl", cast)
        patch.setattr(InterpreterBuilder, "binary_op", binary)
        patch.setattr(InterpreterBuilder, "create_dot", dot)
        patch.setattr(
            InterpreterBuilder,
            "get_bf16",
            lambda self, value: TensorHandle(_to_bfloat16([value]), tl.bfloat16),
            raising=False,
        )
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
            patch.setattr(owner, name, _poisoned(getattr(owner, name)))
        yield launches
