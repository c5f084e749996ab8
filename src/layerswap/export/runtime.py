"""Sessions of ONNX Runtime that run on the provider they name, or fail."""

from __future__ import annotations

import json
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from layerswap.errors import ExportError
from layerswap.loading import describe
from layerswap.onnx.body import OPSET

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_NAMES = {"auto": [CUDA, CPU], "cpu": [CPU], "cuda": [CUDA], CPU: [CPU], CUDA: [CUDA]}
_FLOATS = {"float", "float16", "double"}
_WARNINGS, _FATAL = 2, 4  # log levels; the first is the default


def providers(wanted: str) -> list[str]:
    """The providers to try, in order."""
    if not isinstance(wanted, str) or wanted not in _NAMES:
        raise ExportError(f"provider is 'auto', 'cpu' or 'cuda', not {wanted!r}")
    if _NAMES[wanted] == [CUDA]:
        require(CUDA)
    return _NAMES[wanted]


def expects_cpu(providers: list[str]) -> bool:
    return providers[0] == CPU or _cuda_problem() is not None


def require(provider: str) -> None:
    if provider == CUDA and _cuda_problem():
        raise ExportError(f"ONNX Runtime cannot use CUDA here: {_cuda_problem()}")


def session(model: Path | bytes, provider: str, profile: Path | None = None) -> Any:
    """`profile` starts the name of a file for `ran_on_cpu` to read."""
    options = onnxruntime.SessionOptions()
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    options.log_severity_level = _FATAL  # errors arrive as exceptions
    # TF32 keeps ten bits, which would hide real errors.
    listed = [(CUDA, {"use_tf32": "0"}), CPU] if provider == CUDA else [CPU]
    opened = onnxruntime.InferenceSession(model, options, providers=listed, enable_fallback=0)
    if opened.get_providers()[0] != provider:
        raise ExportError(
            f"{provider} did not start; it needs a GPU, and the CUDA and cuDNN it was built for"
        )
    return opened


def ran_on_cpu(profiled: Any) -> dict[str, int]:
    """How many nodes of each op have computed floats on the CPU. Sizes are always computed there."""
    events = json.loads(Path(profiled.end_profiling()).read_bytes())
    nodes = {
        event["name"]: event["args"]["op_name"]
        for event in events
        if event.get("args", {}).get("provider") == CPU
        and any(_FLOATS.intersection(output) for output in event["args"]["output_type_shape"])
    }
    return dict(Counter(nodes.values()).most_common())


@cache
def _cuda_problem() -> str | None:
    """Why CUDA does not work. onnxruntime-gpu lists it even where there is no GPU, so only a run can tell."""
    if CUDA not in onnxruntime.get_available_providers():
        return "this build has no CUDA; run: pip uninstall onnxruntime && pip install 'layerswap[onnx-gpu]'"
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", [x], [y])
    probe = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])
    onnxruntime.set_default_logger_severity(_FATAL)
    try:
        session(probe.SerializeToString(), CUDA).run(None, {"x": np.ones(1, np.float32)})
    except Exception as error:
        return str(error) if isinstance(error, ExportError) else describe(error)
    finally:
        onnxruntime.set_default_logger_severity(_WARNINGS)
    return None
