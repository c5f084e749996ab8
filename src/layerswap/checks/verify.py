"""`verify`: each swapped layer's kernel against its Python formula, on the user's weights and inputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, get_args

import torch
from torch import nn

from layerswap import runtime
from layerswap.backends.compare import Difference, Part, Reference
from layerswap.checks.drift import drift
from layerswap.checks.recording import recorded
from layerswap.checks.replacements import Comparison, compared
from layerswap.display import Table
from layerswap.errors import LayerSwapError
from layerswap.fold.watchers import unfolded
from layerswap.inputs import as_call, preserved
from layerswap.layers import settings_of
from layerswap.programs.call import Call
from layerswap.progress import counted
from layerswap.runtime.library import choose
from layerswap.runtime.steps import StepRunner, steps_of
from layerswap.swap import factories, records
from layerswap.swap.arguments import class_of
from layerswap.swap.records import MODULE
from layerswap.swap.reporting import ReportRow, report
from layerswap.swap.tables import Rows, common_reason, first_of, gist, require_model
from layerswap.text import first_few
from layerswap.torch_private.trees import map_tensors
from layerswap.unrolling.kind import UnrollKind

Status = Literal["ok", "mismatch", "inconclusive", "eager", "replaced", "never ran", "lost"]
_MOST = 0.5  # of a tensor: with more of it excused as rounding, a fault could hide
_QUIET = ("ok", "eager", "replaced")


@dataclass(frozen=True)
class VerifyRow:
    """One swapped layer, call site or replacing module, over all its calls.

    `outputs`, `gradients` and `buffers` are the kernel's largest errors, each as a share of the largest value
    in its tensor. `from_stock` is `‖y − stock‖ / ‖stock‖`, where a module's stock is the layer that it
    replaced. Each is None where there was nothing to compare.
    """

    name: str
    kind: str
    formula: str
    status: Status
    backend: str | None = None
    calls: int = 0
    outputs: float | None = None
    gradients: float | None = None
    buffers: float | None = None
    from_stock: float | None = None
    note: str | None = None

    @property
    def ok(self) -> bool:
        """Whether it ran and no fault was found. A layer that runs eagerly runs the formula itself."""
        return self.status in ("ok", "inconclusive", "eager", "replaced")


class Verification(Rows[VerifyRow]):
    @property
    def ok(self) -> bool:
        return all(row.ok for row in self)

    def _parts(self, everything: bool) -> list[str | Table]:
        header = ("layer", "formula", "back end", *get_args(Part), "from stock", "result")
        groups = self._groups(everything, _fold_key)
        notes = self._folding_note(groups)
        statuses = [row.status for row in self]
        counts = [f"{statuses.count(status)} {status}" for status in get_args(Status) if status in statuses]
        verdict = "FAILED" if not self.ok else "INCONCLUSIVE" if "inconclusive" in statuses else "Passed"
        notes += ["Their figures are the largest."] * len(notes)
        return [Table(header, [*map(_cells, groups)]), " ".join([f"{verdict}: {', '.join(counts)}.", *notes])]


def _fold_key(row: VerifyRow) -> Hashable:
    return row.name if row.status == "mismatch" else (row.formula, row.backend, row.status, gist(row.note))


def _cells(rows: list[VerifyRow]) -> tuple[str, ...]:
    def largest(field: str, form: str) -> str:
        found = [value for row in rows if (value := getattr(row, field)) is not None]
        return format(max(found, key=lambda value: (math.isnan(value), value)), form) if found else "-"

    first, note = rows[0], common_reason([row.note for row in rows])
    status = first.status if first.status in _QUIET else first.status.upper()
    return (
        first_of([row.name for row in rows]),
        first.formula,
        first.backend or "-",
        *(largest(part, ".0e") for part in get_args(Part)),
        largest("from_stock", ".1%"),
        f"{status}: {note}" if note else status,
    )


def verify(model: nn.Module, example_inputs: object, *, modes: Sequence[str] = ()) -> Verification:
    """Run `model` on `example_inputs`, and compare every kernel call with the formula on the same operands.

    The model runs as it stands, or once in each of `modes` ("train", "eval"), and is left as it was. The
    result is `.ok` unless a kernel disagrees, or a layer never ran or has been lost. A module that replaced a
    layer is compared with that layer, and may differ from it by any amount.
    """
    require_model(model, "verify")
    args, kwargs = as_call(example_inputs)
    modes = [modes] if isinstance(modes, str) else modes
    if not set(modes) <= {"train", "eval"}:
        raise LayerSwapError(f"modes= takes 'train' and 'eval', not {modes!r}")
    swapped = [row for row in report(model) if row.lost or row.kind not in (records.MODULE, UnrollKind.name)]
    modules = {name: module for name, module in model.named_modules() if factories.replaced(module)}
    comparisons = {module: Comparison() for module in modules.values()}

    calls: dict[runtime.Runner, list[Call]] = defaultdict(list)
    with torch.inference_mode(False), runtime.uncounted():
        # A folded layer has two kernels, and its distance from the stock maths is that of its own.
        folds = [one.binding.fold for one in map(settings_of, model.modules()) if one and one.binding.fold]
        for mode, folded in product(modes or [""], (False, True) if folds else (False,)):
            with preserved(model), _attributes_kept(model), recorded() as found:
                if mode:
                    model.train(mode == "train")
                # The model may write to its inputs.
                own_args, own_kwargs = map_tensors(torch.clone, (args, kwargs))
                with nullcontext() if folded else unfolded(), compared(model, {} if folded else comparisons):
                    model(*own_args, **own_kwargs)
            composed = {binding for fold in folds for binding in fold.bindings.values()}
            for binding, call in found:
                if not folded or binding in composed:
                    calls[binding].append(call)
        rows = []
        fused_into = {layer: step for step in calls if isinstance(step, StepRunner) for layer in step.layers}
        for row in counted(swapped, "verifying"):
            settings = None if row.lost else settings_of(model.get_submodule(row.name))
            if settings and settings.binding in calls:
                rows.append(_check(row, settings.binding, calls))
            elif settings and (step := fused_into.get(settings.binding.layer_id)):
                checked = _check(row, step, calls)
                rows.append(replace(checked, note=checked.note or f"within the step {step.name}"))
            else:
                status: Status = "lost" if row.lost else "never ran"
                note = row.reason and row.reason.removeprefix("lost: ")
                rows.append(VerifyRow(row.name, row.kind, row.formula, status, note=note))
        rows += _unrolled_rows(model, calls)
    if not (rows or modules):
        raise LayerSwapError(
            "no layer of this model is swapped or replaced, and it unrolls no step; "
            "call ls.swap_layers before ls.verify"
        )
    rows += [_module_row(name, module, comparisons[module]) for name, module in modules.items()]
    order = {name: index for index, (name, _) in enumerate(model.named_modules())}
    return Verification(sorted(rows, key=lambda row: len(order) if row.status == "lost" else order[row.name]))


def _unrolled_rows(model: nn.Module, calls: dict[runtime.Runner, list[Call]]) -> Iterator[VerifyRow]:
    for name, module in model.named_modules():
        for step, bindings in steps_of(module).items():
            row = ReportRow(name, bindings[0].kind.name, step, None, 0)
            yield from (_check(row, binding, calls) for binding in bindings if binding in calls)
            if not any(binding in calls for binding in bindings) and (reason := bindings[-1].reason):
                yield VerifyRow(name, row.kind, step, "eager", "eager", note=reason)


def _module_row(name: str, module: nn.Module, comparison: Comparison) -> VerifyRow:
    was = factories.replaced(module)
    assert was is not None
    status: Status = "replaced" if comparison.calls else "never ran"
    note = "; ".join(filter(None, (f"in the place of {class_of(was[0]).__name__}", comparison.trouble)))
    return VerifyRow(
        name, MODULE, was[1], status, calls=comparison.calls, from_stock=comparison.distance, note=note
    )


@contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    """Put back what a `forward` assigns to plain attributes, such as the state that a stream carries."""
    lazy = nn.modules.lazy.LazyModuleMixin  # its first call changes it for good
    kept = [(vars(module), dict(vars(module))) for module in model.modules() if not isinstance(module, lazy)]
    try:
        yield
    finally:
        for attributes, before in kept:
            attributes.clear()
            attributes.update(before)


def _check(row: ReportRow, binding: runtime.Runner, made: dict[runtime.Runner, list[Call]]) -> VerifyRow:
    backend, differences, calls = "eager", [], made[binding]
    fold = binding.fold if isinstance(binding, runtime.Binding) else None
    bindings = [binding, *(fold.bindings.values() if fold else ())]
    for one, call in [(each, call) for each in bindings for call in made.get(each, ())]:
        chosen, kernel = choose(one, call)
        if kernel:
            backend = chosen
            differences += Reference(call, backend).differences(kernel)
    drifts = [distance for call in calls if (distance := drift(binding, call)) is not None]
    errors = [max((d.error for d in differences if d.part == part), default=None) for part in get_args(Part)]
    note = _note(differences) if differences else binding.reason
    outputs, gradients, buffers = errors
    figures = (outputs, gradients, buffers, max(drifts, default=None))
    count = sum(map(binding.kind.counts_as, calls))
    return VerifyRow(row.name, row.kind, row.formula, _status(differences), backend, count, *figures, note)


def _status(differences: list[Difference]) -> Status:
    if any(d.wrong for d in differences):
        return "mismatch"
    if any(d.unstable > _MOST for d in differences):
        return "inconclusive"
    return "ok" if differences else "eager"


def _note(differences: list[Difference]) -> str | None:
    notes = []
    if wrong := [d for d in differences if d.wrong]:
        notes.append(f"wrong {_named(wrong)}")
    if unstable := [d for d in differences if d.unstable and not d.wrong]:
        share = math.ceil(100 * max(d.unstable for d in unstable))
        notes.append(f"rounding alone moves up to {share}% of {_named(unstable)}")
    if unknown := [d for d in differences if not d.finite]:
        notes.append(f"the formula itself gives NaN or infinity in {_named(unknown)}")
    return "; ".join(notes) or None


def _named(differences: list[Difference]) -> str:
    return first_few(dict.fromkeys(d.label for d in differences))
