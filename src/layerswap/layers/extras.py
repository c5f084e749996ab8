"""The parameters and buffers that a formula adds to a layer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from layerswap.errors import FormulaError, LayerSwapError, RuleError
from layerswap.formula import Formula, Param
from layerswap.layers.attributes import shown_options

Exchange = tuple[nn.Parameter | None, nn.Parameter | None]


@dataclass(frozen=True)
class Extra:
    """One added tensor, under the name and in the shape in which it is stored."""

    name: str
    shape: tuple[int, ...]
    param: Param
    is_buffer: bool = False
    units_last: bool = False

    @torch.no_grad()
    def fill(self, tensor: Tensor) -> Tensor:
        """Give `tensor` its start value."""
        if callable(self.param.init):
            self.param.init(tensor)
        elif isinstance(self.param.init, int | float):
            tensor.fill_(self.param.init)
        else:
            start = torch.tensor(self.param.init, dtype=torch.float64, device="cpu")
            tensor.copy_(start.unsqueeze(-1) if self.units_last else start)
        return tensor


def extras_for(formula: Formula, channels: int) -> list[Extra]:
    """What a norm or a convolution adds for `channels` output channels."""
    return [
        Extra(name, (param.stored_width(channels), *param.lead), param, is_buffer=name in formula.buffers)
        for name, param in chain(formula.params.items(), formula.buffers.items())
    ]


def for_each_unit(tensor: Tensor, param: Param, width: int, axis: int = 0) -> Tensor:
    """A stored parameter, as the kernels take it. Autograd sums the gradient of a shared one."""
    if not param.shared:
        return tensor
    return tensor.expand(width, *param.lead) if axis == 0 else tensor.expand(*param.lead, width)


def template_of(module: nn.Module) -> Tensor:
    """A tensor with the dtype and device that the module's added tensors take."""
    floats = (t for t in chain(module.parameters(), module.buffers()) if t.is_floating_point())
    return next(floats, torch.empty(0))


def tensors_present(module: nn.Module, names: Iterable[str]) -> list[str]:
    # A parametrized tensor is there, and reading it could move a spectral norm's buffers.
    computed = getattr(module, "parametrizations", ())
    return [name for name in names if name in computed or getattr(module, name) is not None]


def check_extras(
    module: nn.Module, formula: Formula, extras: Iterable[Extra], leaving: Iterable[Extra]
) -> None:
    """Raise unless `add_extras` will work once the tensors in `leaving` are gone."""
    freed = {*(extra.name for extra in leaving), *shown_options(module)}
    for extra in extras:
        if extra.name not in freed and hasattr(module, extra.name):
            raise RuleError(
                f"{formula.name} adds {extra.name!r}, but {type(module).__name__} has an attribute of that "
                "name; rename it in the formula"
            )
        try:
            with torch.random.fork_rng(devices=[]):
                extra.fill(torch.zeros(extra.shape, dtype=template_of(module).dtype, device="cpu"))
        except Exception as error:
            raise FormulaError(
                f"{formula.where}: the init of {extra.name!r} failed on shape {list(extra.shape)}: {error}"
            ) from error


class WidthError(LayerSwapError, RuntimeError):
    """The stock layers raise RuntimeError for a tensor of the wrong width."""


def check_widths(formula: Formula, tensors: Mapping[str, Tensor], width: int, axis: int = 0) -> None:
    """Pruning tools know the stock tensors only, and leave the added ones as wide as they were."""
    for name, param in chain(formula.params.items(), formula.buffers.items()):
        if tensors[name].dim() == len(param.lead) + 1 and tensors[name].shape[axis] != width:
            raise WidthError(
                f"{name!r}, which {formula.name} adds to the layer, is {tensors[name].shape[axis]} wide, but "
                f"the layer is now {width} wide. If it was pruned, cut {name!r} along axis {axis} with the "
                "same indices. Or prune the stock model and then swap; ls.restore gives it back."
            )


def add_extras(module: nn.Module, extras: Iterable[Extra], like: Tensor) -> list[Exchange]:
    """Register `extras` on `module`, with the dtype and device of `like`. A frozen layer stays frozen."""
    learns = [p.requires_grad for p in module.parameters()]
    added: list[Exchange] = []
    for extra in extras:
        tensor = extra.fill(torch.zeros(extra.shape, dtype=like.dtype, device=like.device))
        if extra.is_buffer:
            module.register_buffer(extra.name, tensor)
        else:
            parameter = nn.Parameter(tensor, requires_grad=any(learns) or not learns)
            module.register_parameter(extra.name, parameter)
            added.append((None, parameter))
    return added


def remove_extras(module: nn.Module, extras: Iterable[Extra]) -> list[Exchange]:
    removed: list[Exchange] = []
    for extra in extras:
        if not extra.is_buffer:
            removed.append((getattr(module, extra.name), None))
        delattr(module, extra.name)
    return removed
