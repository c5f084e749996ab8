"""Programs: a formula with its mode and specialising options fixed, traced once and shared."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, wraps
from typing import Any, TypeVar

from layerswap import compat
from layerswap.errors import FormulaError, LayerSwapError, warn
from layerswap.formula import Formula, Option
from layerswap.ir import Ref, Role, Trace
from layerswap.ir.rewrite import is_zero
from layerswap.kinds import Kind, kind_named
from layerswap.trace.freeze import freeze
from layerswap.trace.view import Signature

T = TypeVar("T")
_WARN_AFTER = 4  # distinct values of an option that tracing needs as a number
_PROGRAMS: dict[str, Program] = {}
_sources: ContextVar[dict[Formula, Source] | None] = ContextVar("sources", default=None)


@dataclass(frozen=True, eq=False)
class Program:
    """`trace` is None where the formula is outside the kernels' language; `reason` then says why."""

    formula: Formula
    signature: Signature
    fixed: Mapping[str, Option]
    runtime: tuple[str, ...]  # the float options that are inputs of the trace
    trace: Trace | None
    reason: str | None = None
    as_tensors: tuple[str, ...] = ()  # the options that the formula expects as tensors when it runs eagerly
    kernels: dict[Any, Any] = field(default_factory=dict)  # for the back ends to cache in
    derived: dict[Any, Any] = field(default_factory=dict)  # for `per_program`
    replays: dict[Any, Any] = field(default_factory=dict)  # for the registered ops

    @cached_property
    def key(self) -> str:
        """Names the program in compiled and exported graphs. Equal keys mean equal maths."""
        formula, signature = self.formula, self.signature
        shapes = [(name, param.lead) for name, param in (*formula.params.items(), *formula.buffers.items())]
        parts = [self.ir.digest, self.runtime, shapes, formula.pad_value, formula.noise, formula.gates]
        parts += [signature.dtype, sorted(signature.absent), signature.kernel_size, signature.projected]
        parts += [*signature.sides, *{formula.kind}.difference(compat.FIRST_KINDS)]
        return f"{formula.name}.{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"

    @property
    def ir(self) -> Trace:
        if self.trace is None:
            raise FormulaError(self.reason)
        return self.trace

    @cached_property
    def kind(self) -> Kind:
        return kind_named(self.formula.kind)

    @cached_property
    def differentiable(self) -> tuple[str, ...]:
        """The outputs that a gradient arrives at."""
        return ("y", *self.kind.states(self.formula))

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """The differentiable ones, then the buffers that the formula tracks."""
        return tuple(dict.fromkeys([*self.differentiable, *(ref.name for ref in self.ir.outputs)]))

    @cached_property
    def reads(self) -> frozenset[str]:
        """The operands that the maths reads."""
        return frozenset(ref.name for ref in self.ir.inputs if ref.role is Role.OPERAND)

    @cached_property
    def learns(self) -> frozenset[str]:
        """The operands that get a gradient."""
        return self.kind.learns(self)


def per_program(derive: Callable[[Program], T]) -> Callable[[Program], T]:
    """Like `functools.cache`, but the result goes when its program does."""

    @wraps(derive, updated=())
    def cached(program: Program) -> T:
        if derive not in program.derived:
            program.derived.setdefault(derive, derive(program))
        return program.derived[derive]  # type: ignore[no-any-return]

    return cached


def register(program: Program) -> None:
    """An exported graph may ask for it, even after its layers are gone."""
    _PROGRAMS.setdefault(program.key, program)


def program_for(key: str) -> Program:
    if key not in _PROGRAMS:
        raise LayerSwapError(
            f"this graph calls the formula {key}, which this process does not know. First swap the same "
            "formula, with the same options, into a layer like the exported one; if the graph was exported "
            "under ls.feed, run that layer once under ls.feed too"
        )
    return _PROGRAMS[key]


class Source:
    """A formula as it stood at one moment, with the programs made from it."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.frozen = freeze(formula)
        self.runtime = tuple(name for name, value in formula.defaults.items() if isinstance(value, float))
        self._programs: dict[Any, Program] = {}
        self._warned: set[str] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> Source:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return source_of, (self.formula if self.formula.importable else self.frozen,)

    def warn(self, message: str, topic: str | None = None) -> None:
        """Warn once for each topic."""
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            warn(message)

    def program(self, signature: Signature, options: Mapping[str, Option]) -> Program:
        if self._identity(signature, options) not in self._programs:
            program = self._make(signature, options)
            self._programs[self._identity(signature, options)] = program
            if program.trace:
                register(program)
            self._review(program, options)
        return self._programs[self._identity(signature, options)]

    def _identity(self, signature: Signature, options: Mapping[str, Option]) -> tuple[Any, ...]:
        return signature, repr([value for name, value in options.items() if name not in self.runtime])

    def _make(self, signature: Signature, options: Mapping[str, Option]) -> Program:
        from layerswap.trace.arrays import Unsupported
        from layerswap.trace.tracer import trace
        from layerswap.trace.watch import NeedsNumber

        def attempt(runtime: tuple[str, ...]) -> Trace | FormulaError | Unsupported:
            try:
                return trace(self.frozen, signature, options, runtime)
            except (FormulaError, Unsupported) as error:
                return error

        runtime, result = self.runtime, attempt(self.runtime)
        while isinstance(result, NeedsNumber) and result.names.intersection(runtime):
            runtime = tuple(name for name in runtime if name not in result.names)
            result = attempt(runtime)
        as_tensors = runtime
        if isinstance(result, Exception) and runtime:
            # Perhaps PyTorch itself needs some as numbers: fix all, then free each that it can do without.
            plain = attempt(())
            if isinstance(plain, Trace):
                candidates, runtime, result = runtime, (), plain
                for name in candidates:
                    if isinstance(freer := attempt((*runtime, name)), Trace):
                        runtime, result = (*runtime, name), freer
            elif isinstance(plain, Unsupported):
                result, as_tensors = plain, ()
        if isinstance(result, FormulaError):
            raise result.with_traceback(None)  # the tracer's frames say nothing that the message does not
        if isinstance(result, Trace):
            self.runtime = runtime
        fixed = {name: value for name, value in options.items() if name not in self.runtime}
        if isinstance(result, Trace):
            return Program(self.frozen, signature, fixed, runtime, result, as_tensors=runtime)
        reason = f"{result.where or self.formula.where}: {self.formula.name} cannot run as a kernel: {result}"
        return Program(self.frozen, signature, fixed, self.runtime, None, reason, as_tensors)

    def _review(self, program: Program, options: Mapping[str, Option]) -> None:
        formula = self.formula
        for name, value in program.fixed.items():
            seen = {other.fixed.get(name, value) for other in self._programs.values()}
            if isinstance(value, float) and len(seen) >= _WARN_AFTER:
                self.warn(
                    f"{formula.where}: {formula.name} needs its option {name!r} as a Python number "
                    "(in an `if` or a `math` function, say), so each new value compiles again; "
                    "use torch functions on it"
                )
        if program.trace and program.signature.training and (dead := _without_gradient(program)):
            cure = "write round(p) in the straight-through form, p + (round(p) - p).detach()"
            if "straight_through" in formula.defaults:
                cure = "set the option straight_through for the straight-through form"
            self.warn(
                f"{formula.where}: in {formula.name}, {' and '.join(dead)} can get no gradient and will "
                f"never learn. If the cause is round, sign or a comparison, {cure}"
            )
        mode = replace(program.signature, training=not program.signature.training)
        other = self._programs.get(self._identity(mode, options))
        if other and program.trace and other.trace and (stale := _never_tracked(program, other)):
            self.warn(
                f"{formula.where}: {formula.name} reads {' and '.join(stale)} in eval mode, but training "
                f"never moves {'it' if len(stale) == 1 else 'them'}. Call layer.track({stale[0]}=...) there"
            )


def _never_tracked(*programs: Program) -> list[str]:
    """One that training reads too is taken to be frozen on purpose."""
    evaluating, training = sorted(programs, key=lambda program: program.signature.training)
    buffers = training.kind.buffers(training.formula)
    return [name for name in buffers if name in evaluating.reads - training.reads - set(training.outputs)]


def _without_gradient(program: Program) -> list[str]:
    formula, grads = program.formula, program.ir.grads
    alive = {ref for ref, node in grads.items() if not is_zero(node)}
    learning = {ref.name for ref in alive}
    # A parameter that is detached, or that this choice of options does not read, is meant not to learn.
    reached = [name for name in ("weight", "bias", *formula.params) if Ref(name) in grads]
    dead = [f"the parameter {name!r}" for name in reached if name not in learning]
    return dead + program.kind.without_gradient(formula, alive)


@contextmanager
def read_once() -> Iterator[None]:
    """Within this block, layers with the same formula share one reading of its globals, and its traces."""
    outer = _sources.get()
    token = _sources.set({} if outer is None else outer)
    try:
        yield
    finally:
        _sources.reset(token)


_builtin_source = cache(Source)


def source_of(formula: Formula) -> Source:
    """Saved models name this function: keep its name and argument."""
    if formula.importable and formula.fn.__module__.startswith("layerswap."):
        return _builtin_source(formula)  # it has no globals that could change
    shared = _sources.get()
    if shared is None:
        return Source(formula)
    return shared.get(formula) or shared.setdefault(formula, Source(formula))
