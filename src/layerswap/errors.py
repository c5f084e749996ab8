"""Everything layerswap raises or warns with."""


class LayerSwapError(Exception):
    """Base of all errors raised by layerswap."""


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
    """Other maths runs in a formula's place, so the results are not the formula's."""
