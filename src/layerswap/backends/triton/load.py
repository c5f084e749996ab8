"""Fill a template's hole with generated maths, and import the result from a real file, as Triton needs."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

from layerswap.backends.cache import store
from layerswap.backends.triton.emit import constants

_MATHS = Path(__file__).with_name("templates") / "maths.py"
HOLE = "# <maths>\n"
_LINTERS = re.compile(r"^# (ruff|mypy): .*\n", re.MULTILINE)
_IMPORTS = "import triton\nimport triton.language as tl\n"


@cache
def template(path: Path) -> str:
    return _LINTERS.sub("", path.read_text(encoding="utf-8"))


def render(templates: Sequence[Path], dtype: torch.dtype, *maths: str) -> str:
    """One complete module: the first template with `maths` in its hole, then those that it uses."""
    return fill(template(templates[0]) + "".join(map(_appendix, templates[1:])), dtype, *maths)


def fill(text: str, dtype: torch.dtype, *maths: str) -> str:
    double = dtype == torch.float64
    types = f"DTYPE = tl.constexpr(tl.float{64 if double else 32})\n{constants(DOUBLE=double)}"
    before, after = text.split(HOLE)
    generated = "\n\n".join([f"# Generated from the formula.\n{types}", *maths])
    return f"{before}{generated}{after}{_appendix(_MATHS)}"


def _appendix(path: Path) -> str:
    return "\n\n" + template(path).replace(f"\n{_IMPORTS}", "")


@cache
def load(name: str, source: str) -> ModuleType:
    path = store(name, ".py", source)
    spec = importlib.util.spec_from_file_location(f"layerswap_kernel_{path.stem}".replace(".", "_"), path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
