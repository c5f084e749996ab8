"""`ls.batch_norm`, `ls.group_norm`, `ls.instance_norm`, `ls.layer_norm` and `ls.rms_norm`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, overload

from layerswap.errors import FormulaError
from layerswap.formula import Formula, Maths, Param, as_kind, define, is_count


@overload
def batch_norm(fn: Maths, /) -> Formula: ...
@overload
def batch_norm(
    *,
    params: Mapping[str, Param] | None = None,
    buffers: Mapping[str, Param] | None = None,
    inputs: Mapping[str, float] | None = None,
    chunk_size: int | None = None,
) -> Callable[[Maths], Formula]: ...
def batch_norm(
    fn: Maths | None = None,
    /,
    *,
    params: Mapping[str, Param] | None = None,
    buffers: Mapping[str, Param] | None = None,
    inputs: Mapping[str, float] | None = None,
    chunk_size: int | None = None,
) -> Formula | Callable[[Maths], Formula]:
    """Define a norm: `fn(x, layer)` maps one channel, `[N, S]`, to a result of the same shape.

    `layer.track` moves the running statistics. With `chunk_size`, it sees that many samples at a time, and
    `chunk_size` becomes one of its options.

        @ls.batch_norm
        def mean_only(x, layer):
            mean = x.mean() if layer.training else layer.running_mean
            if layer.training:
                layer.track(running_mean=mean)
            return (x - mean) * layer.weight + layer.bias
    """
    if chunk_size is not None and not is_count(chunk_size):
        raise FormulaError(f"chunk_size is a number of samples, not {chunk_size!r}")
    return _define("batch_norm", fn, params, buffers, inputs, chunk_size)  # type: ignore[no-any-return]


def _define(kind: str, fn: Any, params: Any, buffers: Any, inputs: Any, chunk_size: int | None = None) -> Any:
    """A formula that only changes its kind stays the same one, so that saved models can name it."""
    unchunks = isinstance(fn, Formula) and fn.chunk_size and fn.kind == kind
    if isinstance(fn, Formula) and not unchunks and (params, buffers, inputs, chunk_size) == (None,) * 4:
        return as_kind(fn, kind)
    return define(kind, fn, {"params": params, "buffers": buffers, "inputs": inputs}, chunk_size=chunk_size)


class Decorator(Protocol):
    @overload
    def __call__(self, fn: Maths, /) -> Formula: ...
    @overload
    def __call__(
        self,
        *,
        params: Mapping[str, Param] | None = None,
        buffers: Mapping[str, Param] | None = None,
        inputs: Mapping[str, float] | None = None,
    ) -> Callable[[Maths], Formula]: ...


def _decorator(kind: str, sees: str, name: str, result: str) -> Decorator:
    def decorator(
        fn: Maths | None = None,
        /,
        *,
        params: Mapping[str, Param] | None = None,
        buffers: Mapping[str, Param] | None = None,
        inputs: Mapping[str, float] | None = None,
    ) -> Any:
        return _define(kind, fn, params, buffers, inputs)

    decorator.__name__ = decorator.__qualname__ = kind
    decorator.__doc__ = f"""Define a norm: `fn(x, layer)` maps {sees}, to a result of the same shape.

    Given a formula for another kind of norm, it returns the same formula for this kind.

        @ls.{kind}
        def {name}(x, layer):
            return {result}
    """
    return decorator


group_norm = _decorator(
    "group_norm",
    "one group of one sample, `[C / groups, S]`",
    "l1_scaled",
    "x / (x.abs().mean() + layer.eps) * layer.weight + layer.bias",
)
instance_norm = _decorator(
    "instance_norm",
    "one channel of one sample, `[1, S]`",
    "min_max",
    "(x - x.amin()) / (x.amax() - x.amin() + layer.eps) * layer.weight + layer.bias",
)
layer_norm = _decorator(
    "layer_norm", "one row, `[S]`", "centred", "(x - x.mean()) * layer.weight + layer.bias"
)
rms_norm = _decorator(
    "rms_norm", "one row, `[S]`", "max_scaled", "x / (x.abs().amax() + layer.eps) * layer.weight"
)
