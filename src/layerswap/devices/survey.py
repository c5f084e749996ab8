"""`placement` and `device_of`."""

from __future__ import annotations

import torch
from torch import nn

from layerswap.devices.forward import fake_forward
from layerswap.devices.report import Placement
from layerswap.devices.rows import COUNTERS, META, OFFLOADED, Problem, TensorRow, device_name, parse_device
from layerswap.devices.scan import Scan
from layerswap.devices.tree import main_device, subtrees
from layerswap.devices.walk import held
from layerswap.errors import PlacementError
from layerswap.inputs import as_call
from layerswap.text import first_few, printable


def placement(
    model: nn.Module,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    to: torch.device | str | int | None = None,
    example_inputs: object = None,
) -> Placement:
    """Report where each tensor of `model` lives, and what `.to()` would leave behind. Changes nothing.

    With `to`, the report is of the model as `model.to(to)` would leave it; the device need not exist here.
    With `example_inputs`, a forward on fake tensors finds the first operation that mixes devices.
    """
    _check_model(model)
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise PlacementError(f"optimizer= takes a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    target = None if to is None else device_name(parse_device(to))
    call = None if example_inputs is None else as_call(example_inputs)

    scan = Scan(model)
    if target is not None:
        for index in scan.moved:
            if scan.rows[index].device != META:
                scan.rows[index].device = target
    report = Placement(scan.rows, [*_misplaced(scan.rows, target), *scan.problems], to=target)
    if optimizer is not None:
        _check_optimizer(optimizer, scan, report)
    if call is not None:
        report.forward = fake_forward(model, scan, *call, target)
        report.problems[:0] = filter(None, [report.forward.problem])
    return report


def device_of(model: nn.Module) -> torch.device:
    """The one device of the model's parameters and buffers, those in plain lists and dicts included.

    Raises a `PlacementError` that lists the mix if there are several devices, or none.
    """
    _check_model(model)
    rows = Scan(model).rows
    names: dict[str, list[str]] = {}
    for row in [row for row in rows if row.role != "attribute"] or rows:
        names.setdefault(str(row.device), []).append(printable(row.name))
    if len(names) == 1:
        return torch.device(*names)
    if not names:
        raise PlacementError(f"this {type(model).__name__} holds no tensors, so it has no device")
    mix = "; ".join(f"{device} has {first_few(found)}" for device, found in names.items())
    raise PlacementError(
        f"the model is on {len(names)} devices: {mix}. ls.placement(model) lists every tensor"
    )


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise PlacementError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")


def _misplaced(rows: list[TensorRow], target: str | None) -> list[Problem]:
    """A problem for each largest subtree that is not with the rest of the model."""
    registered = [row for row in rows if row.role in ("parameter", "buffer") and row.note != OFFLOADED]
    home = target or main_device(registered)
    problems = []
    if target is not None and any(row.note == OFFLOADED for row in rows):
        fix = "leave it to its hooks, or load it again without offloading"
        problems.append(Problem("(model)", "the model has offloaded weights, which .to() cannot move", fix))
    if all(row.device == home for row in registered):
        return problems
    for name, device in subtrees(registered):
        if device == META != home:
            problem = "this is on the meta device: it has no data, so .to() cannot move it"
            fix = (
                "load its weights with load_state_dict(..., assign=True), or use to_empty() and initialise it"
            )
            problems.append(Problem(name or "(model)", problem, fix))
        elif device != home:
            fix = f"call model.to({home!r}) once every layer is in place, unless the split is meant"
            problems.append(Problem(name, f"this is on {device}, while most of the model is on {home}", fix))
    return problems


def _check_optimizer(optimizer: torch.optim.Optimizer, scan: Scan, report: Placement) -> None:
    rows = {id(tensor): row for tensor, row in zip(reversed(scan.tensors), reversed(scan.rows), strict=True)}
    untrained = {key: row.name for key, row in reversed(rows.items()) if row.trainable}
    for number, group in enumerate(optimizer.param_groups):
        on_device = group.get("capturable") or group.get("fused")
        for index, parameter in enumerate(group["params"]):
            untrained.pop(id(parameter), None)
            owner = rows.get(id(parameter))
            name = owner.name if owner else f"param_groups[{number}][{index}]"
            device = owner.device if owner else str(parameter.device)
            if owner is None:
                problem = "the optimizer trains this tensor, but it is not in the model"
                fix = "if a layer was replaced, build the optimizer after that"
                report.problems.append(Problem(f"optimizer.{name}", problem, fix))
            for key, value in optimizer.state.get(parameter, {}).items():
                for path, state, _ in held(f"optimizer.{name}.{key}", value, {}):
                    if not isinstance(state, torch.Tensor):
                        continue
                    row = scan.add(path, "optimizer state", state)
                    row.host = row.device == "cpu" and state.ndim == 0 and key in COUNTERS and not on_device
                    if row.device != device and not row.host:
                        problem = f"this optimizer state is on {row.device}, but its parameter is on {device}"
                        fix = "after moving the model, call optimizer.load_state_dict(optimizer.state_dict())"
                        report.problems.append(Problem(path, problem, fix))
    if untrained:
        report.notes.append(f"Trainable, but not in this optimizer: {first_few(untrained.values(), 1)}.")
