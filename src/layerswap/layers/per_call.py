"""One module's place, taken by a separate module for each time that it is called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from layerswap.errors import LayerSwapError


class PerCall(nn.Module):
    """Runs its children in turn, one to a call, starting again whenever its `scope` is called.

    A ResNet block calls one ReLU up to three times, at different widths. What replaces it has weights, and
    needs a set for each place, while the block's `forward` must stay as it is.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        for index, module in enumerate(modules):
            self.add_module(str(index), module)
        self.turn = 0

    def restart(self, scope: nn.Module, args: object) -> None:
        """The scope's forward pre-hook."""
        self.turn = 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.turn >= len(self._modules):
            raise LayerSwapError(
                f"this layer was called {len(self._modules)} times on example_inputs and got a replacement "
                "for each, but is now called again. Call the enclosing module as module(x), not as "
                "module.forward(x), and checkpoint it whole, not a part of its forward."
            )
        module = getattr(self, str(self.turn))
        self.turn += 1
        return module(*args, **kwargs)
