"""Between a swapped layer and its kernels. A call is planned once, and replayed while its guard holds."""

from layerswap.programs.formulas import read_once
from layerswap.runtime.binding import Binding
from layerswap.runtime.dispatch import Run, run
from layerswap.runtime.overrides import forced, intercepted, uncounted
from layerswap.runtime.runner import Runner

__all__ = ["Binding", "Run", "Runner", "forced", "intercepted", "read_once", "run", "uncounted"]
