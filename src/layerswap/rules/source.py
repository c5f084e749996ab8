"""Where each part of the rules came from, and what is wrong with them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from layerswap.errors import RuleError
from layerswap.rules.screenful import screenful
from layerswap.text import printable


class RuleSource:
    """Where rules came from, and what is wrong with them so far. Rules given in Python have no path."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._problems: list[tuple[int, str]] = []
        # (id of a list or dict, key) -> (that container, kept so that its id stays its own; line; node)
        self.origins: dict[tuple[int, object], tuple[object, int, yaml.Node]] = {}

    def where(self, container: object, key: object, default: str) -> str:
        """The file and line of `container[key]`."""
        origin = self.origins.get((id(container), key))
        return f"{self.path}:{origin[1]}" if origin else default

    def as_typed(self, container: Any, key: object) -> Any:
        """`container[key]` as the text in the file, so that the name 1.10 does not become 1.1."""
        origin = self.origins.get((id(container), key))
        if origin and isinstance(origin[2], yaml.ScalarNode) and container[key] is not None:
            return origin[2].value
        return container[key]

    def complain(self, where: str, message: str) -> None:
        line = re.search(r"\d+$", where)
        self._problems.append((int(line[0]) if line else 0, printable(f"{where}: {message}")))

    def raise_problems(self) -> None:
        """Raise the problems at once, in the order of their lines, if there are any."""
        problems = list(dict.fromkeys(text for _, text in sorted(self._problems, key=lambda pair: pair[0])))
        if len(problems) > 1:
            raise RuleError("\n  ".join([f"{len(problems)} problems in the rules:", *screenful(problems)]))
        if problems:
            raise RuleError(screenful(problems)[0])
