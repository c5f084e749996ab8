"""A formula's `pad_value` and `padding` act on the convolution's own padding, and on none made before it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import nn

from layerswap.errors import RuleError
from layerswap.formula import Formula
from layerswap.layers.reach import reach_of

_CONSTANT_PADS = (nn.ConstantPad1d, nn.ConstantPad2d, nn.ConstantPad3d)


def minds_padding(formula: Formula) -> bool:
    return formula.pad_value != 0 or formula.padding is not None


def _may_pad(module: nn.Module) -> bool:
    reach = reach_of(module)
    called = (module._modules.get(path[0]) for path in reach.attributes)
    return "pad" in reach.names or any(isinstance(child, _CONSTANT_PADS) for child in called)


def check_padding(
    formula: Formula,
    own: str | Sequence[int],
    code: Iterable[nn.Module],
    fills: Sequence[float | None] = (),
) -> None:
    """Raise if the input of a convolution, whose `own` padding is given, comes padded in another way.

    `fills` are the values of the paddings that a trace shows just before it, and None for one that repeats
    the data. Without any, the `code` around it is suspected if it pads and the convolution does not.
    """
    if fills:
        is_wrong = bool(formula.padding) or any(fill not in (None, formula.pad_value) for fill in fills)
    else:
        is_wrong = (own == "valid" or not any(own)) and any(map(_may_pad, code))
    if is_wrong:
        setting, effect = ("padding", "come on top of") if formula.padding else ("pad_value", "not fill")
        raise RuleError(
            f"its input is padded before the convolution, and {setting}={getattr(formula, setting)!r} of "
            f"{formula.name} would {effect} that padding. Leave the padding to the convolution; or, if the "
            f"model's own is the one that you want, decorate the formula anew without {setting}="
        )
