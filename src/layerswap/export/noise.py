"""Hold random draws to one pattern in PyTorch and in ONNX, so that a model with noise can be compared."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
import torch
from torch.overrides import TorchFunctionMode

from layerswap.onnx.body import Body

RANDOM_OPS = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
# The pattern varies along the last axis alone, which packing leaves as it is. Its values are exact in binary.
_STEP, _START = 5 / 16, 1 / 32


class HeldNoise(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.rand, torch.randn, torch.rand_like, torch.randn_like):
            return torch.full_like(result, _STEP).cumsum(-1).fmod(1.0) + _START
        return result


def _hold(nodes: Any) -> None:
    body = Body(torch.float32)
    for node in nodes:
        body.nodes.append(node)
        if node.op_type in RANDOM_OPS:
            name = node.output[0]
            drawn = node.output[0] = body.name()
            rows = body("Expand", _STEP, body("Shape", body("Unsqueeze", drawn, [0])))
            pattern = body("Add", body("Mod", body("CumSum", rows, -1), 1.0, fmod=1), _START)
            body("CastLike", body("Squeeze", pattern, [0]), drawn)
            body.nodes[-1].output[0] = name
    count = len(nodes)
    nodes.extend(body.nodes)
    del nodes[:count]


def with_held_noise(path: Path) -> Path:
    """A copy of the file, beside it."""
    model = onnx.load(path, load_external_data=False)
    for scope in (model.graph, *model.functions):
        _hold(scope.node)
    copy = path.with_name("held.onnx")
    onnx.save(model, copy)
    return copy
