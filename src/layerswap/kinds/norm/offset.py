"""The stock layer for an RMSNorm that stores its scale less one, as Gemma's does."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


# Saved models name this class: keep its name and module.
class OffsetRMSNorm(nn.RMSNorm):
    """It scales by `1 + weight`, which a formula reads as `layer.weight`."""

    def scale(self) -> Tensor:
        # In 16 bits the sum would round a small weight away.
        return 1 + self.weight.to(torch.promote_types(self.weight.dtype, torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        scale = self.scale()
        return F.rms_norm(x.to(scale.dtype), self.normalized_shape, scale, self.eps).to(x.dtype)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
