"""torch's functions whose own kernels hide their maths, written out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layerswap.trace.decompose import group_norm, normalised


def _as_fused(result: Tensor) -> Tensor:
    """Under autocast, CUDA's fused cells give nothing but 16 bits."""
    narrows = result.is_cuda and torch.is_autocast_enabled("cuda")
    return result.to(torch.get_autocast_dtype("cuda")) if narrows else result


def _lstm_cell(x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    i, f, g, o = (F.linear(x, w_ih, b_ih) + F.linear(hx[0], w_hh, b_hh)).chunk(4, -1)
    c = f.sigmoid() * hx[1] + i.sigmoid() * g.tanh()
    return _as_fused(o.sigmoid() * c.tanh()), _as_fused(c)


def _gru_cell(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Tensor:
    (xr, xz, xn), (hr, hz, hn) = F.linear(x, w_ih, b_ih).chunk(3, -1), F.linear(h, w_hh, b_hh).chunk(3, -1)
    n = (xn + (xr + hr).sigmoid() * hn).tanh()
    return _as_fused(n + (xz + hz).sigmoid() * (h - n))


def _tanh_cell(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    return torch.tanh(F.linear(x, w_ih, b_ih) + F.linear(h, w_hh, b_hh))


def _relu_cell(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    return torch.relu(F.linear(x, w_ih, b_ih) + F.linear(h, w_hh, b_hh))


def _lstm(x: Tensor, *arguments: Any) -> Any:
    """`torch.lstm`, which `nn.LSTM` calls. It goes to oneDNN or cuDNN."""
    if isinstance(arguments[0], Tensor):  # the batch sizes of packed input
        return torch.lstm(x, *arguments)
    hx, weights, has_bias, layers, dropout, training, bidirectional, batch_first = arguments
    steps, directions, ends = [*x.unbind(int(batch_first))], 1 + bidirectional, list[Any]()
    each = len(weights) // (layers * directions)
    for layer in range(layers):
        steps, outputs = [F.dropout(x, dropout, training) for x in steps] if layer else steps, []
        for order in (1, -1)[:directions]:
            own, h, c, ys = weights[len(ends) * each :][:each], hx[0][len(ends)], hx[1][len(ends)], []
            for x in steps[::order]:
                h, c = _lstm_cell(x, (h, c), *own[: 4 if has_bias else 2])
                ys.append(h := F.linear(h, own[-1]) if each % 2 else h)  # an odd weight projects
            ends.append((h, c))
            outputs.append(ys[::order])
        steps = [torch.cat(both, -1) for both in zip(*outputs, strict=True)]
    return torch.stack(steps, int(batch_first)), *map(torch.stack, zip(*ends, strict=True))


def _einsum(equation: Any, *operands: Any) -> Any:
    """From left to right. To choose an order among three operands, torch would need the batch size."""
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if isinstance(equation, str) and len(tensors) > 2:
        return torch.ops.aten.einsum(equation, tensors)
    return torch.einsum(equation, *operands)


def matmul_by_einsum(a: Tensor, b: Tensor) -> Tensor:
    """`@` copies a stack of weights for each sample, where `einsum` moves the samples into the rows."""
    return torch.einsum("...ij,...jk->...ik", a, b) if min(a.dim(), b.dim()) > 2 else a @ b


def _batch_norm(
    input: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    if training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return normalised(input, running_mean, running_var, weight, bias, eps)


# Dynamo reads these in the place of torch's, which fix the batch size or take no fake tensors.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.einsum: _einsum,
    torch.lstm: _lstm,
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.rnn_tanh_cell: _tanh_cell,
    torch.rnn_relu_cell: _relu_cell,
}
SPELLED_OUT: dict[Any, Any] = SUBSTITUTES | {F.group_norm: group_norm, F.batch_norm: _batch_norm}
