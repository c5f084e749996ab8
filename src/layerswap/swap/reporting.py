"""What each swapped layer ran on, and how often."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from layerswap import layers
from layerswap.backends import STOCK
from layerswap.display import Table
from layerswap.runtime.steps import steps_of
from layerswap.swap import counting, factories, records
from layerswap.swap.arguments import class_of
from layerswap.swap.tables import Rows, common_reason, first_of, gist, require_model

_STOCK_WINS = "the maths is stock's, and PyTorch's own kernel is faster here; backend='triton' runs ours"


@dataclass(frozen=True)
class ReportRow:
    """One swapped layer, functional call site, or module that replaced a layer (of the kind "module").

    `backend` is what ran last, and None if nothing has. `reason` says why the formula runs eagerly, or what
    else is amiss. A layer that is `lost` was swapped, but something has since taken its place.
    """

    name: str
    kind: str
    formula: str
    backend: str | None
    calls: int
    reason: str | None = None
    lost: bool = False


class Report(Rows[ReportRow]):
    def _parts(self, everything: bool) -> list[str | Table]:
        if not self.rows:
            return ["No layer is swapped."]
        header = ("layer", "kind", "formula", "back end", "calls", "note")
        width = len(header) - (not any(row.reason for row in self))
        groups = self._groups(everything, lambda r: (r.kind, r.formula, _backend(r), gist(r.reason)))
        cells = [_cells(group)[:width] for group in groups]
        return [Table(header[:width], cells), *self._folding_note(groups, ".format(all=True)")]


def _cells(rows: list[ReportRow]) -> tuple[object, ...]:
    first, calls = rows[0], sorted(row.calls for row in rows)
    count = calls[0] if calls[0] == calls[-1] else f"{calls[0]} to {calls[-1]}"
    note = common_reason([row.reason for row in rows])
    return first_of([row.name for row in rows]), first.kind, first.formula, _backend(first), count, note


def _backend(row: ReportRow) -> str:
    if row.lost:
        return "LOST"
    return row.backend or ("-" if row.kind == records.MODULE else "never ran")


def report(model: nn.Module) -> Report:
    """Which formula each layer has, on which back end it ran, and how often.

    It has a row for each swapped layer, call site and replacement in `model`, for each that has been lost,
    and for each step that `ls.unroll` has run.
    """
    require_model(model, "report")
    modules = dict(model.named_modules(remove_duplicate=False))
    rows = []
    for name, module in model.named_modules():
        if settings := layers.settings_of(module):
            binding, record = settings.binding, records.of(module)
            unfolded = binding.fold.remark(binding) if binding.fold else None
            why = _STOCK_WINS if binding.last_backend == STOCK else binding.reason
            notes = (why, unfolded, record.get("warning"))
            formula, reason = binding.formula, "; ".join(filter(None, notes)) or None
            shown_name = binding.shown_name(module.training)
            rows.append(
                ReportRow(name, formula.kind, shown_name, binding.last_backend, binding.calls, reason)
            )
        elif (was := factories.replaced(module)) and not any(map(layers.settings_of, module.modules())):
            rows.append(_replacement_row(name, module, *was))
        for formula_name, bindings in steps_of(module).items():
            last = next((one for one in reversed(bindings) if one.calls), bindings[-1])
            calls = sum(one.calls for one in bindings)
            rows.append(ReportRow(name, last.kind.name, formula_name, last.last_backend, calls, last.reason))
    for name, record in records.lost(model):
        what = (
            f"a stock {type(modules[name]).__name__} took its place" if name in modules else "it was removed"
        )
        maths = record["formula"] if record["kind"] == records.MODULE else "the formula"
        reason = f"lost: {what}, so {maths} no longer runs; convert or fold first, then swap"
        rows.append(ReportRow(name, record["kind"], record["formula"], None, 0, reason, lost=True))
    return Report(rows)


def _replacement_row(name: str, module: nn.Module, original: nn.Module, factory: str) -> ReportRow:
    calls, notes = counting.calls(module), [f"in the place of {class_of(original).__name__}"]
    if not calls:
        notes.append("its calls are not counted" if calls is None else "never ran, unless compiled")
    if warning := records.of(module).get("warning"):
        notes.append(warning)
    return ReportRow(name, records.MODULE, factory, None, calls or 0, "; ".join(notes))
