"""Launch code for templates/norm.h."""

from __future__ import annotations

import ctypes
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from layerswap.backends.cpp import emit
from layerswap.backends.cpp.caches import cache_bytes
from layerswap.backends.cpp.launch import (
    ENTRIES,
    POOL,
    entries,
    given,
    large,
    launch,
    native_dtype,
    threads_for,
)
from layerswap.backends.cpp.structs import Array, Struct
from layerswap.ir import Ref, Role
from layerswap.kinds.norm.geometry import MOMENTUM, Form, Sizes, sizes_of
from layerswap.kinds.norm.maths import Maths, Stream, maths_for, maths_of
from layerswap.kinds.norm.passes import OF_CHUNK, OF_SAMPLE, NormPass
from layerswap.programs.formulas import FormulaCall, FormulaProgram
from layerswap.programs.layout import Spec
from layerswap.programs.stages import Stages, Value
from layerswap.schedule import Pass
from layerswap.schedule.centres import MOST_CANCELLED

_TEMPLATE = Path(__file__).with_name("templates") / "norm.h"
_TABLES = Struct("Reductions", of_chunk="real*", of_sample="real*")
_DENSE_REAL = len(Stream)
_RUN = 1 << 11  # bytes that are worth reading in a row
_TILE = 1 << 15  # bytes of a tile of one sample
_SECOND_CACHE = 1 << 20  # bytes, if the system does not tell
_ROWS = 16  # the most lanes of any CPU


def _arguments(maths: Maths) -> Struct:
    if (Struct, maths) not in maths.program.derived:
        maths.program.derived[Struct, maths] = Struct(
            "NormArguments",
            pool=POOL,
            **dict.fromkeys(("samples", "channels", "positions", "chunk", "group", "transposed"), "i64"),
            together="i64",  # channels in a tile
            cooperate="i64",
            fetches_next="i64",  # whether the next tile is fetched while this one is swept
            bypasses_cache="i64",  # whether stores do, where the CPU gains by it
            first_sweep="i64",
            end_sweep="i64",
            writes_results="i64",
            streams=Array(len(maths.elements), "const void*"),
            outputs=Array(max(len(each.stores) for each in maths.passes), ENTRIES),
            saved=_TABLES,
            later=_TABLES,  # the backward's, if the caller reads them
            given=Array(len(maths.given), ENTRIES),
            results=Array(max(len(each.results) for each in maths.passes), ENTRIES),
            in_place="i64",
            momentum="double",
            share="double",
            count="i64*",
        )
    return maths.program.derived[Struct, maths]  # type: ignore[no-any-return]


def specialisation(call: FormulaCall) -> tuple[torch.dtype, bool, bool, frozenset[str]]:
    return call.x.dtype, sizes_of(call).channels_last, maths_of(call).synchronised, _widened(call)


def _widened(call: FormulaCall) -> frozenset[str]:
    """The side inputs that are read in the dtype of the maths, since that of `x` might round them."""
    fed = call.program.formula.inputs.keys() & call.tensors.keys()
    dense = [name for name in fed if maths_of(call).is_side(Ref(name), Form.DENSE)]
    return frozenset(name for name in dense if call.tensors[name].dtype != call.x.dtype)


def source(
    program: FormulaProgram,
    dtype: torch.dtype,
    channels_last: bool,
    synchronised: bool,
    widened: frozenset[str],
) -> str:
    maths = maths_for(program, synchronised)
    inputs = [node.attr for node in maths.elements]

    def streams(name: str, refs: Collection[Ref]) -> str:
        return emit.array(
            "int", name, (_DENSE_REAL if r.name in widened else int(maths.stream(r)) for r in refs)
        )

    def emit_pass(name: str, plan: Pass) -> str:
        per_sample = ["N" in slot.axes for slot in plan.slots]
        most = max((len(sweep.uniforms) for sweep in plan.sweeps), default=0)
        extra = [
            emit.array("bool", "per_sample", per_sample),
            emit.array(
                "bool", "per_group", (slot in plan.reductions and "C" in slot.attr for slot in plan.slots)
            ),
            streams("output_stream", plan.stores),
            emit.integers(by_sample=int(any(per_sample)), most_uniforms=most),
        ]
        return emit.emit_pass(name, plan, maths.elements, extra)

    return emit.assemble(
        _TEMPLATE,
        dtype,
        [_arguments(maths)],
        emit.integers(
            channels_last=int(channels_last),
            inputs=len(inputs),
            x_input=inputs.index(Ref("x")) if Ref("x") in inputs else -1,
            has_rows=int(maths.has_rows),
        ),
        f"constexpr double most_cancelled = {MOST_CANCELLED};",
        streams("input_stream", inputs),
        emit.array("bool", "is_table", (maths.is_side(node.attr, Form.CHANNELS) for node in maths.given)),
        emit.array("bool", "is_copy", (ref.role is Role.SAVED for ref in maths.passes[False].results)),
        *map(emit_pass, ("Forward", "Backward"), maths.passes),
    )


class Kernel:
    def __init__(self, library: ctypes.CDLL, program: FormulaProgram, *_: object) -> None:
        self.library = library

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        return _Pass(stages, False, self.library.forward).forward(save)

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        return _Pass(stages, True, self.library.backward).gradients(needs)


class _Pass(NormPass):
    def __init__(self, stages: Stages, backward: bool, entry: Any) -> None:
        super().__init__(stages, backward)
        self.entry = entry

    def native(self, dtype: torch.dtype) -> torch.dtype:
        return native_dtype(self.stages, dtype)

    def stream_dtype(self, ref: Ref) -> torch.dtype:
        is_element = self.maths.stream(ref) is Stream.DENSE and ref.name not in _widened(self.call)
        return self.spec.dtype if is_element else self.real

    def allocate(self, spec: Spec) -> Value:
        return large(self.stages, spec)

    def launch(self, sweeps: range, finishes: bool) -> None:
        stages, maths, sizes = self.stages, self.maths, self.sizes
        threads = threads_for(stages, self.call.x.numel())
        units = sizes.chunks * (1 if sizes.channels_last else sizes.channels // sizes.group)
        stores = any(self.plan.sweeps[index].stores for index in sweeps)
        together = _together(sizes, self.spec.dtype.itemsize)
        tile = together * sizes.chunk * sizes.positions * self.spec.dtype.itemsize
        launch(
            stages,
            self.entry,
            _arguments(maths),
            threads,
            **{name: int(size) for name, size in sizes._asdict().items() if name != "channels_last"},
            together=together,
            fetches_next=int(8 * tile <= (cache_bytes(2) or _SECOND_CACHE)),  # two tiles of three streams
            bypasses_cache=int(_outgrows_cache(self.call.x.nbytes, threads)),
            cooperate=int(4 * units < 3 * threads * -(-units // threads)),  # or a quarter of the time is idle
            first_sweep=sweeps.start,
            end_sweep=sweeps.stop,
            writes_results=int(finishes and bool(self.results)),
            streams=[self.read(node.attr) for node in maths.elements],
            outputs=[self._output(ref) for ref in self.plan.stores if stores],
            saved=_pointers(self.tables[False]),
            later=_pointers(self.tables[True]),
            given=[given(stages, node.attr, maths.is_side(node.attr, Form.CHANNELS)) for node in maths.given],
            results=[self._result(ref) for ref in self.plan.results],
            in_place=int(self.in_place),
            momentum=stages.inputs[MOMENTUM] if self.in_place else 0.0,
            share=self.share or 1.0,
            count=self.count if finishes else None,
        )

    def _output(self, ref: Ref) -> Any:
        if ref not in self.stores and self.maths.stream(ref) is Stream.DENSE:  # the kernel writes it anyway
            return entries(self.allocate(self.spec._replace(dtype=self.stream_dtype(ref))), self.real)
        return entries(*self.stores[ref]) if ref in self.stores else None

    def _result(self, ref: Ref) -> Any:
        found = self.results.get((ref.name, ref.role))
        return found and entries(*found, ref.at, self.maths.entries(ref.name))


def _pointers(tables: dict[Ref, Value]) -> dict[str, Value | None]:
    return {ref.name: tables.get(ref) for ref in (OF_CHUNK, OF_SAMPLE)}


def _outgrows_cache(nbytes: int, threads: int) -> bool:
    """Whether an output and an input of that size each do not fit the last cache together."""
    last = cache_bytes(3, threads)
    return last is not None and 2 * nbytes > last


def _together(sizes: Sizes, itemsize: int) -> int:
    if sizes.channels_last:
        return sizes.channels
    rows = _ROWS if sizes.transposed else (_RUN if sizes.chunk > 1 else _TILE) // (sizes.positions * itemsize)
    return max(1, min(rows, _ROWS, sizes.channels) // sizes.group) * sizes.group
