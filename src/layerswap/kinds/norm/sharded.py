"""A norm on a `DTensor`. Each rank runs the kernel on its shard, once the normalised axes are whole."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from layerswap.errors import LayerSwapError, PlacementError
from layerswap.kinds.norm.geometry import COUNT, Geometry
from layerswap.kinds.norm.sides import as_operands, broadcastable
from layerswap.layers.base import empty_result
from layerswap.programs.call import Tensors
from layerswap.runtime import run


def run_sharded(
    owner: Any,
    keywords: Mapping[str, Any],
    operands: Mapping[str, Any],
    training: bool,
    settings: tuple[int, ...],
    numbers: tuple[float, ...],
) -> Tensor:
    """`run_with_sides`, for an `x` that is a `DTensor`. A plain tensor stands for the same on every rank."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    binding, x, geometry = owner._layerswap.binding, operands["x"], Geometry(0, *settings)
    if geometry.process_group:
        raise LayerSwapError(
            "a synchronised norm takes plain tensors; a plain norm sees all of a DTensor's batch"
        )
    mesh, free = x.device_mesh, _free_dims(binding.formula.kind, x.dim(), geometry)
    whole: list[Any] = [Replicate() for _ in x.placements]
    kept: list[Any] = [one if type(one) is Shard and one.dim in free else Replicate() for one in x.placements]
    # A rank without a shard would run no kernel, and its backward would not meet the others' collectives.
    split = kept if _gives_each_rank_some(x.shape, mesh.shape, kept) else whole
    by_channel = [Shard(0) if one.is_shard(1) and not geometry.features else Replicate() for one in split]

    def local(name: str, tensor: Any, placements: list[Any]) -> Any:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, whole, run_check=False)
        if tensor.device_mesh != mesh:
            raise PlacementError(f"a norm's input is on {mesh}, but its {name!r} is on {tensor.device_mesh}")
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(placements=placements)
        # Ranks that share a tensor, but not their inputs, each find a part of its gradient.
        pairs = zip(placements, split, strict=True)
        return tensor.to_local(
            grad_placements=[
                Partial() if own.is_replicate() and of_x.is_shard() else own for own, of_x in pairs
            ]
        )

    def joined(shard: Tensor, placements: list[Any], shape: torch.Size) -> Any:
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(shard.contiguous(), mesh, placements, shape=shape, stride=strides)

    tensors: Tensors = {"x": local("x", x, split)}
    tensors |= {n: local(n, t, by_channel) for n, t in operands.items() if n not in ("x", COUNT)}
    if (count := operands.get(COUNT)) is not None:
        tensors[COUNT] = count.to_local() if isinstance(count, DTensor) else count
    sides = {
        name: local(
            name, side, [one if one.is_shard() and side.shape[one.dim] > 1 else Replicate() for one in split]
        )
        for name, side in broadcastable(owner, keywords, x, geometry.features).items()
    }
    if x.numel():
        tensors |= as_operands(sides, tensors["x"], geometry.features)
        y = run(binding, tensors, training, settings, numbers)[0]
    else:
        y = empty_result(x.shape, tensors["x"], list(tensors.values())[1:])

    for name in binding.kind.buffers(binding.formula) if geometry.update else ():
        buffer = operands[name]
        if list(getattr(buffer, "placements", whole)) != by_channel:  # then only a copy of it has moved
            moved = joined(tensors[name], by_channel, buffer.shape)
            is_plain = not isinstance(buffer, DTensor)
            buffer.copy_(
                moved.full_tensor() if is_plain else moved.redistribute(placements=buffer.placements)
            )
    result = joined(y, split, x.shape)
    return result if split is kept else result.redistribute(placements=kept)  # type: ignore[no-any-return]


def _gives_each_rank_some(shape: Sequence[int], ranks: Sequence[int], placements: Sequence[Any]) -> bool:
    """Shards are cut as by `torch.chunk`, so the last may be short or empty."""
    lengths = [[size] for size in shape]
    for count, one in zip(ranks, placements, strict=True):
        if one.is_shard():
            steps = [(size, (size + count - 1) // count) for size in lengths[one.dim]]
            lengths[one.dim] = [part for size, step in steps for part in (step, size - step * (count - 1))]
    return min([min(sizes) for sizes in lengths]) > 0


def _free_dims(kind: str, rank: int, geometry: Geometry) -> Collection[int]:
    """The dimensions of `x` along which neither a formula nor a running statistic reduces."""
    if geometry.features:
        return range(rank - geometry.features)
    if geometry.groups:
        return (0,)
    return (1,) if kind == "batch_norm" or geometry.update else (0, 1)
