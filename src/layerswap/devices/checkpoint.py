"""List the tensors in a checkpoint, and the device each was saved from, without reading their data."""

from __future__ import annotations

import math
import os
import re
import zipfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import safe_open

from layerswap.devices.folders import INDEX, parts_of, shards_of
from layerswap.devices.inert import InertUnpickler, NeedsCode, SavedStorage, SavedTensor
from layerswap.devices.report import Placement
from layerswap.devices.rows import (
    COUNTERS,
    META,
    Problem,
    Role,
    Storages,
    TensorRow,
    dtype_name,
    storage_keys,
)
from layerswap.devices.scan import Scan
from layerswap.devices.walk import held, join
from layerswap.errors import PlacementError
from layerswap.loading import describe
from layerswap.text import first_few, printable

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_OPTIMIZER_STATE = re.compile(r"(^|\.)state\.\d+\.")
_SAFETENSORS_TYPES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}


def read_checkpoint(path: Path, *, unpickle: bool = False) -> Placement:
    """The report for a file, an index of shards, or a model's folder. Only `unpickle` lets code in it run."""
    if not (path.is_dir() or path.name.endswith(INDEX)):
        return _read_file(path, unpickle)
    try:
        parts = dict(parts_of(path)) if path.is_dir() else {"": shards_of(path)}
    except OSError as error:
        raise PlacementError(printable(f"{error.filename} cannot be read: {error.strerror}")) from None
    files = [(prefix, file) for prefix, own in parts.items() for file in own]
    if not files:
        raise PlacementError(printable(f"{path} holds no checkpoint, such as model.safetensors"))
    whole = Placement([], [], saved=True)
    for prefix, file in files:
        report = _read_file(file, unpickle)
        for row in report.tensors:
            row.name, row.shares = prefix + row.name, row.shares and prefix + row.shares
        whole.tensors += report.tensors
        whole.problems += report.problems
        whole.notes += [note for note in report.notes if note not in whole.notes]
    names = [os.path.relpath(file, path if path.is_dir() else path.parent) for _, file in files]
    whole.notes.append(f"Read from {first_few(names, 3)}.")
    return whole


def _read_file(path: Path, unpickle: bool) -> Placement:
    """A file from `torch.save`, or in safetensors."""
    try:
        report = _read(path, unpickle)
    except NeedsCode as needed:
        reason = (
            f"holds pickled objects ({needed}), and loading those can run any code. "
            "If you trust the file, pass --unpickle"
        )
    except FileNotFoundError:
        reason = "does not exist"
    except PlacementError as error:
        reason = str(error)
    except (PermissionError, IsADirectoryError) as error:
        reason = f"cannot be read: {error.strerror}"
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = f"is truncated, damaged or not a checkpoint ({describe(error)})"
    else:
        if report.tensors:
            return report
        reason = "holds no tensors"
    raise PlacementError(printable(f"{path} {reason}"))


def _read(path: Path, unpickle: bool) -> Placement:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(24)
        file.seek(0)
        if start.startswith(b"version https://git-lfs"):
            raise PlacementError("is a Git LFS pointer, not the checkpoint; run `git lfs pull`")
        zipped = start.startswith(b"PK\x03\x04")
        if not zipped and start[8:9] == b"{":
            return Placement(list(_read_safetensors(path)), [], saved=True)
        if not zipped and not start.startswith(b"\x80"):
            raise PlacementError("is not a checkpoint from torch.save or safetensors" if size else "is empty")
        try:
            rows, problems = _rows(_read_zip(file) if zipped else _read_legacy(file, size), {})
        except NeedsCode:
            if not unpickle:
                raise
            rows, problems = _rows(*_unpickle(path, zipped))
    devices = sorted({str(row.device) for row in rows} - {"cpu", META})
    hint = f"On a machine without {' and '.join(devices)}, load it with map_location='cpu'."
    return Placement(rows, problems, [hint] if devices else [], saved=True)


def _read_zip(file: BinaryIO) -> object:
    with zipfile.ZipFile(file) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in records:
            raise PlacementError("is a zip file, but not a checkpoint from torch.save")
        with archive.open(records["data.pkl"]) as stream:
            reader = InertUnpickler(stream)
            content = reader.load()
    for key, storage in reader.storages.items():
        if f"data/{key}" not in records or records[f"data/{key}"].file_size < storage.bytes:
            raise PlacementError(f"is damaged: the data of storage {key} is missing or short")
    return content


def _read_legacy(file: BinaryIO, size: int) -> object:
    """The format before torch 1.6: five pickles, then each storage after its length."""
    if InertUnpickler(file).load() != _LEGACY_MAGIC:
        raise PlacementError("is a pickle, but not a checkpoint from torch.save")
    readers = [InertUnpickler(file) for _ in range(4)]
    _version, _system, content, _keys = (reader.load() for reader in readers)
    if size < (needed := file.tell() + sum(8 + storage.bytes for storage in readers[2].storages.values())):
        raise PlacementError(f"is truncated: it has {size:,} bytes, and needs at least {needed:,}")
    return content


def _read_safetensors(path: Path) -> Iterator[TensorRow]:
    with safe_open(path, "pt") as file:
        for name in sorted(file.keys(), key=_natural):
            entry = file.get_slice(name)
            dtype = re.sub(
                r"^[A-Z]+(?=\d)", lambda m: _SAFETENSORS_TYPES.get(m[0], m[0]), entry.get_dtype()
            ).lower()
            shape, bits = tuple(entry.get_shape()), re.search(r"\d+", dtype)
            size = math.prod(shape) * int(bits[0] if bits else 8) // 8
            yield TensorRow(name, "tensor", None, dtype, shape, size, None, counted=size)


def _natural(name: str) -> str:
    """A key that sorts layer 10 after layer 9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _unpickle(path: Path, zipped: bool) -> tuple[object, dict[Hashable, str]]:
    """The real objects, on the CPU, and the device that each storage was saved from."""
    devices: dict[Hashable, str] = {}

    def stay(storage: Any, device: str) -> Any:
        devices[storage._cdata] = device
        return storage

    try:
        return torch.load(path, map_location=stay, weights_only=False, mmap=zipped), devices
    except Exception as error:
        raise PlacementError(f"cannot be unpickled: {describe(error)}") from error


def _rows(content: object, devices: dict[Hashable, str]) -> tuple[list[TensorRow], list[Problem]]:
    storages = Storages()
    rows: list[TensorRow] = []
    problems: list[Problem] = []
    live: list[tuple[TensorRow, torch.Tensor]] = []
    for name, value in _leaves(content):
        role: Role = "optimizer state" if _OPTIMIZER_STATE.search(name) else "tensor"
        if isinstance(value, torch.nn.Module):
            scan = Scan(value, name, storages)
            rows += scan.rows
            problems += scan.problems
            live += zip(scan.rows, scan.tensors, strict=True)
            continue
        name = name or "(tensor)"
        if isinstance(value, SavedTensor):
            role = role if value.trainable is None else "parameter"
            device, dtype = value.storages[0].device, dtype_name(value.dtype)
            row = TensorRow(name, role, device, dtype, value.shape, value.bytes, value.trainable, value.note)
            storages.count(row, ((storage.key, storage.bytes) for storage in value.storages))
        else:
            row = storages.row(name, "parameter" if isinstance(value, torch.nn.Parameter) else role, value)
            row.trainable = row.trainable if row.role == "parameter" else None
            live.append((row, value))
        rows.append(row)
    for row, tensor in live:
        row.device = next(filter(None, map(devices.get, storage_keys(tensor))), row.device)
    for row in rows:
        counter = row.role == "optimizer state" and row.name.rpartition(".")[2] in COUNTERS
        generator = row.dtype == "uint8" and ("rng" in row.name.lower() or "random" in row.name.lower())
        row.host = row.device == "cpu" and (counter or generator)
    return rows, problems


def _leaves(content: object) -> Iterator[tuple[str, Any]]:
    """Each tensor and module, under its keys joined by dots."""
    stack = [("", content)]
    seen: dict[int, object] = {}
    while stack:
        name, value = stack.pop()
        if isinstance(value, SavedTensor):
            yield name, value
        elif isinstance(value, SavedStorage) or id(value) in seen:
            continue
        elif isinstance(value, dict | list | tuple):
            seen[id(value)] = value
            items = value.items() if isinstance(value, dict) else enumerate(value)
            stack.extend(reversed([(join(name, str(key)), child) for key, child in items]))
        else:
            yield from ((path.lstrip("."), found) for path, found, _ in held(name, value, seen))
