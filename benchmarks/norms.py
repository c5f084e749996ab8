"""Time group, instance, layer and RMS norms on the CPU, forward plus backward, over the stock layer.

python benchmarks/norms.py                  every row, each beside torch.compile of the same maths
python benchmarks/norms.py Layer --quick    the rows that mention Layer, without torch.compile
python benchmarks/norms.py Sync             a synchronised norm over a local one, without the exchange
"""

import argparse
import copy
from functools import partial
from statistics import median
from unittest import mock

import steady  # noqa: F401
import torch
from cpu_speed import LAYOUTS, memory_floor, step
from plain import l1_norm
from torch import nn

import layerswap as ls
from layerswap.backends.timing import ratio, turns
from layerswap.kinds.norm import batch
from layerswap.kinds.norm.geometry import ALONE
from layerswap.layers import kind_of

COLUMNS = ("stock maths", "compiled", "`l1_norm`", "compiled `l1_norm`", "floor")


def rows():
    for name, layout in LAYOUTS.items():
        x = torch.randn(4, 320, 48, 48).contiguous(memory_format=layout)
        yield f"GroupNorm(32, 320), 4×320×48×48, {name}", nn.GroupNorm(32, 320), x, False
        yield f"The same GroupNorm and SiLU, {name}", nn.GroupNorm(32, 320), x, True
    yield "GroupNorm(1, 320), 1×320×96×96", nn.GroupNorm(1, 320), torch.randn(1, 320, 96, 96), False
    yield "InstanceNorm, 8×64×72×72", nn.InstanceNorm2d(64, affine=True), torch.randn(8, 64, 72, 72), False
    for count, width in ((4096, 768), (32768, 96)):
        yield f"LayerNorm, {count}×{width}", nn.LayerNorm(width), torch.randn(count, width), False
    yield (
        "LayerNorm, 8×96×56×56 permuted",
        nn.LayerNorm(96),
        torch.randn(8, 96, 56, 56).permute(0, 2, 3, 1),
        False,
    )
    yield "RMSNorm, 4096×768", nn.RMSNorm(768, 1e-5), torch.randn(4096, 768), False


def with_silu(formula):
    return ls.group_norm(lambda x, layer: nn.functional.silu(formula(x, layer)))


def contenders(norm, x, silu, quick):
    kind, after = kind_of(norm), nn.SiLU() if silu else nn.Identity()
    stock = nn.Sequential(norm, after)
    runs = {"stock": step(stock, stock, x, True), "floor": memory_floor(x.detach(), torch.randn_like(x))}
    for column, name in (("stock maths", f"stock_{kind}"), ("`l1_norm`", "l1_norm")):
        use = with_silu(ls.builtin.FORMULAS[name]) if silu else name
        ours = ls.swap_layers(copy.deepcopy(norm), {"match": {"kind": kind}, "use": use}, backend="cpp")
        runs[column] = step(ours, ours, x, True)
    if not quick:
        torch.compiler.reset()
        for column, fn in (("compiled", stock), ("compiled `l1_norm`", lambda x: after(l1_norm(norm, x)))):
            runs[column] = step(torch.compile(fn, dynamic=False), norm, x, True)
    return runs


def synchronised(seconds):
    print("| `stock_batch_norm` | Local, ms | Sweep by sweep |\n|---|---:|---:|")
    for name, layout in LAYOUTS.items():
        for shape in ((32, 64, 56, 56), (8, 256, 28, 28), (8, 512, 7, 7)):
            x = torch.randn(shape).contiguous(memory_format=layout)
            layers = {way: ls.swap_layers(nn.BatchNorm2d(shape[1]), "stock") for way in ("local", "apart")}
            with mock.patch.object(batch, "_sync_group", partial(_group, layers["apart"])):
                times = turns(
                    {way: step(one, one, x, True) for way, one in layers.items()}, seconds=2 * seconds
                )
            size, local = "×".join(map(str, shape)), 1e3 * median(times["local"])
            print(f"| {size}, {name} | {local:.3g} | {ratio(times['apart'], times['local'])} |", flush=True)


def _group(apart, settings, owner):
    return ALONE if owner is apart else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("word", nargs="?", default="", help="keep the rows that mention this")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contender in each row")
    args = parser.parse_args()
    print(f"| Layer | Stock, ms | {' | '.join(COLUMNS)} |\n|---|{'---:|' * (1 + len(COLUMNS))}")
    for title, *row in rows():
        if args.word in title:
            runs = contenders(*row, args.quick)
            times = turns(runs, seconds=args.seconds * len(runs))
            cells = [str(ratio(times[name], times["stock"])) if name in times else "" for name in COLUMNS]
            print(f"| {title} | {1e3 * median(times['stock']):.3g} | {' | '.join(cells)} |", flush=True)
    if args.word in "Sync":
        synchronised(args.seconds)


if __name__ == "__main__":
    main()
