"""What swapped layers of every kind share. Each keeps its stock contract around the formula."""

from layerswap.layers.base import Settings, settings_of
from layerswap.layers.conversion import adapt_stock_state, check, convert, kind_of, revert
from layerswap.layers.feeding import feed

__all__ = [
    "Settings",
    "adapt_stock_state",
    "check",
    "convert",
    "feed",
    "kind_of",
    "revert",
    "settings_of",
]
