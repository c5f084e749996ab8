"""Where a folded layer's result goes, as the plan found it, and the test that it still goes there."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from layerswap.fold.branches import state_of
from layerswap.fold.spellings import FoldStep
from layerswap.torch_private.modules import global_module_hooks

_GLOBAL_HOOKS = global_module_hooks()
Path = tuple[str, ...]  # from the host down


# Saved models name these two classes: keep their names, and the order of their fields.
class Stop(NamedTuple):
    """A module that the value between enters or leaves, so that its hooks would see that value."""

    path: Path
    type: str | None  # the name of its class; None for a swapped layer, whose class changes
    entered: bool


class Route(NamedTuple):
    """The host is the innermost module whose `forward` holds the layer's call and all the steps."""

    host: str  # the name of its class
    layer: Path
    steps: tuple[FoldStep, ...]
    stops: tuple[Stop, ...]
    flags: tuple[tuple[Path, str, bool | None], ...] = ()  # the attributes that may have chosen this path
    norm: Path | None = None  # of the layer that is the first step
    # Each attribute on which a forward branches, and its state. None if they branch on anything else.
    steering: tuple[tuple[Path, str, object], ...] | None = None

    def is_certain(self, host: nn.Module) -> bool:
        """Whether the forwards can take no other path than the plan's."""
        return self.steering is not None and all(
            state_of(module_at(host, path), name) == state for path, name, state in self.steering
        )

    def obstacle(self, host: nn.Module) -> str | None:
        if any(_GLOBAL_HOOKS):
            return "a global hook reads the value between"
        for path, name, entered in self.stops:
            module = module_at(host, path)
            if module is None or (
                "_layerswap" not in vars(module) if name is None else type(module).__name__ != name
            ):
                return f"{'.'.join(path)} was replaced after the swap"
            if "forward" in vars(module) or module._compiled_call_impl is not None:
                return f"the forward of {'.'.join(path)} was replaced or compiled"
            if is_hooked(module, entered):
                return f"a hook on {'.'.join(path)} reads the value between"
        for path, flag, value in self.flags:
            if vars(module_at(host, path)).get(flag, ...) is not value:
                return f"{'.'.join(path or [self.host])}.{flag} was changed after the swap"
        if self.norm is not None:
            norm = binding_at(host, self.norm)
            if norm is None or norm.fold is None or norm.formula.name != self.steps[0].name:
                return f"{'.'.join(self.norm)} was swapped again"
        return None


def module_at(host: Any, path: Path) -> Any:
    for name in path:
        if (host := host._modules.get(name)) is None:
            break
    return host


def binding_at(host: nn.Module, path: Path) -> Any:
    layer = module_at(host, path)
    settings = None if layer is None else vars(layer).get("_layerswap")
    return None if settings is None else settings.binding


def is_hooked(module: nn.Module, entered: bool) -> bool:
    """Pre-hooks see only what enters. Ours, which count calls, read nothing."""
    if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    if not (entered and module._forward_pre_hooks):
        return False
    homes = [str(getattr(hook, "__module__", "")) for hook in module._forward_pre_hooks.values()]
    return not all(home.startswith("layerswap.") for home in homes)
