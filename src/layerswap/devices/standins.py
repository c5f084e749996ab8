"""Stand-ins for tensors, each labelled with the device it would be on.

They all really live on the CPU. Fake CUDA tensors would be simpler, but `nn.LSTM` on them calls the
driver, and a build of torch without that device cannot even index one.

Parameters and large tensors are fake. Small tensors that depend on no parameter keep their values, so
that sequence lengths and masks still steer the forward.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from layerswap.torch_private.simulating import expose_device, static_fake_mode
from layerswap.torch_private.tracing import is_fake

_SMALL = 1 << 16


class Label(NamedTuple):
    device: str
    origin: str  # how the tensor came to be there, as a phrase
    fix: str = ""
    registered: bool = False


class StandIns:
    """The forward never touches a tensor that was there before it: it gets a stand-in for each."""

    def __init__(self, planned: Mapping[int, Label]) -> None:
        self.fake_mode = static_fake_mode()
        self._planned = planned
        self._labels = WeakIdKeyDictionary()  # by storage, so that views agree
        self._replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        while id(tensor) in self._replaced:
            tensor = self._replaced[id(tensor)][1]
        if id(tensor) not in self._planned and (self.label(tensor) or is_fake(tensor)):
            return tensor
        if torch.func.debug_unwrap(tensor) is not tensor:  # under vmap, where the device is not known
            return tensor
        fix = "move it with .to(x.device) where it is used, or register it as a buffer"
        label = self._planned.get(id(tensor)) or Label(str(tensor.device), "is not part of the model", fix)
        plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta
        if plain and is_small(tensor) and not tensor.requires_grad:
            stand_in = tensor.detach().to("cpu", copy=True)
        else:
            stand_in = self.fake(tensor)
        self.replace(tensor, self.mark(stand_in, label))
        return stand_in

    def replace(self, tensor: torch.Tensor, stand_in: torch.Tensor) -> None:
        self._replaced[id(tensor)] = tensor, stand_in

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` without its values."""
        if not has_values(tensor):
            return tensor
        options: dict[str, Any] = {
            "dtype": tensor.dtype,
            "device": "cpu",
            "requires_grad": tensor.requires_grad,
        }
        with self.fake_mode, torch.enable_grad():
            if tensor.layout is torch.strided:
                fake = torch.empty_strided(tensor.shape, tensor.stride(), **options)
            else:
                fake = torch.empty(tensor.shape, **options)
            fake = fake if tensor.is_leaf else fake.clone()  # a leaf could not be written to
        return self.mark(fake, self.label(tensor))

    def label(self, tensor: torch.Tensor) -> Label | None:
        storage = _storage(tensor)
        return None if storage is None else self._labels.get(storage)

    def mark(self, tensor: torch.Tensor, label: Label | None) -> torch.Tensor:
        """Label a tensor, unless it is a view of one that has its label already."""
        expose_device(tensor)
        storage = _storage(tensor)
        if label is not None and storage is not None and storage not in self._labels:
            self._labels[storage] = label
        return tensor


def is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= _SMALL


def has_values(tensor: torch.Tensor) -> bool:
    return not is_fake(tensor) and torch.func.debug_unwrap(tensor) is tensor


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        return torch.func.debug_unwrap(tensor).untyped_storage()
    except (RuntimeError, NotImplementedError):
        return None
