"""A functional call as a layer: the module that holds its formula, options and extra tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn

from layerswap.errors import LayerSwapError
from layerswap.formula import Formula
from layerswap.layers.attributes import hide_options, show_options
from layerswap.layers.base import Settings, Swapped
from layerswap.layers.calls import CALLABLE, STOCK_FUNCTIONS, name_arguments, tensors_in
from layerswap.layers.checkpoints import mark
from layerswap.layers.conversion import extra_changes
from layerswap.layers.extras import Exchange, Extra, add_extras, extras_for, remove_extras


def spelling(function: Any) -> str:
    """A name for one of the stock functions that can be pickled, as ATen's ops cannot."""
    is_aten = "." in function.__name__
    return str(function) if is_aten else f"{function.__module__}.{function.__name__}"


FUNCTIONS = {spelling(function): function for function in STOCK_FUNCTIONS}


# Saved graphs name this function: keep its name and arguments.
def run_call(owner: nn.Module, kind: str, arguments: Mapping[str, Any], name: str | None = None) -> Any:
    """What a stock function would return for `arguments` if it did the maths of `owner`'s formula.

    In an fx graph the node gets `name`, by which feature extractors know the stock call.
    """
    for value in tensors_in([owner, *arguments.values()]):
        if isinstance(value, fx.Proxy):
            if getattr(value.tracer, "root", None) is owner:
                raise LayerSwapError("torch.fx cannot trace a swapped layer alone; wrap it in nn.Sequential")
            args = (owner, kind, dict(arguments))
            return value.tracer.create_proxy("call_function", run_call, args, {}, name=name)
    return CALLABLE[kind].run(owner, arguments)


class CallSite(Swapped):
    """Stands for the calls of a stock function that are made with one set of weights.

    In a graph it is called in the function's place. Elsewhere its parent intercepts the calls and finds it
    by `anchors`, the parent's attributes that the weights come from.
    """

    kind: str
    attributes: dict[str, Any]  # what a rule can test, named as on the stock layer
    anchors: tuple[str, ...]
    function: str | None  # the spelling of the function whose node it took

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.function is None:  # a parent that runs all its children in turn
            return args[0]
        kind, arguments = name_arguments(FUNCTIONS[self.function], args, kwargs)
        if "_native_batch_norm" not in self.function:
            return run_call(self, kind, arguments, FUNCTIONS[self.function].__name__)
        if "functional" in self.function:  # it returns the statistics, and the graph stores them
            arguments |= {name: arguments[name].clone() for name in ("running_mean", "running_var")}
        y = run_call(self, kind, arguments)
        return y, None, None, arguments.get("running_mean"), arguments.get("running_var")

    @staticmethod
    def _extras(layer: Any, formula: Formula) -> list[Extra]:
        return site_extras(layer.attributes, formula)

    def reset_parameters(self) -> None:
        self._reset_added()

    def extra_repr(self) -> str:
        return self.kind + super().extra_repr()


def site_extras(attributes: Mapping[str, Any], formula: Formula) -> list[Extra]:
    widths = (attributes.get(name) for name in ("num_features", "num_channels", "out_channels"))
    return extras_for(formula, next(filter(None, widths), 0))


def configure(site: CallSite, settings: Settings, like: Tensor) -> list[Exchange]:
    """Give `site` a formula, as `convert` does a layer. Added tensors take the dtype and device of `like`."""
    formula = settings.binding.formula
    leaving, coming = extra_changes(site, formula, site._extras(site, formula))
    hide_options(site)
    exchanged = remove_extras(site, leaving) + add_extras(site, coming, like)
    exchanged += settings.kind.convert(site, formula)
    mark(site, formula, like.device)
    vars(site)["_layerswap"] = settings
    show_options(site)
    return exchanged
