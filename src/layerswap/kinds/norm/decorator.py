"""`ls.batch_norm`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import overload

from layerswap.errors import FormulaError
from layerswap.formula import Formula, Maths, Param, define, is_count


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

    With `chunk_size`, it sees that many samples at a time, and `chunk_size` becomes one of its options.
    """
    if chunk_size is not None and not is_count(chunk_size):
        raise FormulaError(f"chunk_size is a number of samples, not {chunk_size!r}")
    tables = {"params": params, "buffers": buffers, "inputs": inputs}
    return define("batch_norm", fn, tables, chunk_size=chunk_size)  # type: ignore[no-any-return]
