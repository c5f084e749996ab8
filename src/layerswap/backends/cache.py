"""The folder of generated sources and compiled kernels, named by content and written atomically."""

from __future__ import annotations

import atexit
import hashlib
import os
import re
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

from layerswap.errors import BackendError, warn

_unusable: set[Path] = set()


def configured() -> Path:
    """Where the cache is meant to be."""
    return (
        Path(os.environ.get("LAYERSWAP_CACHE") or Path(torch.hub.get_dir(), "layerswap"))
        .expanduser()
        .absolute()
    )


def directory() -> Path:
    """The folder in use: one of our own within `configured()`, or a temporary one if that is unusable."""
    folder = _own()
    if folder not in _unusable:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.lstat()
            if os.name == "posix" and (status.st_uid != _user() or status.st_mode & 0o022):
                raise PermissionError("others can write to it")
            if sys.platform == "linux" and os.statvfs(folder).f_flag & os.ST_NOEXEC:
                raise PermissionError("it is mounted noexec")
            return folder
        except OSError as error:
            _give_up(folder, error)
    return _temporary()


def _own() -> Path:
    # Each user gets a private folder, because what lies in it is loaded as code.
    return configured() / f"kernels-{_user()}"


def _user() -> int:
    return os.geteuid() if os.name == "posix" else 0


def _give_up(folder: Path, error: OSError) -> None:
    _unusable.add(folder)
    warn(
        f"the kernel cache {folder} cannot be used ({error}), so kernels will be compiled again in each "
        "process; set LAYERSWAP_CACHE to a writable folder that allows execution"
    )


@cache
def _temporary() -> Path:
    try:
        folder, owner = Path(tempfile.mkdtemp(prefix="layerswap-")), os.getpid()
    except OSError as error:
        raise BackendError(f"there is no folder to keep kernels in ({error}); set LAYERSWAP_CACHE") from error
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder


def entry_name(name: str, content: str) -> str:
    """A file name without suffix, safe in a path and as a module name."""
    readable = re.sub(r"\W", "_", name, flags=re.ASCII)[:60]
    return f"{readable}_{hashlib.sha256(content.encode()).hexdigest()[:24]}"


def write(path: Path, data: bytes) -> None:
    """Replace `path` in one step, so that other processes see all of it or none. Raises OSError."""
    handle, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def put(filename: str, data: bytes) -> Path:
    """The path of an entry that holds `data`. A full or read-only cache gives way to a temporary folder."""
    path = directory() / filename
    try:
        if not (path.is_file() and path.read_bytes() == data):
            write(path, data)
    except OSError as error:
        if path.parent != _own():
            raise BackendError(f"cannot write {path} ({error}); set LAYERSWAP_CACHE") from error
        _give_up(path.parent, error)
        return put(filename, data)
    return path


def store(name: str, suffix: str, text: str) -> Path:
    """The path of a file that holds `text`."""
    return put(entry_name(name, text) + suffix, text.encode())
