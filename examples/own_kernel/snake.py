"""A hand-written layer on its own Triton kernel. Nothing here imports layerswap."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

BLOCK = 1024


def plain_snake(x, gain, frequency):
    """`x + gain · sin²(frequency · x)` with a gain for each channel, for `x` of shape `[N, C, H, W]`."""
    return x + gain[:, None, None].to(x.dtype) * torch.sin(frequency * x) ** 2


@triton.jit
def snake_kernel(x_ptr, gain_ptr, y_ptr, frequency, size, channels, plane, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    x = tl.load(x_ptr + at, inside).to(tl.float32)
    gain = tl.load(gain_ptr + at // plane % channels, inside).to(tl.float32)
    wave = tl.sin(frequency * x)
    tl.store(y_ptr + at, x + gain * wave * wave, inside)


@torch.library.custom_op("own_kernel::snake", mutates_args=())
def snake(x: Tensor, gain: Tensor, frequency: float) -> Tensor:
    return plain_snake(x, gain, frequency).contiguous()  # on any device but CUDA


@snake.register_kernel("cuda")
def _(x, gain, frequency):
    x = x.contiguous()
    y, size = torch.empty_like(x), x.numel()
    with torch.cuda.device(x.device):
        snake_kernel[(triton.cdiv(size, BLOCK),)](
            x, gain.contiguous(), y, frequency, size, x.shape[1], x.shape[2] * x.shape[3], BLOCK
        )
    return y


@snake.register_fake
def _(x, gain, frequency):
    return x.new_empty(x.shape)


def setup_context(ctx, inputs, output):
    x, gain, ctx.frequency = inputs
    ctx.save_for_backward(x, gain)


def backward(ctx, grad):
    x, gain = ctx.saved_tensors
    angle = ctx.frequency * x
    slope = 1 + gain[:, None, None] * ctx.frequency * torch.sin(2 * angle)
    return grad * slope, (grad * torch.sin(angle) ** 2).sum((0, 2, 3)), None


snake.register_autograd(backward, setup_context=setup_context)


class SnakeConv2d(nn.Conv2d):
    """A convolution and then `snake`. Its gain starts at 0, so at first it is the layer that it replaced."""

    # In ONNX it is one node of this op, defined by `onnx_definition`.
    onnx_op = "own_kernel::SnakeConv2d"
    onnx_attributes = ("frequency", "stride", "padding", "dilation", "groups")

    def __init__(self, *args, frequency=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.frequency = float(frequency)
        self.gain = nn.Parameter(self.weight.new_zeros(self.out_channels))

    def forward(self, x):
        return snake(super().forward(x), self.gain, self.frequency)

    def onnx_definition(self, x):
        return plain_snake(super().forward(x), self.gain, self.frequency)
