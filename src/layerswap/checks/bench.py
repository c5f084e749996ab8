"""Time a model three ways: stock, swapped, and with its formulas run eagerly."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerswap import torch_private
from layerswap.backends.timing import in_turns
from layerswap.checks.machine import machine
from layerswap.checks.memory import peak_bytes
from layerswap.checks.steps import Step, step_of, tensors_of, within
from layerswap.layers import kind_of
from layerswap.swap import report, swap_layers
from layerswap.text import progress, table

Block = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class BenchRow:
    """`part` is a kind of layer, or "total". The dicts have the keys "stock", "swapped" and "eager"."""

    part: str
    layers: int
    seconds: dict[str, float]
    peak_bytes: dict[str, int]


@dataclass(frozen=True)
class Bench:
    machine: dict[str, Any]
    mode: str
    rows: list[BenchRow]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    def __str__(self) -> str:
        ways = list(self.rows[0].seconds)
        header = ["part", "layers", *(f"{way} ms" for way in ways), "swapped/stock"]
        cells = [
            [
                row.part,
                row.layers,
                *(f"{1e3 * row.seconds[way]:.2f}" for way in ways),
                f"{row.seconds['swapped'] / row.seconds['stock']:.2f}",
                *(f"{row.peak_bytes[way] / 2**20:.1f}" for way in ways),
            ]
            for row in self.rows
        ]
        work = "Forward and backward" if self.mode == "train" else "Forward"
        title = f"{work} on {self.machine['hardware']}, torch {self.machine['torch']}"
        return "\n\n".join([title, table([*header, *(f"{way} MiB" for way in ways)], cells), *self.notes])


def bench(
    stock: nn.Module,
    rules: object,
    inputs: tuple[Tensor, ...],
    *,
    device: torch.device,
    training: bool = True,
    autocast: torch.dtype | None = None,
    eager: bool = True,
    seconds: float = 5.0,
) -> Bench:
    """Time copies of `stock`, which is on `device` as `inputs` are, for about `seconds` a row."""
    block = partial(torch.autocast, device.type, autocast, enabled=autocast is not None)
    backends = {"stock": None, "swapped": "auto"} | ({"eager": "eager"} if eager else {})
    models = {}
    for way, backend in backends.items():
        models[way] = model = _copy(stock).train(training)
        if backend:
            swap_layers(model, rules, example_inputs=inputs, backend=backend)

    swapped, originals = report(models["swapped"]), dict(stock.named_modules())
    alone = {r.name: r.kind for r in swapped if r.name in originals and kind_of(originals[r.name]) == r.kind}
    calls = {way: _layer_steps(model, alone, inputs, block) for way, model in models.items()}
    ran = [name for name in alone if all(found[name] for found in calls.values())]
    parts: dict[str, tuple[int, Mapping[str, Step]]] = {}
    for kind in dict.fromkeys(alone[name] for name in ran):
        names = [name for name in ran if alone[name] == kind]
        steps = {way: [step for name in names for step in found[name]] for way, found in calls.items()}
        parts[kind] = len(names), {way: partial(_one_by_one, found) for way, found in steps.items()}
    whole = {
        way: step_of(within(block, partial(m, *inputs)), m.parameters(), training)
        for way, m in models.items()
    }
    parts["total"] = len(swapped), whole

    rows = []
    for part in progress(list(parts), "timing"):
        count, runs = parts[part]
        times = in_turns(runs, seconds=seconds, device=device)
        rows.append(BenchRow(part, count, times, {way: peak_bytes(run, device) for way, run in runs.items()}))
    return Bench(machine(device), "train" if training else "eval", rows, _notes(models["swapped"], ran))


def _copy(model: nn.Module) -> nn.Module:
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(module, nn.RNNBase):  # a copy's weights lie apart, which would slow cuDNN
            module.flatten_parameters()
    return twin


def _one_by_one(steps: list[Step]) -> None:
    for step in steps:
        step()


def _layer_steps(
    model: nn.Module, names: Mapping[str, str], inputs: tuple[Tensor, ...], block: Block
) -> dict[str, list[Step]]:
    """For each named layer, a step for each call that the model makes to it, on a copy of those arguments."""
    steps: dict[str, list[Step]] = defaultdict(list)

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(model.training and tensor.is_floating_point())

    def catch(name: str, layer: nn.Module, *arguments: Any) -> None:
        args, kwargs = torch_private.map_tensors(leaf, arguments)
        forward = within(block, partial(layer, *args, **kwargs))
        steps[name].append(
            step_of(forward, [*tensors_of([args, kwargs]), *layer.parameters()], model.training)
        )

    with ExitStack() as hooks, torch.no_grad(), block():
        for name in names:
            hook = partial(catch, name)
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True))
        model(*inputs)
    return steps


def _notes(model: nn.Module, timed: list[str]) -> list[str]:
    rows = [row for row in report(model) if row.kind != "module"]
    groups = {
        "Never ran": [row for row in rows if not row.calls],
        "Ran eagerly, not as kernels": [row for row in rows if row.backend == "eager"],
        "Not modules, so only in the total": [row for row in rows if row.calls and row.name not in timed],
    }
    return [
        f"{what}: {', '.join(row.name or '(model)' for row in found)}"
        for what, found in groups.items()
        if found
    ]
