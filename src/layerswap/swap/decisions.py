"""What a swap would do with each layer, and the plan that shows it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from layerswap import layers
from layerswap.display import Table
from layerswap.find import Candidate
from layerswap.rules import Rule
from layerswap.rules.parse import KINDS
from layerswap.swap import factories, graph_folds
from layerswap.swap.tables import Rows, common_reason, first_of, gist

Action = Literal["swap", "replace", "keep", "skip", "refuse"]
NO_LAYERS = f"The model has no layer of any kind that takes a formula: {', '.join(KINDS)}."


@dataclass(frozen=True)
class PlanRow:
    """One layer or functional call site.

    `action` is "swap" for a formula, "replace" for another module, "keep" where the rules leave it alone,
    "skip" for what only looks like a layer, and "refuse" for a layer that makes `swap_layers` raise.
    """

    name: str
    kind: str
    type: str
    action: Action
    formula: str | None
    reason: str | None


class Plan(Rows[PlanRow]):
    @property
    def ok(self) -> bool:
        """Whether `swap_layers` would go through."""
        actions = {row.action for row in self}
        return "refuse" not in actions and bool(actions & {"swap", "replace"})

    def _parts(self, everything: bool) -> list[str | Table]:
        if not self.rows:
            return [NO_LAYERS]
        groups = self._groups(everything, _fold_key)
        header = ("layer", "kind", "type", "action", "formula", "reason")
        totals = ", ".join(f"{n} to {action}" for action, n in Counter(row.action for row in self).items())
        return [Table(header, [*map(_cells, groups)]), ". ".join([totals, *self._folding_note(groups)])]


def _fold_key(row: PlanRow) -> Hashable:
    # Each layer may miss the rules in its own way, and those rows must not hide the swaps.
    reason = (row.reason or "").partition(":")[0] if row.action == "keep" else gist(row.reason)
    return row.kind, row.type, row.action, row.formula, reason


def _cells(rows: list[PlanRow]) -> tuple[str, ...]:
    first, reason = rows[0], common_reason([row.reason for row in rows])
    names = first_of([row.name for row in rows])
    return names, first.kind, first.type, first.action, first.formula or "-", reason


@dataclass
class Decision:
    """A row of the plan, with what it takes to carry it out."""

    found: Candidate
    action: Action
    rule: Rule | None = None
    reason: str | None = None
    warning: str | None = None
    settings: layers.Settings | None = None
    graph_fold: graph_folds.GraphFold | None = None
    hosts: set[nn.Module] | None = None  # of its folds, if it is to be folded outside a graph
    replacement: factories.Replacement | None = field(default=None, repr=False)
    inner: list[Decision] = field(default_factory=list)  # of the rule's `then`, within the replacement

    @property
    def row(self) -> PlanRow:
        formula = None
        if self.settings:
            formula = self.settings.binding.shown_name(getattr(self.found.module, "training", True))
        elif self.replacement:
            formula = self.replacement.name
        reason = "; ".join(filter(None, dict.fromkeys((self.reason, self.warning)))) or None
        found = self.found
        return PlanRow(found.name, found.kind or "module", found.label, self.action, formula, reason)
