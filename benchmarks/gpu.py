"""Everything for a real GPU, from a bare checkout and without a network: `make gpu`.

A few values are checked first, and then whole models are timed beside the stock ones. Single layers, the
other values and torch.compile follow. All is timed both eagerly and from a CUDA graph.

Results are saved as they come, and another run with the same --output, or with --resume, does what is left.
It exits with 1 if anything failed, or if a stage that it reached timed nothing.
"""

import argparse
import copy
import hashlib
import os
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import plain
import torch
from ledger import Ledger
from matrix_steps import MATRIX_STEPS
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import layerswap as ls
from layerswap.backends.timing import ratio, turns
from layerswap.builtin import FORMULAS
from layerswap.checks import cases
from layerswap.checks.machine import machine, usable_device
from layerswap.checks.steps import step_of, within
from layerswap.checks.workers import Workers

RIVALS = ("layerswap", "torch.compile", "copy")
TIMED = ("models", "layers", "torch.compile")  # the stages; the last times all again, beside one more rival
CHANGED = {"ResNet-50": "l1_norm", "MobileNetV2": "funnel", "LSTM language model": "choice_lstm"}


class LanguageModel(nn.Module):
    def __init__(self, words, hidden):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(words, hidden), nn.LSTM(hidden, hidden, 2)
        self.out = nn.Linear(hidden, words)

    def forward(self, tokens):
        return self.out(self.lstm(self.embed(tokens))[0])


@dataclass(frozen=True)
class Layer:
    """A target row. Its torch.compile is that of the same maths, written for whole tensors."""

    case: cases.Case

    def __str__(self):
        return f"`{self.case.sample.formula.name}`, {self.case.sample}"

    @property
    def target(self):
        return self.case.target

    def steps(self, compiled):
        sample = self.case.sample
        x = sample.input("cuda").requires_grad_()
        layers = {"stock": sample.stock("cuda"), "layerswap": sample.swapped("cuda")}
        ways = {way: (layer, partial(layer, x)) for way, layer in layers.items()}
        if compiled:
            layer, maths = sample.swapped("cuda", "eager"), getattr(plain, sample.formula.name)
            ways["torch.compile"] = (
                layer,
                partial(plain.whole_layer(torch.compile(maths, dynamic=False), layer), x),
            )
        steps = {way: step_of(run, [x, *layer.parameters()], True) for way, (layer, run) in ways.items()}
        return steps | {"copy": partial(torch.empty_like(x).copy_, x.detach())}


class ResetBefore(nn.Module):
    """The GRU as first published, which takes two products in a row."""

    def __init__(self, hidden):
        super().__init__()
        self.gates, self.candidate = nn.Linear(2 * hidden, 2 * hidden), nn.Linear(2 * hidden, hidden)

    def forward(self, x, h):
        r, z = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        return torch.lerp(h, self.candidate(torch.cat([x, r * h], 1)).tanh(), z)


class Heads(nn.Module):
    """A light GRU whose recurrent weights are four blocks."""

    def __init__(self, hidden):
        super().__init__()
        self.input = nn.Linear(hidden, 2 * hidden)
        self.blocks = nn.Parameter(torch.randn(4, hidden // 4, hidden // 2) / hidden**0.5)

    def forward(self, x, h):
        mixed = torch.einsum("bnd,nde->bne", h.unflatten(1, (4, -1)), self.blocks)
        z, n = (part.flatten(1) for part in (self.input(x).view_as(mixed) + mixed).chunk(2, 2))
        return torch.lerp(n.tanh(), h, z.sigmoid())


@dataclass(frozen=True)
class Unrolled:
    """A cell through `ls.unroll` in float16, beside cuDNN's GRU of the same size."""

    cell: type
    small: bool
    target = 1.0

    def __str__(self):
        return f"`ls.unroll` of {self.cell.__name__}, " + "T{} B{} H{}".format(*self.shape)

    @property
    def shape(self):
        return (2, 4, 8) if self.small else (256, 16, 768)

    def steps(self, compiled):
        x, hidden = torch.randn(self.shape, device="cuda").half().requires_grad_(), self.shape[2]
        stock, cell = (one.to(x) for one in (nn.GRU(hidden, hidden), self.cell(hidden)))
        unrolled = partial(ls.unroll, cell, x, x.new_zeros(x.shape[1:]), strict=True)
        ways = {"stock": (stock, partial(stock, x)), "layerswap": (cell, unrolled)}
        return {way: step_of(run, [x, *layer.parameters()], True) for way, (layer, run) in ways.items()}


@dataclass(frozen=True)
class MatrixState:
    """A step through `ls.unroll` in bfloat16. No stock layer has its maths, so its loop stands in for one."""

    name: str
    batch: int
    small: bool
    target = ""

    def __str__(self):
        return f"`ls.unroll` of {self.name}, " + " ".join(
            f"{key[0].upper()}{n}" for key, n in self.sizes.items()
        )

    @property
    def sizes(self):
        widths = {"d": 1536, "n": 16} if self.name == "mamba" else {"heads": 16, "k": 128, "v": 128}
        return {"t": 3, "b": self.batch} if self.small else {"t": 256, "b": self.batch, **widths}

    def steps(self, compiled):
        step, *given = MATRIX_STEPS[self.name](**self.sizes)
        given = tree_map(lambda tensor: tensor.to("cuda", torch.bfloat16).requires_grad_(), given)
        ways = {"stock": partial(ls.unroll, backend="eager"), "layerswap": partial(ls.unroll, strict=True)}
        return {
            way: step_of(partial(run, step, *given), tree_leaves(given), True) for way, run in ways.items()
        }


@dataclass(frozen=True)
class Model:
    """A training step with SGD under float16 autocast. Its torch.compile is that of the stock model."""

    name: str
    formula: str
    small: bool
    target = ""

    def __str__(self):
        return f"{self.name} with `{self.formula}`, batch {2 if self.small else 32}"

    def build(self):
        if self.name == "LSTM language model":
            words, hidden, shape = (20, 16, (3, 2)) if self.small else (10_000, 512, (100, 32))
            return LanguageModel(words, hidden).cuda(), torch.randint(words, shape).cuda()
        from torchvision import models

        model = {
            "ResNet-50": models.resnet50,
            "MobileNetV2": partial(models.mobilenet_v2, dropout=0.0),
            "EfficientNet-B0": partial(models.efficientnet_b0, dropout=0.0),
        }[self.name]()
        x = torch.randn((2, 3, 33, 33) if self.small else (32, 3, 224, 224))
        return (each.to("cuda", memory_format=torch.channels_last) for each in (model, x))

    def steps(self, compiled):
        stock, x = self.build()
        models = {
            "stock": stock,
            "layerswap": ls.swap_layers(copy.deepcopy(stock), self.formula, strict=True),
        }
        models |= {"torch.compile": torch.compile(stock)} if compiled else {}

        def step(model, optimizer):
            autocast = partial(torch.autocast, "cuda", torch.float16, cache_enabled=False)
            within(autocast, partial(model, x))().float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return {way: partial(step, m, torch.optim.SGD(m.parameters(), 1e-6)) for way, m in models.items()}


def captured(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def check(case):
    if (found := case())["status"] != "ok":
        raise ls.BackendError(found["reason"])
    return found


def warm(work, compiled):
    """Compile every contender, and check all of our variants. Choosing among those waits for a quiet GPU."""
    from layerswap.backends.triton.first_use import watched

    torch.compiler.reset()
    with watched("check"):
        for step in work.steps(compiled).values():
            step()


def timed(work, compiled):
    torch.compiler.reset()
    steps = work.steps(compiled)
    eager = turns(steps, seconds=0.5, device="cuda")
    graph = turns({way: captured(step) for way, step in steps.items()}, seconds=0.5, device="cuda")
    return {"turns": {"eager": eager, "graph": graph}, "target": work.target}


def table(ledger):
    lines = [f"| Work | Launched | Stock, ms | {' | '.join(RIVALS)} | Target |", "|---|---|" + "---:|" * 5]
    rows = {name: row for stage in TIMED for name, row in ledger.done.get(stage, {}).items()}
    for work, result in rows.items():
        for how, times in result["turns"].items():
            cells = [ratio(times[way], times["stock"]) if way in times else "" for way in RIVALS]
            cells = [work, how, f"{1e3 * median(times['stock']):.3g}", *cells, str(result["target"])]
            lines.append(f"| {' | '.join(cells)} |")
    about = "{hardware}, torch {torch}, Triton {triton}".format(**ledger.about)
    left = sum(map(len, ledger.left.values()))
    summary = f"{about}. {len(ledger.done.get('values', ()))} values are right."
    summary += f" {left} jobs are left: run it again." * bool(left)
    return "\n".join([summary, "", *lines, "", *ledger.problems()])


def about_this_run(small):
    """All that a result depends on, but for the host, which may change from one short run to the next."""
    files = [*sorted(Path(ls.__file__).parent.rglob("*.py")), Path(__file__)]
    code = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
    found = machine(usable_device("cuda"))
    return {key: found[key] for key in found if key not in ("host", "system")} | {
        "code": code,
        "small": small,
    }


def jobs(small, only):
    """The checks, the models and the single layers, each by name."""
    formulas = list(FORMULAS.values())
    checks = cases.basic_checks(formulas, "cuda") + ([] if small else cases.large_checks(formulas, "cuda"))
    rows = cases.targets(formulas, "cuda", True)
    if small:
        rows = [
            replace(row, sample=replace(row.sample, shape=(2, 4, 8, 8)[: len(row.sample.shape)]))
            for row in rows
        ]
    pairs = [*CHANGED.items(), *((name, "fast") for name in ("ResNet-50", "MobileNetV2", "EfficientNet-B0"))]
    layers = [*map(Layer, rows), *(Unrolled(cell, small) for cell in (ResetBefore, Heads))]
    layers += [
        MatrixState(name, batch, small) for name in ("mamba", "gated_delta", "rwkv7") for batch in (1, 8)
    ]
    named = [
        {f"{case.sample.formula.name}, {case.sample}": partial(check, case) for case in checks},
        *({str(work): work for work in works} for works in ([Model(*pair, small) for pair in pairs], layers)),
    ]
    return [{name: job for name, job in each.items() if only in name} for each in named]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--resume", type=Path, help="an earlier run's output, if that lies elsewhere")
    parser.add_argument("--seconds", type=float, default=510, help="what is not done by then is left")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script itself")
    parser.add_argument("--only", default="", help="keep the checks and rows that mention this")
    args = parser.parse_args()
    (checks, models, layers), count = jobs(args.small, args.only), min(12, os.cpu_count())
    if not (checks or models or layers):
        parser.error(f"no check or row mentions {args.only!r}")

    with Workers() as workers:
        ledger = Ledger(workers, args.output, about_this_run(args.small), args.seconds, args.resume)

        def time(stage, works, compiled=False):
            warming, timing = ({n: partial(f, w, compiled) for n, w in works.items()} for f in (warm, timed))
            ledger.compile_and_time(stage, warming, timing, count, share=0.6)

        first = tuple(f"{name}," for name in CHANGED.values())
        ledger.run(
            "values", {name: job for name, job in checks.items() if name.startswith(first)}, count, 0.25
        )
        time("models", models)
        time("layers", layers)
        ledger.run(
            "values", {n: job for n, job in checks.items() if n not in ledger.failed.get("values", ())}, count
        )
        time("torch.compile", models | layers, compiled=True)  # it can take minutes for a model
        ledger.save()
    print(f"\n{table(ledger)}")
    raise SystemExit(bool(ledger.problems()))


warnings.filterwarnings("ignore", ".*can get no gradient")
if __name__ == "__main__":
    main()
