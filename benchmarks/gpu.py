"""Everything for a real GPU in one run, from a bare checkout and without a network: `make gpu`.

Values come first. Then each target row and some whole models are timed beside the stock layers,
torch.compile and a copy of the input, both eagerly and from a CUDA graph. Results are saved as they come.
"""

import argparse
import copy
import json
import os
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from time import monotonic

import torch
from torch import nn

import layerswap as ls
from layerswap.backends.timing import ratio, turns
from layerswap.builtin import FORMULAS
from layerswap.checks import cases
from layerswap.checks.machine import machine, usable_device
from layerswap.checks.plain import plain
from layerswap.checks.steps import step_of, within
from layerswap.checks.workers import Workers

RIVALS = ("layerswap", "torch.compile", "copy")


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
        ways |= {"torch.compile": plain(sample, x, compiled=True)} if compiled else {}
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


def warm(work):
    """Compile and check the variants, which many processes can do at once. Their timing waits."""
    from layerswap.backends.triton.first_use import watched

    with watched("check"):
        work.steps(compiled=False)["layerswap"]()


def warm_compiler(work):
    torch.compiler.reset()
    work.steps(compiled=True).get("torch.compile", tuple)()


def timed(work, compiled):
    torch.compiler.reset()
    steps = work.steps(compiled)
    eager = turns(steps, seconds=0.5, device="cuda")
    return {
        "eager": eager,
        "graph": turns({way: captured(step) for way, step in steps.items()}, seconds=0.5, device="cuda"),
    }


def table(results):
    lines = [f"| Work | Launched | Stock, ms | {' | '.join(RIVALS)} | Target |", "|---|---|" + "---:|" * 5]
    for work, result in results["times"].items():
        for how, times in result["turns"].items():
            cells = [ratio(times[way], times["stock"]) if way in times else "" for way in RIVALS]
            cells = [work, how, f"{1e3 * median(times['stock']):.3g}", *cells, str(result["target"])]
            lines.append(f"| {' | '.join(cells)} |")
    counts = [
        f"{list(results['values'].values()).count(status)} {status}" for status in ("ok", "failed", "skipped")
    ]
    about = "{hardware}, torch {torch}, Triton {triton}".format(**results["machine"])
    return "\n".join([f"{about}. Values: {', '.join(counts)}.", "", *lines, "", *results["problems"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--seconds", type=float, default=510, help="what is not done by then is skipped")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script itself")
    parser.add_argument("--only", default="", help="keep the checks and rows that mention this")
    args = parser.parse_args()
    end, jobs = monotonic() + args.seconds, min(12, os.cpu_count())
    results = {"machine": machine(usable_device("cuda")), "values": {}, "times": {}, "problems": []}

    formulas = list(FORMULAS.values())
    checks = cases.basic_checks(formulas, "cuda") + (
        [] if args.small else cases.large_checks(formulas, "cuda")
    )
    checks = {f"{case.sample.formula.name}, {case.sample}": case for case in checks}
    rows = cases.targets(formulas, "cuda", True)
    if args.small:
        rows = [
            replace(row, sample=replace(row.sample, shape=(2, 4, 8, 8)[: len(row.sample.shape)]))
            for row in rows
        ]
    models = {"ResNet-50": "l1_norm", "MobileNetV2": "funnel", "LSTM language model": "choice_lstm"}
    pairs = [*models.items(), *((name, "fast") for name in ("ResNet-50", "MobileNetV2", "EfficientNet-B0"))]
    works = [*map(Layer, rows), *(Model(*pair, args.small) for pair in pairs)]
    works += [Unrolled(cell, args.small) for cell in (ResetBefore, Heads)]
    works = {str(work): work for work in works if args.only in str(work)}

    with Workers() as workers:

        def run(task, named, share, count):
            """Yields what each job returns. A stage may take its share of the time that is left."""
            names, seconds = list(named), share * (end - monotonic())
            for at, status, value in workers.run(
                list(named.values()), count=count, seconds=seconds, timeout=seconds
            ):
                if status == "done" and task == "values" and value["status"] != "ok":
                    status, value = "failed", value["reason"]
                print(f"{task}: {names[at]}: {status}", flush=True)
                if task == "values":
                    results["values"][names[at]] = "ok" if status == "done" else status
                if status == "done":
                    yield names[at], value
                else:
                    results["problems"].append(f"- {task} of {names[at]} {status}: {value}")
                args.output.write_text(json.dumps(results, indent=1))

        def time(chosen, compiled, share):
            for name, found in run(
                "timing", {name: partial(timed, works[name], compiled) for name in chosen}, share, 1
            ):
                results["times"][name] = {"turns": found, "target": works[name].target}

        list(run("values", {name: case for name, case in checks.items() if args.only in name}, 0.3, jobs))
        list(run("compiling", {name: partial(warm, work) for name, work in works.items()}, 0.35, jobs))
        time(works, False, 0.4)
        # torch.compile can take minutes, so it comes last, and only what it has compiled is timed again.
        slowest_first = {name: partial(warm_compiler, works[name]) for name in reversed(works)}
        ready = dict(run("torch.compile", slowest_first, 0.6, jobs))
        time([name for name in works if name in ready], True, 1.0)
    print(f"\n{table(results)}")
    raise SystemExit(any(status != "ok" for status in results["values"].values()))


warnings.filterwarnings("ignore", ".*can get no gradient")
if __name__ == "__main__":
    main()
