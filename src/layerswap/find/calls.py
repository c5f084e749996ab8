"""Record the calls of stock functions that a `forward` makes, in a trace or in a trial run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from layerswap.layers.calls import CALLABLE, STOCK_FUNCTIONS, Lineage, is_weight, name_arguments


@dataclass
class FunctionCall:
    """One call of `F.batch_norm` or of a depthwise convolution."""

    kind: str
    function: str
    arguments: dict[str, Any]  # with tensors on the meta device, and a node for what a trace cannot know
    # The attributes that its weight is computed from. None: it is computed from the input.
    origins: tuple[str, ...] | None
    on_weights: bool = False  # its input is itself a weight, as in weight standardisation
    node: fx.Node | None = None
    attributes: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.attributes = {
            k: v for k, v in CALLABLE[self.kind].attributes(self.arguments).items() if _is_known(v)
        }


def _is_known(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_known, value))
    return isinstance(value, bool | int | float | str | torch.dtype)


def named_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers and tensors in plain attributes, under every name they have."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers, vars(module)):
            for name, value in table.items():
                if isinstance(value, torch.Tensor):
                    yield join(prefix, name), value


def join(*names: str) -> str:
    return ".".join(filter(None, names))


class Watch(TorchFunctionMode):
    """Appends to `calls`, which the user of this class may point elsewhere as the forward goes on."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: list[FunctionCall] = []
        self.lineage = Lineage()
        modules = dict(model.named_modules(remove_duplicate=False))
        for path, tensor in named_tensors(model):
            owner, _, name = path.rpartition(".")
            # What a parametrization keeps stands for the weight that it computes.
            label = re.sub(r"\bparametrizations\.([^.]+)\..*", r"\1", path)
            self.lineage.add(tensor, label, is_weight(modules[owner], name))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_cast = func in (torch.Tensor.to, torch.Tensor.type_as)
        if is_cast and any(isinstance(value, fx.Proxy) for value in (*args[1:], *kwargs.values())):
            return args[0]  # a weight that takes the input's dtype keeps its shape, which a proxy would hide
        result = func(*args, **kwargs)
        if func in STOCK_FUNCTIONS:
            kind, arguments = name_arguments(func, args, kwargs)
            own = CALLABLE[kind].anchor(arguments)
            origins = () if own is None else self.lineage.origins(own) or None
            call = FunctionCall(
                kind,
                func.__name__,
                {name: _outline(value) for name, value in arguments.items()},
                None if origins is None else tuple(map(str, origins)),
                on_weights=arguments["input"] in self.lineage.weights,
                node=result.node if isinstance(result, fx.Proxy) else None,
            )
            if CALLABLE[kind].may_be_layer(call.arguments):
                self.calls.append(call)
        self.lineage.follow(func, args, kwargs, result)
        return result


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return value.node if isinstance(value, fx.Proxy) else value
