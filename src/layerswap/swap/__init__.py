"""Planning a swap, making it, seeing what ran, and undoing it."""

from layerswap.swap.apply import swap_layers
from layerswap.swap.planning import plan
from layerswap.swap.repeating import rules_of
from layerswap.swap.reporting import report
from layerswap.swap.undo import load_stock_state, restore

__all__ = ["load_stock_state", "plan", "report", "restore", "rules_of", "swap_layers"]
