"""The built-in norms on whole tensors, written without layerswap.

REFERENCES[name](x, tensors, options, *, training, eps, momentum, inputs) -> (y, new_buffers)

x is [N, C, *]. `tensors` maps state_dict names to tensors; without weight or bias the layer is not
affine, and without running statistics it always trains. `inputs` maps side inputs to [N, *].
`new_buffers` has every buffer that `tensors` had; num_batches_tracked counts each training call, or
each chunk, even where nothing is tracked. No argument is changed.
"""

import math

import torch
import torch.nn.functional as F

REFERENCES = {}
BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class Norm:
    """One call's settings, and its own copy of the buffers. Per-channel values read as [C, 1]."""

    def __init__(self, tensors, training, eps, momentum, inputs):
        self.tensors, self.eps, self.momentum, self.inputs = tensors, eps, momentum, inputs
        self.buffers = {name: tensors[name].clone() for name in BUFFERS if tensors.get(name) is not None}
        self.training = training or "running_mean" not in self.buffers

    def __getitem__(self, name):
        return self.tensors[name][:, None]

    def affine(self, y):
        y = y if self.tensors.get("weight") is None else y * self["weight"]
        return y if self.tensors.get("bias") is None else y + self["bias"]

    def count_batch(self):
        """The weight of this batch in the running statistics."""
        if "num_batches_tracked" in self.buffers:
            self.buffers["num_batches_tracked"] += 1
        if self.momentum is None:
            return 1 / int(self.buffers.get("num_batches_tracked", 1))
        return self.momentum

    def update(self, **values):
        factor = self.count_batch()
        for name in values.keys() & self.buffers.keys():
            self.buffers[name] = torch.lerp(self.buffers[name], values[name].detach().flatten(), factor)


def reference(maths):
    def run(x, tensors, options, *, training, eps, momentum, inputs):
        norm = Norm(tensors, training, eps, momentum, inputs)
        y = maths(x.reshape(*x.shape[:2], -1), norm, **options)
        return y.reshape(x.shape), norm.buffers

    REFERENCES[maths.__name__] = run
    return maths


def by_channel(x):
    return x.transpose(0, 1).flatten(1)


def divide_by_spread(x, norm, estimate):
    """For norms that put another estimate in the place of the standard deviation."""
    if not norm.training:
        return norm.affine((x - norm["running_mean"]) / (norm["running_var"] ** 0.5 + norm.eps))
    rows = by_channel(x)
    mean = rows.mean(1, keepdim=True)
    spread = estimate(rows, mean)[:, None]
    norm.update(running_mean=mean, running_var=spread.square())
    return norm.affine((x - mean) / (spread + norm.eps))


@reference
def stock_batch_norm(x, norm):
    if norm.training and x[:, 0].numel() == 1:  # PyTorch refuses what a last chunk or a mask can leave
        norm.update(running_mean=x, running_var=torch.zeros_like(x))
        return norm.affine(x - x)
    factor = norm.count_batch() if norm.training else 0.0
    mean, var = norm.buffers.get("running_mean"), norm.buffers.get("running_var")
    y = F.batch_norm(x, mean, var, training=norm.training, momentum=factor, eps=norm.eps)
    # Backward needs the buffers as they are now, and a later chunk would update them in place.
    norm.buffers = {name: buffer.clone() for name, buffer in norm.buffers.items()}
    return norm.affine(y)


@reference
def l1_norm(x, norm, scale):
    return divide_by_spread(x, norm, lambda rows, mean: scale * (rows - mean).norm(1, dim=1) / rows.shape[1])


@reference
def l1_or_stock(x, norm, l1):
    return l1_norm(x, norm, 1.2533) if l1 else stock_batch_norm(x, norm)


@reference
def batch_renorm(x, norm, r_max, d_max):
    if not norm.training:
        return stock_batch_norm(x, norm)
    var, mean = torch.var_mean(by_channel(x.detach()), 1, correction=0, keepdim=True)
    sigma = (norm["running_var"] + norm.eps) ** 0.5
    r = torch.clip((var + norm.eps) ** 0.5 / sigma, 1 / r_max, r_max)
    d = torch.clip((mean - norm["running_mean"]) / sigma, -d_max, d_max)
    norm.update(running_mean=mean, running_var=by_channel(x).var(1))
    return norm.affine(F.batch_norm(x, None, None, training=True, eps=norm.eps) * r + d)


@reference
def ghost_norm(x, norm, chunk_size):
    return torch.cat([stock_batch_norm(chunk, norm) for chunk in x.split(chunk_size)])


@reference
def evonorm_b0(x, norm):
    if norm.training:
        rows = by_channel(x)
        var = rows.var(1, correction=0, keepdim=True)
        norm.update(running_mean=rows.mean(1), running_var=rows.var(1))
    else:
        var = norm["running_var"]
    instance_var = (x - x.mean(2, keepdim=True)).square().mean(2, keepdim=True)
    return norm.affine(
        x / torch.max((var + norm.eps) ** 0.5, x * norm["v"] + (instance_var + norm.eps) ** 0.5)
    )


@reference
def dice(x, norm):
    switch = stock_batch_norm(x, norm).sigmoid()
    return switch * x + (1 - switch) * norm["alpha"] * x


@reference
def modulated_norm(x, norm):
    gain, shift = (
        norm.inputs[name].reshape(len(x), 1, -1) if name in norm.inputs else default
        for name, default in (("gain", 1), ("shift", 0))
    )
    return stock_batch_norm(x, norm) * gain + shift


@reference
def frozen_norm(x, norm):
    if norm.training:
        norm.count_batch()
    return norm.affine(
        F.batch_norm(x, norm.tensors["running_mean"], norm.tensors["running_var"], eps=norm.eps)
    )


@reference
def mean_only_norm(x, norm):
    if not norm.training:
        return norm.affine(x - norm["running_mean"])
    mean = x.mean((0, 2), keepdim=True)
    norm.update(running_mean=mean)
    return norm.affine(x - mean)


@reference
def range_norm(x, norm, scale):
    def estimate(rows, mean):
        centred = rows - mean
        return (centred.amax(1) - centred.amin(1)) * scale / math.sqrt(2 * math.log(rows.shape[1]))

    return divide_by_spread(x, norm, estimate)


@reference
def filter_response_norm(x, norm):
    if norm.training:
        norm.count_batch()
    return torch.max(norm.affine(F.rms_norm(x, x.shape[2:], eps=norm.eps)), norm["tau"])


@reference
def masked_norm(x, norm):
    if "mask" not in norm.inputs:
        return stock_batch_norm(x, norm)
    valid = norm.inputs["mask"].reshape(len(x), -1).bool()
    y = torch.zeros_like(x.transpose(1, 2))
    y[valid] = stock_batch_norm(x.transpose(1, 2)[valid][:, :, None], norm)[:, :, 0]
    return y.transpose(1, 2)


@reference
def norm_act(x, norm, activation):
    return getattr(F, activation)(stock_batch_norm(x, norm))
