"""The state of an LSTM whose formula keeps more than `h` and `c`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class State:
    """The state of an LSTM with extra states, which unpacks as `(h, c)`.

    `extra` holds the formula's other states by name, each shaped as `c`.

    Pass it back to the layer whole, and the sequence resumes exactly.
    """

    h: Tensor
    c: Tensor
    extra: dict[str, Tensor] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.h, self.c))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> Tensor:
        return (self.h, self.c)[index]

    def map(self, fn: Callable[[Tensor], Tensor]) -> State:
        """A state with `fn` applied to every tensor, for instance to reorder a beam."""
        return State(fn(self.h), fn(self.c), {name: fn(value) for name, value in self.extra.items()})

    def detach(self) -> State:
        """The same values, cut off from the graph."""
        return self.map(lambda tensor: tensor.detach())

    def to(self, *args: Any, **kwargs: Any) -> State:
        """`Tensor.to` on every tensor."""
        return self.map(lambda tensor: tensor.to(*args, **kwargs))


torch.export.register_dataclass(State, serialized_type_name="layerswap.State")
torch.serialization.add_safe_globals(
    [State, (State, "layerswap.layers.state.State")]
)  # as version 1 named it
