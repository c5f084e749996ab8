"""Have Dynamo read one step, and decide from what it saw whether a kernel can stand for the loop."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from layerswap.errors import FormulaError
from layerswap.frames import is_library
from layerswap.torch_private import dynamo
from layerswap.torch_private.dynamo import Arguments, Reading, Unreadable, example
from layerswap.torch_private.modules import parametrization_cache
from layerswap.torch_private.tracing import is_subclass, size_hint
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling import nests, swapped
from layerswap.unrolling.batch import varies
from layerswap.unrolling.captured import Captured, Size, ancestors, from_dynamo
from layerswap.unrolling.messages import definition_of, innermost_line, name_of
from layerswap.unrolling.stock import SUBSTITUTES

_STAND_INS = "stand_ins"
_LAYER_ID = ".layer_id_input"
_A_NUMBER = "it turns a tensor into a Python number; keep it a tensor"
_RANDOM = "it draws random numbers outside PyTorch; draw them with torch, or pass them as one of xs"
HOOKS_AN_INPUT = (
    "it hooks a tensor that it was given, whose gradient also comes from outside the step; "
    "hook one that it computes"
)
# What Dynamo's messages mean for a step.
_CAUSES = {
    "(?i:data.dependent (branch|jump|assert))": "it branches on the values of a tensor; use torch.where",
    "data-dependent expression|Dynamic shape operator": "it needs the values of a tensor; use torch.where",
    r"Tensor\.(item|tolist)": _A_NUMBER,
    r"^random$|\b_?random\.|Random\.|\bGenerator\b|RandomState": _RANDOM,
    "fsdp|FSDP": "it calls a sharded module; shard the module that calls ls.unroll instead",
    "backward hooks": "a module in it has a backward hook, which a kernel would not call at each step",
    "disable.*_run_cold|_run_cold.*disable": "it calls a swapped layer that runs eagerly; ls.report says why",
}


class Fails(Unsupported):
    """The step seems to raise an error, which only the loop can confirm."""


class Request(NamedTuple):
    """One call's arguments. `xs` are time-major."""

    step: Any
    xs: Any
    state: Any
    constants: tuple[Any, ...]
    autocast: torch.dtype | None


class Capture(NamedTuple):
    graph: Captured
    y_outline: Hashable
    names: list[str]  # of the tensors that the step reads, such as `weight_hh.2`
    tensors: Callable[[Arguments], list[Tensor]]
    layers: Callable[[Arguments], list[int]]  # the id of the swapped layer at each call of one
    store: Callable[[Arguments, Sequence[Tensor]], None] | None  # sets the weights that its modules compute
    holds: Callable[[Arguments], bool]  # whether all that the step reads is the same, but for some sizes
    unchecked: list[int]  # which of the tensors' shapes `holds` leaves out
    allows: Callable[[int, frozenset[int]], bool]  # a batch size, given which tensors start with it
    fixed_batch: bool  # whether the graph may hold the batch size as a plain number


def _call(step: Any, stand_ins: Any, constants: Any) -> Any:
    # A clone is a node of the graph even if the step hands back what it was given.
    return nests.cloned(step(*stand_ins, *constants))


def _call_on_copies(step: Any, stand_ins: Any, constants: Any) -> Any:
    return nests.cloned(step(*nests.cloned(stand_ins), *constants))


def capture(request: Request, guards: bool) -> Capture:
    """Raises `Unsupported` for a step that only the loop can run."""
    dtypes = [tensor.dtype for tensor in nests.leaves(request.state)]
    if any(tensor.is_complex() for tensor in nests.leaves((request.xs, request.state))):
        raise Unsupported("it takes complex numbers; keep their real and imaginary parts as two tensors")
    if not all(dtype.is_floating_point for dtype in dtypes):
        raise Unsupported("its state holds integers or truth values; keep them as floats")
    reading, y, new = _read(request, dtypes, [], guards)
    for _ in dtypes:  # under autocast the first steps may change a state's dtype, and the later ones count
        if dtypes == (dtypes := [tensor.dtype for tensor in new]):
            break
        if not all(dtype.is_floating_point for dtype in dtypes):
            raise Unsupported("its new state holds integers or truth values; keep them as floats")
        reading, y, new = _read(request, dtypes, [], guards)
    varying = [] if _batch_symbols(reading) else _could_be_batched(request, reading)
    if varying:
        try:
            reading, y, new = _read(request, dtypes, varying, guards)
        except Unsupported:  # the first reading still holds for this batch size
            varying = []
    _check_effects(reading, request)
    return _finished(reading, request, y, new, varying)


def _read(
    request: Request, dtypes: Sequence[torch.dtype], varying: Collection[str], guards: bool
) -> tuple[Reading, Any, list[Tensor]]:
    def stand_in(like: Tensor, shape: Sequence[int], dtype: torch.dtype, learns: bool) -> Tensor:
        tensor = torch.empty([*map(size_hint, shape)], dtype=dtype, device=like.device)
        dynamo.vary_first_size(tensor)
        return tensor.requires_grad_(learns and torch.is_grad_enabled())

    xs = (stand_in(x, x.shape[1:], x.dtype, x.requires_grad) for x in nests.leaves(request.xs))
    # After the first step a state needs a gradient, and the step may ask whether it does.
    state = (
        stand_in(old, old.shape, dtype, True)
        for old, dtype in zip(nests.leaves(request.state), dtypes, strict=True)
    )
    stand_ins = (
        nests.rebuilt(nests.outline(request.xs), xs),
        nests.rebuilt(nests.outline(request.state), state),
    )

    def attempt(function: Any) -> Reading:
        return dynamo.read(
            function,
            {"step": request.step, _STAND_INS: stand_ins, "constants": request.constants},
            unguarded=[_STAND_INS],
            varying=varying,
            substitutes=SUBSTITUTES,
            enters_torch=function is _call_on_copies,
            guards=guards,
        )

    try:
        reading = attempt(_call)
        if any(_STAND_INS in str(effect.source) for effect in reading.effects):  # as `state["h"] = ...` does
            reading = attempt(_call_on_copies)
    except Unreadable as first:
        # `h += ...` needs copies, and `torch.distributions` lies in a part of torch that Dynamo skips.
        if not re.search("in-place|torch.distributions|should not be traced", str(first)):
            raise _explained(first) from None
        try:
            reading = attempt(_call_on_copies)
        except Unreadable as second:
            raise _explained(second) from None
    for node in reading.module.graph.nodes:
        for size in getattr(example(node), "shape", [example(node)]):
            if varies(size) and not size.node.has_hint():
                raise Unsupported(_A_NUMBER, innermost_line(dynamo.stack_of(node)))
    who = f"{definition_of(request.step)}: {name_of(request.step)}"
    try:
        return reading, *nests.split_result(reading.result, stand_ins[1], who)
    except FormulaError as error:  # which the loop will raise too, unless Dynamo has misread a shape
        raise Fails("PyTorch misreads the shapes of its results") from error


def _explained(error: Unreadable) -> Unsupported:
    where = innermost_line(error.stack)
    text = "\n".join([str(error).partition("\n\nfrom user code")[0], *(f.name for f in error.stack[-1:])])
    text += "".join(frame.filename for frame in error.stack if "fsdp" in frame.filename)
    if cause := next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, text, re.M)), None):
        return Unsupported(cause, where)
    if any(frame.name == "unroll" and "unrolling" in frame.filename for frame in error.stack):
        return Unsupported("it calls ls.unroll itself", where)
    explanation = re.search(r"Explanation: (.+)", text)
    detail = (explanation[1] if explanation else text.partition("\n")[0]).strip().rstrip(".")
    return (Fails if error.raises else Unsupported)(
        f"PyTorch cannot read it ({detail[:300]}); move that out of the step, or pass its value in",
        where,
    )


def _stand_ins(reading: Reading) -> list[fx.Node]:
    return [
        node
        for node, source in reading.sources.items()
        if _STAND_INS in source and isinstance(example(node), Tensor)
    ]


def _batch_symbols(reading: Reading) -> set[Any]:
    """None if the step holds for one batch size only."""
    sizes = [example(node).shape[0] for node in _stand_ins(reading)]
    symbols = {size.node.expr for size in sizes} if all(map(varies, sizes)) else set()
    # Such as `4 * batch == 4`, which `x.view(1, 4)` asks for.
    equations = (condition for condition in reading.conditions if condition.is_Equality)
    return (
        set()
        if any(
            len(e.free_symbols) == 1 and e.free_symbols <= symbols and e.rhs.is_positive for e in equations
        )
        else symbols
    )


def _tensors_read(reading: Reading) -> list[fx.Node]:
    """In the order of their first use."""
    nodes = (used for node in reading.module.graph.nodes for used in node.all_input_nodes)
    read = (node for node in dict.fromkeys(nodes) if node in reading.sources)
    return [n for n in read if isinstance(example(n), Tensor) and _STAND_INS not in reading.sources[n]]


def _could_be_batched(request: Request, reading: Reading) -> list[str]:
    """A tensor with a row for each sample ties the batch size to its own. Dynamo can tell which do."""
    batch = size_hint(nests.leaves(request.xs)[0].shape[1])
    fakes = {reading.sources[node]: example(node) for node in _tensors_read(reading)}
    return [
        s for s, fake in fakes.items() if fake.shape[:1] == (batch,) and not isinstance(fake, nn.Parameter)
    ]


def _check_effects(reading: Reading, request: Request) -> None:
    arguments = arguments_of(request)
    if reading.hooks_an_input:
        raise Unsupported(HOOKS_AN_INPUT)
    for effect in reading.effects:
        where = innermost_line(effect.stack)
        owner = reading.getter([effect.source or "None"])(arguments)[0]
        if owner is parametrization_cache():  # which only saves computing a weight again
            continue
        # The hooks of `weight_norm` and of pruning set a weight that they compute from others.
        if (
            effect.value
            and isinstance(owner, nn.Module)
            and not any(_STAND_INS in reading.sources.get(node, "") for node in ancestors([effect.value]))
        ):
            replaced = getattr(owner, str(effect.attribute), None)
            read = reading.getter([reading.sources[node] for node in _tensors_read(reading)])(arguments)
            if isinstance(replaced, Tensor) and not any(tensor is replaced for tensor in read):
                continue
        name = effect.attribute if effect.attribute not in (None, "cell_contents") else None
        name = name or _last_word(reading, effect.source, arguments).lstrip("_")
        what = "one of its constants" if name.isdigit() else "a buffer" if name == "buffers" else repr(name)
        raise Unsupported(f"it changes {what}; keep that in the state, or return it as an output", where)
    # Dynamo reads the function behind a cache, where the loop would get what the cache has kept.
    for source in {name.partition(".__wrapped__")[0] for name in reading.guarded if ".__wrapped__" in name}:
        cached: Any = reading.getter([source])(arguments)[0] if source.startswith(("L[", "G[")) else None
        home = str(getattr(cached, "__module__", ""))
        if hasattr(cached, "cache_info") and not (is_library(home) or home.startswith("einops")):
            raise Unsupported(
                f"it calls {cached.__name__}, whose cache no guard can see; pass the value as a constant"
            )


def arguments_of(request: Request) -> dynamo.Arguments:
    return {"step": request.step, "constants": request.constants}


def _last_word(reading: Reading, source: str, arguments: dynamo.Arguments) -> str:
    """Such as `weight_hh` or the name of a closure's variable."""
    if closure := re.fullmatch(r"(.+)\.__closure__\[(\d+)\](\.cell_contents)?", source):
        return str(reading.getter([closure[1]])(arguments)[0].__code__.co_freevars[int(closure[2])])
    return str(re.findall(r"\w+", source or "something")[-1])


def _finished(
    reading: Reading, request: Request, y: Any, new: Sequence[Tensor], varying: Collection[str]
) -> Capture:
    arguments, sources, device = arguments_of(request), reading.sources, nests.leaves(request.xs)[0].device
    results, read = [reading.nodes[tensor] for tensor in (*nests.leaves(y), *new)], _tensors_read(reading)
    tensors = reading.getter([sources[node] for node in read])
    if any(t.layout != torch.strided or t.is_complex() or is_subclass(t) for t in tensors(arguments)):
        raise Unsupported("it uses a sparse or complex tensor, or one of a subclass; make that a plain one")
    if any(example(node).device != device for node in results):
        raise Unsupported("it moves a result to another device; do that after the loop")

    given: list[fx.Node | None] = [None] * len(nests.leaves((request.xs, request.state)))
    for node in _stand_ins(reading):
        given[reading.getter([sources[node]])({_STAND_INS: _numbered(request)})[0]] = node
    numbers, fixed = dict[fx.Node, Any](), list[str]()
    for node, source in sources.items():
        if isinstance(example(node), Tensor):
            continue
        tensor, _, dim = source.partition(".size()[")
        if dim and _STAND_INS in tensor:
            numbers[node] = Size(0, 0)
        elif dim and (at := [at for at, other in enumerate(read) if sources[other] == tensor]):
            numbers[node] = Size(len(given) + at[0], int(dim[:-1]))
        else:
            numbers[node] = size_hint(example(node))
            fixed += [] if source.endswith(_LAYER_ID) or _STAND_INS in source else [source]
    calls = [node for node in reading.module.graph.nodes if node.op not in ("placeholder", "output")]
    graph = from_dynamo(reading.module, calls, [*given, *read], len(given), numbers, results)

    # A swapped layer's float options are inputs of Dynamo's graph, but constants of ours.
    guard, values = reading.holds, reading.getter(fixed)
    expected = [*map(size_hint, values(arguments))]
    layer_ids: list[Any] = [
        swapped.operation(*node.args).layer_id for node in calls if swapped.is_call(node.target)
    ]
    allows = _batch_sizes(reading, [sources[node] for node in read], arguments)
    batch, fixed_batch = size_hint(nests.leaves(request.xs)[0].shape[1]), not _batch_symbols(reading)
    return Capture(
        graph,
        nests.outline(y),
        [f"{_last_word(reading, sources[node], arguments).lstrip('_')}.{at}" for at, node in enumerate(read)],
        tensors,
        reading.getter([sources.get(layer_id, str(layer_id)) for layer_id in layer_ids]),
        _storing(reading, read, numbers) if any(effect.value for effect in reading.effects) else None,
        (lambda given: guard(given) and [*map(size_hint, values(given))] == expected) if fixed else guard,
        [at for at, node in enumerate(read) if sources[node] in varying],
        (lambda other, batched: other == batch and allows(other, batched)) if fixed_batch else allows,
        fixed_batch,
    )


def _numbered(request: Request) -> Any:
    """The stand-ins' nest, with each one's place among the graph's inputs."""
    return nests.rebuilt(nests.outline((request.xs, request.state)), itertools.count())


def _storing(
    reading: Reading, read: Sequence[fx.Node], numbers: Mapping[fx.Node, Any]
) -> Callable[[Arguments, Sequence[Tensor]], None]:
    values = [effect.value for effect in reading.effects if effect.value]
    needed = ancestors(values)
    calls = [node for node in reading.module.graph.nodes if node in needed and node.op != "placeholder"]
    hints = {node: size_hint(example(node)) for node in numbers}
    weights = from_dynamo(reading.module, calls, read, 0, hints, values, portable=False).module
    modules = reading.getter([effect.source for effect in reading.effects if effect.value])
    names = [str(effect.attribute) for effect in reading.effects if effect.value]

    def store(arguments: Arguments, tensors: Sequence[Tensor]) -> None:
        for module, name, weight in zip(modules(arguments), names, weights(*tensors), strict=True):
            setattr(module, name, weight)

    return store


def _batch_sizes(
    reading: Reading, read: Sequence[str], arguments: Arguments
) -> Callable[[int, frozenset[int]], bool]:
    # Dynamo also has a symbol for the value of each float64 tensor without dimensions.
    conditions, sources = (
        reading.conditions,
        {s: source for s, source in reading.symbols.items() if s.is_integer},
    )
    if any(condition.free_symbols - sources.keys() for condition in conditions):
        raise Unsupported(_A_NUMBER)
    others = [symbol for symbol, source in sources.items() if _STAND_INS not in source]
    values = dict(
        zip(
            others,
            map(size_hint, reading.getter([sources[symbol] for symbol in others])(arguments)),
            strict=True,
        )
    )

    @cache
    def allows(batch: int, batched: frozenset[int]) -> bool:
        lengths = {f"{read[at]}.size()[0]" for at in batched}
        sizes = {s: batch if source in lengths else values.get(s, batch) for s, source in sources.items()}
        return all(condition.subs(sizes) == True for condition in conditions)  # noqa: E712  # SymPy's own True

    return allows
