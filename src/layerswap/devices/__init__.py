"""Where every tensor of a model or a checkpoint lives, and what `.to()` would leave behind."""

from layerswap.devices.survey import device_of, placement

__all__ = ["device_of", "placement"]
