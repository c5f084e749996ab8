"""Rules that come with a downloaded model. Reading them runs no file and imports nothing."""

from __future__ import annotations

import gc
import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from layerswap.builtin import FORMULAS
from layerswap.errors import RuleError
from layerswap.formula import Formula, defined_formulas
from layerswap.rules.naming import LOCAL, NAMESAKE, loaded_as, look_up
from layerswap.text import printable


def vetted(rules: object, is_trusted: bool) -> list[Any]:
    """`rules` as a list, with the formula itself in the place of each name that this process knows.

    Any other name that would load code is an error, unless it `is_trusted`.
    """
    if isinstance(rules, Mapping) and "rules" in rules:
        rules = rules["rules"]
    return [_vetted(rule, is_trusted) for rule in (rules if isinstance(rules, list | tuple) else [rules])]


def _vetted(rule: Any, is_trusted: bool) -> Any:
    if isinstance(rule, str):
        return _use(rule, {}, is_trusted)
    if not isinstance(rule, Mapping):
        return rule
    rule, match = dict(rule), rule.get("match")
    if isinstance(rule.get("use"), str):
        rule["use"] = _use(rule["use"], match if isinstance(match, Mapping) else {}, is_trusted)
    if rule.get("then") is not None:
        rule["then"] = vetted(rule["then"], is_trusted)
    return rule


def _use(name: str, match: Mapping[str, Any], is_trusted: bool) -> str | Formula:
    if ":" not in name:  # built in, or a mistake that the parser will name
        return name
    source, _, attribute = name.strip().rpartition(":")
    if attribute.startswith(LOCAL) and attribute.endswith(NAMESAKE):
        shared = attribute.removeprefix(LOCAL).rstrip(NAMESAKE)
        raise RuleError(
            printable(
                f"the saved model had several formulas or factories named {shared}, which its config cannot "
                "tell apart; unpickling also makes one for each swap. Build the model, swap it with your own "
                "rules, and then load the weights"
            )
        )
    if formula := _defined(source, attribute, match.get("kind")):
        return formula
    is_factory, has_no_name = "type" in match and "kind" not in match, attribute.startswith(LOCAL)
    if is_trusted and not has_no_name:
        return name
    cures = [] if is_factory else ["define or import that formula before loading"]
    if not has_no_name and (is_factory or source != "__main__"):
        cures.append("pass trust_remote_code=True, if you trust the model to run any code")
    cure = ", or ".join(cures) or "build the model, swap it with your own rules, and then load the weights"
    raise RuleError(
        printable(
            f"the model's config names {name}, which is neither a built-in formula nor one that this process "
            f"has defined. To allow it, {cure}"
        )
    )


def _defined(source: str, attribute: str, kind: object) -> Formula | None:
    """The formula that was saved under this name, though its file may have moved or now be the script."""
    module = sys.modules.get(_stem(source) if source.endswith(".py") else source)
    for found in (loaded_as(f"{source}:{attribute}"), look_up(module, attribute)):
        if isinstance(found, Formula):
            return found
    if len(_named(source, attribute, kind)) > 1:
        gc.collect()  # a function that ran again may have left its earlier formula behind
    if len(named := _named(source, attribute, kind)) > 1:
        places = ", ".join(sorted(formula.where for formula in named))
        raise RuleError(
            printable(
                f"the model's config names {source}:{attribute}, and this process has {len(named)} formulas "
                f"of that name ({places}); give each a name of its own"
            )
        )
    return next(iter(named), None)


def _named(source: str, attribute: str, kind: object) -> list[Formula]:
    named = [
        formula
        for formula in defined_formulas()
        if formula.name == attribute.removeprefix(LOCAL)
        and formula is not FORMULAS.get(formula.name)
        and (source == "__main__" or _stem(formula.where.rpartition(":")[0]) == _stem(source))
    ]
    return [formula for formula in named if formula.kind == kind] or named


def _stem(source: str) -> str:
    return PurePath(source).stem if source.endswith(".py") else source.rpartition(".")[2]
