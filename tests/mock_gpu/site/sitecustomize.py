"""Python imports this as it starts, so a program's worker processes get the mock GPU too."""

import ctypes
import os

from tests.mock_gpu import aten, gpu


def _symbol(library, name, stock=ctypes.CDLL.__getitem__):
    """A lookup in one library passes by LD_PRELOAD, and would find the real cuBLAS."""
    return stock(gpu.native if str(name).startswith("cublas") else library, name)


ctypes.CDLL.__getitem__ = _symbol
if os.environ["MOCK_GPU_IDLE"]:
    aten.hide_cudnn_rnn()
else:
    gpu.install()
    aten.install()
