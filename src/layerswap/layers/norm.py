"""`BatchNorm1d/2d/3d` and `SyncBatchNorm` with a formula."""

from __future__ import annotations

from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from layerswap.layers import functional
from layerswap.layers.base import Swapped


class BatchNorm(Swapped, _BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record(input)
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        mean, var = self.running_mean, self.running_var
        track = self.training and self.track_running_stats
        if track and (count := self.num_batches_tracked) is not None:
            count.add_(1)
        training = self.training or (mean is None and var is None)
        weight, bias = self.weight, self.bias
        return functional.batch_norm(
            self._layerswap,
            self,
            input,
            mean,
            var,
            weight,
            bias,
            training,
            self.momentum,
            self.eps,
            track=track,
        )

    _run = forward

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        for extra in self._own_extras():
            if extra.is_buffer:
                extra.fill(getattr(self, extra.name))


class SyncBatchNorm(BatchNorm, nn.SyncBatchNorm):
    pass
