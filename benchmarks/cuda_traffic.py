"""The launches and the bytes of a training step on CUDA, counted without a GPU. Nothing is run or timed.

    python benchmarks/cuda_traffic.py [--arch 90]

The real launch code runs on meta tensors, and its kernels compile for a stand-in device. Each launch counts
every tensor that its compiled code uses, once: what memory would move if a cache served all reads after the
first within a launch, and none between launches. "floor" counts only the operands, the results and their
gradients: each operand read once in each direction, and all others moved once. "target" is the time that
the row should take on an H100, as a multiple of the stock layer's; `layerswap selftest` measures it.
"""

import argparse
import os
import sys
import warnings
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from layerswap.backends.call import empty_outputs
from layerswap.backends.triton.trial import live, needs
from tests.backends.triton.compiled import described
from tests.backends.triton.driver import ARCHITECTURES, compiling
from tests.backends.triton.lstm_compiled import meta_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from layerswap.backends.triton import module_for
from layerswap.builtin import FORMULAS
from layerswap.checks.cases import targets
from layerswap.text import table


class TorchLaunches(TorchDispatchMode):
    """The bytes of each PyTorch operation around the kernels, such as a GEMM or a sum of partial results."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or "empty" in op.name() or "_unsafe_view" in op.name()):
            read = () if "zeros" in op.name() else (args, kwargs)
            self.sizes.append(
                sum({id(t): t.nbytes for t in tree_leaves((read, result)) if torch.is_tensor(t)}.values())
            )
        return result


def call_of(sample):
    name = sample.formula.name
    if sample.formula.kind == "lstm":
        return meta_call(name, sample.dtype, *sample.shape)
    dtype = str(sample.dtype).removeprefix("torch.")
    return described(name, sample.shape, dtype, sample.channels_last, sample.kernel_size)


def count(call, arch):
    arriving = empty_outputs(call)
    with compiling(arch) as launches:
        variant = module_for(call.program.formula.kind).variants(call)[0]
        with TorchLaunches() as others:
            _, saved = variant.forward(call, True)
            variant.backward(call, saved, {name: arriving[name] for name in live(call)}, needs(call))
    moved = sum(launch.bytes for launch in launches) + sum(others.sizes)
    floor = 2 * sum(tensor.nbytes for tensor in (*call.tensors.values(), *arriving.values()))
    floor += sum(call.tensors[name].nbytes for name in needs(call))
    return variant.name, len(launches), len(others.sizes), f"{moved / 1e6:,.0f}", f"{floor / 1e6:,.0f}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--arch", type=int, choices=ARCHITECTURES, default=90)
    arch = parser.parse_args().arch
    warnings.filterwarnings("ignore", ".*can get no gradient")
    header = ["work", "variant", "Triton launches", "PyTorch operations", "MB moved", "MB floor", "target"]
    rows = [
        (f"{case.sample.formula.name} {case.sample}", *count(call_of(case.sample), arch), case.target)
        for case in targets(list(FORMULAS.values()), "cuda", compiled=False)
    ]
    print(table(header, rows))


if __name__ == "__main__":
    main()
