"""The short ways that a warm call takes around PyTorch's Python and its dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's test of whether tensors are like these: in class, sizes, strides, dtype, device,
    `requires_grad` and dispatch keys, which tell of autocast, inference mode, tracing and transforms.
    It overlooks torch's own dispatch modes, such as that of `make_fx`.
    """
    places = {id(tensor): at for at, tensor in enumerate(tensors)}
    distinct = [tensors[at] for at in places.values()]
    sizes, strides = [list(t.shape) for t in distinct], [list(t.stride()) for t in distinct]
    guards: Any = torch._C._dynamo.guards
    check = guards.TensorGuards(*distinct, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    if len(distinct) == len(tensors):
        return check  # type: ignore[no-any-return]
    # It fails if one tensor comes twice, as h and c often do.
    twins, kept = [places[id(tensor)] for tensor in tensors], list(places.values())
    return lambda *given: (
        all(given[at] is t for at, t in zip(twins, given, strict=True)) and check(*[given[at] for at in kept])
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python part, which serves only `torch.func`."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)  # type: ignore[no-any-return]


def raw_empty(device_type: str) -> Callable[..., torch.Tensor]:
    """Inductor's `empty_strided(sizes, strides, dtype)` on the current device, which skips the dispatcher."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}")  # type: ignore[no-any-return]


def is_zero_without_memory(tensor: torch.Tensor) -> bool:
    """Autograd gives such a gradient for `sgn`, or for `abs` twice over."""
    return tensor._is_zerotensor()


def extension_path() -> str:
    """The library through which all that PyTorch links, such as its OpenMP runtime, can be looked up."""
    return torch._C.__file__
