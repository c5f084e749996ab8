"""The user's own frames and lines, which are what a warning or a traceback should show."""

from __future__ import annotations

import linecache
import re
import sys
import traceback
from types import FrameType
from typing import Any

_PLUMBING = {"layerswap", "torch", "numpy", "sympy", "mpmath", "IPython", *sys.stdlib_module_names}
_PLACE = re.compile(r"(\S+):(\d+)\b")


def is_users(frame: FrameType) -> bool:
    return not is_library(str(frame.f_globals.get("__name__")))


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _PLUMBING


def ipython() -> Any:
    """The running IPython shell, if any."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def with_cell_names(text: str) -> str:
    """`text` with `In[3]:7` for each `file:7` that is a cell: a notebook's files have made-up names."""

    def renamed(place: re.Match[str]) -> str:
        label = shell.compile.format_code_name(place[1])
        return f"{label[1]}:{place[2]}" if label else place[0]

    shell = ipython()
    return _PLACE.sub(renamed, text) if hasattr(getattr(shell, "compile", None), "format_code_name") else text


def short_traceback(error: BaseException) -> list[str]:
    """The user's lines on the way to `error`, the line that its message starts with, and the message."""
    lines = [*short_traceback(error.__cause__), "", "This caused:"] if error.__cause__ else []
    steps = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, number) for frame, number in steps if is_users(frame)]
    if named := re.match(r"(.+?):(\d+): ", str(error)):
        places.append((named[1], int(named[2])))
    for file, number in dict.fromkeys(places):
        if source := linecache.getline(file, number).strip():
            lines.append(f"{with_cell_names(f'{file}:{number}')}  {source}")
    message = "\n".join([str(error), *getattr(error, "__notes__", ())])
    return [*lines, with_cell_names(f"{type(error).__name__}: {message}")]
