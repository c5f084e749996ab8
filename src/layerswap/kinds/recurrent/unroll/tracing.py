"""Trace a step: find which of its tensors have a batch axis, record it, and guard what it read."""

from __future__ import annotations

import inspect
import itertools
import re
import traceback
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layerswap import torch_private
from layerswap.errors import FormulaError
from layerswap.frames import is_users
from layerswap.kinds.recurrent.engine.step import Per
from layerswap.kinds.recurrent.unroll import nests
from layerswap.kinds.recurrent.unroll.batch import BATCH_AS_NUMBER
from layerswap.kinds.recurrent.unroll.changes import Change, Snapshot, line_of
from layerswap.kinds.recurrent.unroll.joint import Leaf, joint
from layerswap.kinds.recurrent.unroll.lower import Lowered, check_operations, lower
from layerswap.kinds.recurrent.unroll.reads import Guard, Reads, Wanted, always
from layerswap.kinds.recurrent.unroll.tape import Forbidden, Recorder, Tape
from layerswap.trace.arrays import Unsupported
from layerswap.trace.tracer import check_guards, refuse_users_decision, start_autograd
from layerswap.trace.watch import SIZE_AS_NUMBER, no_outside_randomness

_STAND_IN_BATCH = 1009
_MOST_GUESSES = 18
_NARROW = (torch.float16, torch.bfloat16)


class Request(NamedTuple):
    """One call's arguments. `xs` are time-major."""

    step: Any
    xs: Any
    state: Any
    constants: tuple[Any, ...]
    batch: int
    autocast: torch.dtype | None
    grad_enabled: bool


@dataclass(frozen=True, eq=False)
class Traced:
    """`inputs` are those of the tape: the xs, the state, then the tensors that the guard returns."""

    tape: Tape
    inputs: Sequence[Leaf]
    noise: Mapping[Leaf, str]  # and the function that draws each
    outputs: Sequence[Leaf]  # the ys, then the new state
    y_outline: Hashable
    lowered: Lowered


class Outcome(NamedTuple):
    guard: Guard
    batch: int | None  # the only size for which it holds, if there is one
    traced: Traced | None
    reason: str | None = None  # why there is no trace
    fails: bool = False  # the step raised an error, and may well do so in the loop too
    reads_requires_grad: bool = False  # so it holds only where that is as it was


def function_of(step: Any) -> Any:
    """The Python function that a step runs first."""
    while isinstance(step, partial):
        step = step.func
    step = step.forward if isinstance(step, nn.Module) else step
    step = step if inspect.isroutine(step) else type(step).__call__
    return getattr(step, "__func__", step)


def name_of(step: Any) -> str:
    while isinstance(step, partial):
        step = step.func
    return str(getattr(step, "__qualname__", type(step).__name__)).rpartition("<locals>.")[2]


def who(step: Any) -> str:
    """How a message starts that has no better line."""
    code = getattr(inspect.unwrap(function_of(step)), "__code__", None)
    return (
        f"{code.co_filename}:{code.co_firstlineno}: {name_of(step)}"
        if code
        else f"ls.unroll: {name_of(step)}"
    )


def users_line(error: BaseException) -> str | None:
    lines = [
        f"{frame.f_code.co_filename}:{n}"
        for frame, n in traceback.walk_tb(error.__traceback__)
        if is_users(frame)
    ]
    return lines[-1] if lines else None


def trace(request: Request, refused: Mapping[CodeType, str]) -> Outcome:
    """Raises FormulaError for a step that no loop could run as it is meant."""
    return torch_private.isolated(_Tracing(request, refused).run)


def _names(stem: str, count: int) -> list[str]:
    return [stem + str(at or "") for at in range(count)]


class _Tracing:
    def __init__(self, request: Request, refused: Mapping[CodeType, str]) -> None:
        self.request, self.reads, self.who = request, Reads(refused), who(request.step)
        self.xs, self.state = nests.leaves(request.xs), nests.leaves(request.state)
        self.device = self.xs[0].device
        self.changes_things, self.grad_enabled = False, True
        self.used: dict[int, Tensor] = {}  # by any attempt
        self.where = self.who.partition(": ")[0]

    def run(self) -> Outcome:
        request, snapshot = self.request, Snapshot([self.request.step, self.request.constants])
        try:
            start_autograd()
            with torch_private.uncached_parametrizations(), torch_private.quiet_fake_tensors():
                traced, wanted, batch = self._guessing(snapshot)
                asks = "requires_grad" in self.reads.users_names
                # Otherwise one trace serves both modes.
                if asks and not (request.grad_enabled or traced.tape.uses_autograd):
                    self.grad_enabled = False
                    traced, wanted, batch = self._guessing(snapshot)
            guard, names = self.reads.guard(request.step, request.constants, wanted)
            if names is None:
                raise Unsupported("it uses a tensor that is not in its module, its closure or its constants")
            return Outcome(guard, batch, traced, reads_requires_grad=asks)
        except FormulaError as error:
            raise FormulaError(str(error)) from None
        except Exception as error:
            return self._refusal(error)

    def _refusal(self, error: Exception) -> Outcome:
        request, name = self.request, name_of(self.request.step)
        where = getattr(error, "where", None) or users_line(error) or self.where
        if torch_private.needs_real_data(error):
            error = Unsupported("it needs the values of a tensor; use torch.where")
        fails = not isinstance(error, Unsupported)
        text = BATCH_AS_NUMBER if str(error) == SIZE_AS_NUMBER else str(error).strip()
        reason = f"fails with {type(error).__name__}: {text}" if fails else f"cannot run as a kernel: {text}"
        wanted = [Wanted(t, False, True) for t in self.used.values() if fails or isinstance(t, nn.Parameter)]
        # The loop is never stale, and what a step changes would fail any other guard.
        guard = (
            always
            if self.changes_things
            else self.reads.partial_guard(request.step, request.constants, wanted)
        )
        return Outcome(guard, request.batch if fails else None, None, f"{where}: {name} {reason}", fails)

    def _guesses(self) -> Iterator[tuple[Collection[int] | None, bool]]:
        """Which tensors have a batch axis (None: all that could), and whether the step names its size.

        A guess that can be traced is right, for at the real size it makes the very calls that the step makes.
        """
        yield (), False
        for fixed in (False, True):
            yield None, fixed
            candidates = [key for key, tensor in self.used.items() if self._could_be_batched(tensor)]
            for count in range(not fixed, len(candidates)):
                yield from ((some, fixed) for some in itertools.combinations(candidates, count))

    def _could_be_batched(self, tensor: Tensor) -> bool:
        return tensor.dim() > 0 and torch_private.size_hint(tensor.shape[0]) == self.request.batch

    def _guessing(self, snapshot: Snapshot) -> tuple[Traced, list[Wanted], int | None]:
        errors: list[Exception] = []
        for batched, fixed in itertools.islice(self._guesses(), _MOST_GUESSES):
            try:
                return *self._attempt(snapshot, batched, fixed), self.request.batch if fixed else None
            except (Unsupported, Forbidden):
                raise
            except Exception as error:
                if torch_private.needs_real_data(error):
                    raise
                errors.append(error)
        # With the real sizes its own error is clearer, if it has one.
        self._record(
            snapshot, self.request.batch, (), False, [t.dtype for t in self.state], torch_private.fake_mode()
        )
        raise Unsupported(BATCH_AS_NUMBER, users_line(errors[0]))

    def _record(
        self,
        snapshot: Snapshot,
        batch: Any,
        batched: Collection[int] | None,
        fixed: bool,
        dtypes: Sequence[torch.dtype],
        mode: Any,
    ) -> tuple[Recorder, Any, list[Tensor]]:
        request = self.request

        def fake(
            shape: Sequence[Any], like: Tensor, has_batch: bool, dtype: torch.dtype | None = None
        ) -> Tensor:
            sizes = [*[batch] * has_batch, *map(torch_private.size_hint, shape[has_batch:])]
            return torch.empty(
                sizes, dtype=dtype or like.dtype, device=like.device, requires_grad=like.requires_grad
            )

        def stand_in(tensor: Tensor) -> Tensor:
            if getattr(tensor, "fake_mode", None) is mode or torch_private.func_transforms_active():
                raise Unsupported("it computes in a way that tracing cannot see, such as TorchScript or vmap")
            if tensor.layout != torch.strided or tensor.is_complex() or torch_private.is_subclass(tensor):
                raise Unsupported("it uses a sparse or complex tensor, or one of a subclass")
            self.used[id(tensor)] = tensor
            guess = not isinstance(tensor, nn.Parameter) if batched is None else id(tensor) in batched
            return fake(tensor.shape, tensor, guess and self._could_be_batched(tensor))

        with mode, torch.autocast(self.device.type, request.autocast) if request.autocast else nullcontext():
            xs = [fake(x.shape[1:], x, True) for x in self.xs]
            state = [fake(t.shape, t, True, dtype) for t, dtype in zip(self.state, dtypes, strict=True)]
            # After the first step a state needs a gradient, and the step may ask whether it does.
            state = [t.requires_grad_(self.grad_enabled and t.is_floating_point()).clone() for t in state]
            arguments = [
                nests.rebuilt(nests.outline(n), iter(own))
                for n, own in ((request.xs, xs), (request.state, state))
            ]
            recorder = Recorder([*xs, *state], stand_in, self.who, request.batch if fixed else None)
            try:
                with (
                    torch.set_grad_enabled(self.grad_enabled),
                    no_outside_randomness(),
                    torch_private.symbolic_friendly(),
                    self.reads.watching(recorder.on_event),
                ):
                    result = recorder.run(lambda: request.step(*arguments, *request.constants))
            finally:
                self.where, changes = recorder.where, snapshot.restore()
            self._review(changes)
            y, new = nests.split_result(result, arguments[1], self.who, request.batch)
            return recorder, y, new

    def _review(self, changes: Sequence[Change]) -> None:
        for change in changes:
            where = line_of(change.name, self.reads.scopes)
            if change.in_module and change.was_tensor and not (where and where[0]):
                continue  # torch's own hooks, such as weight_norm's, compute a weight anew each time
            self.where, self.changes_things = where[1] if where else self.where, True
            if change.in_module:
                raise Forbidden(
                    f"{self.where}: {name_of(self.request.step)} changes its module's {change.name!r}, which "
                    "a kernel would not do at each step; keep it in the state, or return it as an output"
                )
            what = repr(change.name) if change.name else "one of its constants"
            raise Unsupported(f"it changes {what}; return what it should keep as an output", self.where)
        if unseen := self.reads.unseen:
            raise Unsupported(
                f"it uses {min(unseen)}, whose changes no guard can see; pass the value as a constant"
            )

    def _attempt(
        self, snapshot: Snapshot, batched: Collection[int] | None, fixed: bool
    ) -> tuple[Traced, list[Wanted]]:
        request, (mode, symbols) = self.request, torch_private.symbolic_sizes({"B": _STAND_IN_BATCH})
        torch_private.on_size_decision(mode.shape_env, refuse_users_decision)
        try:
            # Under autocast the first step may change a state's dtype. The later ones count.
            dtypes = [t.dtype for t in self.state]
            for _ in range(3):
                recorder, y, new = self._record(snapshot, symbols["B"], batched, fixed, dtypes, mode)
                if dtypes == (dtypes := [t.dtype for t in new]):
                    break
            ys, captured = nests.leaves(y), list(recorder.captured.values())
            if not all(t.is_floating_point() for t in (*self.state, *new, *ys)):
                raise Unsupported(
                    "its state or its output holds integers or truth values; keep them as floats"
                )
            everything = [*self.xs, *self.state, *ys, *new, *(real for real, _ in captured)]
            real = (
                torch.float64
                if any(t.dtype == torch.float64 for t in everything if t.dim())
                else torch.float32
            )
            with mode:
                tape = recorder.finished(
                    [*ys, *new],
                    {
                        *(t.dtype for t in everything if t.is_floating_point()),
                        torch.float32,
                        request.autocast or real,
                    },
                )
            self.reads.pinned = {id(one): one for one in tape.objects}
            captured = list(recorder.captured.values())
            wanted = [
                Wanted(t, fake.dim() > 0 and isinstance(fake.shape[0], torch.SymInt), t.requires_grad)
                for t, fake in captured
            ]
            paths = self.reads.guard(request.step, request.constants, wanted)[1] or ["tensor"] * len(wanted)
            inputs = [
                *_leaves(_names("x", len(self.xs)), self.xs, Per.ROW, 2),
                *(
                    leaf._replace(learns=True)
                    for leaf in _leaves(_names("state", len(new)), self.state, Per.CARRY, 1)
                ),
                *(
                    _leaves(
                        [_operand_name(path, at)],
                        [one.tensor],
                        Per.SAMPLE if one.batched else Per.CALL,
                        one.batched,
                    )[0]
                    for at, (path, one) in enumerate(zip(paths, wanted, strict=True))
                ),
            ]
            outputs = [
                *_leaves(_names("y", len(ys)), ys, Per.ROW, 1),
                *_leaves(_names("state", len(new)), new, Per.CARRY, 1),
            ]
            noise = {
                Leaf(f"noise{at}", Per.ROW, shape, real): draw
                for at, (draw, shape) in enumerate(recorder.noise)
            }
            try:
                with mode, no_outside_randomness():
                    graph = joint(tape, inputs, list(noise), outputs, symbols["B"], real, self.reads.watching)
            except Unsupported:
                raise
            except Exception as error:
                text = f"its backward cannot be traced ({type(error).__name__}: {str(error).strip()[:200]})"
                raise Unsupported(text, users_line(error)) from error
            finally:
                changes = snapshot.restore()
            self._review(changes)
            check_operations(graph)  # first, as torch picks a convolution's algorithm by the batch size
            check_guards(mode.shape_env, self.where)
            matrices = [leaf.dtype for leaf in inputs if leaf.per is Per.CALL and len(leaf.shape) > 1]
            narrow = request.autocast or next((t.dtype for t in everything if t.dtype in _NARROW), real)
            if (
                real == torch.float64
                or recorder.leaves_autocast
                or (real in matrices and not request.autocast)
            ):
                narrow = real
            # A state that the first step widens is carried wide.
            carried = {leaf.name: leaf.dtype for leaf in outputs if leaf.per is Per.CARRY}
            settled = [leaf._replace(dtype=carried.get(leaf.name, leaf.dtype)) for leaf in inputs]
            lowered = lower(graph, [*settled, *noise], outputs, (real, narrow), recorder.backward_on_weights)
            return Traced(tape, inputs, noise, outputs, nests.outline(y), lowered), wanted
        finally:
            torch_private.forget_symbolic_sizes(mode.shape_env)


def _leaves(names: Sequence[str], tensors: Sequence[Tensor], per: Per, skipped: int) -> list[Leaf]:
    return [
        Leaf(name, per, tuple(map(torch_private.size_hint, t.shape[skipped:])), t.dtype, t.requires_grad)
        for name, t in zip(names, tensors, strict=True)
    ]


def _operand_name(path: str, index: int) -> str:
    """Such as `weight_hh.2`, for `verify` and for an ONNX file."""
    word = re.sub(r"\W", "", path.rpartition(".")[2]).lstrip("_")
    return f"{word or 'tensor'}.{index}"
