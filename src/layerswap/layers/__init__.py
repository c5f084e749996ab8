"""What swapped layers of every kind share. Each keeps its stock contract around the formula."""

from torch.nn.modules.module import register_module_module_registration_hook

from layerswap.importing import when_imported
from layerswap.layers import displacement, opacus
from layerswap.layers.attributes import shown_options
from layerswap.layers.base import Settings, settings_of
from layerswap.layers.classes import is_plain_forward
from layerswap.layers.conversion import adapt_stock_state, check, convert, kind_of, overwritten, revert
from layerswap.layers.feeding import feed

__all__ = [
    "Settings",
    "adapt_stock_state",
    "check",
    "convert",
    "feed",
    "is_plain_forward",
    "kind_of",
    "overwritten",
    "revert",
    "settings_of",
    "shown_options",
]

# No swapped layer can exist, even from a pickle, before this has run.
register_module_module_registration_hook(displacement.on_registration)
when_imported("opacus.validators.module_validator", opacus.adapt)
