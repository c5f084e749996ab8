"""Every use of torch's private names, in one module for each feature.

None of these modules needs such a name to be imported, so one that torch renames costs its feature alone.
tests/torch_private/ has a test for each.
"""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any, NoReturn

import torch

from layerswap.errors import LayerSwapError


def private(path: str) -> Any:
    """The function at `path`, for callers that cannot spare a wrapper's time, or else one that raises."""

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise LayerSwapError(f"this needs {path}, which torch {torch.__version__} does not have")

    try:
        return resolve_name(path.replace("torch.", "torch:", 1))
    except AttributeError:
        return missing
