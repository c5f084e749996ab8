"""Read a rule file into plain data, and tell its `RuleSource` the line of each value."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from layerswap.errors import RuleError
from layerswap.rules.source import RuleSource
from layerswap.rules.typed import clean_text
from layerswap.text import printable

MAX_VALUES = 50_000  # once aliases are expanded
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
# YAML 1.1, which PyYAML follows, reads 1e-5 as text, 010 as eight and 1:30 as ninety. These do not.
_SCALARS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "null": (r"~|null|Null|NULL|None|", lambda text: None),
    "bool": (r"(?i:true|false|yes|no|on|off)", lambda text: text.lower() in ("true", "yes", "on")),
    "int": (r"[-+]?[0-9]+(_[0-9]+)*", int),
    "float": (
        r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.(?i:inf)|inf|Infinity)",
        lambda text: float(text.lower().replace(".inf", "inf")),
    ),
}


class _Loader(yaml.BaseLoader):
    """Only ever composes nodes, so no tag can build an object."""


for _name, (_pattern, _) in _SCALARS.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)


def scalar(text: str) -> Any:
    """What `text` would mean unquoted: a number, a bool, None, or itself."""
    for pattern, convert in _SCALARS.values():
        if re.fullmatch(pattern, text):
            try:
                return convert(text)
            except ValueError:  # more digits than Python converts
                break
    return text


class Reader:
    def __init__(self, source: RuleSource, path: Path) -> None:
        self.source, self.path, self._values = source, path, 0

    def read(self) -> Any:
        """The file's data. Faults that stop the reading are raised, and the others are noted."""
        text = clean_text(self.path)
        try:
            nodes = list(yaml.compose_all(text, Loader=_Loader))
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise self._error(line, "holds a control character; a rule file is YAML or JSON text") from None
        except RecursionError:
            raise self._error(1, f"nested more than {MAX_DEPTH} deep") from None
        nodes = [node for node in nodes if node.tag != _TAG + "null"]
        if len(nodes) > 1:
            raise self._error(
                _line(nodes[1]), "a second YAML document starts here; put all rules in one list"
            )
        return self._build(nodes[0], 0) if nodes else None

    def _error(self, line: int, message: str) -> RuleError:
        return RuleError(printable(f"{self.path}:{line}: {message}"))

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> RuleError:
        message, line = f"not valid YAML: {error.problem}", 1
        if mark := error.problem_mark:
            line = mark.line + 1
            typed = text[text.rfind("\n", 0, mark.index) + 1 :].partition("\n")[0]
            if "\t" in typed:
                message = "indent with spaces, not tabs"
            elif "escape" in f"{error.problem}":
                message += ". Write a path with / or in single quotes"
            elif re.search(r"[\s\[,]\*|\w\[", typed):
                message += '. Put a glob in quotes, as in name: "*.bn[12]"'
        if error.context_mark and error.context_mark.line + 1 != line:
            message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
        return self._error(line, message)

    def _build(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error(_line(node), f"more than {MAX_VALUES:,} values once aliases are expanded")
        if depth > MAX_DEPTH:
            raise self._error(_line(node), f"nested more than {MAX_DEPTH} deep, or an alias holds itself")
        # yaml.dump marks tuples, and a kernel size is one.
        if node.tag.removeprefix(_TAG) not in (*_SCALARS, "str", "seq", "map", "python/tuple"):
            raise self._error(_line(node), f"the tag {node.tag!r} is not allowed; rules are plain data")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        items = [self._build(item, depth + 1) for item in node.value]
        for index, item in enumerate(node.value):
            self.source.origins[id(items), index] = items, _line(item), item
        return items

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        where, text = f"{self.path}:{_line(node)}", node.value
        if "\ufffd" in text:
            self.source.complain(where, f"{text!r} is in an unknown encoding; save the file as UTF-8")
        elif text.startswith(("“", "”", "„", "‘", "’")):
            self.source.complain(where, f"{text} has curly quotes; type straight ones")
        return text if node.tag == _TAG + "str" else scalar(text)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            line = _line(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(line, "a key must be a name, not a list or a mapping")
            key, value = key_node.value, self._build(value_node, depth + 1)
            if key in lines:
                hint = " Does a new rule lack its '- '?" if key in ("match", "use") else ""
                self.source.complain(
                    f"{self.path}:{line}", f"duplicate key {key!r}, first on line {lines[key]}.{hint}"
                )
            elif key == "<<":
                self._merge(result, value if isinstance(value, list) else [value], line)
            else:
                result[key] = value
                self.source.origins[id(result), key] = result, line, value_node
            lines.setdefault(key, line)
        return result

    def _merge(self, result: dict[str, Any], others: list[Any], line: int) -> None:
        for other in others:
            if not isinstance(other, dict):
                raise self._error(line, "'<<' merges mappings only")
            for key, value in other.items():
                if key not in result:
                    result[key] = value
                    self.source.origins[id(result), key] = (result, *self.source.origins[id(other), key][1:])


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
