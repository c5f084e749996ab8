"""`convert_sync_batchnorm`, and Lightning's way back from it, build a new layer around the old one's tensors.

The formula goes with them.
"""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_buffer_registration_hook

from layerswap.kinds.norm.geometry import STOCK
from layerswap.layers.displacement import hand_on
from layerswap.torch_private.modules import norm_being_converted


def is_copy(old: nn.Module, new: nn.Module) -> bool:
    """Whether `new` is `old`, made synchronised or no longer so."""
    if not (isinstance(old, _BatchNorm) and isinstance(new, _BatchNorm)):
        return False
    converts = isinstance(old, nn.SyncBatchNorm) or isinstance(new, nn.SyncBatchNorm)
    same_tensors = converts and all(getattr(old, name) is getattr(new, name) for name in STOCK)
    return same_tensors and old.num_features == new.num_features


def _on_buffer(module: nn.Module, name: str, buffer: object) -> None:
    """A layer that is converted alone is never registered in its old place. The count is copied last."""
    if name == "num_batches_tracked" and isinstance(module, _BatchNorm) and name in module._buffers:
        old = None if torch.compiler.is_compiling() else norm_being_converted()
        if isinstance(old, nn.Module):
            hand_on(old, module)


register_module_buffer_registration_hook(_on_buffer)
