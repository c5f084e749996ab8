"""transformers' `save_pretrained` and `from_pretrained`, and PEFT's adapters, keep a model's maths.

`import layerswap` sets this up, so the rest of the package is imported only once a model needs it.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from layerswap.errors import LayerSwapError
from layerswap.importing import when_imported
from layerswap.text import first_few, printable

_RULES = "layerswap_rules"  # configs hold this key: keep it


@dataclass
class _Load:
    """One call of `from_pretrained`."""

    is_trusted: bool
    model: Any = None  # once it has got its rules


_load: ContextVar[_Load | None] = ContextVar("load", default=None)


def adapt_when_imported() -> None:
    when_imported("transformers.modeling_utils", _adapt_transformers)
    when_imported("peft.peft_model", _adapt_peft)


def _adapt_transformers(modeling_utils: Any) -> None:
    base = modeling_utils.PreTrainedModel
    save, load, add = base.save_pretrained, base.from_pretrained.__func__, base.load_adapter

    @wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A part with a config of its own can be loaded alone. Of those that share one, the outermost wins.
        parts = [module for module in self.modules() if isinstance(module, base)]
        for part in {id(part.config): part for part in reversed(parts)}.values():
            _record_rules(part)
        return save(self, *args, **kwargs)

    @wraps(load)
    def from_pretrained(cls: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        token = _load.set(call := _Load(kwargs.get("trust_remote_code") is True))
        try:
            model, info = load(cls, *args, output_loading_info=True, **kwargs)
        finally:
            _load.reset(token)
        _finish(model, call, info)
        return (model, info) if output_loading_info else model

    @wraps(add)
    def load_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        info = add(self, *args, **kwargs)
        _refuse_other_maths(self, getattr(info, "unexpected_keys", ()))
        return info

    base.save_pretrained, base.from_pretrained = save_pretrained, classmethod(from_pretrained)  # type: ignore[arg-type]
    base.load_adapter, base.get_adapter_state_dict = load_adapter, _with_markers(base.get_adapter_state_dict)
    if plan_dtypes := getattr(base, "_get_dtype_plan", None):
        # The first thing that is asked of the new model, before it is placed, sharded and filled.
        @wraps(plan_dtypes)
        def _get_dtype_plan(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (call := _load.get()) and call.model is None and getattr(self.config, _RULES, None):
                from layerswap.swap.saved_rules import apply_saved

                apply_saved(self, getattr(self.config, _RULES), call.is_trusted)
                call.model = self
            return plan_dtypes(self, *args, **kwargs)

        base._get_dtype_plan = _get_dtype_plan


def _is_swapped(model: Any) -> bool:
    return any({"_layerswap", "_layerswap_replaced"} & vars(module).keys() for module in model.modules())


def _record_rules(model: Any) -> None:
    if _is_swapped(model):
        from layerswap.swap.saved_rules import rules_to_save

        setattr(model.config, _RULES, rules_to_save(model))
    else:
        vars(model.config).pop(_RULES, None)  # it has been restored since


def _finish(model: Any, call: _Load, info: dict[str, Any]) -> None:
    if getattr(model.config, _RULES, None) and call.model is None:
        raise LayerSwapError(
            "this version of transformers cannot apply the rules in the model's config; upgrade it, or build "
            f"the model from its config, swap it with config.{_RULES}, and then load the weights"
        )
    _refuse_other_maths(model, info["unexpected_keys"])
    if _is_swapped(model):
        from layerswap.swap.saved_rules import start_missing

        start_missing(model, {*info["missing_keys"], *(entry[0] for entry in info["mismatched_keys"])})


def _refuse_other_maths(model: Any, unexpected: Iterable[str]) -> None:
    """These tools load without PyTorch's strict check. Weights of a part that the model lacks do no harm."""
    if not (keys := sorted(key for key in unexpected if ".formula_" in f".{key}")):
        return
    from layerswap.swap.saved_rules import misplaced_markers

    if keys := misplaced_markers(model, keys):
        raise LayerSwapError(
            printable(
                f"the weights were trained with a formula that this model lacks: {first_few(keys)}. "
                "Build the model, swap it with the rules that it was trained with, and then load them"
            )
        )


def _with_markers(get_state: Any) -> Any:
    """An adapter holds no weight of its base, but is right only on the maths that it was trained on."""

    @wraps(get_state)
    def with_markers(model: Any, *args: Any, **kwargs: Any) -> Any:
        return _marked(model, get_state(model, *args, **kwargs))

    return with_markers


def _marked(model: Any, state: Any) -> Any:
    if not _is_swapped(model):
        return state
    from layerswap.swap.saved_rules import adapter_markers

    return adapter_markers(model) | dict(state)


def _adapt_peft(peft_model: Any) -> None:
    set_state = peft_model.set_peft_model_state_dict

    @wraps(set_state)
    def set_peft_model_state_dict(model: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_other_maths(model, state)
        return set_state(model, _marked(model, state), *args, **kwargs)  # it wants a copied layer's every key

    peft_model.set_peft_model_state_dict = set_peft_model_state_dict
    peft_model.get_peft_model_state_dict = _with_markers(peft_model.get_peft_model_state_dict)
