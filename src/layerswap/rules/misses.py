"""The explanation for a rule that matches nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from layerswap.builtin import FORMULAS
from layerswap.errors import RuleError
from layerswap.formula import Formula
from layerswap.layers.kind import LayerKind
from layerswap.rules.load import load_rules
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
        has = inventory(layers)
        lines.append(f"The model has no {match.kind} layer.{f' It has {has}.' if has else ''}")
    elif failed:
        lines.append("Nearest misses:")
        for layer, reasons in failed[: min(_SHOWN, len(alike) or _SHOWN)]:
            why = "; ".join(reasons.values()) or "an earlier rule takes it"
            lines.append(f"  {layer.name or '(the model)'}: {why}")
        lines += _hints(match, layers, alike)
    lines += _kind_hints(rule, layers)
    lines.append("If the rule need not match, give it `optional: true`.")
    return "\n".join(map(printable, lines))


def inventory(layers: Iterable[Candidate]) -> str:
    """How many layers there are of each kind."""
    counts = Counter(layer.kind for layer in layers if layer.kind)
    return ", ".join(f"{count} {kind}" for kind, count in counts.most_common())


def _kind_hints(rule: Rule, layers: Sequence[Candidate]) -> Iterator[str]:
    """For a rule that would fit some layers but for their kind."""
    wanted, rest = rule.match.kind, replace(rule.match, kind=None)
    fitting = [layer for layer in layers if rest.miss(layer) is None]
    if wanted is None or any(layer.kind == wanted for layer in fitting):
        return
    kind = LayerKind.named(wanted)
    # Without a type, the rule can only have meant the kinds that are like its own.
    relatives = {other.name for other in LayerKind.all() if other.family == kind.family}
    meant = [one for one in fitting if rest.type or one.kind in relatives]
    for (cls, own), _ in Counter((type(one.module), one.kind) for one in meant).most_common(_SHOWN):
        if own:
            yield f"{cls.__name__} is of the kind {own}: {_cure(rule, own)}."
        elif not issubclass(cls, tuple(kind.layers)):
            yield f"{cls.__name__} takes no formula, but a rule can replace it with another module."
    near = (one.module for one in fitting if not one.kind and isinstance(one.module, tuple(kind.layers)))
    if kind.requirement and (module := next(near, None)) is not None:
        yield f"For a {type(module).__name__} to be a {wanted} layer, {kind.requirement}."
    if kind.otherwise and not any(layer.kind == wanted for layer in layers):
        yield f"{kind.otherwise}."


def _cure(rule: Rule, kind: str) -> str:
    try:
        load_rules({"match": {"kind": kind}, "use": rule.use})
    except RuleError:  # the formula cannot serve that kind
        example = next((f", such as {f.name}" for f in FORMULAS.values() if f.kind == kind), "")
        return f"it takes a formula made with @ls.{kind}{example}"
    use = rule.use.name if isinstance(rule.use, Formula) else rule.use
    return f"write `kind: {kind}` in the rule's match, as in {{match: {{kind: {kind}}}, use: {use}}}"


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
