"""Turn the stack of a forward into a module and a line of the user's code."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from layerswap.devices.rows import Problem

Stack = list[tuple[FrameType, int]]  # frames and their lines, innermost first

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


@dataclass(frozen=True)
class Forward:
    """What the fake forward found. `stopped` says why it could not go on, if no mix was the cause."""

    problem: Problem | None = None
    operation: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    stopped: str | None = None
    guessed: str | None = None  # where the forward first read a value that fake tensors do not have


def enter(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Call the model. No frame above this one is blamed."""
    model(*args, **kwargs)


def frames() -> Stack:
    stack = traceback.walk_stack(sys._getframe())
    return list(takewhile(lambda entry: entry[0].f_code is not enter.__code__, stack))


def blame(stack: Stack, modules: Mapping[int, str], operation: str, problem: str, fix: str) -> Forward:
    owners = (modules.get(id(frame.f_locals.get("self"))) for frame, _ in stack)
    module = next((owner for owner in owners if owner is not None), "")
    file, line = _user_line(stack)
    source = linecache.getline(file, line).strip() if file and line else None
    found = Problem(module or "(model)", f"{operation}{f' at {where(stack)}' if file else ''} {problem}", fix)
    return Forward(found, operation, module, file, line, source)


def where(stack: Stack | None = None) -> str:
    """The innermost line of the user's code, as `file:line`."""
    file, line = _user_line(stack or frames())
    if file is None:
        return "a line inside torch"
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"


def _user_line(stack: Stack) -> tuple[str | None, int | None]:
    lines = ((frame.f_code.co_filename, line) for frame, line in stack)
    return next((found for found in lines if not found[0].startswith(_LIBRARIES)), (None, None))
