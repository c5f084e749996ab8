"""Run jobs in other processes, so that a crash, a hang or a spoilt CUDA context costs one job only."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from time import monotonic
from typing import Any, Literal, NamedTuple

Job = Callable[[], Any]


class Outcome(NamedTuple):
    """`value` is what the job returned, or else why it did not."""

    at: int
    status: Literal["done", "failed", "skipped"]
    value: Any


def _serve(pipe: Connection) -> None:
    if os.name == "posix":
        os.setpgrp()  # so that stopping a worker stops its compilers too
    # Under "spawn", the locks that libraries make are named, and a stopped worker would leak them.
    multiprocessing.set_start_method(None, force=True)
    with open(os.devnull, "w") as sys.stdout, open(os.devnull, "w") as sys.stderr, suppress(EOFError):
        while True:
            job = pipe.recv()
            try:
                pipe.send(("done", job()))
            except Exception as error:
                pipe.send(("failed", f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"))


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        if os.name == "posix" and self.process.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Workers:
    """Processes that stay from one `run` to the next, since importing torch takes seconds."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, tuple[int, float]] = {}  # the job, and when it is taken to hang

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in (*self._idle, *self._busy):
            worker.stop()

    def run(self, jobs: Sequence[Job], *, count: int, seconds: float, timeout: float) -> Iterator[Outcome]:
        """One outcome for each job, as they come, from `count` processes.

        A job fails if it takes longer than `timeout`. Those not done after `seconds` are skipped.
        """
        end, waiting = monotonic() + seconds, deque(range(len(jobs)))
        while len(self._idle) > count:
            self._idle.pop().stop()
        while (waiting or self._busy) and monotonic() < end:
            while waiting and len(self._busy) < count:
                worker = self._idle.pop() if self._idle else _Worker()
                self._busy[worker] = waiting[0], monotonic() + timeout
                with suppress(OSError):  # it has died, which its answer will show
                    worker.pipe.send(jobs[waiting.popleft()])
            until = min(end, *(due for _, due in self._busy.values()))
            ready = wait([worker.pipe for worker in self._busy], max(0, until - monotonic()))
            for worker, (at, due) in list(self._busy.items()):
                if worker.pipe in ready or monotonic() >= due:
                    outcome = Outcome(at, *_answer(worker, timeout))
                    del self._busy[worker]
                    if outcome.status == "done":
                        self._idle.append(worker)
                    else:
                        worker.stop()
                    yield outcome
        while self._busy:
            worker, (at, _) = self._busy.popitem()
            worker.stop()
            waiting.appendleft(at)
        for at in waiting:
            yield Outcome(at, "skipped", "out of time")


def _answer(worker: _Worker, timeout: float) -> tuple[Any, Any]:
    if not worker.pipe.poll():
        return "failed", f"no answer in {timeout:.0f} s"
    try:
        return worker.pipe.recv()  # type: ignore[no-any-return]
    except (EOFError, OSError):
        worker.process.join(5)
        return "failed", f"the process died with exit code {worker.process.exitcode}"
