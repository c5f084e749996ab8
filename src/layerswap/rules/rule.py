"""One rule, checked and ready to apply."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from layerswap.formula import Formula
from layerswap.rules.match import Match


class Keep(enum.Enum):
    """The type of `KEEP`, which stands for `use: keep`."""

    KEEP = "keep"


KEEP: Final = Keep.KEEP


@dataclass(frozen=True)
class Rule:
    """What `load_rules` returns. `options` holds only what `with:` gave; the formula has the defaults."""

    match: Match
    use: Formula | Keep | Callable[..., Any]
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    optional: bool = False
    restart_states: bool = False
    sync: bool | None = None  # None: as the layer was
    fold: bool = False
    where: str = field(default="rule 1", compare=False)
    inherit: bool | None = None  # None: if `use` is a subclass of the layer's class
    then: tuple[Rule, ...] = ()  # for the layers of the module that `use` builds
    keep_cuda_kernel: bool = False
