"""`pack_padded_sequence` and its inverse in exportable operations, so that lengths stay run-time values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerswap.errors import ExportError
from layerswap.torch_private.exporting import assume_size


class Layout:
    """Where the rows of a packed sequence lie among the `[T, B]` places of the padded one."""

    def __init__(self, lengths: Tensor, limit: int) -> None:
        self.lengths, self.batch = lengths, lengths.shape[0]
        self.steps: Any = lengths.max().item()
        assume_size(self.steps >= 1)
        assume_size(self.steps <= limit)
        self.live = torch.arange(self.steps, device=lengths.device)[:, None] < lengths
        self.batch_sizes = self.live.sum(1)
        self.places = self.live.flatten().nonzero()[:, 0]
        assume_size(self.places.shape[0] >= 1)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places.to(padded.device))

    def unpack(self, rows: Tensor) -> Tensor:
        """`[T, B, ...]`, where a place beyond a sample's length repeats some other row."""
        index = (self.live.flatten().long().cumsum(0) - 1).clamp(min=0)
        return rows.index_select(0, index.to(rows.device)).view(self.steps, self.batch, *rows.shape[1:])


class Packing(TorchFunctionMode):
    """Takes the place of the two native functions, which need real lengths."""

    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[int, Layout] = {}
        self._batches: list[tuple[Tensor, int]] = []

    def layout(self, batch_sizes: Tensor) -> Layout:
        if id(batch_sizes) not in self._layouts:
            raise ExportError(
                "a PackedSequence can be exported only if pack_padded_sequence made it in forward"
            )
        return self._layouts[id(batch_sizes)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_pack_padded_sequence":
            return self._pack(*args)
        if name == "_pad_packed_sequence":
            return self._pad(*args)
        # `batch_sizes[0].item()` is the batch size, which the tracer could not tell from the data.
        if name == "item":
            for first, batch in self._batches:
                if first is args[0]:
                    return batch
        result = func(*args, **(kwargs or {}))
        if name == "__getitem__" and id(args[0]) in self._layouts and type(args[1]) is int and args[1] == 0:
            self._batches.append((result, self.layout(args[0]).batch))
        return result

    def _pack(self, padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        padded = padded.transpose(0, 1) if batch_first else padded
        assume_size(lengths.shape[0] == padded.shape[1])
        layout = Layout(lengths, padded.shape[0])
        self._layouts[id(layout.batch_sizes)] = layout
        return layout.pack(padded), layout.batch_sizes

    def _pad(
        self, rows: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, steps: int
    ) -> tuple[Tensor, Tensor]:
        layout = self.layout(batch_sizes)
        places = rows.new_full((steps * layout.batch, *rows.shape[1:]), value)
        padded = places.index_put((layout.places.to(rows.device),), rows)
        padded = padded.view(steps, layout.batch, *rows.shape[1:])
        return padded.transpose(0, 1) if batch_first else padded, layout.lengths
