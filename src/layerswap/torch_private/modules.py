"""What `nn.Module` keeps to itself: hooks, loading, and the stock layers' special cases."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch


def global_module_hooks() -> tuple[dict[int, Any], ...]:
    """The tables of the hooks that are called for every module."""
    home: Any = torch.nn.modules.module
    return (
        home._global_forward_hooks,
        home._global_forward_pre_hooks,
        home._global_backward_hooks,
        home._global_backward_pre_hooks,
    )


# The functions that copy a batch norm into another class, and what each calls the old layer.
_CONVERTERS = {"convert_sync_batchnorm": "module", "revert": "model"}


def norm_being_converted() -> Any:
    """The layer that is being copied, if the caller was reached from `convert_sync_batchnorm`, torch's or
    timm's, or from Lightning's way back.
    """
    for frame, _ in islice(traceback.walk_stack(sys._getframe(1)), 8):  # through the hook and `__setattr__`
        if name := _CONVERTERS.get(frame.f_code.co_name):
            return frame.f_locals.get(name)
    return None


def metadata_of(state_dict: object) -> dict[str, dict[str, Any]]:
    """What a state dict says of each module, by its path. A plain dict says nothing."""
    return getattr(state_dict, "_metadata", None) or {}


def is_assigning(local_metadata: Mapping[str, Any]) -> bool:
    """Whether a module's `_load_from_state_dict` serves `load_state_dict(assign=True)`."""
    return bool(local_metadata.get("assign_to_params_buffers"))


def parametrization_cache() -> object:
    """The table that `parametrize.cached()` fills."""
    return torch.nn.utils.parametrize._cache


def autocast_devices(op: str) -> tuple[str, ...]:
    """The types of device on which autocast has a rule for `aten::<op>`."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(
        d for d in ("cpu", "cuda", "xpu", "mps") if has_kernel(f"aten::{op}", f"Autocast{d.upper()}")
    )


def jagged_like(like: Any, values: torch.Tensor) -> torch.Tensor:
    """`values` with the sequences of `like`. Attention reads their extreme lengths, so those are kept."""
    extremes = like._maybe_min_seqlen, like._maybe_max_seqlen
    return torch.nested.nested_tensor_from_jagged(
        values, like.offsets(), like.lengths(), like._ragged_idx, *extremes
    )
