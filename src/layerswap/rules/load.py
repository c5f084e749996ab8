"""Every way to spell rules, turned into one list."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from layerswap.builtin import FORMULAS
from layerswap.errors import RuleError
from layerswap.rules.parse import RULE_KEYS, RuleParser, unknown_key
from layerswap.rules.reader import Reader
from layerswap.rules.rule import Rule
from layerswap.rules.shipped import shipped_sets
from layerswap.rules.source import RuleSource
from layerswap.text import printable, suggest

VERSION = 1
_TOP_KEYS = ("rules", "version", "$schema")


def load_rules(rules: object) -> list[Rule]:
    """Read and check rules, or raise one `RuleError` that lists the problems.

    `rules` is a path, the name of a shipped set, a formula or its name, a dict for one rule,
    `{"rules": [...]}`, or a list of sets' names, formulas and dicts.
    """
    source = RuleSource(_file(rules))
    data = Reader(source, source.path).read() if source.path else rules
    loaded = _parse(source, _entries(source, data))
    source.raise_problems()
    return loaded


def _parse(source: RuleSource, entries: Sequence[Any]) -> list[Rule]:
    loaded, nested = [], partial(_parse, source)
    for index, entry in enumerate(entries):
        where = source.where(entries, index, f"{source.path}:1" if source.path else f"rule {index + 1}")
        if isinstance(entry, Rule):
            loaded.append(entry)
        elif isinstance(entry, str) and entry in shipped_sets():
            loaded += load_rules(entry)
        elif isinstance(entry, Mapping):
            loaded.append(RuleParser(source, entry, where).parse(nested))
        elif isinstance(entry, str) or callable(entry):
            loaded.append(RuleParser(source, {"use": entry}, where).parse(nested))
        else:
            source.complain(where, f"a rule is a mapping with match: and use:, not {entry!r}")
    return loaded


def _file(rules: object) -> Path | None:
    """The file that `rules` names, if it names one."""
    if isinstance(rules, os.PathLike):
        return Path(os.path.expanduser(rules))
    if not isinstance(rules, str):
        return None
    sets, path = shipped_sets(), os.path.expanduser(rules)
    if rules in sets or rules in FORMULAS:
        return sets.get(rules)
    if rules.endswith(".py"):
        raise RuleError(printable(f"{rules} is a Python file; name the formula in it, as {rules}:my_formula"))
    if os.path.exists(path):
        return Path(path)
    if "\n" in rules:
        raise RuleError("rules are not read from a string of YAML; save it and give the path, or give dicts")
    if ":" in rules and rules.rpartition(":")[2].replace(".", "_").isidentifier() and not _is_data(rules):
        return None
    folder, name = os.path.split(path)
    nearby = [os.path.join(folder, file.name) for file in Path(folder).glob("*") if _is_data(file.name)]
    hint = suggest(path if _is_data(name) else rules.lower(), [*nearby, *sets, *FORMULAS])
    raise RuleError(
        printable(
            f"{rules!r} is not a file, a shipped rule set ({', '.join(sets)}) or a built-in formula.{hint}"
        )
    )


def _is_data(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml", ".json"))


def _entries(source: RuleSource, data: Any) -> Sequence[Any]:
    top = f"{source.path}:1" if source.path else "rules"
    if isinstance(data, Mapping) and ("rules" in data or not any(key in data for key in RULE_KEYS)):
        _check_version(source, data, top)
        for key in data:
            if key not in _TOP_KEYS:
                source.complain(source.where(data, key, top), unknown_key(key, _TOP_KEYS))
        data = data.get("rules")
    if data is None or (isinstance(data, list | tuple) and not data):
        source.complain(top, "there are no rules; expected a list of them, each with match: and use:")
        return []
    return data if isinstance(data, list | tuple) else [data]


def _check_version(source: RuleSource, data: Mapping[Any, Any], top: str) -> None:
    version, where = data.get("version", VERSION), source.where(data, "version", top)
    if str(version) in (f"{VERSION}", f"{VERSION}.0"):
        return
    # Nothing else is checked or run: a newer format may mean something else by it.
    is_newer = str(version).replace(".", "", 1).isdecimal() and float(version) > VERSION
    cure = "upgrade layerswap to use them" if is_newer else f"write version: {VERSION} or leave it out"
    raise RuleError(
        printable(
            f"{where}: the rules are of version {version!r}, but this release reads version {VERSION}; {cure}"
        )
    )
