"""See each `autograd.Function` that a step applies.

`apply` is native code that no function mode sees, and often bound long before, as in `spike = Spike.apply`.
So this reads a profiler's events.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.autograd import Function


class Applications:
    """Calls `started(function, args, kwargs)` and `ended(result)` around the outermost."""

    def __init__(self, started: Callable[..., None], ended: Callable[[Any], None]) -> None:
        self.started, self.ended = started, ended
        self.open: list[Any] = []
        self.forward: FrameType | None = None
        self.result: Any = None

    def on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if event.startswith("c_"):
            owner = arg.__self__ if arg.__name__ == "apply" else None
            if not (isinstance(owner, type) and issubclass(owner, Function)):
                return
            if event == "c_call":
                self.open.append(owner)
            elif self.open.pop() and not self.open and self.forward:
                self.forward = None
                if event == "c_return":
                    self.ended(self.result)
        elif frame is self.forward:
            self.result = arg
        elif (
            event == "call"
            and self.open
            and not self.forward
            and frame.f_code is self.open[0].forward.__code__
        ):
            self.forward, function, (names, more, keywords, values) = (
                frame,
                self.open[0],
                inspect.getargvalues(frame),
            )
            count = frame.f_code.co_argcount
            args = [*(values[name] for name in names[:count]), *values.get(more or "", ())]
            takes_context = function.setup_context is Function.setup_context
            self.started(function, tuple(args[takes_context:]), dict(values.get(keywords or "", {})))
