"""Between a swapped layer and its kernels. A call is planned once, and replayed while its guard holds."""

from layerswap.runtime.binding import Binding
from layerswap.runtime.dispatch import run
from layerswap.runtime.overrides import forced, intercepted, uncounted
from layerswap.trace.program import read_once

__all__ = ["Binding", "forced", "intercepted", "read_once", "run", "uncounted"]
