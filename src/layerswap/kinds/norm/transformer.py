"""In inference `nn.TransformerEncoderLayer` runs one fused op, which reads its norms' weights and never calls
them. It does not if any module inside has a hook, so each swapped `LayerNorm` has one.
"""

from __future__ import annotations

from torch import nn


# Saved models name this function: keep its name and module.
def keep_off_fast_path(module: nn.Module, args: object) -> None:
    pass


def set_hook(module: nn.Module, wanted: bool) -> None:
    hooks = module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is keep_off_fast_path]:
        del hooks[key]
    if wanted:
        module.register_forward_pre_hook(keep_off_fast_path)
