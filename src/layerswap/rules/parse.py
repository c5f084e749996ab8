"""From the mapping that a user wrote to a `Rule`, noting every problem on the way."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from torch import nn

from layerswap.builtin import FORMULAS
from layerswap.errors import LayerSwapError
from layerswap.formula import Formula, as_kind
from layerswap.layers.kind import LayerKind
from layerswap.rules.match import MATCH_KEYS, Match
from layerswap.rules.naming import load_named
from layerswap.rules.reader import scalar
from layerswap.rules.rule import KEEP, Keep, Rule
from layerswap.rules.source import RuleSource
from layerswap.text import suggest

Use = Formula | Keep | Callable[..., Any]

KINDS = tuple(kind.name for kind in LayerKind.all())
# Each switch, and the kinds of formula on which it does something.
SWITCHES = {"optional": KINDS} | {
    switch: tuple(kind.name for kind in LayerKind.all() if switch in kind.switches)
    for switch in ("restart_states", "sync", "fold", "keep_cuda_kernel")
}
RULE_KEYS = ("match", "use", "with", *SWITCHES, "inherit", "then")

_KIND_SPELLINGS = {spelling: kind.name for kind in LayerKind.all() for spelling in kind.spellings}
_STOCK_ATTRIBUTES = {name for kind in LayerKind.all() for cls in kind.layers for name in cls.__constants__}  # type: ignore[attr-defined]


def unknown_key(key: object, known: tuple[str, ...]) -> str:
    """The message for a key that is none of `known`."""
    if isinstance(key, str) and ":" in key:
        return f"unknown key {key!r}. Put a space after the colon."
    return f"unknown key {key!r}; the keys here are {', '.join(known)}.{suggest(str(key).lower(), known)}"


class RuleParser:
    """Reads one rule. After a problem it carries on as best it can; the source raises them all later."""

    def __init__(self, source: RuleSource, entry: Mapping[Any, Any], where: str) -> None:
        self.source, self.entry, self.where = source, entry, where

    def parse(self, read_rules: Callable[[Sequence[Any]], list[Rule]]) -> Rule:
        """`read_rules` reads those under `then`."""
        for key in self.entry:
            if key in MATCH_KEYS:
                self._complain(self.entry, key, f"{key!r} belongs inside match:")
            elif key not in RULE_KEYS:
                self._complain(self.entry, key, unknown_key(key, RULE_KEYS))
        use = self._use()
        match = self._match(use)
        if isinstance(use, Formula) and match.kind:
            use = as_kind(use, match.kind)
        options, switches = self._options(use), self._switches(use)
        if switches.get("optional") and match.kind and not match.type:
            self._check_spelling(match.attributes)
        switches |= {"inherit": self._inherit(use), "then": tuple(read_rules(self._then(use)))}
        return Rule(match, KEEP if use is None else use, options, where=self.where, **switches)

    def _complain(self, container: object, key: object, message: str) -> None:
        self.source.complain(self.source.where(container, key, self.where), message)

    def _section(self, key: str, example: str) -> Mapping[Any, Any]:
        section = self.entry.get(key)
        if isinstance(section, Mapping):
            return section
        # An empty match: is more likely a slip of indentation than a wish for every layer.
        if section is not None or (key == "match" and key in self.entry):
            self._complain(self.entry, key, f"{key}: takes a mapping such as {example}, not {section!r}")
        return {}

    def _use(self) -> Use | None:
        use = self.entry.get("use")
        if isinstance(use, str):
            return self._named(use.strip())
        if use is None:
            self._complain(self.entry, "use", "the rule needs use: with a formula, or keep")
            return None
        return self._usable(use)

    def _named(self, name: str) -> Use | None:
        known: dict[str, Use] = {"keep": KEEP, **FORMULAS}
        if name in known:
            return known[name]
        if ":" not in name:
            hint = suggest(name.lower(), known) or " `layerswap rules` lists them."
            own = "Name your own as file.py:attr or package.module:attr."
            self._complain(self.entry, "use", f"{name!r} is not a built-in formula.{hint} {own}")
            return None
        base = self.source.path.parent if self.source.path else Path.cwd()
        try:
            return self._usable(load_named(name, base))
        except LayerSwapError as error:
            self._complain(self.entry, "use", str(error))
            return None

    def _usable(self, use: Any) -> Use | None:
        if use is KEEP or (callable(use) and not isinstance(use, nn.Module)):
            return use
        wanted = "a formula, keep, or a module class or factory"
        self._complain(self.entry, "use", f"use: takes {wanted}, not an instance of {type(use).__name__}")
        return None

    def _match(self, use: Use | None) -> Match:
        tests = self._section("match", "{kind: batch_norm}")
        kind = self._kind(tests) if "kind" in tests else None
        if isinstance(use, Formula):
            if kind and kind != use.kind and not LayerKind.named(kind).takes(use):
                self._complain(tests, "kind", f"the rule matches {kind}, but {use.name} is for {use.kind}")
                kind = None
            kind = kind or use.kind
        elif callable(use) and "type" not in tests:
            self._complain(
                self.entry,
                "use",
                f"{getattr(use, '__name__', use)} is not a formula. Decorate it with its kind, as in "
                "@ls.batch_norm; if it builds a module, name what it replaces in match: {type: ...}",
            )
        patterns = {key: self._patterns(tests, key) for key in MATCH_KEYS[1:] if key in tests}
        attributes = {key: self._attribute(tests, key) for key in tests if key not in MATCH_KEYS}
        return Match(kind, attributes=attributes, **patterns)

    def _kind(self, tests: Mapping[Any, Any]) -> str | None:
        typed = tests["kind"]
        bare = re.sub(r"[\s_-]|^(torch\.)?nn\.", "", str(typed).lower())
        if bare in _KIND_SPELLINGS:
            return _KIND_SPELLINGS[bare]
        # BatchNorm2d is narrower than a kind, and must not quietly take in BatchNorm1d.
        is_class = re.search(r"[123]d$|cell$|^sync", bare)
        hint = f" To match one class, write type: {typed}" if is_class else suggest(bare, KINDS)
        self._complain(tests, "kind", f"unknown kind {typed!r}; the kinds are {', '.join(KINDS)}.{hint}")
        return None

    def _patterns(self, tests: Mapping[Any, Any], key: str) -> tuple[Any, ...]:
        given = tests[key]
        if isinstance(given, list | tuple):
            items = [self.source.as_typed(given, index) for index in range(len(given))]
        else:
            items = [self.source.as_typed(tests, key)]
        patterns: list[str | type] = []
        for item in items:
            if isinstance(item, str) or type(item) is int:  # the children of a Sequential are numbers
                patterns.append(str(item).strip())
            elif key == "type" and isinstance(item, type):
                patterns.append(item)
            elif key in ("after", "before") and hasattr(item, "__name__"):
                patterns.append(item.__name__)
        if not items or len(patterns) < len(items):
            self._complain(tests, key, f"{key}: takes a name or a list of names, not {given!r}")
        return tuple(patterns)

    def _attribute(self, tests: Mapping[Any, Any], key: Any) -> Any:
        value = tests[key]
        if not (isinstance(key, str) and key.isidentifier()):
            hint = "Put a space after the colon." if ":" in str(key) else "Write a list as [7, 7]."
            self._complain(tests, key, f"{key!r} cannot be the name of an attribute. {hint}")
        elif key in RULE_KEYS:
            self._complain(tests, key, f"{key!r} belongs beside match:, not inside it")
        elif key != "dtype" and (near := get_close_matches(key.lower(), MATCH_KEYS, n=1, cutoff=0.75)):
            self._complain(tests, key, f"unknown key {key!r}. Did you mean {near[0]!r}?")
        elif isinstance(value, Mapping):
            self._complain(tests, key, f"{key}: takes a value or a list of values, not a mapping")
        if isinstance(value, str) and re.fullmatch(r"\(?\d+(\s*[,x×]\s*\d+)+\)?|\(\d+,\)", value):
            value = re.findall(r"\d+", value)  # (7, 7) or 7x7
        return tuple(map(_unquoted, value)) if isinstance(value, list | tuple) else _unquoted(value)

    def _check_spelling(self, attributes: Mapping[str, Any]) -> None:
        """An optional rule that a typo kept from matching would never be heard of again."""
        for key in attributes.keys() - _STOCK_ATTRIBUTES:
            if near := get_close_matches(str(key), _STOCK_ATTRIBUTES, n=1, cutoff=0.85):
                self._complain(self.entry["match"], key, f"unknown key {key!r}. Did you mean {near[0]!r}?")

    def _options(self, use: Use | None) -> dict[str, Any]:
        given = self._section("with", "{scale: 1.0}")
        if given and use is KEEP:
            self._complain(self.entry, "with", "use: keep takes no options")
        if not isinstance(use, Formula):
            return dict(given)
        options = {}
        for name, value in given.items():
            is_text = isinstance(use.defaults.get(name), str)
            try:
                options[name] = use.option(
                    name, self.source.as_typed(given, name) if is_text else _unquoted(value)
                )
            except LayerSwapError as error:
                self._complain(given, name, str(error))
        return options

    def _switches(self, use: Use | None) -> dict[str, Any]:
        switches = {key: _unquoted(self.entry[key]) for key in SWITCHES if key in self.entry}
        for key, value in switches.items():
            applies = key == "optional" or use is None or getattr(use, "kind", None) in SWITCHES[key]
            if not isinstance(value, bool) and not (key == "sync" and value is None):
                self._complain(self.entry, key, f"{key}: is true or false, not {value!r}")
            elif value and not applies:
                self._complain(self.entry, key, f"{key}: is only for {' and '.join(SWITCHES[key])} formulas")
            elif value and key == "keep_cuda_kernel" and isinstance(use, Formula) and not use.is_stock:
                self._complain(
                    self.entry, key, f"{key}: would run the stock maths in the place of {use.name}"
                )
        return switches

    def _inherit(self, use: Use | None) -> bool | None:
        value: object = _unquoted(self.entry.get("inherit"))
        if not isinstance(value, bool | None):
            self._complain(self.entry, "inherit", f"inherit: is true or false, not {value!r}")
            return None
        if value is not None and isinstance(use, Formula | Keep):
            message = "inherit: is only for a module class or factory; otherwise the layer itself stays"
            self._complain(self.entry, "inherit", message)
        return value

    def _then(self, use: Use | None) -> Sequence[Any]:
        rules = self.entry.get("then")
        if rules is not None and isinstance(use, Formula | Keep):
            self._complain(self.entry, "then", "then: is only for a module class or factory")
        elif "then" in self.entry and not rules:
            self._complain(self.entry, "then", "then: has no rules; indent them under it")
        return rules if isinstance(rules, list | tuple) else [] if rules is None else [rules]


def _unquoted(value: Any) -> Any:
    """Numbers arrive as text from quotes, and from `yaml.safe_load`, which reads 1e-5 that way."""
    meant = scalar(value.strip()) if isinstance(value, str) else None
    return value if meant is None else meant
