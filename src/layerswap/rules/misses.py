"""The explanation for a rule that matches nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher

from layerswap.rules.match import MATCH_KEYS, Candidate, Match
from layerswap.rules.rule import Rule
from layerswap.text import printable, suggest

_SHOWN = 3


def nearest_misses(rule: Rule, candidates: Iterable[Candidate]) -> str:
    """The whole message for a rule that matched none of `candidates`: the closest ones, and the cure."""
    match, layers = rule.match, list(candidates)
    failed = [(layer, dict(match.failures(layer))) for layer in layers]
    failed.sort(key=lambda pair: _distance(match, *pair))
    alike = [layer for layer, reasons in failed if not reasons.keys() & {"kind", "type"}]
    lines = [f"{rule.where}: the rule {match} matches no layer."]
    if match.kind and not any(layer.kind == match.kind for layer in layers):
        lines.append(f"The model has no {match.kind} layer.")
    elif failed:
        lines.append("Nearest misses:")
        for layer, reasons in failed[: min(_SHOWN, len(alike) or _SHOWN)]:
            why = "; ".join(reasons.values()) or "an earlier rule takes it"
            lines.append(f"  {layer.name or '(the model)'}: {why}")
        lines += _hints(match, layers, alike)
    lines.append("If the rule need not match, give it `optional: true`.")
    return "\n".join(map(printable, lines))


def _distance(match: Match, layer: Candidate, reasons: dict[str, str]) -> tuple[bool, bool, int, float]:
    likeness = max((SequenceMatcher(None, glob, layer.name).ratio() for glob in match.name), default=0.0)
    return "kind" in reasons, "type" in reasons, len(reasons), -likeness


def _hints(match: Match, layers: Sequence[Candidate], alike: Sequence[Candidate]) -> Iterator[str]:
    classes = {base.__name__ for layer in layers for base in type(layer.module).__mro__}
    for wanted in match.type:
        if isinstance(wanted, str) and (name := wanted.rpartition(".")[2]) not in classes:
            recased = next((one for one in classes if one.lower() == name.lower()), name)
            yield f"No layer has the type {wanted!r}.{suggest(recased, classes)}"
    for key in match.attributes:
        if alike and not any(_has(layer, key) for layer in alike):
            known = {name for layer in alike for name in dir(layer.module) if not name.startswith("_")}
            yield f"No such layer has an attribute {key!r}.{suggest(key, known.union(MATCH_KEYS))}"
    for glob in match.name:
        if any(layer.name.startswith(f"{glob}.") for layer in alike):
            yield f"A glob must fit the whole name. For the layers inside {glob!r}, write '{glob}.*'."


def _has(layer: Candidate, key: str) -> bool:
    try:
        layer.attribute(key)
    except AttributeError:
        return False
    return True
