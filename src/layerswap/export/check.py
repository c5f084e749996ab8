"""Check a written file: ONNX's checker, then ONNX Runtime against PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor

from layerswap.errors import ExportError
from layerswap.export import runtime
from layerswap.export.noise import with_held_noise
from layerswap.export.probes import Case
from layerswap.export.result import Run

# The allowed error, as a share of an output's largest magnitude, by the coarsest float in the model.
TOLERANCES = {torch.float16: 2e-2, torch.float32: 1e-3, torch.float64: 1e-7}
_SMALLEST = 1e-2  # an output below this may be all rounding error, as the mean of a normalised tensor is
_CURES = {
    "NOT_IMPLEMENTED": "Some ops run only in float32; try model.float().",
    "is not a registered function/op": "An op in your own domain needs a definition; set onnx_op on the "
    "module that calls it, and translate the op to standard ones.",
}


class Checked(NamedTuple):
    """As in `Export`."""

    provider: str
    runs: tuple[Run, ...]
    passed_over: dict[str, str]
    on_cpu: dict[str, int]


def check(
    path: Path, cases: Sequence[Case], providers: Sequence[str], tolerance: float, hold_noise: bool
) -> Checked:
    """Run the file on the first of `providers` that can. A wrong result on that one is an error."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except Exception as error:
        raise ExportError(f"the exported model fails ONNX's checker: {error}") from error
    compared = with_held_noise(path) if hold_noise else path
    passed_over = {}
    for provider in providers:
        try:
            runtime.require(provider)
            if hold_noise:
                _run(runtime.session(path, provider), cases[0])
            # The runtime gives the CPU each node that CUDA has no kernel for, and says nothing.
            profile = path.with_name("profile") if provider == runtime.CUDA else None
            session = runtime.session(compared, provider, profile)
            results = [_run(session, case) for case in cases]
            on_cpu = runtime.ran_on_cpu(session) if profile else {}
            break
        except Exception as error:
            if provider == providers[-1]:
                hint = "".join(f"\n{cure}" for sign, cure in _CURES.items() if sign in str(error))
                raise ExportError(
                    f"ONNX Runtime cannot run the exported model on {provider}: {error}{hint}"
                ) from error
            passed_over[provider] = " ".join(str(error).split())
    runs = []
    for case, outputs in zip(cases, results, strict=True):
        shapes = {arg.name: tuple(t.shape) for arg, t in zip(session.get_inputs(), case.inputs, strict=True)}
        at = f"at {Run(shapes, 0.0).inputs} on {provider}"
        if len(outputs) != len(case.outputs):
            raise ExportError(f"the exported model has {len(outputs)} outputs {at}, not {len(case.outputs)}")
        triples = zip(session.get_outputs(), outputs, case.outputs, strict=True)
        errors = [_error(f"the output {arg.name!r} {at}", a, b, tolerance) for arg, a, b in triples]
        runs.append(Run(shapes, max(errors, default=0.0)))
    return Checked(provider, tuple(runs), passed_over, on_cpu)


def _run(session: Any, case: Case) -> list[Tensor]:
    feed = {arg.name: tensor.numpy() for arg, tensor in zip(session.get_inputs(), case.inputs, strict=True)}
    return [torch.tensor(array, device="cpu") for array in session.run(None, feed)]


def _error(what: str, found: Tensor, wanted: Tensor, tolerance: float) -> float:
    if found.shape != wanted.shape:
        raise ExportError(f"{what} has the shape {list(found.shape)}, but PyTorch gives {list(wanted.shape)}")
    if not wanted.numel():
        return 0.0
    exact = not wanted.is_floating_point()
    found, wanted = found.double(), wanted.double()
    if wanted.isnan().all():
        raise ExportError(f"{what} cannot be checked, since PyTorch gives only NaN; use other example inputs")
    same = (found == wanted) | (found.isnan() & wanted.isnan())
    error = float(torch.where(same, 0.0, (found - wanted).abs()).max())
    allowed = 0.0 if exact else tolerance * max(float(wanted.nan_to_num(0, 0, 0).abs().max()), _SMALLEST)
    if not error <= allowed:
        raise ExportError(
            f"{what} differs from PyTorch's by {error:.2e}, where {allowed:.2e} is allowed. Either forward "
            "depends on something that the export froze, such as a Python value or a branch on a size, or "
            "a translation or an onnx_definition has other maths than the code that it stands for, or the "
            "maths magnifies rounding, as round() does; for the last, raise the tolerance"
        )
    return error
