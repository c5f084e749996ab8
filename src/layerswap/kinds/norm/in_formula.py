"""`F.batch_norm` called by a formula, as plain maths. Tracing and the eager back end both see it so."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerswap.trace.decompose import normalised

_DEFAULT_MOMENTUM = 0.1
_VIEWS = {"__getitem__", "view", "view_as", "reshape", "unsqueeze", "flatten", "expand", "detach"}


class _Momentum:
    """`layer.momentum`. The kernel applies it after the formula, and `momentum=None` has no one value."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("layer.momentum is no number: layer.track applies it, and F.batch_norm takes it")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __float__ = __bool__ = _refuse


class BatchNormInFormula(TorchFunctionMode):
    """ATen would want `eps` as a Python number, and would write to the layer's buffers itself."""

    def __init__(self, layer: MutableMapping[str, Any], buffers: Iterable[str]) -> None:
        """`layer` holds what the formula can read, and gains `momentum`."""
        super().__init__()
        layer.setdefault("momentum", _Momentum())
        self._layer = layer
        # The buffers and the views of them, by id. Holding each keeps its id its own.
        self._buffers = {id(layer[name]): (name, layer[name]) for name in buffers if name in layer}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return self._batch_norm(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if args and id(args[0]) in self._buffers and getattr(func, "__name__", "") in _VIEWS:
            name, buffer = self._buffers[id(args[0])]
            if result.numel() == buffer.numel():
                self._buffers[id(result)] = name, result
        return result

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: Any = _DEFAULT_MOMENTUM,
        eps: Any = 1e-5,
    ) -> Tensor:
        given = [tensor for tensor in (running_mean, running_var, weight, bias) if tensor is not None]
        if given and all(tensor.ndim == 0 for tensor in given):  # they are one channel's, as the layer's are
            dims = [*range(input.ndim)]
        elif input.ndim < 2 or isinstance(input.shape[1], torch.SymInt):  # no kernel has that many channels
            momentum = _DEFAULT_MOMENTUM if isinstance(momentum, _Momentum) else momentum
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        else:
            dims = [0, *range(2, input.ndim)]
        if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
            raise ValueError("F.batch_norm takes both running statistics, or in training neither")
        if training:
            mean, var = input.mean(dims), input.var(dims, correction=0)
            count = torch.full_like(var, input.numel()) / var.numel()
            self._move(running_mean, mean, momentum)
            self._move(running_var, var * count / (count - 1).clamp(min=1), momentum)
        else:
            assert running_mean is not None and running_var is not None
            mean, var = running_mean, running_var
        return normalised(input, mean, var, weight, bias, eps)

    def _move(self, running: Tensor | None, value: Tensor, momentum: Any) -> None:
        is_number = isinstance(momentum, int | float)
        if running is None or (is_number and momentum == 0):
            return
        if id(running) not in self._buffers:  # the formula made it
            running.detach().lerp_(value.detach().reshape(running.shape), float(momentum))
            return
        if not (isinstance(momentum, _Momentum) or (is_number and momentum == _DEFAULT_MOMENTUM)):
            raise ValueError(
                "the buffers move by the layer's own momentum; pass momentum=layer.momentum to F.batch_norm"
            )
        name = self._buffers[id(running)][0]
        self._layer["track"](**{name: value.reshape(self._layer[name].shape)})
