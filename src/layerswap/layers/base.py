"""What all swapped layers share."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from layerswap.errors import FormulaError, LayerSwapError, warn
from layerswap.formula import Formula, Option
from layerswap.layers import checkpoints
from layerswap.layers.attributes import show_options, shown_options
from layerswap.layers.classes import PREFIX, TORCH_PREFIXES
from layerswap.layers.extras import Extra, template_of
from layerswap.layers.kind import LayerKind
from layerswap.layers.side_inputs import SideInputs

if TYPE_CHECKING:
    from layerswap.runtime import Binding


@dataclass(eq=False)
class Settings:
    """What a rule decided for one layer or call site. `sync=None` synchronises a `SyncBatchNorm` only."""

    binding: Binding
    restart_states: bool = False
    sync: bool | None = None
    keep_cuda_kernel: bool = False
    fed: SideInputs = field(default_factory=SideInputs, init=False, repr=False)

    @property
    def kind(self) -> LayerKind:
        return LayerKind.named(self.binding.kind.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, (self.binding, self.restart_states, self.sync, self.keep_cuda_kernel)


def settings_of(module: nn.Module) -> Settings | None:
    """The settings of a swapped layer, or None for any other module."""
    return vars(module).get("_layerswap")


class Swapped(nn.Module):
    """Base of the mixins that take the place of a stock layer's maths."""

    _layerswap: Settings

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for tool in TORCH_PREFIXES:  # rules know such a class by one name, and it outlasts `restore`
            if cls.__name__.startswith(tool + PREFIX):
                cls.__name__ = cls.__qualname__ = cls.__name__.replace(PREFIX, "", 1)

    def __setattr__(self, name: str, value: Any) -> None:
        settings = self.__dict__.get("_layerswap")
        if name in shown_options(self):
            if settings is None:
                raise FormulaError(
                    f"{name!r} is an option of {type(self).__name__}, and is set before the layer is built; "
                    "pass it to the constructor, or rename the option"
                )
            if isinstance(value, nn.Parameter):
                raise FormulaError(f"the option {name!r} cannot learn; declare it in the formula's params=")
            settings.binding.options[name] = value
            return
        if settings and name != "training" and name in settings.binding.options.current and _is_plain(value):
            warn(
                f"this sets the layer's own {name!r}. To set the option of {settings.binding.formula.name} "
                f"that has the same name, assign to layer.options[{name!r}]."
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if settings := settings_of(self):
            show_options(self)
            checkpoints.mark(self, settings.binding.formula, template_of(self).device)  # for old pickles

    @property
    def options(self) -> MutableMapping[str, Option]:
        """The formula's options on this layer. A change takes effect at the next call."""
        return self._layerswap.binding.options

    @staticmethod
    def _extras(layer: Any, formula: Formula) -> list[Extra]:
        """The tensors that `formula` adds to `layer`, which need not be swapped yet."""
        raise NotImplementedError

    def _own_extras(self) -> list[Extra]:
        settings = settings_of(self)  # a layer class's stock constructor runs without them
        return self._extras(self, settings.binding.formula) if settings else []

    def extra_repr(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"{super().extra_repr()}, formula={self._layerswap.binding.formula.name}{options}"

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        self._reset_added()

    def _reset_added(self) -> None:
        for extra in self._own_extras():
            extra.fill(getattr(self, extra.name))
        if marker := checkpoints.marker_of(self):
            self.get_buffer(marker).zero_()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        added = (*(extra.name for extra in self._own_extras()), checkpoints.marker_of(self))
        for key in (prefix + name for name in added if name):
            if key in destination:  # after the stock buffers too
                destination[key] = destination.pop(key)
        checkpoints.record(self._layerswap.binding, destination, prefix)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        unexpected_keys += checkpoints.admit(self, state_dict, prefix, local_metadata)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _record(self, input: fx.Proxy, *args: Any, **sides: Any) -> Any:
        """Note a call of `_run` in an fx graph.

        A stock layer is a leaf, so this is reached only where fx traces through a subclass.
        """
        tracer = input.tracer
        if getattr(tracer, "root", None) is self:
            raise LayerSwapError("torch.fx cannot trace a swapped layer alone; wrap it in nn.Sequential")
        # Feature extractors go by the names of nodes: make those that the stock code would.
        for name in ("weight", "bias"):
            getattr(self, name, None)
        name = self._layerswap.kind.function_name(self)
        return tracer.create_proxy("call_method", "_run", (self, input, *args), sides, name=name)


def _is_plain(value: object) -> bool:
    return isinstance(value, (bool, int, float, str))


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would cast a convolution's or an LSTM's `input`, if it would."""
    device = "cpu" if input.is_cpu else input.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and input.dtype != torch.float64:
        return torch.get_autocast_dtype(device) if input.is_floating_point() else None
    return None


def empty_result(shape: Sequence[int], input: Tensor, tensors: Iterable[Tensor]) -> Tensor:
    """The result for an empty batch. Its gradients are zeros, not None, as DDP needs them to be."""
    result = input.reshape(shape).clone()
    for tensor in tensors:
        if tensor.requires_grad:
            result = result + tensor.sum().to(input.dtype)
    return result
