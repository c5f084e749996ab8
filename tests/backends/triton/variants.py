"""Run a check on the variants that a family offers, rather than on the one that would be chosen."""

import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from layerswap.backends import triton
from layerswap.checks.steps import step_of


def offered(call):
    return call.program.kind.triton(call).variants(call)


@contextmanager
def only(choose):
    """`choose(call)` serves every new plan in the block, unchecked."""
    with mock.patch.object(triton, "kernel_for", choose):
        yield


def each_variant(check, *args, **kwargs):
    """Returns the variants' names."""
    found = []
    for place in itertools.count():

        def choose(call, place=place):
            found[:] = offered(call)
            return found[place]

        with only(choose):
            check(*args, **kwargs)
        if place + 1 == len(found):
            return [variant.name for variant in found]


def launches_of(sample, device="H100", place=0, training=True, layer=None):
    """What forward plus backward launch on the mock, at any size, since nothing is executed."""
    from tests.mock_gpu import device as index
    from tests.mock_gpu import gpu

    with gpu.setting(executes=False), only(lambda call: offered(call)[place]):
        layer = (layer or sample.swapped("cpu")).to(index(device)).train(training)
        x = torch.empty(sample.shape, dtype=sample.dtype, device=index(device))
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if sample.channels_last else x
        step = step_of(lambda: layer(x), [x.requires_grad_(), *layer.parameters()], True)
        with sample.fed(layer, x.device):
            step()
            with gpu.watched() as launches:
                step()
    return launches


def kernels(launches):
    """Ours, without ATen's."""
    return [launch for launch in launches if launch.files]


def sampled(values, in_ci):
    return [pytest.param(value, marks=() if value in in_ci else pytest.mark.full) for value in values]
