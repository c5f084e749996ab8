"""`--weights`: a state dict from before or after the swap."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerswap.errors import LayerSwapError
from layerswap.loading import describe, load_module
from layerswap.text import printable

if TYPE_CHECKING:
    import torch

# Where training scripts and Lightning keep the state dict inside a checkpoint.
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module", "net")


def swap_and_load(model: torch.nn.Module, rules: object, path: Path | None, example: object = None) -> None:
    """Apply `rules`, and load the weights on the side of the swap where they fit."""
    from layerswap.swap import swap_layers

    stock = None
    if path is not None and rules is not None:
        with suppress(LayerSwapError):  # weights of changed maths fit only after the swap
            load_weights(model, path)
            stock = dict(model.named_parameters())
    if rules is not None:
        swap_layers(model, rules, example_inputs=example)
    if path is not None and stock is None:
        load_weights(model, path)
    elif stock is not None and (name := _rearranged(stock, dict(model.named_parameters()))):
        raise LayerSwapError(
            f"{printable(path)} fits both before and after the swap, which rearranges {printable(name)}; "
            "name a function that builds, swaps and loads in the right order"
        )


def _rearranged(before: Mapping[str, torch.Tensor], after: Mapping[str, torch.Tensor]) -> str | None:
    """A parameter that changed although all names and shapes stayed, as with four gates in another order."""
    if {name: t.shape for name, t in before.items()} != {name: t.shape for name, t in after.items()}:
        return None
    return next(
        (name for name, t in after.items() if t is not before[name] and not t.equal(before[name])), None
    )


def load_weights(model: torch.nn.Module, path: Path) -> None:
    from layerswap.layers.checkpoints import with_markers

    with_markers(state := _read_state(path))
    wanted = model.state_dict().keys()
    # DataParallel, torch.compile and Lightning each put a prefix on every key.
    while state and not state.keys() & wanted and len({key.partition(".")[0] for key in state}) == 1:
        if not all("." in key for key in state):
            break
        state = {key.partition(".")[2]: value for key, value in state.items()}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        reason = " ".join(str(error).partition("\n")[2].split())
        cut = reason if len(reason) <= 300 else f"{reason[:300]}..."
        raise LayerSwapError(printable(f"the weights in {path} do not fit the model: {cut}")) from None


def _read_state(path: Path) -> dict[str, Any]:
    import pickle

    import torch

    if not path.is_file():
        raise LayerSwapError(f"there is no file {printable(path)}")
    try:
        if path.suffix == ".safetensors":
            state = load_module("safetensors.torch").load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise LayerSwapError(
            f"{printable(path)} is not a plain state dict; save one with torch.save(model.state_dict(), path)"
        ) from None
    except Exception as error:
        raise LayerSwapError(f"cannot read {printable(path)}: {describe(error)}") from None
    if isinstance(state, dict):
        state = next((state[key] for key in _STATE_KEYS if isinstance(state.get(key), dict)), state)
    if not (isinstance(state, dict) and all(isinstance(key, str) for key in state)):
        raise LayerSwapError(f"{printable(path)} holds a {type(state).__name__}, not a state dict")
    return state
