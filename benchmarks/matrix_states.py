"""Steps with a matrix state through `ls.unroll`, beside their rivals: forward plus backward at T256.

    python benchmarks/matrix_states.py [words]

Words on the command line keep the rows that mention them.
"""

import sys
import time
from functools import partial
from statistics import median

import steady  # noqa: F401
import torch
from matrix_steps import MATRIX_STEPS
from torch.utils._pytree import tree_leaves, tree_map_only

import layerswap as ls
from layerswap.backends.timing import ratio, turns
from layerswap.checks.steps import step_of

HEADS = {"b": 2, "heads": 8, "k": 64, "v": 64}
ROWS = [
    ("mamba", {"b": 4, "d": 512, "n": 16}),
    ("mamba", {"b": 1, "d": 1536, "n": 16}),
    ("gated_delta", HEADS),
    ("gated_delta", HEADS | {"k": 128, "v": 128}),
    *((name, HEADS) for name in MATRIX_STEPS if name not in ("mamba", "gated_delta")),
]


def loop(step, xs, state, *constants):
    """It unbinds its inputs, since indexing would make the backward quadratic."""
    ys = []
    for x in zip(*(x.unbind() for x in tree_leaves(xs)), strict=True):
        y, state = step(x if isinstance(xs, tuple) else x[0], state, *constants)
        ys.append(y)
    return torch.stack(ys), state


def chunked(step, xs, state):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    return torch_chunk_gated_delta_rule(
        *(x.transpose(0, 1) for x in xs), initial_state=state, output_final_state=True
    )


def saved_megabytes(run, arguments):
    """Beyond the inputs."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        results = run(*arguments)  # noqa: F841  # or addresses would repeat
    given = {t.untyped_storage().data_ptr() for t in tree_leaves(arguments) if isinstance(t, torch.Tensor)}
    return sum(size for address, size in kept.items() if address not in given) / 1e6


def made(name, **sizes):
    return tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, MATRIX_STEPS[name](**sizes))


def row(name, sizes):
    arguments, fused = made(name, t=256, **sizes), partial(ls.unroll, strict=True)
    leaves = [*tree_leaves(arguments[1:]), *getattr(arguments[0], "parameters", list)()]
    ways = {"layerswap": fused, "loop": loop} | ({"chunked": chunked} if name == "gated_delta" else {})
    steps = {way: step_of(partial(run, *arguments), leaves, True) for way, run in ways.items()}
    start = time.perf_counter()
    steps["layerswap"]()
    first, times = time.perf_counter() - start, turns(steps, seconds=4)
    cells = [ratio(times["layerswap"], times[way]) if way in times else "" for way in ("loop", "chunked")]
    return [f"{1e3 * median(times['layerswap']):.1f}", *cells, f"{first:.1f}"]


if __name__ == "__main__":
    print("| Step | ms | Over its loop | Over chunked | First call, s |\n|---|---:|---:|---:|---:|")
    for name, sizes in ROWS:
        title = f"`{name}`, " + " ".join(f"{key.upper()[0]}{size}" for key, size in sizes.items())
        if all(word in title for word in sys.argv[1:]):
            print(f"| {title} | {' | '.join(row(name, sizes))} |", flush=True)
    if not sys.argv[1:]:
        megabytes = saved_megabytes(ls.unroll, made("mamba", t=2048, b=8, d=1536, n=16))
        print(f"\nAt T2048 B8 D1536 N16, `mamba` saves {megabytes:.0f} MB beyond its inputs.")
