"""Read the pickle inside a checkpoint without importing or calling anything that it names.

Each name that a plain checkpoint may use maps to a stand-in defined here; any other is refused.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class NeedsCode(Exception):
    """The pickle names something that only the real class or function can rebuild."""


class SavedStorage(NamedTuple):
    key: str
    device: str
    dtype: torch.dtype
    bytes: int


class SavedTensor:
    __slots__ = ("bytes", "dtype", "note", "shape", "storages", "trainable")

    def __init__(self, storages: list[SavedStorage], shape: Any, dtype: torch.dtype, note: str = "") -> None:
        self.storages, self.dtype, self.note = storages, dtype, note
        self.shape = tuple(map(int, shape))
        self.bytes = torch.Size(self.shape).numel() * dtype.itemsize
        self.trainable: bool | None = None  # known for a Parameter only


class Record(dict[Any, Any]):
    """Stands in for a mapping or a simple object: it keeps the items and the attributes."""

    def __init__(self, *args: Any) -> None:
        if args and isinstance(args[0], list | dict):
            self.update(args[0])

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)


class _Ignored:
    """Stands in for a value that cannot hold a tensor."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _tensor(storage: SavedStorage, offset: int, shape: Any, *rest: Any) -> SavedTensor:
    return SavedTensor([storage], shape, storage.dtype)


def _typed_tensor(storage: SavedStorage, offset: int, shape: Any, *rest: Any) -> SavedTensor:
    return SavedTensor([storage], shape, rest[3])


def _meta_tensor(dtype: torch.dtype, shape: Any, *rest: Any) -> SavedTensor:
    tensor = SavedTensor([], shape, dtype, "no data")
    tensor.storages.append(SavedStorage(f"meta {id(tensor)}", "meta", dtype, tensor.bytes))
    return tensor


def _sparse_tensor(layout: str, data: tuple[Any, ...]) -> SavedTensor:
    parts = [part for part in data if isinstance(part, SavedTensor)]
    storages = [storage for part in parts for storage in part.storages]
    tensor = SavedTensor(storages, data[len(parts)], parts[-1].dtype, layout.removeprefix("torch."))
    tensor.bytes = sum(part.bytes for part in parts)
    return tensor


def _from_device(tensor: object, dtype: torch.dtype, device: str, *rest: Any) -> SavedTensor:
    """Devices without storages of their own (XLA, for one) save a CPU copy and the device's name."""
    if not isinstance(tensor, SavedTensor):
        raise NeedsCode("numpy")
    tensor.storages = [storage._replace(device=str(device)) for storage in tensor.storages]
    return tensor


def _parameter(tensor: SavedTensor, requires_grad: bool, *rest: Any) -> SavedTensor:
    tensor.trainable = bool(requires_grad)
    return tensor


def _first(value: object = (), *rest: Any) -> object:
    return value


_FUNCTIONS: dict[str, Callable[..., object]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_qtensor": _tensor,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
    "torch._utils._rebuild_sparse_tensor": _sparse_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, args, state: rebuild(*args),
    "torch.serialization._get_layout": _first,
    "torch.Size": _first,
    "builtins.set": _first,
    "builtins.frozenset": _first,
}
_RECORDS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter", "argparse.Namespace")
_VALUES = frozenset(
    {"torch.device", "torch.Tensor", "torch.nn.parameter.Parameter", "torch.torch_version.TorchVersion"}
    | {
        "torch.per_tensor_affine",
        "torch.per_channel_affine",
        "_codecs.encode",
        "numpy.dtype",
        "numpy.ndarray",
    }
    | {f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")}
    | {f"builtins.{name}" for name in ("bytes", "bytearray", "complex", "dict", "list", "int", "float")}
    | {f"pathlib{sub}.{system}Path" for sub in ("", "._local") for system in ("Posix", "Windows")}
)
_STORAGES = {
    "Untyped": torch.uint8,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}


class InertUnpickler(pickle.Unpickler):
    """Loads tensors as `SavedTensor`s, and lists their storages in `storages`."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.storages: dict[str, SavedStorage] = {}

    def find_class(self, module: str, name: str) -> Any:
        full = f"{'builtins' if module == '__builtin__' else module}.{name}"
        # Each answer is a new object, since a pickle can set attributes on what it is given.
        function = _first if module == "torch.jit._pickle" else _FUNCTIONS.get(full)
        if function is not None:
            return lambda *args: function(*args)
        lightning = name == "AttributeDict" and "lightning" in module
        if full in _RECORDS or lightning or module.partition(".")[0] == "__torch__":
            return type("Record", (Record,), {})
        if full in _VALUES:
            return type("Ignored", (_Ignored,), {})
        if module in ("torch", "torch.cuda", "torch.storage"):
            stem = name.removesuffix("Storage")
            dtype = _STORAGES.get(stem) or vars(torch).get(stem.lower())
            if isinstance(dtype, torch.dtype):
                return dtype
        raise NeedsCode(full)

    def persistent_load(self, saved: Any) -> SavedStorage:
        if saved[0] != "storage":
            raise NeedsCode("a pickled module")
        _, dtype, key, device, count, *_ = saved
        return self.storages.setdefault(key, SavedStorage(key, str(device), dtype, count * dtype.itemsize))
