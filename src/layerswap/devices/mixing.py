"""Torch's rules for devices: where an operation puts its result, and which operands must agree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from layerswap.torch_private.trees import tree_leaves

# These make a CPU tensor unless told otherwise, even where a size is given as a tensor.
FACTORIES = frozenset(
    {"zeros", "ones", "empty", "full", "eye", "arange", "linspace", "logspace"}
    | {"rand", "randn", "randint", "randperm"}
)
# Their second operand is lengths or batch sizes, which stay on the CPU and must have values.
PACKING = frozenset({"_pack_padded_sequence", "_pad_packed_sequence"})
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
# These take operands from any device, and the result goes with the first.
_FIRST_ONLY = frozenset(
    {"copy_", "expand_as", "view_as", "reshape_as", "resize_as_", "is_same_size", "new_tensor"}
    | {"tensor_split", "ctc_loss", "data", "_has_compatible_shallow_copy_type"}
)
_NO_SCALARS = frozenset({"stack", "hstack", "vstack", "index_select", "gather", "embedding"})
_AUGMENTED = frozenset(
    f"__i{name}__"
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
)


def tensors_in(*values: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_packed(name: str, args: Sequence[Any]) -> bool:
    return name in PACKING or (
        name in _RECURRENT and isinstance(args[1], torch.Tensor) and not args[1].is_floating_point()
    )


def read_on_host(name: str, args: Sequence[Any]) -> torch.Tensor | None:
    """The operand that torch takes from the CPU alone, wherever the others are."""
    is_read = len(args) > 1 and (is_packed(name, args) or name == "tensor_split")
    return args[1] if is_read and isinstance(args[1], torch.Tensor) else None


def writes_first(name: str) -> bool:
    return name == "__setitem__" or name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))


def must_agree(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], devices: Mapping[int, str]
) -> list[torch.Tensor]:
    """The operands that have to be on one device, where the result will be too. `devices` is by id."""

    def on_cpu(tensor: torch.Tensor) -> bool:
        return devices.get(id(tensor)) == "cpu"

    operands = tensors_in(args, kwargs)
    if name in FACTORIES or (name in ("tensor", "as_tensor") and not any(map(torch.is_tensor, args[:1]))):
        return []
    if name in _FIRST_ONLY:
        return operands[:1]
    if is_packed(name, args):
        return [tensor for tensor in operands if tensor is not args[1]]
    if name in ("__getitem__", "__setitem__"):
        # Indices may be on the CPU. Assigning to a slice is a copy, which crosses devices freely.
        indices = [index for index in tensors_in(args[1]) if index.ndim]
        values = [value for value in tensors_in(args[2:]) if indices and value.ndim]
        return [args[0], *(index for index in indices if not on_cpu(index)), *values]
    if name in _NO_SCALARS:
        return operands
    # A CPU tensor without dimensions is taken as a number, unless it is written to.
    written = operands[0] if operands and writes_first(name) else None
    return [t for t in operands if t.ndim or t is written or not on_cpu(t)] or operands
