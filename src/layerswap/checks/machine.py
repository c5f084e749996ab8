"""The versions and the hardware that a measurement depends on."""

from __future__ import annotations

import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from layerswap.backends import expected_backend
from layerswap.errors import LayerSwapError
from layerswap.version import __version__


def usable_device(name: str | None) -> torch.device:
    """The device that `name` stands for; by default the GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise LayerSwapError(f"the device is cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise LayerSwapError(f"there is no {device}: torch sees {torch.cuda.device_count()} CUDA devices")
    return device


def machine(device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {
        "layerswap": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "system": platform.platform(),
        "device": str(device),
        "backend": expected_backend(device),
        "hardware": f"{_processor()} with {torch.get_num_threads()} threads",
    }
    with suppress(metadata.PackageNotFoundError):
        found["triton"] = metadata.version("triton")
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        found |= {
            "host": found["hardware"],
            "hardware": gpu.name,
            "architecture": f"sm_{gpu.major}{gpu.minor}",
            "memory": gpu.total_memory,
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            # An LSTMCell follows the first switch and an LSTM the second, and their defaults differ.
            "matmul_fp32_precision": torch.backends.cuda.matmul.fp32_precision,
            "cudnn_fp32_precision": torch.backends.cudnn.rnn.fp32_precision,  # type: ignore[attr-defined]
        }
    return found


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
