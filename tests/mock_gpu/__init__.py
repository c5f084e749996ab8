"""A mock GPU: real torch sees CUDA devices, Triton's real launcher runs, and the PTX is executed and checked.

    python -m tests.mock_gpu -m pytest -m gpu      the arguments are those of another `python`

__main__.py     builds native/ and starts Python with it in the place of CUDA's libraries
native/         the CUDA runtime and driver, and the machine that runs PTX
ptx.py          reads PTX, and assemble.py turns it into that machine's instructions
gpu.py          hands each Triton launch to the machine; what tests can watch and set
aten.py         runs ATen's CUDA operations as CPU ones, on the same memory

docs/internals/testing.md says what it can and cannot see.
"""

import os
from typing import NamedTuple


class Device(NamedTuple):
    arch: int
    sms: int
    shared: int  # bytes for one block


# In the order of their indices. Kernels for the MI300X are compiled and never run.
DEVICES = {
    "H100": Device(90, 132, 232_448),
    "MI300X": Device(90, 304, 65_536),
    "T4": Device(75, 40, 65_536),
    "A10": Device(86, 72, 101_376),
    "RTX 5090": Device(120, 170, 101_376),
    "A100": Device(80, 108, 166_912),
}

ACTIVE = "MOCK_GPU_DEVICES" in os.environ


def device(name):
    return f"cuda:{list(DEVICES).index(name)}"
