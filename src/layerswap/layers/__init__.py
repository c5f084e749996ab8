"""The swapped layers: each keeps its stock contract and hands the maths to `layerswap.ops`."""

from layerswap.layers.base import Settings, settings_of
from layerswap.layers.conversion import adapt_stock_state, check, convert, kind_of, revert
from layerswap.layers.feeding import feed
from layerswap.layers.state import State

__all__ = [
    "Settings",
    "State",
    "adapt_stock_state",
    "check",
    "convert",
    "feed",
    "kind_of",
    "revert",
    "settings_of",
]
