"""How messages name a step and the user's line in it."""

from __future__ import annotations

import inspect
import os
import sysconfig
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from layerswap.frames import is_users

_LIBRARIES = (os.path.join(torch.__path__[0], ""), os.path.join(Path(__file__).parents[1], ""), "<frozen")


def function_of(step: Any) -> Any:
    """The Python function that a step runs first."""
    while isinstance(step, partial):
        step = step.func
    step = step.forward if isinstance(step, nn.Module) else step
    step = step if inspect.isroutine(step) else type(step).__call__
    return getattr(step, "__func__", step)


def name_of(step: Any) -> str:
    while isinstance(step, partial):
        step = step.func
    return str(getattr(step, "__qualname__", type(step).__name__)).rpartition("<locals>.")[2]


def definition_of(step: Any) -> str:
    """Where a message points that has no better line."""
    code = getattr(inspect.unwrap(function_of(step)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "ls.unroll"


def users_line(error: BaseException) -> str | None:
    steps = traceback.walk_tb(error.__traceback__)
    lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in steps if is_users(frame)]
    return next((line for line in reversed(lines) if not line.startswith("<")), None)


def innermost_line(stack: Sequence[traceback.FrameSummary]) -> str | None:
    """The last of the user's lines on a stack that Dynamo has recorded."""
    own = [frame for frame in stack if not _is_library(frame.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else None


def _is_library(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
    return is_standard or file.startswith(_LIBRARIES)
