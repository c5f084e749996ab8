"""`layerswap selftest`: are the built-in formulas right on this machine, and how fast?"""

from __future__ import annotations

import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import typer

from layerswap.cli import running
from layerswap.errors import LayerSwapError
from layerswap.text import printable, suggest

_ONLY = "Only these formulas: a name, a glob or a kind. Repeatable."
_MOST_JOBS = 8  # each holds torch, and a CUDA context


def selftest(
    device: running.Device = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The JSON file.")] = Path("selftest.json"),
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_ONLY)] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only float32, one layout, and no targets.")] = False,
    timing: Annotated[bool, typer.Option(help="Time the formulas, besides checking them.")] = True,
    compiled: Annotated[bool, typer.Option("--compile/--no-compile", help="Time torch.compile too.")] = True,
    seconds: Annotated[
        float, typer.Option(min=1, max=86400, help="What is not done by then is skipped.")
    ] = 450,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Processes that check values. Default: one a core, up to 8.")
    ] = None,
) -> None:
    """Check every built-in formula on this machine, and time it. Exits with 1 if one fails."""
    from layerswap import backends
    from layerswap.builtin import FORMULAS
    from layerswap.checks.machine import usable_device
    from layerswap.checks.selftest import line, selftest

    chosen = set()
    for pattern in only or ["*"]:
        matched = {name for name, f in FORMULAS.items() if fnmatchcase(name, pattern) or pattern == f.kind}
        if not matched:
            raise LayerSwapError(f"no built-in formula matches {pattern!r}.{suggest(pattern, FORMULAS)}")
        chosen |= matched
    place = usable_device(device)
    backends.require(backends.BY_DEVICE[place.type])

    def tell(result: dict[str, Any]) -> None:
        if result["status"] != "skipped":
            print(f"layerswap: {line(result)}", file=sys.stderr, flush=True)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    formulas = [formula for name, formula in FORMULAS.items() if name in chosen]
    found = selftest(
        formulas,
        place,
        output,
        seconds=seconds,
        jobs=jobs or min(cores, _MOST_JOBS),
        quick=quick,
        timing=timing,
        compiled=compiled,
        tell=tell,
    )
    print(found, printable(f"Every result is in {output}"), sep="\n")
    if not found.ok:
        raise typer.Exit(1)
