"""The rows of a placement report, and how a live tensor becomes one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from layerswap.errors import PlacementError

Role = Literal[
    "parameter",
    "buffer",
    "unregistered parameter",
    "unregistered buffer",
    "attribute",
    "optimizer state",
    "tensor",
]

META = "meta"
OFFLOADED = "offloaded"
COUNTERS = ("step", "mu_product")  # the optimizer states that torch keeps on the CPU
UNREGISTERED = ("unregistered parameter", "unregistered buffer", "attribute")


@dataclass(slots=True)
class TensorRow:
    """One name of one tensor. `device` and `trainable` are None where a file does not record them."""

    name: str
    role: Role
    device: str | None
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    trainable: bool | None
    note: str = ""
    shares: str | None = None  # the first name on the same storage
    counted: int = 0  # what the row adds to its device's total: a storage counts under its first name
    host: bool = False  # kept on the CPU on purpose, as Adam keeps its step count


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that is, or would be, in the wrong place."""

    name: str
    problem: str
    fix: str


class Storages:
    """Counts each storage once."""

    def __init__(self) -> None:
        self._first: dict[Hashable, str] = {}

    def count(self, row: TensorRow, storages: Iterable[tuple[Hashable, int]]) -> TensorRow:
        for key, size in storages:
            if key in self._first:
                row.shares = self._first[key]
            elif size:
                self._first[key] = row.name
                row.counted += size
        return row

    def row(self, name: str, role: Role, tensor: torch.Tensor, note: str = "") -> TensorRow:
        device, dtype, trainable = str(tensor.device), dtype_name(tensor.dtype), tensor.requires_grad
        trainable = trainable and role == "parameter"
        if torch.nn.parameter.is_lazy(tensor):
            return TensorRow(name, role, device, dtype, (), 0, trainable, "lazy")
        parts = _parts(tensor)
        size = sum(part.numel() * part.element_size() for part in parts)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        row = TensorRow(name, role, device, dtype, shape, size, trainable, note or _note(tensor))
        return self.count(row, map(storage_of, parts))

    def owner(self, tensor: torch.Tensor) -> str | None:
        """The first name counted on this tensor's storage."""
        return next(filter(None, map(self._first.get, storage_keys(tensor))), None)


def storage_of(part: torch.Tensor) -> tuple[Hashable, int]:
    """An identity and a size. The address of the data would not do: all meta tensors have the same."""
    try:
        storage = part.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return ("opaque", id(part)), part.numel() * part.element_size()
    return storage._cdata, storage.nbytes()


def storage_keys(tensor: torch.Tensor) -> list[Hashable]:
    return [] if torch.nn.parameter.is_lazy(tensor) else [storage_of(part)[0] for part in _parts(tensor)]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_device(device: torch.device | str | int) -> torch.device:
    """`device` as a torch.device, whether or not this machine has one. A bare number means CUDA."""
    try:
        if isinstance(device, int):
            return torch.device("cuda", device)
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise PlacementError(
            f"{device!r} is not a device; write cpu, cuda, cuda:1, mps or the like"
        ) from None


def device_name(device: torch.device) -> str:
    """What a tensor moved to `device` would report, given that the current accelerator is the first."""
    return device.type if device.type in ("cpu", META) else f"{device.type}:{device.index or 0}"


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold the data in this process."""
    if hasattr(tensor, "__tensor_flatten__"):  # DTensor, and the subclasses that quantisers use
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for value in inner if isinstance(value, torch.Tensor) for part in _parts(value)]
    if tensor.layout is torch.strided:
        return [tensor]
    data = tensor.detach()
    if tensor.layout is torch.sparse_coo:
        return [data._indices(), data._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [data.crow_indices(), data.col_indices(), data.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [data.ccol_indices(), data.row_indices(), data.values()]
    return [tensor]


def _note(tensor: torch.Tensor) -> str:
    kind = type(tensor)
    if hasattr(kind, "device_mesh"):  # by its attributes, since importing DTensor takes a second
        places = ", ".join(map(str, tensor.placements))  # type: ignore[attr-defined]
        return f"DTensor [{places}] over {tensor.device_mesh.size()} ranks"  # type: ignore[attr-defined]
    if getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False):
        return "FSDP shard"
    if tensor.layout is not torch.strided:
        return str(tensor.layout).removeprefix("torch.")
    if tensor.is_meta:
        return "no data"
    return "" if kind in (torch.Tensor, torch.nn.Parameter) else kind.__name__
