"""`export_onnx`: capture, write beside the destination, check, and only then put in place."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from layerswap.errors import ExportError
from layerswap.export.result import Export
from layerswap.inputs import as_call, preserved
from layerswap.layers import settings_of
from layerswap.loading import describe
from layerswap.text import printable
from layerswap.torch_private.trees import tree_leaves

if TYPE_CHECKING:
    import onnx_ir

    from layerswap.export.probes import Arguments

_EMBEDDED_BYTES = 2**31 - 2**27  # protobuf holds 2 GiB, and the graph needs some of it


def export_onnx(
    model: nn.Module,
    example_inputs: object,
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    inline: bool = False,
    provider: str = "auto",
    tolerance: float | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    custom_translation_table: Mapping[Any, Callable[..., Any]] | None = None,
) -> Export:
    """Write `model` in eval mode to `path`, once ONNX Runtime has given the same results as PyTorch.

    Each swapped layer, and each module with an `onnx_op`, is a custom op that carries its definition;
    `inline` leaves standard ops only. `dynamic_shapes`, the names and `custom_translation_table` are as for
    `torch.onnx.export`. `provider` is "auto", "cpu" or "cuda". `tolerance` is the allowed error as a share
    of each output's largest magnitude.
    On an `ExportError`, nothing has been written. The model is left as it was.
    """
    require_extra()
    from layerswap.export import capture, check, noise, probes, runtime, scans

    model = _unwrapped(model)
    arguments = _arguments(model, example_inputs)
    if len(arguments[0]) == 1 and isinstance(dynamic_shapes, dict) and {*map(type, dynamic_shapes)} == {int}:
        dynamic_shapes = (dynamic_shapes,)  # the axes of the one input
    target, providers = _destination(path), runtime.providers(provider)
    tensors = [*tree_leaves(arguments), *model.parameters()]
    dtypes = {tensor.dtype for tensor in tensors if isinstance(tensor, Tensor)}
    if torch.bfloat16 in dtypes:
        raise ExportError("ONNX Runtime cannot check bfloat16; export model.float() or model.half()")
    if tolerance is None:
        tolerance = max(
            check.TOLERANCES[dtype] for dtype in dtypes & check.TOLERANCES.keys() or {torch.float32}
        )
    elif not tolerance >= 0:
        raise ExportError(f"tolerance must be zero or more, not {tolerance!r}")
    table = custom_translation_table or {}
    if not isinstance(table, Mapping) or not all(map(callable, (*table, *table.values()))):
        raise ExportError(
            "custom_translation_table is a dict from ops, such as torch.ops.mine.op.default, to functions"
        )

    with preserved(model), _without_autocast(), _readable_tf32_flag():
        model.eval()
        try:
            count = len(probes.reference(model, arguments))
        except Exception as error:
            raise ExportError(f"the model fails on the example inputs: {describe(error)}") from error
        if output_names is None:
            output_names = ["output"] if count == 1 else [f"output_{at}" for at in range(count)]
        names = {"input_names": input_names, "output_names": output_names}
        args, kwargs = probes.copied(arguments)
        for_cpu = runtime.expects_cpu(providers)
        program = capture.capture(model, args, kwargs, table, for_cpu, dynamic_shapes=dynamic_shapes, **names)
        scopes = (program.model.graph, *program.model.functions.values())
        noisy = any(node.op_type in noise.RANDOM_OPS for scope in scopes for node in scope)
        trials = probes.cases(model, arguments, program, dynamic_shapes, noisy)
    if inline:
        program.optimize()
        scans.close_scans(program.model)
    ops = capture.custom_ops(program.model)
    try:
        with tempfile.TemporaryDirectory(prefix=".layerswap-", dir=target.parent) as folder:
            draft = Path(folder) / "model.onnx"
            data = _save(program.model, draft, f"{target.name}.data")
            ran, runs, passed_over, on_cpu = check.check(draft, trials, providers, tolerance, noisy)
            _publish(draft, data, target)
    except OSError as error:
        raise ExportError(f"cannot write {printable(path)}: {error.strerror or error}") from error
    return Export(Path(path), ran, runs, ops, data and target.with_name(data.name), passed_over, on_cpu)


def require_extra() -> None:
    for name in ("onnx", "onnxscript", "onnxruntime"):
        try:
            import_module(name)
        except ImportError as error:
            raise ExportError(
                f"export needs {name} ({error}): pip install 'layerswap[onnx]', "
                "or 'layerswap[onnx-gpu]' for CUDA"
            ) from error


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers that only change how it is run."""
    if not isinstance(model, nn.Module):
        raise ExportError(f"export_onnx takes a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


@contextmanager
def _without_autocast() -> Iterator[None]:
    """The file has the model's own dtypes, even when the caller is inside autocast."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def _readable_tf32_flag() -> Iterator[None]:
    """`torch.export` reads cuDNN's old `allow_tf32`, which raises unless the newer switches agree with it."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    try:
        for precision in ("tf32", "ieee"):
            with suppress(RuntimeError):
                if cudnn.allow_tf32 is not None:
                    break
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = precision
        yield
    finally:
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


def _arguments(model: nn.Module, example_inputs: object) -> Arguments:
    args, kwargs = as_call(example_inputs)
    if any(isinstance(value, PackedSequence) for value in (*args, *kwargs.values())):
        raise ExportError(
            "ONNX has no PackedSequence; export a module that takes the padded tensor and the lengths, "
            "and calls pack_padded_sequence in its forward"
        )
    for module in model.modules():
        if (settings := settings_of(module)) and settings.fed.now:
            raise ExportError(
                f"the side inputs {list(settings.fed.now)} would be frozen into the file; export a module "
                "that takes them as arguments and calls ls.feed in its forward"
            )
    # The file's inputs follow the signature, whatever the order of the keywords.
    order = [name for name in inspect.signature(model.forward).parameters if name in kwargs]
    return args, {name: kwargs[name] for name in (*order, *kwargs)}


def _destination(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ExportError(f"path is a file name, not a {type(path).__name__}")
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ExportError(f"cannot write {printable(path)}: it is not a regular file")
    if not target.parent.is_dir():
        raise ExportError(f"cannot write {printable(path)}: there is no folder {printable(target.parent)}")
    return target


def _save(model: onnx_ir.Model, path: Path, data: str) -> Path | None:
    """Write the model, and return the file that holds its weights if they do not fit inside."""
    import onnx_ir

    weights = [value.const_value for value in model.graph.initializers.values()]
    large = sum(weight.nbytes for weight in weights if weight is not None) > _EMBEDDED_BYTES
    onnx_ir.save(model, path, external_data=data if large else None)
    return path.with_name(data) if large else None


def _publish(draft: Path, data: Path | None, target: Path) -> None:
    """Move the files into place. An earlier model must never be left beside the new weights."""
    if data is None:
        draft.replace(target)
        return
    weights, earlier = target.with_name(data.name), draft.with_name("earlier")
    if weights.is_file():
        weights.replace(earlier)
    try:
        data.replace(weights)
        draft.replace(target)
    except BaseException:
        if earlier.exists():
            earlier.replace(weights)
        raise
