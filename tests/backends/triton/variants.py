"""Run a check on each variant that the dispatcher offers, rather than on the one that it would choose."""

import itertools
from unittest import mock

from layerswap.backends import triton


def each_variant(check, *args, **kwargs):
    """Returns the variants' names."""
    offered = []
    for place in itertools.count():

        def choose(call, place=place):
            offered[:] = triton.module_for(call.program.formula.kind).variants(call)
            return offered[place]

        with mock.patch.object(triton, "kernel_for", choose):
            check(*args, **kwargs)
        if place + 1 == len(offered):
            return [variant.name for variant in offered]
