"""Turning a stock layer into a swapped one, and back."""

from __future__ import annotations

import warnings
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from layerswap import torch_private
from layerswap.errors import LayerSwapError, LayerSwapWarning, RuleError
from layerswap.formula import STOCK_GATES, Formula, Kind
from layerswap.layers import conv, gates, lstm, norm
from layerswap.layers.base import Settings, Swapped, settings_of
from layerswap.layers.classes import add_mixin, remove_mixin
from layerswap.layers.extras import Exchange, Extra, add_extras, check_extras, remove_extras, template_of

_LAYERS: tuple[tuple[type[nn.Module], Kind, type[Swapped]], ...] = (
    (nn.SyncBatchNorm, "batch_norm", norm.SyncBatchNorm),
    (_BatchNorm, "batch_norm", norm.BatchNorm),
    (nn.LSTM, "lstm", lstm.LSTM),
    (nn.LSTMCell, "lstm", lstm.LSTMCell),
    (nn.Conv1d, "depthwise_conv", conv.Conv1d),
    (nn.Conv2d, "depthwise_conv", conv.Conv2d),
    (nn.Conv3d, "depthwise_conv", conv.Conv3d),
)


def kind_of(module: nn.Module) -> Kind | None:
    """The kind of formula that `module` can take, if any."""
    kind = next((kind for stock, kind, _ in _LAYERS if isinstance(module, stock)), None)
    layer: Any = module
    return None if kind == "depthwise_conv" and not layer.groups == layer.in_channels > 1 else kind


def check(module: nn.Module, settings: Settings) -> None:
    """Raise if `convert` could not give `module` these settings. Changes nothing."""
    formula = settings.binding.formula
    if kind_of(module) != formula.kind:
        raise RuleError(
            f"{formula.name} is a {formula.kind} formula, and does not fit {type(module).__name__}"
        )
    if "options" in {*vars(module), *module._modules, *module._parameters, *module._buffers}:
        raise RuleError(f"{type(module).__name__} has an attribute 'options', which a swapped layer needs")
    leaving, coming = _extra_changes(module, formula)
    _check_replaceable(module, formula, leaving, adding=bool(coming))
    check_extras(module, formula, coming, leaving)

    layer: Any = module
    if formula.kind == "lstm":
        absent = frozenset() if layer.bias else frozenset({"bias"})
    else:
        names = (
            ("weight", "bias", "running_mean", "running_var") if formula.kind == "batch_norm" else ("bias",)
        )
        # A parametrized tensor is there, and reading it could move a spectral norm's buffers.
        computed = getattr(module, "parametrizations", ())
        absent = frozenset(name for name in names if name not in computed and getattr(module, name) is None)
    settings.binding.prepare(
        dtype=template_of(module).dtype,
        absent=absent,
        kernel_size=tuple(layer.kernel_size) if formula.kind == "depthwise_conv" else (),
        projected=isinstance(module, nn.LSTM) and module.proj_size > 0,
        modes=(True,) if "running_mean" in absent else (True, False),
    )
    if isinstance(module, nn.LSTMCell) and any(noise.per == "sequence" for noise in formula.noise.values()):
        warnings.warn(
            f"{formula.name} draws noise once per sequence, but an LSTMCell sees one step at a time and will "
            "draw it anew on each call. Use nn.LSTM to hold it for the whole sequence.",
            LayerSwapWarning,
            stacklevel=2,
        )


def convert(module: nn.Module, settings: Settings) -> list[Exchange]:
    """Swap `module` in place, after `check`. Returns `(old, new)` for each parameter that came or went."""
    formula = settings.binding.formula
    leaving, coming = _extra_changes(module, formula)
    exchanged = remove_extras(module, leaving)
    if formula.kind == "lstm":
        exchanged += gates.resize(module, gates_of(module), formula.gates)
    exchanged += add_extras(module, coming, template_of(module))
    add_mixin(module, _mixin_for(module))
    vars(module)["_layerswap"] = settings
    if isinstance(module, nn.LSTM):
        torch_private.allow_rnn()
    return exchanged


def check_revert(module: nn.Module) -> None:
    """Raise if `revert` would fail on the swapped `module`."""
    _check_replaceable(module, None, _extra_changes(module, None)[0], adding=False)


def revert(module: nn.Module) -> list[Exchange]:
    """Make `module` a stock layer again. Gates that the formula had dropped start afresh."""
    if settings_of(module) is None:
        return []
    check_revert(module)
    exchanged = remove_extras(module, _extra_changes(module, None)[0])
    if kind_of(module) == "lstm":
        exchanged += gates.resize(module, gates_of(module), STOCK_GATES)
    remove_mixin(module, Swapped)
    del vars(module)["_layerswap"]
    if isinstance(module, nn.LSTM):
        module._init_flat_weights()
    return exchanged


def adapt_stock_state(module: nn.Module, prefix: str, state_dict: MutableMapping[str, Tensor]) -> None:
    """Make a stock layer's entries fit the swapped `module`. What they lack keeps its present value."""
    if not isinstance(module, Swapped):
        return
    if kind_of(module) == "lstm" and gates_of(module) != STOCK_GATES:
        for name in gates.gated_names(module):
            if (stock := state_dict.get(prefix + name)) is None:
                continue
            own = getattr(module, name).detach()
            shape = [4 * len(own) // len(gates_of(module)), *own.shape[1:]]
            if list(stock.shape) != shape:
                raise LayerSwapError(
                    f"{prefix + name} has shape {list(stock.shape)}, but the stock layer's is {shape}; "
                    "load a checkpoint of a swapped model with load_state_dict"
                )
            state_dict[prefix + name] = gates.inherit(own.clone(), gates_of(module), stock, STOCK_GATES)
    for extra in module._own_extras():
        state_dict.setdefault(prefix + extra.name, getattr(module, extra.name).detach())


def _mixin_for(module: nn.Module) -> type[Swapped]:
    return next(mixin for stock, _, mixin in _LAYERS if isinstance(module, stock))


def gates_of(module: nn.Module) -> tuple[str, ...]:
    settings = settings_of(module)
    return STOCK_GATES if settings is None else settings.binding.formula.gates


def _extra_changes(module: nn.Module, formula: Formula | None) -> tuple[list[Extra], list[Extra]]:
    """The tensors to remove and to add. Swapping the same formula in again keeps what they have learned."""
    new = [] if formula is None else _mixin_for(module)._extras(module, formula)
    if not isinstance(module, Swapped):
        return [], new
    old = module._own_extras()
    same_name = formula is not None and formula.name == module._layerswap.binding.formula.name
    layouts = [[(extra.name, extra.shape, extra.is_buffer) for extra in extras] for extras in (old, new)]
    return ([], []) if same_name and layouts[0] == layouts[1] else (old, new)


def _check_replaceable(
    module: nn.Module, formula: Formula | None, leaving: list[Extra], adding: bool
) -> None:
    names = [extra.name for extra in leaving if not extra.is_buffer]
    if kind_of(module) == "lstm" and gates_of(module) != (formula.gates if formula else STOCK_GATES):
        names += gates.gated_names(module)
    for name in names:
        if module._parameters.get(name) is None:
            raise RuleError(
                f"{name} must be resized or removed, but is computed from other tensors (a parametrization, "
                "pruning or weight dropout); take that off first and apply it again afterwards"
            )
    if (names or adding) and hasattr(template_of(module), "placements"):
        raise RuleError("tensors must be added or resized, but the layer is sharded; swap before sharding")
