"""Programs: a formula with its mode and specialising options fixed, traced once and shared."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, cached_property, wraps
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from layerswap.errors import FormulaError, warn
from layerswap.formula import Formula, Option
from layerswap.ir import Ref, Trace
from layerswap.ir.rewrite import is_zero
from layerswap.kind import FIRST_KINDS
from layerswap.programs.call import Call, CallKind, Program, Tensors, register
from layerswap.trace.freeze import freeze
from layerswap.trace.kind import TracedKind
from layerswap.trace.view import Signature, View

T = TypeVar("T")
_WARN_AFTER = 4  # distinct values of an option that tracing needs as a number
_sources: ContextVar[dict[Formula, Source] | None] = ContextVar("sources", default=None)


@dataclass(frozen=True, eq=False, kw_only=True)
class FormulaProgram(Program):
    formula: Formula
    signature: Signature
    as_tensors: tuple[str, ...] = ()  # the options that the formula expects as tensors when it runs eagerly

    @cached_property
    def key(self) -> str:
        formula, signature = self.formula, self.signature
        shapes = [(name, param.lead) for name, param in (*formula.params.items(), *formula.buffers.items())]
        parts = [self.ir.digest, self.runtime, shapes, formula.pad_value, formula.noise, formula.gates]
        parts += [signature.dtype, sorted(signature.absent), signature.kernel_size, signature.projected]
        parts += [*signature.sides, *{formula.kind}.difference(FIRST_KINDS)]
        return f"{formula.name}.{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"

    @cached_property
    def learns(self) -> frozenset[str]:
        return self.formula_kind.learns(self.formula, self.ir)

    @property
    def frozen(self) -> frozenset[str]:
        return frozenset(self.side_inputs) - {name for name, _, learns in self.signature.sides if learns}

    def apply(self, operands: Mapping[str, Any], options: Mapping[str, Option | Tensor]) -> Tensors:
        """The formula in plain PyTorch, on one channel, sample or output element."""
        return self.formula_kind.apply(View(self.formula, self.signature, operands, options))

    @property
    def formula_kind(self) -> TracedKind:
        return TracedKind.named(self.formula.kind)

    def widened(self, dtype: torch.dtype) -> Self:
        return replace(self, dtype=dtype, signature=replace(self.signature, dtype=dtype))


FormulaCall = Call[FormulaProgram]


def declared_by(formula: Formula, signature: Signature) -> dict[str, Any]:
    """The fields of a `FormulaProgram` that do not depend on its trace or its options."""
    kind = TracedKind.named(formula.kind)
    return {
        "name": formula.name,
        "kind": CallKind.named(formula.kind),
        "dtype": signature.dtype,
        "differentiable": ("y", *kind.states(formula)),
        "buffers": kind.buffers(formula),
        "side_inputs": tuple(formula.inputs),
        "noise": tuple(formula.noise),
        "rectified": formula.rectified,
        "formula": formula,
        "signature": signature,
    }


def per_program(derive: Callable[[FormulaProgram], T]) -> Callable[[FormulaProgram], T]:
    """Like `functools.cache`, but the result goes when its program does."""

    @wraps(derive, updated=())
    def cached(program: FormulaProgram) -> T:
        if derive not in program.derived:
            program.derived.setdefault(derive, derive(program))
        return program.derived[derive]  # type: ignore[no-any-return]

    return cached


class Source:
    """A formula as it stood at one moment, with the programs made from it."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.frozen = freeze(formula)
        self.runtime = tuple(name for name, value in formula.defaults.items() if isinstance(value, float))
        self._programs: dict[Any, FormulaProgram] = {}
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

    def program(self, signature: Signature, options: Mapping[str, Option]) -> FormulaProgram:
        if self._identity(signature, options) not in self._programs:
            program = self._make(signature, options)
            self._programs[self._identity(signature, options)] = program
            if program.trace:
                register(program)
            self._review(program, options)
        return self._programs[self._identity(signature, options)]

    def _identity(self, signature: Signature, options: Mapping[str, Option]) -> tuple[Any, ...]:
        return signature, repr([value for name, value in options.items() if name not in self.runtime])

    def _make(self, signature: Signature, options: Mapping[str, Option]) -> FormulaProgram:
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
        declared = declared_by(self.frozen, signature)
        program = FormulaProgram(**declared, trace=None, fixed=fixed, runtime=self.runtime)
        if isinstance(result, Trace):
            return replace(program, trace=result, as_tensors=runtime)
        reason = f"{result.where or self.formula.where}: {self.formula.name} cannot run as a kernel: {result}"
        return replace(program, reason=reason, as_tensors=as_tensors)

    def _review(self, program: FormulaProgram, options: Mapping[str, Option]) -> None:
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


def _never_tracked(*programs: FormulaProgram) -> list[str]:
    """One that training reads too is taken to be frozen on purpose."""
    evaluating, training = sorted(programs, key=lambda program: program.signature.training)
    only_in_eval = evaluating.reads - training.reads - set(training.outputs)
    return [name for name in training.buffers if name in only_in_eval]


def _without_gradient(program: FormulaProgram) -> list[str]:
    formula, grads = program.formula, program.ir.grads
    alive = {ref for ref, node in grads.items() if not is_zero(node)}
    learning = {ref.name for ref in alive}
    # A parameter that is detached, or that this choice of options does not read, is meant not to learn.
    reached = [name for name in ("weight", "bias", *formula.params) if Ref(name) in grads]
    dead = [f"the parameter {name!r}" for name in reached if name not in learning]
    return dead + program.formula_kind.without_gradient(formula, alive)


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
