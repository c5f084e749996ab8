"""Everything layerswap raises or warns with."""

import sys
import traceback
import warnings

from layerswap.frames import is_users, short_traceback, with_cell_names


class LayerSwapError(Exception):
    """Base of all errors raised by layerswap."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a dozen frames of ours. `%debug` still has them all."""
        return short_traceback(self)


class RuleError(LayerSwapError):
    """A rule is malformed, matches nothing, or matches a layer that cannot be swapped."""


class FormulaError(LayerSwapError):
    """A formula is wrong, or cannot run as a kernel where one was demanded."""


class BackendError(LayerSwapError):
    """A back end cannot run: no compiler, no kernels for the device, or a kernel that failed its check."""


class PlacementError(LayerSwapError):
    """A model's tensors are not all on one device, or their places cannot be read."""


class ExportError(LayerSwapError):
    """A model cannot be exported to ONNX, or the exported file failed its check."""


class LayerSwapWarning(UserWarning):
    """The results are right, but something is slower than it could be or will not learn."""


class FormulaLostWarning(LayerSwapWarning):
    """A formula was taken out of a model, or its weights were trained with another value of an option."""


def warn(message: str, category: type[LayerSwapWarning] = LayerSwapWarning) -> None:
    """Warn at the user's line that led here, however many frames of ours and of torch lie between."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((at for at, frame in enumerate(frames, 1) if is_users(frame)), 2)
    warnings.warn(with_cell_names(message), category, stacklevel=level)
