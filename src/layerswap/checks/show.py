"""`show`: what a formula becomes, as maths or as the whole kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from layerswap import backends
from layerswap.checks.recording import first_call
from layerswap.checks.samples import Sample
from layerswap.errors import LayerSwapError
from layerswap.formula import Formula, is_count
from layerswap.ir.listing import Dialect, Listing
from layerswap.ir.rewrite import push_sums
from layerswap.kinds.samples import samples_of
from layerswap.loading import describe
from layerswap.programs.formulas import FormulaProgram
from layerswap.rules import load_rules
from layerswap.text import printable


def show(
    formula: Formula | str,
    backend: Literal["cpp", "triton"] = "cpp",
    full: bool = False,
    *,
    mode: Literal["train", "eval"] = "train",
    options: Mapping[str, object] | None = None,
    dtype: torch.dtype = torch.float32,
    shape: Sequence[int] | None = None,
    channels_last: bool = False,
    kernel_size: int = 3,
    stride: int = 1,
    dilation: int = 1,
) -> None:
    """Print a formula's forward and derived backward, or with `full` the whole source of its kernel.

    The keywords describe the layer and its input. It needs no compiler and no GPU.
    """
    found = formula_named(formula)
    if backend not in backends.BY_DEVICE.values():
        raise LayerSwapError(f"backend= takes 'cpp' or 'triton', not {backend!r}")
    if mode not in ("train", "eval"):
        raise LayerSwapError(f"mode= takes 'train' or 'eval', not {mode!r}")
    sizes = samples_of(found.kind).shown if shape is None else tuple(shape)
    if not all(map(is_count, (*sizes, kernel_size, stride, dilation))):
        raise LayerSwapError("shape=, kernel_size=, stride= and dilation= take positive whole numbers")
    chosen = {name: found.option(name, value) for name, value in (options or {}).items()}
    sample = Sample(found, sizes, dtype, channels_last, kernel_size, stride, dilation, chosen)
    print(source(sample, backend, full, training=mode == "train"))


def formula_named(formula: object) -> Formula:
    """`formula`, or the one that this text would name in a rule."""
    found = formula
    if isinstance(formula, str):
        try:
            found = load_rules({"use": formula})[0].use
        except LayerSwapError as error:
            raise LayerSwapError(str(error).replace("rule 1: ", "")) from None
    if not isinstance(found, Formula):
        name = getattr(formula, "__name__", formula if isinstance(formula, str) else type(formula).__name__)
        raise LayerSwapError(f"{name!r} is not a formula; decorate a function with ls.batch_norm or the like")
    return found


def source(sample: Sample, backend: str, full: bool, training: bool) -> str:
    if backend == "triton":
        backends.require(backend)
    with torch.random.fork_rng(devices=[]):
        layer = sample.swapped("cpu", "eager").train(training)
        try:
            with sample.fed(layer, "cpu"):
                call = first_call(layer, sample.input("cpu"))
        except (RuntimeError, ValueError) as error:
            raise LayerSwapError(f"the layer does not run on {sample}: {describe(error)}") from error
    if full:
        return str(backends.package_of(backend).source(call)).rstrip("\n")
    return _maths(samples_of(sample.formula.kind).formula_program(call), backends.package_of(backend).DIALECT)


def _maths(program: FormulaProgram, dialect: Dialect) -> str:
    formula, signature = program.formula, program.signature
    name, trace = printable(formula.name), push_sums(program.ir)
    leads = {operand.name: operand.lead for operand in program.formula_kind.operands(formula)}
    settings = [
        "training" if signature.training else "eval",
        str(signature.dtype).removeprefix("torch."),
        *(f"{option}={value!r}" for option, value in program.fixed.items()),
    ]
    notes = [
        f"{name} ({formula.kind}): {', '.join(settings)}",
        *([f"It sees {program.formula_kind.sees}."] if program.formula_kind.sees else []),
        "The kernel's template adds the loops. The backward reads the forward's values by name.",
    ]
    header = "\n".join(map(dialect.comment.format, notes))
    return "\n\n".join([header, *Listing(trace, dialect, leads).functions(name)])
