"""Launch code for templates/depthwise.py."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from layerswap.backends.triton import load
from layerswap.backends.triton.launch import Launch, Variant, index_type, is_worth_tuning, limits, number
from layerswap.errors import BackendError
from layerswap.ir import Node, Ref, gradient
from layerswap.kinds.depthwise.triton_source import Maths, Tiling, source
from layerswap.kinds.depthwise.triton_weights import Partials
from layerswap.programs.formulas import FormulaCall, per_program
from layerswap.programs.layout import Spec, format_of, is_channels_last, spec_of
from layerswap.programs.stages import Stages, Value

_WARPS = 4
_PROGRAMS = 8  # for each SM, where programs sum over many tiles
_HELD = 64  # registers that a thread may spend on the sums of the taps
_UNROLLED = 4096  # pairs of a tap and a column: more would take minutes to compile

_maths = per_program(Maths)


@dataclass(eq=False)
class Depthwise(Variant):
    name: str
    maths: Maths
    tiling: Tiling
    index: Any  # the type of offsets
    last_resort: bool = False

    @cached_property
    def convolution(self) -> str:
        return source(self.maths, self.tiling)

    @cached_property
    def source(self) -> str:
        around = (self.maths.before(self.tiling.last), self.maths.after)
        return "\n\n".join([self.convolution, *(kernel.source for kernel in around if kernel)])

    def forward(self, stages: Stages, save: bool) -> tuple[dict[str, Value], dict[Ref, Value]]:
        launches = _Launches(self, stages)
        y, shape = stages.empty(launches.output), launches.output.shape
        launches.add("forward", launches.blocks(shape) * launches.tiles(shape, self.tiling.rows), y=y)
        return {"y": y}, {}

    def backward(self, stages: Stages, needs: Collection[str]) -> dict[str, Value]:
        maths, schedule, tiling, x = self.maths, self.maths.schedule, self.tiling, stages.call.x
        launches, learns = _Launches(self, stages), len(needs) > ("x" in needs)
        grad = stages.read(gradient("y"), x.dtype, format_of(x))
        registers = (
            len(maths.tapped) * tiling.groups * tiling.group * tiling.across * maths.dtype.itemsize // 4
        )
        all_held = registers <= _HELD and not maths.is_long
        held = 0 if not (learns and maths.tapped) else tiling.groups if all_held else 1
        # Where each group of taps has programs of its own, they should not all repeat the sweeps.
        staged = 0 < held < tiling.groups and bool(schedule.backward.reductions)
        count = len(maths.fields) if staged else maths.gathered if "x" in needs else 0

        def field(node: Node) -> Value:
            dtype = x.dtype if maths.is_selection(node) else maths.dtype
            return grad if node is schedule.grad_y else stages.empty(launches.output._replace(dtype=dtype))

        fields, found = tuple(map(field, maths.fields[:count])), {}
        plain = tapped = Partials()
        if learns or any(value is not grad for value in fields):
            plain = tapped = launches.at_outputs(grad, fields, True, 0 if staged else held)
        if staged:
            tapped = launches.at_outputs(grad, fields, False, held)
        if "x" in needs:
            found["x"] = stages.empty(spec_of(x))
            tiles = launches.tiles(x.shape, tiling.rows, tiling.windows[-1].stride)
            programs = launches.blocks(x.shape) * tiles
            launches.add("at_inputs", programs, fields=fields[: maths.gathered], out=found["x"])
        return found | launches.gradients(plain, tapped) if learns else found


class _Launches:
    """The launches of one pass, and the arguments that they share."""

    def __init__(self, variant: Depthwise, stages: Stages) -> None:
        call, tiling, x = stages.call, variant.tiling, stages.call.x
        self.variant, self.stages, self.maths, self.tiling = variant, stages, variant.maths, tiling
        self.output = call.program.kind.outputs(call)["y"]
        sizes = [x.shape[0], x.shape[1] // tiling.across]
        for shape in (x.shape, self.output.shape):
            sizes += [*(1,) * (5 - x.ndim), *shape[2:-1], shape[-1] // tiling.span]
        schedule, derived = self.maths.schedule, self._derived()
        self.shared = dict(zip(("N", "C", "D", "H", "W", "OD", "OH", "OW"), sizes, strict=True)) | {
            "x": stages.read("x", None, format_of(x)),
            "tables": tuple(derived.get(node) or self._weight() for node in schedule.tables),
            "numbers": tuple(number(stages, node.attr) for node in schedule.numbers),
            "operands": tuple(derived.get(node) or stages.read(node.attr.name) for node in schedule.operands),
            "INDEX": variant.index,
        }

    def _derived(self) -> dict[Node, Value]:
        """The tables and operands that are not parameters as they stand."""
        if (kernel := self.maths.before(self.tiling.last)) is None:
            return {}
        stages, nodes = self.stages, {**kernel.plan.stores, **kernel.plan.results}
        shape = (self.output.shape[1], self.maths.schedule.taps)
        outs = {
            ref.name: stages.empty(Spec(shape[: 1 + len(node.axes)], self.maths.dtype))
            for ref, node in nodes.items()
        }
        kernel.stage(self.variant, stages, outs, Partials(), Partials())
        return {node: outs[ref.name] for ref, node in nodes.items()}

    def _weight(self) -> Value:
        """For channels-last input it is `[K, C]`, so that a tap's channels are one vector."""
        stages, shape = self.stages, (self.output.shape[1], self.maths.schedule.taps)
        weight = stages.read("weight")
        return (
            stages.add(torch.as_strided_copy, weight, shape[::-1], (1, shape[1]))
            if self.tiling.last
            else weight
        )

    def blocks(self, shape: Sequence[int]) -> int:
        return cdiv(shape[1], self.tiling.width)

    def tiles(self, shape: Sequence[int], rows: int = 1, stride: int = 1) -> int:
        bands = shape[0] * math.prod(shape[2:-2]) * cdiv(shape[-2] if len(shape) > 3 else 1, rows)
        return cdiv(bands * cdiv(shape[-1], self.tiling.strip * stride), self.tiling.block)

    def add(self, name: str, programs: int, **arguments: Any) -> None:
        kernel = getattr(load.load("depthwise", self.variant.convolution), name)
        launch = Launch(
            self.variant, kernel, self.stages, num_warps=_WARPS, enable_fp_fusion=self.maths.contract
        )
        launch.stage(self.stages, (programs,), **self.shared, **arguments)

    def at_outputs(self, grad: Value, fields: tuple[Value, ...], compute: bool, held: int) -> Partials:
        maths, shape = self.maths, self.output.shape
        pitch = shape[1] * (len(maths.plain) * compute + len(maths.tapped) * maths.schedule.taps * bool(held))
        programs = self.blocks(shape) * (self.tiling.groups if held == 1 else 1)
        parts = min(self.tiles(shape), cdiv(_PROGRAMS * limits(self.stages.call.x).sms, programs))
        # A lone total takes its parameter's shape here, which saves a view.
        shapes = maths.schedule.total_shapes(self.stages.call)
        row = shapes[0] if len(shapes) == 1 and pitch else (pitch,)
        partials = self.stages.empty(Spec((parts, *row) if parts > 1 else row, maths.dtype))
        own = {"grad": grad, "fields": fields, "partials": partials, "parts": parts}
        self.add("at_outputs", programs * parts, **own, COMPUTE=compute, HELD=held)
        return Partials(partials, parts, pitch)

    def gradients(self, plain: Partials, tapped: Partials) -> dict[str, Value]:
        """Those of the parameters, from the parts of the totals without taps and with them."""
        stages, maths, tensors = self.stages, self.maths, self.stages.call.tensors
        if kernel := maths.after:
            names = dict.fromkeys(ref.name for ref in maths.schedule.grads)
            grads = {name: stages.empty(Spec(tensors[name].shape, tensors[name].dtype)) for name in names}
            kernel.stage(self.variant, stages, grads, plain, tapped)
            return grads
        if plain is tapped:
            return self._summed(plain, [*maths.plain, *maths.tapped])
        return self._summed(plain, [*maths.plain]) | self._summed(tapped, [*maths.tapped])

    def _summed(self, partials: Partials, totals: Sequence[int]) -> dict[str, Value]:
        """Where each total is a parameter's whole gradient."""
        stages, schedule, (values, parts, _) = self.stages, self.maths.schedule, partials
        shapes = {(name := schedule.whole_gradients[at]): stages.call.tensors[name].shape for at in totals}
        if values is None or not shapes:
            return {}
        sums = stages.add(Tensor.sum, values, 0) if parts > 1 else values
        if len(schedule.totals) == 1:
            return dict.fromkeys(shapes, sums)
        widths = [shape.numel() for shape in shapes.values()]
        pieces = stages.unpack(stages.add(Tensor.split_with_sizes, sums, widths), len(widths))
        return {
            name: stages.add(Tensor.view, piece, shapes[name])
            for name, piece in zip(shapes, pieces, strict=True)
        }


def _crowded(call: FormulaCall) -> bool:
    """Whether the backward keeps several reductions for each output in registers, as that of `amax` does."""
    return len(_maths(call.program).schedule.backward.reductions) > 1


def _tiling(call: FormulaCall, name: str) -> Tiling:
    """`vector` takes the widest loads, `long` longer strips, and `scalar` neither.

    Channels-last strips are short, so there `vector` takes two rows, which share a small kernel's loads.
    """
    x, windows = call.x, call.geometry.windows
    along, last = windows[-1], is_channels_last(x)
    widest = 1 if name == "scalar" else 16 // x.element_size()
    if last:
        vector = math.gcd(x.shape[1], widest // 2 if name == "long" else widest)
        longest = min(8 if name == "long" else 4, 16 // vector) // (2 if _crowded(call) else 1)
        strip = 1 if name == "scalar" else max(1, longest // along.stride)
        width = min(32, next_power_of_2(x.shape[1]))
        block = 32 * _WARPS * vector // width
    else:
        vector = math.gcd(x.shape[-1], along.outputs(x.shape[-1]), widest) if along.stride <= 2 else 1
        strip, width, block = vector * (2 if name == "long" and vector < 8 else 1), 1, 32 * _WARPS
    rows = 2 if name == "vector" and last and _maths(call.program).is_unrolled and not _crowded(call) else 1
    multiplier = call.tensors["weight"].shape[0] // x.shape[1]
    return Tiling(windows, multiplier, last, vector, strip, rows, block, width)


def _index(call: FormulaCall) -> Any:
    outputs = math.prod(call.program.kind.outputs(call)["y"].shape)
    return index_type(call.x.numel(), outputs, call.tensors["weight"].numel())


def variant_key(call: FormulaCall) -> Hashable:
    return _tiling(call, "vector"), _tiling(call, "long"), _index(call), is_worth_tuning(call.x)


def variants(call: FormulaCall) -> list[Variant]:
    maths, names = _maths(call.program), dict[Tiling, str]()
    for name in ("scalar",) if maths.is_long else ("vector", "long", "scalar"):
        tiling = _tiling(call, name)
        if tiling.group * tiling.strip * tiling.rows * tiling.windows[-1].stride <= _UNROLLED:
            names.setdefault(tiling, name)
    if not names:
        window = call.geometry.windows[-1]
        raise BackendError(f"there is no Triton kernel for {window.size} taps at a stride of {window.stride}")
    return [
        Depthwise(name, maths, tiling, _index(call), name == "scalar" or not is_worth_tuning(call.x))
        for tiling, name in names.items()
    ]
