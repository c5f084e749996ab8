"""One module's place, taken by a separate module for each time that it is called."""

from __future__ import annotations

import threading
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
        self.place = threading.local()  # threads may share a model

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "place": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "place": threading.local()})  # type: ignore[no-untyped-call]

    def restart(self, scope: nn.Module, args: object) -> None:
        """The scope's forward pre-hook."""
        self.place.turn = 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        turn = getattr(self.place, "turn", 0)
        if turn >= len(self._modules):
            raise LayerSwapError(
                f"this layer was called {len(self._modules)} times on example_inputs and got a replacement "
                "for each, but is now called again. Call the enclosing module as module(x), not as "
                "module.forward(x), and checkpoint it whole, not a part of its forward."
            )
        self.place.turn = turn + 1
        return getattr(self, str(turn))(*args, **kwargs)
