"""Stand-ins for `mamba_ssm` and flash-linear-attention, and layers that call them."""

import importlib.util

import torch
from torch import nn

from tests.references import scans


def loaded(name, file):
    spec = importlib.util.spec_from_file_location(name, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.CALLS, module.CHANGES = scans.CALLS, scans.CHANGES
    return module


mamba_ssm, fla = (loaded(name, scans.__file__) for name in ("mamba_ssm", "fla"))
selective_scan_fn, selective_state_update = mamba_ssm.selective_scan_fn, mamba_ssm.selective_state_update


class Selective(nn.Module):
    """Passes its arguments to one of `mamba_ssm`'s functions."""

    d_inner = 12

    def forward(self, which, **arguments):
        if which == "scan":
            return selective_scan_fn(**arguments)
        if which == "update":
            state = arguments.pop("state").clone()
            return selective_state_update(state, **arguments), state
        if which == "chunks":
            return mamba_ssm.mamba_chunk_scan_combined(**arguments)
        if which == "inner":
            return mamba_ssm.mamba_inner_fn(**arguments)
        return mamba_ssm.mamba_split_conv1d_scan_combined(**arguments)


class Delta(nn.Module):
    num_v_heads = 4

    def forward(self, which, **arguments):
        return fla.chunk_gated_delta_rule(**arguments)


class Mixer(nn.Module):
    """Takes `[B, T, 12]`, and decodes in a method of its own."""

    def __init__(self):
        super().__init__()
        self.d_inner, self.project, self.A = 12, nn.Linear(12, 10), nn.Parameter(-1 - torch.rand(12, 5))

    def forward(self, x, state=None):
        if state is not None:
            return self.step(x[:, 0], state)[:, None]
        return self.scan(x.mT, self.A, *self.project(x).mT.chunk(2, 1)).mT

    @staticmethod
    def scan(u, a, into, out):
        return selective_scan_fn(u, u, a, into, out, delta_softplus=True)

    def step(self, x, state):
        return selective_state_update(state, x, x, self.A, *self.project(x).chunk(2, 1), dt_softplus=True)
