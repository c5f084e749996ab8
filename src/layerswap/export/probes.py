"""The inputs at which a file is checked, with what PyTorch gives for them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.onnx import ONNXProgram

from layerswap import runtime
from layerswap.errors import ExportError
from layerswap.export.noise import HeldNoise
from layerswap.inputs import preserved
from layerswap.loading import describe
from layerswap.torch_private.trees import map_tensors, tree_flatten, tree_leaves

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_LONGEST, _MOST_ELEMENTS = 4096, 2**23  # larger inputs than these are too costly to make up


@dataclass(frozen=True)
class Case:
    inputs: list[Tensor]  # in the order of the file's
    outputs: list[Tensor]


def copied(arguments: Arguments) -> Arguments:
    """A forward may write to its inputs, and the exporter takes one tensor passed twice for one input."""
    return map_tensors(lambda tensor: tensor.detach().clone(), arguments)


def reference(model: nn.Module, arguments: Arguments, hold_noise: bool = False) -> list[Tensor]:
    """The outputs by the formulas' own Python, which shares no fault with the IR, and needs no compiler."""
    args, kwargs = copied(arguments)
    with (
        preserved(model),
        torch.no_grad(),
        runtime.uncounted(),
        runtime.forced("eager"),
        torch.compiler.set_stance("force_eager"),
        _without_cudnn(),
        HeldNoise() if hold_noise else nullcontext(),
    ):
        leaves = tree_leaves(model(*args, **kwargs))
        return [_tensor(leaf) for leaf in leaves if isinstance(leaf, Tensor | int | float)]


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """It would use TF32. `cudnn.flags` raises once the user has set an `fp32_precision`."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _tensor(leaf: Tensor | float) -> Tensor:
    return torch.as_tensor(leaf).detach().to("cpu", copy=True)


def cases(
    model: nn.Module, arguments: Arguments, program: ONNXProgram, dynamic_shapes: Any, hold_noise: bool
) -> list[Case]:
    """The example; other sizes, until each dynamic size has had two values; and sizes past a branch."""
    _check_dynamic(dynamic_shapes, program)
    leaves, structure = tree_flatten(arguments)
    symbolic = _symbolic_inputs(program)
    ranges = program.exported_program.range_constraints if program.exported_program else {}

    sizes = {
        size: given
        for at, shape in symbolic.items()
        for size, given in zip(shape, _shape(leaves[at]), strict=True)
        if not isinstance(size, int)
    }
    example = _solved(sizes)

    def case(change: dict[Any, int]) -> Case:
        values = list(leaves)
        for at, shape in symbolic.items():
            wanted = [size if isinstance(size, int) else int(size.subs(example | change)) for size in shape]
            values[at] = _resized(leaves[at], wanted)
        outputs = reference(model, structure.unflatten(values), hold_noise)
        return Case([_tensor(values[at]) for at in symbolic], outputs)

    found, unchanged, failure = [case({})], set(example), "its allowed range holds no other value"
    for change in _changes(example):
        if unchanged.isdisjoint(change) or not all(
            size in ranges.get(symbol, [size]) for symbol, size in change.items()
        ):
            continue
        try:
            found.append(case(change))
            unchanged -= change.keys()
        except Exception as error:  # the model does not take these sizes
            failure = describe(error)
    if unchanged:
        stuck = sorted(example[symbol] for symbol in unchanged)
        raise ExportError(
            f"the dynamic sizes that are {stuck} in the example cannot be checked, since the model runs with "
            f"no other value that was tried ({failure}); make them static"
        )
    elements = sum(tensor.numel() for tensor in found[0].inputs)
    for symbol, size in _past_branches(example, ranges, dynamic_shapes):
        if size < example[symbol] or elements * size <= _MOST_ELEMENTS * example[symbol]:
            with suppress(Exception):  # a limit of the model itself, such as a table of positions
                found.append(case({symbol: size}))
    return found


def _past_branches(symbols: Iterable[Any], ranges: Any, dynamic_shapes: Any) -> Iterator[tuple[Any, int]]:
    """`if x.shape[0] < 20` narrows a size's range in the trace, but the file would take any size."""
    dims = [getattr(dim, "root", dim) for dim in tree_leaves(dynamic_shapes)]
    declared = {getattr(dim, end, None) for dim in dims for end in ("min", "max")}
    for symbol in ranges.keys() & symbols:
        lower, upper = ranges[symbol].lower, ranges[symbol].upper
        if lower > 2 and int(lower) not in declared:  # torch assumes 2 or more of any size
            yield symbol, int(lower) - 1
        if upper <= _LONGEST and int(upper) not in declared:
            yield symbol, int(upper) + 1


def _check_dynamic(dynamic_shapes: Any, program: ONNXProgram) -> None:
    """torch's exporter fixes a size without a word where the model's code depends on it."""
    asked = sum(isinstance(leaf, str | Dim) or leaf == Dim.DYNAMIC for leaf in tree_leaves(dynamic_shapes))
    shapes = list(_symbolic_inputs(program).values())
    if asked > sum(not isinstance(size, int) for shape in shapes for size in shape):
        shown = [[size if isinstance(size, int) else "dynamic" for size in shape] for shape in shapes]
        raise ExportError(
            f"the model's code fixes a size that was to be dynamic, as len(), int() or a loop over it do; "
            f"the inputs came out as {shown}"
        )


def _symbolic_inputs(program: ONNXProgram) -> dict[int, list[Any]]:
    """For each leaf of the arguments that is an input of the file, its sizes as ints or sympy expressions."""
    exported = program.exported_program
    assert exported is not None
    fakes = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    given = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    shapes = {
        at: [_expression(size) for size in _shape(fakes[arg.name])]
        for at, arg in enumerate(given)
        if not isinstance(arg, ConstantArgument)
    }
    # Axes of one name are equal by the file's contract, even where the trace gave each its own symbol.
    named: dict[str, Any] = {}
    for shape, value in zip(shapes.values(), program.model.graph.inputs, strict=True):
        for axis, dim in enumerate(value.shape or ()):
            if not isinstance(shape[axis], int):
                shape[axis] = named.setdefault(str(dim), shape[axis])
    return shapes


def _shape(leaf: Any) -> list[Any]:
    return list(leaf.shape) if isinstance(leaf, Tensor) else [leaf]  # an int can be dynamic too


def _expression(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.expr if size.node.expr.free_symbols else int(size)


def _solved(sizes: Mapping[Any, int]) -> dict[Any, int]:
    """The symbols' values in the example. A size may be derived from one, as `2 * Dim("half")` is."""
    import sympy

    values = {size: given for size, given in sizes.items() if size.is_Symbol}
    for size, given in sizes.items():
        for symbol in size.free_symbols - values.keys():
            values[symbol] = int(sympy.solve(size.subs(values) - given, symbol)[0])
    return values


def _changes(example: Mapping[Any, int]) -> Iterator[dict[Any, int]]:
    """Other sizes to try: all at once, then one at a time. Larger come first, as lengths stay valid there."""
    yield {symbol: size + 3 + at for at, (symbol, size) in enumerate(example.items())}
    yield {symbol: size * 2 for symbol, size in example.items()}
    for symbol, size in example.items():
        others = (size + 1, size * 2, size + 32, size - 1, size // 2)
        yield from ({symbol: other} for other in others if other > 0)


def _resized(leaf: Any, shape: list[int]) -> Any:
    """Entries are repeated in order, so that indices stay valid and sorted lengths stay sorted."""
    if not isinstance(leaf, Tensor):
        return shape[0]
    for dim, size in enumerate(shape):
        if size != leaf.shape[dim]:
            leaf = leaf.index_select(dim, torch.arange(size, device=leaf.device) * leaf.shape[dim] // size)
    return leaf
