"""The launches and the bytes of a training step on CUDA, counted on the mock GPU. Nothing is run or timed.

    python -m tests.mock_gpu benchmarks/cuda_traffic.py

docs/internals/cuda-kernels.md says what the columns count.
"""

import math
import warnings

from layerswap.builtin import FORMULAS
from layerswap.checks.cases import targets
from tests.backends.triton.variants import kernels, launches_of


def floor(sample):
    """The input and the weights are read each way; the output and all gradients move once."""
    weights = sum(weight.nbytes for weight in sample.swapped("cpu").parameters())
    return 5 * math.prod(sample.shape) * sample.dtype.itemsize + 3 * weights


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*can get no gradient")
    print("| Work | Triton launches | Other launches | MB moved | MB floor |")
    print("|---|" + "--:|" * 4)
    for case in targets(list(FORMULAS.values()), "cuda", compiled=False):
        launches = launches_of(case.sample)
        ours, moved = len(kernels(launches)), sum(launch.bytes for launch in launches)
        cells = (ours, len(launches) - ours, f"{moved / 1e6:,.0f}", f"{floor(case.sample) / 1e6:,.0f}")
        formula = case.sample.formula
        title = f"`{formula.name}`" + f" as {formula.kind}" * (formula.origin not in (None, formula))
        print(f"| {title}, {case.sample} | {' | '.join(map(str, cells))} |", flush=True)
