"""Handing a layer's tensors to the module that replaces it, and back."""

from __future__ import annotations

from collections.abc import Container, Mapping

from torch import Tensor, nn

from layerswap.layers import settings_of
from layerswap.layers.kind import LayerKind


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, under every name they have."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def carry(old: nn.Module, new: nn.Module) -> None:
    """Give `new` the tensors of `old` that it has under the same name and in the same shape."""
    had, has = tensors_of(old), tensors_of(new)
    heirs = {
        tensor: _in_role_of(tensor, had[name])
        for name, tensor in has.items()
        if name in had and (nn.parameter.is_lazy(tensor) or tensor.shape == had[name].shape)
    }
    for name, tensor in has.items():
        if heirs.get(tensor, tensor) is not tensor:  # by identity, so that tied weights stay tied
            _assign(new, name, heirs[tensor])
    modes = {name: module.training for name, module in old.named_modules()}
    for name, module in new.named_modules(set(old.modules())):
        module.training = modes.get(name, module.training)


def shared(old: nn.Module, new: nn.Module) -> dict[str, str]:
    """For each tensor of `new` that is one of `old`, by whatever means, its name there."""
    had = tensors_of(old)
    names = {tensor: name for name, tensor in had.items()}
    # A parameter that became a buffer, or the reverse, is another object on the same memory.
    with_memory = {name: tensor for name, tensor in had.items() if _has_memory(tensor)}
    found = {}
    for name, tensor in tensors_of(new).items():
        if tensor in names:
            found[name] = name if had.get(name) is tensor else names[tensor]
        elif name in with_memory and _has_memory(tensor) and _is_same_view(tensor, with_memory[name]):
            found[name] = name
    return found


def hand_back(new: nn.Module, old: nn.Module, names: Mapping[str, str]) -> None:
    """Bring `old` up to date: `.to()` and `load_state_dict(assign=True)` give `new` other objects."""
    had, has = tensors_of(old), tensors_of(new)
    for name, former in names.items():
        if name in has and former in had and has[name] is not had[former]:
            holders = new.get_submodule(name.rpartition(".")[0]), old.get_submodule(former.rpartition(".")[0])
            if regated(holders[0]) == regated(holders[1]):
                _assign(old, former, _in_role_of(had[former], has[name]))


def regated(layer: nn.Module) -> tuple[str, ...]:
    """Its formula's gates, unless its weights are laid out as the stock layer's."""
    binding = settings.binding if (settings := settings_of(layer)) else None
    return (
        binding.formula.gates if binding and LayerKind.named(binding.kind.name).resized(layer, None) else ()
    )


def move(module: nn.Module, like: Tensor, staying: Container[Tensor]) -> None:
    """`module.to(like)`, except for the tensors in `staying`, which belong to the model."""
    moved: dict[Tensor, Tensor] = {}
    for name, tensor in tensors_of(module).items():
        if tensor in staying or nn.parameter.is_lazy(tensor) or (tensor.is_meta and not like.is_meta):
            continue
        dtype = like.dtype if tensor.is_floating_point() else tensor.dtype
        if (tensor.device, tensor.dtype) != (like.device, dtype):
            value = tensor.detach().to(like.device, dtype)
            if isinstance(tensor, nn.Parameter) and not like.is_meta:  # optimizers and ties go by identity
                tensor.grad, tensor.data = None, value
            else:
                _assign(module, name, moved.setdefault(tensor, _in_role_of(tensor, value)))


def _in_role_of(place: Tensor, value: Tensor) -> Tensor:
    """`value` as a parameter or as a buffer, whichever `place` is."""
    if isinstance(place, nn.Parameter) == isinstance(value, nn.Parameter):
        return value
    is_parameter = isinstance(place, nn.Parameter)
    return nn.Parameter(value.detach(), place.requires_grad) if is_parameter else value.detach()


def _assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    setattr(module.get_submodule(path), leaf, tensor)


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not (tensor.is_meta or tensor.is_sparse)


def _is_same_view(one: Tensor, other: Tensor) -> bool:
    return one.device == other.device and one.is_set_to(other)
