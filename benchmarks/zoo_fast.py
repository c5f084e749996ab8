"""The zoo with the set `fast`.

    python benchmarks/zoo_fast.py          all models: keys, restore, and what the plans say of each norm
    python benchmarks/zoo_fast.py --run    the models in RUN, on the CPU

One that is run must give the stock outputs, gradients and buffers, in float64, in training and in eval mode.
Its foldable norms are counted without layerswap, by watching what reads each result in the stock model.
"""

import argparse
import copy
import re
import sys
import warnings
from collections import Counter

import torch
import zoo
from torch.utils._pytree import tree_leaves

import layerswap as ls

ACTIVATIONS = re.compile("(leaky_)?relu6?|(hard)?(tanh|sigmoid)|(g?e|si)lu|mish|hardswish")
BINARY = ("add", "max", "maximum")


class Readers(torch.overrides.TorchFunctionMode):
    """For each call of a norm, the calls that read its result."""

    def __init__(self):
        super().__init__()
        self.live, self.readers = {}, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        given = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        versions = [tensor._version for tensor in given]
        result, name = func(*args, **(kwargs or {})), func.__name__.strip("_")
        alike = len(given) == 2 and given[0].shape == given[1].shape
        call = [bool(ACTIVATIONS.fullmatch(name)) or (name in BINARY and alike)]
        for tensor, version in zip(given, versions, strict=True):
            if tensor in self.live and any(map(torch.is_tensor, tree_leaves(result))):
                self.live[tensor].append(call)
            if tensor._version != version:
                self.live.pop(tensor, None)
        if re.fullmatch("(batch|group|instance|layer|rms)_norm", name):
            self.readers.append(self.live.setdefault(result, []))
        return result

    def foldable(self):
        """A sum of two norms can join only one of them."""
        return len({id(calls[0]) for calls in self.readers if len(calls) == 1 and calls[0][0]})


def results(model, x, name):
    """A detector wants targets in training, and its boxes hang on ties, so its backbone stands for it."""
    torch.manual_seed(0)
    result = model.backbone(x) if hasattr(model, "transform") else model(x, **zoo.ARGUMENTS.get(name, {}))
    outputs = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.requires_grad]
    loss = sum((t * torch.randn(t.shape, dtype=t.dtype)).sum() for t in outputs)
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = torch.autograd.grad(loss, learning, materialize_grads=True) if outputs else ()
    # Together, since the gradient of a bias before a norm is rounding alone.
    parts = (outputs, grads, [buffer for buffer in model.buffers() if buffer.is_floating_point()])
    return [torch.cat([t.detach().flatten() for t in part]) for part in parts if part]


def run(source, name):
    torch.manual_seed(0)
    stock = zoo.build(source, name, small=True).double()
    zoo.liven(stock)
    model, x, counts, line = ls.swap_layers(copy.deepcopy(stock), "fast"), zoo.example(name), Counter(), []
    for mode in ("train", "eval"):
        before = {row.name: row.calls for row in ls.report(model.train(mode == "train"))}
        with Readers() as readers:
            wanted = results(stock.train(mode == "train"), x, name)
        apart = zoo.distance(results(model, x, name), wanted)
        assert apart < (1e-4 if "Mamba" in name else 1e-7), f"{mode}: {apart:.0e} from the stock model"
        rows = [row for row in ls.report(model) if row.kind.endswith("norm") and not row.reason]
        folded = sum(row.calls - before[row.name] for row in rows if "+" in row.formula)
        counts.update({f"{mode}: foldable": readers.foldable(), f"{mode}: folded": folded})
        line.append(f"{mode} {apart:.0e}, {folded}/{readers.foldable()} folded")
    return counts, "; ".join(line)


def sweep(source, name):
    model = zoo.build_without_memory(source, name).eval()
    keys, classes = list(model.state_dict()), list(map(type, model.modules()))
    plan = ls.plan(model, "fast")
    if any(row.action == "swap" for row in plan):
        keep = [{"match": {"name": row.name}, "use": "keep"} for row in plan if row.action == "refuse"]
        ls.swap_layers(model, [*keep, "fast"])
    assert list(model.state_dict()) == keys, "the keys changed"
    assert list(map(type, ls.restore(model).modules())) == classes, "restore left something"
    norms = [row for row in plan if row.action == "swap" and row.kind.endswith("norm")]
    counts = Counter("folded" if "+" in row.formula else gist(row.reason) for row in norms)
    unknown = sum(count for reason, count in counts.items() if "trace" in reason or "not seen" in reason)
    return counts, f"{counts['folded']}/{len(norms)} norms folded, {unknown} beyond the traces"


def gist(reason):
    reason = reason.rpartition("not folded: ")[2]
    return (
        "... does not trace"
        if "not trace" in reason
        else re.sub(r", but .*|of \w+|^\w+(?= runs)", "", reason)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="globs; all models by default")
    parser.add_argument("--run", action="store_true", help="compare with the stock model on the CPU")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    return zoo.each(run if options.run else sweep, options.names, options.run)["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
