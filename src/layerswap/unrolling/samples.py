"""Check that the operations of a graph keep each sample of the batch to itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from layerswap.torch_private.tracing import named_arguments
from layerswap.trace.arrays import Unsupported
from layerswap.unrolling.batch import (
    BATCH_AS_NUMBER,
    MIXES,
    TRIAL_BATCH,
    batch_axis,
    batch_multiple,
    samples_of,
    shape_of,
    varies,
)
from layerswap.unrolling.captured import ancestors
from layerswap.unrolling.joint import Joint
from layerswap.unrolling.lower import EMPTY, FILLS, at_line_of, name_of
from layerswap.unrolling.unbatched import COPIES, MOVES, RESHAPES

_INTERLEAVES = (
    "it merges the batch axis with one before it, as nn.MultiheadAttention does; keep the batch axis first"
)
_LOOKUPS = ("embedding", "index", "index_select")


def moved(node: Any, name: str, batch: int, tensor: Callable[[fx.Node], Tensor], fill: int) -> list[Tensor]:
    """The results of one of `MOVES` at this batch size. `tensor` gives the values of its arguments."""

    def argument(arg: fx.Node) -> Any:
        own = arg.meta["val"]
        return tensor(arg) if isinstance(own, Tensor) else batch * batch_multiple(own) or int(own)

    args, kwargs = fx.map_arg((node.args, node.kwargs), argument)
    if name in COPIES or name in RESHAPES or name == "squeeze":
        return [args[0].reshape(shape_of(node.meta["val"], batch))]
    found = node.target(*args[:2], fill) if name == "constant_pad_nd" else node.target(*args, **kwargs)
    return list(found) if isinstance(found, tuple | list) else [found]


def check_move(node: Any, name: str) -> None:
    """Try it on a small batch, to see that no sample moves."""
    tried = moved(node, name, TRIAL_BATCH, lambda arg: samples_of(arg.meta["val"]), -1)
    for found, fake in zip(tried, _results(node), strict=True):
        if (
            found.shape != shape_of(fake, TRIAL_BATCH)
            or not ((found == samples_of(fake)) | (found < 0)).all()
        ):
            raise Unsupported(_INTERLEAVES if name in RESHAPES else MIXES)


def check_apart(joint: Joint, outputs: int) -> None:
    """If its forward passes, then running it on the rows of all steps at once gives the same."""
    needed = ancestors(joint.module.graph.output_node().args[0][:outputs])  # type: ignore[index,arg-type]
    for node in joint.module.graph.nodes:
        if node in needed and hasattr(node.target, "tags") and _results(node):
            with at_line_of(node):
                _check(node, name_of(node))


def _check(node: Any, name: str) -> None:
    given = [arg.meta["val"] for arg in node.all_input_nodes]
    takes_size = name in (*MOVES, *EMPTY) or (
        name in FILLS and not isinstance(node.args[FILLS[name]], fx.Node)
    )
    if any(map(varies, given)) and not takes_size:
        raise Unsupported(BATCH_AS_NUMBER)
    if all(batch_axis(fake) is None for fake in given):
        return
    if any(batch_axis(fake) is None for fake in _results(node)):
        raise Unsupported(MIXES)
    if name in MOVES:
        return check_move(node, name)
    is_each_alone = torch.Tag.pointwise in node.target.tags or name in (
        *FILLS,
        *EMPTY,
        "mm",
        "bmm",
        "_to",
        "copy",
    )
    axis, dims = batch_axis(given[0]), named_arguments(node).get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    along_features = dims and axis is not None and all(dim % given[0].dim() != axis for dim in dims)
    if not (
        is_each_alone
        or along_features
        or (name in _LOOKUPS and axis is None)
        or (name == "convolution" and axis == 0)
    ):
        raise Unsupported(MIXES)


def _results(node: fx.Node) -> list[Tensor]:
    fake = node.meta.get("val")
    return [one for one in (fake if isinstance(fake, tuple | list) else [fake]) if isinstance(one, Tensor)]
