"""Time a model three ways: stock, swapped, and with its formulas run eagerly."""

from __future__ import annotations

import copy
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from layerswap.backends.timing import Ratio, turns
from layerswap.checks.machine import machine
from layerswap.checks.memory import peak_bytes
from layerswap.checks.steps import Run, step_of, tensors_of, within
from layerswap.display import Result, Table
from layerswap.errors import LayerSwapError
from layerswap.formula import is_number
from layerswap.inputs import as_call
from layerswap.layers import kind_of, settings_of
from layerswap.loading import describe
from layerswap.progress import counted
from layerswap.swap import factories, report, swap_layers
from layerswap.swap.tables import require_model, shown
from layerswap.text import first_few
from layerswap.torch_private.trees import map_tensors

Block = Callable[[], AbstractContextManager[Any]]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class BenchRow:
    """`part` is a kind of layer, or "total". The dicts have the keys "stock", "swapped" and "eager".

    `ratios` holds the swapped model's time as a share of each other's.
    """

    part: str
    layers: int
    seconds: dict[str, float]
    peak_bytes: dict[str, int]
    ratios: dict[str, Ratio]


@dataclass(frozen=True, repr=False)
class Bench(Result):
    machine: dict[str, Any]
    mode: str
    rows: list[BenchRow]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    def _parts(self, everything: bool) -> list[str | Table]:
        ways, rivals = list(self.rows[0].seconds), list(self.rows[0].ratios)
        header = ["part", "layers", *(f"{way} ms" for way in ways), *(f"swapped/{way}" for way in rivals)]
        cells = [
            [
                row.part,
                row.layers,
                *(f"{1e3 * seconds:.2f}" for seconds in row.seconds.values()),
                *(f"{ratio}{' ?' * (not ratio.distinct)}" for ratio in row.ratios.values()),
                " / ".join(f"{size / 2**20:.1f}" for size in row.peak_bytes.values()),
            ]
            for row in self.rows
        ]
        work = "Forward and backward" if self.mode == "train" else "Forward"
        title = f"{work} on {self.machine['hardware']}, torch {self.machine['torch']}"
        title += "; medians (and quartiles)"
        doubts = [
            f"? Cannot tell swapped from {way} in: {', '.join(parts)}. A longer run may."
            for way in rivals
            if (parts := [row.part for row in self.rows if not row.ratios[way].distinct])
        ]
        return [title, Table([*header, "peak MiB of each"], cells), *doubts, *self.notes]


def bench(
    model: nn.Module,
    rules: object,
    example_inputs: object,
    *,
    mode: Literal["train", "eval"] | None = None,
    autocast: torch.dtype | None = None,
    eager: bool = True,
    seconds: float = 5.0,
) -> Bench:
    """Time copies of the stock `model`: as it is, swapped by `rules`, and with those formulas run eagerly.

    There is a row for each kind of layer and one for the whole, each measured for about `seconds`. A step is
    forward and backward in training, and the forward alone in eval; by default the model's own mode holds.
    """
    require_model(model, "bench")
    if mode not in (None, "train", "eval"):
        raise LayerSwapError(f"mode= takes 'train' or 'eval', not {mode!r}")
    if not (is_number(seconds) and 0 <= seconds < float("inf")):
        raise LayerSwapError(f"seconds= is how long to measure each row, not {seconds!r}")
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise LayerSwapError(f"autocast= takes torch.float16 or torch.bfloat16, not {autocast!r}")
    if any(settings_of(module) or factories.replaced(module) for module in model.modules()):
        raise LayerSwapError("the model is swapped already; name the stock model, and give the rules apart")
    inputs = as_call(example_inputs)
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers(), *tensors_of(inputs))}
    gpus = sorted(device.index for device in devices if device.type == "cuda")
    if len(gpus) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        places = ", ".join(sorted(map(str, devices)))
        raise LayerSwapError(f"ls.bench times the CPU or one GPU, but the tensors are on {places}")
    device = torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(gpus, device_type="cuda"):
        # The model may write to its inputs, and they may hang on a graph of the caller's.
        example = map_tensors(lambda tensor: tensor.detach().clone(), example_inputs)
        models = {way: _copy(model, mode) for way in ("stock", "swapped", *["eager"] * eager)}
        for way in list(models)[1:]:
            backend = "eager" if way == "eager" else "auto"
            swap_layers(models[way], rules, example_inputs=example, backend=backend)
        block = partial(torch.autocast, device.type, autocast) if autocast else nullcontext
        return _measure(models, as_call(example), block, device, seconds)


def _measure(
    models: Mapping[str, nn.Module], inputs: Inputs, block: Block, device: torch.device, seconds: float
) -> Bench:
    stock, (args, kwargs) = models["stock"], inputs
    swapped, originals = report(models["swapped"]), dict(stock.named_modules())
    alone = {r.name: r.kind for r in swapped if r.name in originals and kind_of(originals[r.name]) == r.kind}
    calls = {way: _layer_steps(model, alone, inputs, block) for way, model in models.items()}
    ran = [name for name in alone if all(found[name] for found in calls.values())]
    parts: dict[str, tuple[int, Mapping[str, Run]]] = {}
    for kind in dict.fromkeys(alone[name] for name in ran):
        names = [name for name in ran if alone[name] == kind]
        steps = {way: [step for name in names for step in found[name]] for way, found in calls.items()}
        parts[kind] = len(names), {way: partial(_one_by_one, found) for way, found in steps.items()}
    whole = {
        way: step_of(within(block, partial(m, *args, **kwargs)), m.parameters(), stock.training)
        for way, m in models.items()
    }
    parts["total"] = len(swapped), whole

    rows = []
    for part in counted(list(parts), "timing row"):
        count, runs = parts[part]
        times = turns(runs, seconds=seconds, device=device)
        medians = {way: statistics.median(found) for way, found in times.items()}
        ratios = {way: Ratio.of(times["swapped"], times[way]) for way in runs if way != "swapped"}
        peaks = {way: peak_bytes(run, device) for way, run in runs.items()}
        rows.append(BenchRow(part, count, medians, peaks, ratios))
    return Bench(machine(device), "train" if stock.training else "eval", rows, _notes(models["swapped"], ran))


def _copy(model: nn.Module, mode: str | None) -> nn.Module:
    try:
        twin = copy.deepcopy(model)
    except Exception as error:
        raise LayerSwapError(f"ls.bench times copies, but copy.deepcopy fails: {describe(error)}") from error
    for module in twin.modules():
        if isinstance(module, nn.RNNBase):  # a copy's weights lie apart, which would slow cuDNN
            module.flatten_parameters()
    if mode:
        twin.train(mode == "train")
    return twin


def _one_by_one(steps: list[Run]) -> None:
    for step in steps:
        step()


def _layer_steps(
    model: nn.Module, names: Mapping[str, str], inputs: Inputs, block: Block
) -> dict[str, list[Run]]:
    """For each named layer, a step for each call that the model makes to it, on a copy of those arguments."""
    steps: dict[str, list[Run]] = defaultdict(list)

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(model.training and tensor.is_floating_point())

    def catch(name: str, layer: nn.Module, *arguments: Any) -> None:
        args, kwargs = map_tensors(leaf, arguments)
        forward = within(block, partial(layer, *args, **kwargs))
        steps[name].append(
            step_of(forward, [*tensors_of([args, kwargs]), *layer.parameters()], model.training)
        )

    with ExitStack() as hooks, torch.no_grad(), block():
        for name in names:
            hook = partial(catch, name)
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True))
        model(*inputs[0], **inputs[1])
    return steps


def _notes(model: nn.Module, timed: list[str]) -> list[str]:
    rows = [row for row in report(model) if row.kind != "module"]
    groups = {
        "Never ran": [row for row in rows if not row.calls],
        "Ran eagerly, not as kernels": [row for row in rows if row.backend == "eager"],
        "Folded only in the total": [row for row in rows if "+" in row.formula],
        "Not modules, so only in the total": [row for row in rows if row.calls and row.name not in timed],
    }
    return [
        f"{what}: {first_few(shown(row.name) for row in found)}" for what, found in groups.items() if found
    ]
