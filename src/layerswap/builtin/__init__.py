"""The built-in formulas, written with the public decorators alone."""

from layerswap.builtin.cells import (
    choice_lstm,
    coupled_lstm,
    episode_reset,
    hard_sigmoid_lstm,
    layer_norm_lstm,
    multiplicative_integration,
    peephole,
    recurrent_dropout,
    slstm,
    stock_lstm,
    variational_dropout,
    zoneout,
)
from layerswap.builtin.convs import (
    adder,
    binary_taps,
    causal_conv_silu,
    central_difference,
    dilation,
    erosion,
    funnel,
    stock_depthwise_conv,
    weight_standardised,
)
from layerswap.builtin.norms import (
    batch_renorm,
    evonorm_b0,
    filter_response_norm,
    frozen_norm,
    ghost_norm,
    l1_norm,
    l1_or_stock,
    masked_norm,
    mean_only_norm,
    norm_act,
    range_norm,
    stock_batch_norm,
)
from layerswap.formula import Formula

__all__ = [
    "FORMULAS",
    "adder",
    "batch_renorm",
    "binary_taps",
    "causal_conv_silu",
    "central_difference",
    "choice_lstm",
    "coupled_lstm",
    "dilation",
    "episode_reset",
    "erosion",
    "evonorm_b0",
    "filter_response_norm",
    "frozen_norm",
    "funnel",
    "ghost_norm",
    "hard_sigmoid_lstm",
    "l1_norm",
    "l1_or_stock",
    "layer_norm_lstm",
    "masked_norm",
    "mean_only_norm",
    "multiplicative_integration",
    "norm_act",
    "peephole",
    "range_norm",
    "recurrent_dropout",
    "slstm",
    "stock_batch_norm",
    "stock_depthwise_conv",
    "stock_lstm",
    "variational_dropout",
    "weight_standardised",
    "zoneout",
]

FORMULAS: dict[str, Formula] = {
    name: value for name, value in globals().items() if isinstance(value, Formula)
}
