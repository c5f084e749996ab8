"""Compile a source once for each compiler and CPU, and load it."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from layerswap.backends import cache as disk
from layerswap.errors import BackendError
from layerswap.progress import compiling

_FLAGS = (
    "-std=c++17",
    "-O2",
    "-shared",
    "-fPIC",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=fast",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-tree-vectorize",
    "-w",
    "-fvisibility=hidden",  # all kernels use the same names, and would share any table that they export
)
_CURE = "install g++ or clang++, or name a compiler in CXX"

_loaded: dict[str, ctypes.CDLL | BackendError] = {}
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
if os.name == "posix":
    os.register_at_fork(after_in_child=_locks.clear)


def _words(variable: str) -> list[str]:
    text = os.environ.get(variable, "")
    try:
        return [text] if os.path.isfile(text) else shlex.split(text)  # a path may hold spaces
    except ValueError as error:
        raise BackendError(f"{variable}={text!r} cannot be read as a command line: {error}") from None


def compiler() -> list[str]:
    """The command that compiles: `CXX`, or the first of the usual ones on the path."""
    chosen = os.environ.get("CXX")
    for command in [_words("CXX")] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if command and (path := shutil.which(command[0])):
            return [path, *command[1:]]
    raise BackendError(f"there is no C++ compiler{f' {chosen!r}' if chosen else ''}; {_CURE}")


def _flags() -> list[str]:
    chosen = _words("LAYERSWAP_CXXFLAGS")
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    apple = sys.platform == "darwin" and platform.machine() == "arm64"  # whose default is native enough
    return [
        *_FLAGS,
        *([] if apple or any(flag.startswith("-march") for flag in chosen) else [native]),
        *chosen,
    ]


@cache
def cpu_features() -> str:
    """What native code depends on, so that a cache shared between machines never mixes their kernels."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as info:
        for line in info:
            if line.startswith(("flags", "Features")):
                return line
    return f"{platform.machine()} {platform.node()}"


def load(name: str, source: str) -> ctypes.CDLL:
    """The library for `source`. A failure is remembered, so that each call does not try again."""
    command = [*compiler(), *_flags()]
    built = os.stat(command[0])
    entry = disk.entry_name(name, repr((source, command, built.st_size, built.st_mtime, cpu_features())))
    with _locks[entry]:
        if entry not in _loaded:
            try:
                _loaded[entry] = _open(entry) or _build(entry, name, source, command)
            except BackendError as error:
                _loaded[entry] = error
    if isinstance(library := _loaded[entry], BackendError):
        raise BackendError(str(library))
    return library


def _open(entry: str) -> ctypes.CDLL | None:
    """A cached library ends with its own digest: loading a truncated one would kill the process."""
    path = disk.directory() / f"{entry}.so"
    with suppress(OSError):
        data = path.read_bytes()
        if hashlib.sha256(data[:-32]).digest() == data[-32:]:
            return ctypes.CDLL(str(path))
    return None


def _build(entry: str, name: str, source: str, command: list[str]) -> ctypes.CDLL:
    path = disk.put(f"{entry}.cpp", source.encode())
    try:
        with compiling(name), tempfile.TemporaryDirectory(prefix="layerswap-") as folder:
            output = Path(folder, "kernel.so")
            done = subprocess.run(
                [*command, path, "-o", output], capture_output=True, text=True, errors="replace"
            )
            if done.returncode == -signal.SIGINT:
                raise KeyboardInterrupt
            if done.returncode:
                said = [
                    line for line in done.stderr.splitlines() if "error" in line
                ] or done.stderr.splitlines()
                detail = said[0].strip() if said else f"exit status {done.returncode}"
                raise BackendError(f"{command[0]} failed on {path} ({detail}); {_CURE}")
            data = output.read_bytes()
    except OSError as error:
        raise BackendError(
            f"the kernel for {name} could not be built or loaded ({error}); {_CURE}"
        ) from error
    library = disk.put(f"{entry}.so", data + hashlib.sha256(data).digest())
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        cure = (
            "set LAYERSWAP_CACHE to a folder that allows execution" if "map segment" in str(error) else _CURE
        )
        raise BackendError(f"the kernel for {name} could not be built or loaded ({error}); {cure}") from error
