"""`BatchNorm1d/2d/3d` and `SyncBatchNorm` with a formula."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from layerswap.formula import Formula
from layerswap.kinds.norm.functional import batch_norm, check_eps
from layerswap.layers.base import Swapped
from layerswap.layers.extras import Extra, extras_for


class BatchNorm(Swapped, _BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record(input)
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        mean, var, training = self.running_mean, self.running_var, self.training
        track = training and self.track_running_stats
        count = self.num_batches_tracked if track else None
        training = training or (mean is None and var is None)
        if (eps := self.eps) <= 0:
            check_eps(eps, training)
        return batch_norm(
            self, input, self.weight, self.bias, mean, var, training, self.momentum, eps, track, count
        )

    _run = forward

    @staticmethod
    def _extras(layer: Any, formula: Formula) -> list[Extra]:
        return extras_for(formula, layer.num_features)

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        for extra in self._own_extras():
            if extra.is_buffer:
                extra.fill(getattr(self, extra.name))


class SyncBatchNorm(BatchNorm, nn.SyncBatchNorm):
    pass
