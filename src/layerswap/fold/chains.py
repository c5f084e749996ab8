"""Which steps can join each layer's kernel without changing any result, or why none can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from layerswap import layers
from layerswap.find.dataflow import Edge, Flow, Frame, Op
from layerswap.fold.branches import state_of, steering
from layerswap.fold.routes import Route, Stop, is_hooked
from layerswap.fold.spellings import FoldStep, step_of
from layerswap.fold.traces import Traces
from layerswap.layers.kind import LayerKind
from layerswap.layers.reach import reach_of, users_class

_ALLOCATING = ("conv", "linear")  # how the names of torch's operations start whose result is no alias
_NOTHING = "no activation or sum follows"


@dataclass(frozen=True)
class Head:
    """A layer that is to be folded. `as_norm` is its step after a convolution, if it can be one."""

    kind: LayerKind
    as_norm: FoldStep | None
    site: str = ""  # the name of a call site in its parent


@dataclass
class Chain:
    """Without steps, `obstacle` says why."""

    ops: list[Op]  # the layer's, then one for each step
    steps: list[FoldStep] = field(default_factory=list)
    obstacle: str = ""

    @property
    def host(self) -> Frame:
        stacks = [op.frame.stack for op in self.ops]
        return next(frame for frame in reversed(stacks[0]) if all(frame in stack for stack in stacks))


@dataclass(frozen=True)
class Finding:
    """For one layer in one mode."""

    route: Route | None
    host: nn.Module | None = None
    obstacle: str = ""


def find_routes(
    model: nn.Module, heads: Mapping[Any, Head], replaced: Container[nn.Module]
) -> dict[Any, dict[bool, Finding]]:
    """For each of `heads`, which are keyed as `Op.layer` is, by mode."""
    traces = Traces(replaced)
    found: dict[Any, dict[bool, Finding]] = {key: {} for key in heads}
    for training in (True, False):
        way = 0
        while way < traces.most:
            flow = Flow(model, partial(traces.of, training=training), way)
            for key, finding in _Search(flow, heads, training).findings().items():
                earlier = found[key].setdefault(training, finding)
                if earlier.route and earlier.route != finding.route:
                    found[key][training] = Finding(None, None, "what follows it depends on a branch")
            way += 1
    return found


class _Search:
    def __init__(self, flow: Flow, heads: Mapping[Any, Head], training: bool) -> None:
        self.ops, self.heads, self.training = flow.ops, heads, training
        self.calls: dict[Any, list[Op]] = defaultdict(list)
        for op in flow.ops:
            if op.layer in heads:
                self.calls[op.layer].append(op)
        self.chains: dict[Op, Chain] = {}
        self.taken: set[Op] = set()

    def findings(self) -> dict[Any, Finding]:
        # Backwards, so that a sum of two norms goes to the later, and a convolution finds its norm's chain.
        for op in reversed(self.ops):
            if op.layer in self.heads:
                self.chains[op] = chain = self._chain(op)
                self.taken.update(chain.ops[1:])
        found = {}
        for key, calls in self.calls.items():
            first, *others = (self._finding(self.chains[op]) for op in calls)
            agree = all(other.route == first.route for other in others)
            found[key] = (
                first if agree else Finding(None, None, "the layer is used more than once, in different ways")
            )
        return found

    def _chain(self, head: Op) -> Chain:
        chain = Chain([head])
        while not chain.obstacle:
            chain.obstacle = self._extend(chain)
        return chain

    def _extend(self, chain: Chain) -> str:
        """Add the next step, or say why there is none."""
        value = chain.ops[-1].result
        if len(value.readers) != 1:
            if any(op.name.startswith("an attribute") for op in value.readers):
                return "the forward keeps the value between"
            return "more than one node reads its result" if value.readers else "nothing reads its result"
        op = value.readers[0]
        if op.is_barrier:
            return op.name
        step = self._norm(chain, op) if op.layer in self.heads else self._step(chain, op)
        if isinstance(step, str):
            return step
        longer = Chain([*chain.ops, op], [*chain.steps, step])
        if obstacle := self._between(longer) or _overwritten(longer) or _unseen(longer):
            return obstacle
        chain.ops, chain.steps = longer.ops, longer.steps
        return ""

    def _norm(self, chain: Chain, op: Op) -> FoldStep | str:
        step = self.heads[op.layer].as_norm
        if chain.steps or step is None or not self.heads[chain.ops[0].layer].kind.absorbs_norm:
            return f"{_NOTHING}, but {op.name}"
        if self.training:
            return "the norm after it needs the whole batch"
        return (
            "the norm after it has a sum to fold" if any(s.is_binary for s in self.chains[op].steps) else step
        )

    def _step(self, chain: Chain, op: Op) -> FoldStep | str:
        value = chain.ops[-1].result
        if (found := step_of(op.func, op.args, op.kwargs)) is None:
            return f"{_NOTHING}, but {op.name}"
        step, in_place = found
        if not step.is_binary:
            return step
        other = op.args[op.args[0] is value]
        if not isinstance(other, Edge):
            return f"the other operand of its {step.name} is a constant or a parameter"
        if not self.heads[chain.ops[0].layer].kind.takes_residual:
            return f"only a norm takes the {step.name} that follows"
        if any(earlier.is_binary for earlier in chain.steps):
            return "one sum is folded already"
        if op in self.taken or (
            in_place and other is op.args[0] and other.maker and other.maker.layer in self.heads
        ):
            return f"the {step.name} that follows is left to the layer that makes its other operand"
        if in_place and other is op.args[0]:
            return "the sum that follows is written in place into its other operand"
        return step

    def _between(self, chain: Chain) -> str:
        """What runs while the layer's work is put off must neither see nor change what that work touches."""
        head, (last, op) = chain.ops[0], chain.ops[-2:]
        put_off = [one.layer for one in chain.ops[:-1] if one.layer is not None]
        has_site = any(isinstance(layer, tuple) for layer in put_off)  # whose tensors may lie anywhere
        has_operand = any(step.is_binary or step.is_norm for step in chain.steps[:-1])
        events, crossed = self.ops[last.index + 1 : op.index], _crossed(chain)
        if barrier := next((event for event in events if event.is_barrier), None):
            return f"{barrier.name} lies between"
        for event in events:
            if event.layer in put_off or event.touches in put_off or (has_site and event.touches is not None):
                return "the layer is used again before the step that follows it"
            # A module off the route may do nothing now, but nothing tells when it is replaced.
            may_write = event.args or (event.enters and event.frame not in crossed)
            if may_write and (has_operand or not _is_private(head)):
                return f"{event.name} runs in between, and might change the layer's input"
        return ""

    def _finding(self, chain: Chain) -> Finding:
        if not chain.steps:
            return Finding(None, None, chain.obstacle)
        host, (head, *rest) = chain.host, chain.ops

        def below(frame: Frame) -> tuple[str, ...]:
            return frame.path[len(host.path) :]

        def place(op: Op) -> tuple[str, ...]:
            owner = op.layer[0] if isinstance(op.layer, tuple) else op.layer
            inner = next(name for name, module in op.frame.module.named_modules() if module is owner)
            return (*below(op.frame), *filter(None, (*inner.split("."), self.heads[op.layer].site)))

        stops = [
            Stop(
                below(frame),
                None if layers.kind_of(frame.module) else users_class(frame.module).__name__,
                entered,
            )
            for frame, entered in _crossed(chain).items()
        ]
        branches = {frame: steering(frame.module) for frame in (host, *_crossed(chain))}
        states = tuple(
            (below(frame), name, state_of(frame.module, name))
            for frame, names in branches.items()
            for name in names or ()
        )
        route = Route(
            users_class(host.module).__name__,
            place(head),
            tuple(chain.steps),
            tuple(stops),
            tuple(
                (below(frame), *flag) for frame in (host, *_crossed(chain)) for flag in _flags(frame.module)
            ),
            place(rest[0]) if chain.steps[0].is_norm else None,
            None if None in branches.values() else states,
        )
        return Finding(route, host.module)


def _is_private(head: Op) -> bool:
    """Whether nothing else can reach the layer's input."""
    x = head.args[0] if head.args else None
    if not isinstance(x, Edge) or x.readers != [head] or x.maker is None:
        return False
    maker = x.maker
    home = maker.func or users_class(maker.frame.module).forward
    return maker.name.lower().startswith(_ALLOCATING) and home.__module__.startswith("torch")


def _crossed(chain: Chain) -> dict[Frame, bool]:
    """Each module that a value between enters or leaves, and whether any enters it."""
    found: dict[Frame, bool] = {}
    for op in chain.ops[:-1]:
        for frame, entered in op.result.crossed:
            found[frame] = found.get(frame, False) or entered
    return found


def _flags(module: nn.Module) -> list[tuple[str, bool | None]]:
    names = sorted({path[0] for path in reach_of(module).attributes} & vars(module).keys() - {"training"})
    return [(name, value) for name in names if isinstance(value := vars(module)[name], bool | None)]


def _overwritten(chain: Chain) -> str:
    """Unless a ReLU ends it, steps after a sum make the kernel save the other operand. Stock does not."""
    if chain.steps[-2:] == [FoldStep("add"), FoldStep("relu")]:
        return ""
    for op, step in zip(chain.ops[1:-1], chain.steps, strict=False):
        others = [one for one in op.args if step.is_binary and one.maker not in chain.ops]
        if any(reader.index > op.index for one in others for reader in _readers_of_memory(one)):
            return "the other operand is used again later, and might be changed in place"
    return ""


def _readers_of_memory(value: Edge) -> list[Op]:
    """Of the value, of what it is a view of, and of all their views."""
    while value.maker and _is_view(value.maker):
        value = value.maker.args[0]
    readers = [*value.readers]
    for op in readers:
        readers += op.result.readers if _is_view(op) else ()
    return readers


def _is_view(op: Op) -> bool:
    if not (op.func and op.args and isinstance(op.args[0], Edge)):
        return False
    packet = getattr(torch.ops.aten, "select" if op.name == "getitem" else op.name, None)
    return isinstance(packet, type(torch.ops.aten.view)) and any(
        getattr(packet, overload).is_view for overload in packet.overloads()
    )


def _unseen(chain: Chain) -> str:
    """What no trace would show."""
    crossed = _crossed(chain)
    if any(is_hooked(frame.module, entered) for frame, entered in crossed.items()):
        return "a hook reads the value between"
    for frame in (chain.host, *crossed):
        reach = reach_of(frame.module)
        if "data" in reach.names or any("data" in path[1:] for path in reach.attributes):
            name = users_class(frame.module).__name__
            return f"the forward of {name} uses .data, through which a tensor can change unnoticed"
    return ""
