"""Write a layer's maths in plain PyTorch, swap it into any model, and run it as fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from layerswap import compat as _compat
from layerswap import importing as _importing
from layerswap import kind as _kind
from layerswap import pretrained as _pretrained
from layerswap.errors import (
    BackendError,
    ExportError,
    FormulaError,
    FormulaLostWarning,
    LayerSwapError,
    LayerSwapWarning,
    PlacementError,
    RuleError,
)
from layerswap.version import __version__ as __version__

if TYPE_CHECKING:
    from layerswap.checks.bench import bench
    from layerswap.checks.show import show
    from layerswap.checks.verify import verify
    from layerswap.devices import device_of, placement
    from layerswap.export.export import export_onnx
    from layerswap.formula import Formula, Noise, Param
    from layerswap.kinds.depthwise.decorator import depthwise_conv
    from layerswap.kinds.norm.decorator import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
    from layerswap.kinds.recurrent.decorator import gru, lstm, rnn
    from layerswap.kinds.recurrent.state import State
    from layerswap.kinds.scan.decorator import delta_rule, ssm
    from layerswap.layers import feed
    from layerswap.swap import load_stock_state, plan, report, restore, rules_of, swap_layers
    from layerswap.swap.building import layer_class
    from layerswap.unrolling.api import unroll

__all__ = [
    "BackendError",
    "ExportError",
    "Formula",
    "FormulaError",
    "FormulaLostWarning",
    "LayerSwapError",
    "LayerSwapWarning",
    "Noise",
    "Param",
    "PlacementError",
    "RuleError",
    "State",
    "batch_norm",
    "bench",
    "delta_rule",
    "depthwise_conv",
    "device_of",
    "export_onnx",
    "feed",
    "group_norm",
    "gru",
    "instance_norm",
    "layer_class",
    "layer_norm",
    "load_stock_state",
    "lstm",
    "placement",
    "plan",
    "report",
    "restore",
    "rms_norm",
    "rnn",
    "rules_of",
    "show",
    "ssm",
    "swap_layers",
    "unroll",
    "verify",
]

# Imported on first use, so that `layerswap --help` does not wait for torch.
_HOMES = {
    "checks.bench": ("bench",),
    "checks.show": ("show",),
    "checks.verify": ("verify",),
    "devices": ("device_of", "placement"),
    "formula": ("Formula", "Noise", "Param"),
    "kinds.depthwise.decorator": ("depthwise_conv",),
    "kinds.norm.decorator": ("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"),
    "kinds.recurrent.decorator": ("gru", "lstm", "rnn"),
    "kinds.recurrent.state": ("State",),
    "kinds.scan.decorator": ("delta_rule", "ssm"),
    "unrolling.api": ("unroll",),
    "layers": ("feed",),
    "swap.building": ("layer_class",),
    "export.export": ("export_onnx",),
    "swap": ("load_stock_state", "plan", "report", "restore", "rules_of", "swap_layers"),
}


def _kinds() -> Any:
    from layerswap.kinds.families import KINDS

    return KINDS


_kind.provide(_kinds)
_compat.keep_old_paths()
_pretrained.adapt_when_imported()


def __getattr__(name: str) -> Any:
    if name == "builtin":
        return import_module("layerswap.builtin")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(import_module(f"layerswap.{home}"), name)
            return value
    raise AttributeError(f"module 'layerswap' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "builtin"]


# `torch.export.load` and AOTInductor's loader import this, and a saved program names our op.
_importing.when_imported(
    "torch.export.pt2_archive._package", lambda _: import_module("layerswap.exported_op")
)
