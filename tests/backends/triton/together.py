"""Run a launch's programs in Triton's interpreter at once, so that they can wait for each other."""

import contextlib
import inspect
import math
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, interpreter_builder


@contextlib.contextmanager
def programs_together():
    """One program runs at a time, and gives way only when it looks at a counter.

    So each runs as far ahead of the others as it can, and one that failed to wait would read poison.
    """
    launch, atomic, turn = GridExecutor.__call__, InterpreterBuilder.create_atomic_rmw, threading.Lock()

    def giving_way(self, *args):
        own = self.grid_idx
        turn.release()
        time.sleep(0.005)
        turn.acquire()
        self.grid_idx = own
        return atomic(self, *args)

    def together(self, *args, **kwargs):
        kernel = self.fn

        def program(index, arguments):
            with turn, np.errstate(all="ignore"):
                interpreter_builder.grid_idx = index
                kernel(**arguments)

        def run_all(arguments):
            grid = interpreter_builder.grid_dim
            if interpreter_builder.grid_idx == tuple(size - 1 for size in grid):
                with ThreadPoolExecutor(math.prod(grid)) as pool:
                    list(pool.map(lambda index: program(index, arguments), np.ndindex(grid)))

        def stand_in(**arguments):
            run_all(arguments)

        # The interpreter reads the kernel's signature, and looks for the language among its globals.
        self.fn = types.FunctionType(
            stand_in.__code__, {"tl": tl}, kernel.__name__, None, stand_in.__closure__
        )
        self.fn.__signature__ = inspect.signature(kernel)
        return launch(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GridExecutor, "__call__", together)
        patch.setattr(InterpreterBuilder, "create_atomic_rmw", giving_way)
        yield
