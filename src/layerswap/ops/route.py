"""Take a layer's call to a kernel directly, through a registered op, or to the user's own function."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

import layerswap.ops.library  # noqa: F401  (registers the ops)
from layerswap import torch_private
from layerswap.backends.call import Call, Tensors
from layerswap.errors import LayerSwapError, PlacementError
from layerswap.ops import shortcut
from layerswap.ops.binding import Binding, members_of
from layerswap.ops.execute import choose, interceptor, refuse_plain_onnx, run_eagerly, run_kernel
from layerswap.ops.old_buffers import as_first_read
from layerswap.ops.sync import synchronised

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def route(
    binding: Binding,
    tensors: Tensors,
    training: bool,
    check: Callable[..., tuple[int, ...]],
    arguments: tuple[Any, ...],
    eps: float | None = None,
    group: Any = None,
) -> Tensors:
    """The outputs by name. `tensors` is ours to change, and `check` is a function of `shapes`."""
    compiling, like = torch.compiler.is_dynamo_compiling(), None
    if not compiling and group is None:
        like = shortcut.likeness(binding, tensors, training, arguments)
        if known := binding.shortcuts.get(like):
            return known(binding, tensors, eps)

    x, formula, recording = tensors["x"], binding.formula, torch.is_grad_enabled()
    geometry = check(binding, tensors, *arguments)
    kernel_size = geometry[::5] if formula.kind == "depthwise_conv" else ()
    if x.dtype not in _FLOATS:
        raise LayerSwapError(f"{formula.name} takes float32, float64, float16 or bfloat16, not {x.dtype}")
    device, plain = x.device, True
    for name, tensor in tensors.items():
        if tensor.device != device and name != "batch_sizes":
            raise PlacementError(
                f"Expected all tensors to be on the same device: the input of {formula.name} is on {device}, "
                f"but {name!r} is on {tensor.device}"
            )
        plain = plain and type(tensor) in shortcut.PLAIN
    if recording and eps is not None:
        tensors |= shortcut.copies_of_buffers(binding, tensors)
    # The kernels give side inputs no gradient.
    only_eager = recording and any(tensors[name].requires_grad for name in formula.inputs if name in tensors)

    args = (binding, tensors, training, geometry, kernel_size, eps, group, only_eager)
    if not compiling:
        return _route(*args, plain and not x.is_meta, like)
    described = _describe(
        binding.family, binding.options.stamp, training, x.dtype, tuple(tensors), kernel_size
    )
    if described is None or only_eager or group is not None:
        return torch.compiler.disable(_route)(*args, True, None)  # type: ignore[no-any-return]
    key, runtime, outputs, learns, reads = described
    if eps is not None:
        _keep_buffers(binding, tensors, outputs, reads)
    return _through_op(binding, tensors, geometry, eps, key, runtime, outputs, learns)


def _keep_buffers(binding: Binding, tensors: Tensors, moved: tuple[str, ...], reads: tuple[str, ...]) -> None:
    """A compiler drops a plain copy, and the backward would then get the buffers after their move."""
    names = [name for name in moved if name in tensors]
    tensors |= {name: torch.zeros_like(tensors[name]) for name in names if name not in reads}
    names = [name for name in names if name in reads]
    if names:
        site = torch.ones((), dtype=torch.float64, device="cpu") * binding.site
        old = torch.ops.layerswap.old_buffers(site, tensors["x"].detach(), [tensors[name] for name in names])
        tensors |= dict(zip(names, old, strict=True))


@torch_private.constant_when_compiled
def _describe(family: str, stamp: str, *signature: Any) -> Any:
    """What `_through_op` needs of a program, as constants."""
    members = members_of(family, stamp)
    program = members[0].program(*signature)
    for each in members:
        each.options.restamp()
    if len({each.options.stamp for each in members}) > 1:  # this trace fixed an option in which they differ
        return None
    return program.trace and (
        program.key,
        program.runtime,
        program.outputs,
        tuple(program.learns),
        tuple(program.reads),
    )


def _route(
    binding: Binding,
    tensors: Tensors,
    training: bool,
    geometry: tuple[int, ...],
    kernel_size: tuple[int, ...],
    eps: float | None,
    group: Any,
    only_eager: bool,
    plain: bool,
    like: Hashable | None,
) -> Tensors:
    program = binding.program(training, tensors["x"].dtype, tuple(tensors), kernel_size)
    if eps is not None and training and plain:
        as_first_read(binding, program, tensors)
    call = Call(program, tensors, binding.scalars(program, eps), geometry)
    if handler := interceptor.get():
        return handler(binding, call)
    if not plain or torch_private.jit_tracing():
        refuse_plain_onnx(binding.formula.name)
    only_eager = only_eager or program.trace is None
    if group is not None:
        return synchronised(binding, call, group, only_eager)
    if only_eager or torch_private.func_transforms_active() or torch_private.forward_ad_active():
        return run_eagerly(binding, call)
    if plain and not (torch_private.dispatch_modes() or torch_private.jit_tracing()):
        backend, kernel = choose(binding, call)
        if kernel is None:
            return run_eagerly(binding, call)
        # What reads a buffer and moves it must watch out for checkpoints at each call.
        if like is not None and program.buffers.isdisjoint(program.reads.intersection(program.outputs)):
            shortcut.remember(binding, like, call, backend, kernel)
        return run_kernel(binding, call, backend, kernel)
    return _through_op(
        binding, tensors, geometry, eps, program.key, program.runtime, program.outputs, program.learns
    )


def _through_op(
    binding: Binding,
    tensors: Tensors,
    geometry: tuple[int, ...],
    eps: float | None,
    key: str,
    runtime: tuple[str, ...],
    outputs: tuple[str, ...],
    learns: Any,
) -> Tensors:
    # Autograd leaves the gradient of an unused parameter None, and optimizers then skip its weight decay.
    for name, tensor in tensors.items():
        if name not in learns and tensor.requires_grad:
            tensors[name] = tensor.detach()
    numbers: list[Any] = [binding.site] if eps is None else [binding.site, eps]
    numbers += [binding.options.current[name] for name in runtime]
    # Dynamo keeps a float symbolic, and so does not compile again for each value, only in tensor arithmetic.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    scalars = torch.stack([one * number for number in numbers])
    op = getattr(torch.ops.layerswap, binding.formula.kind)
    results = op(key, ",".join(tensors), list(tensors.values()), scalars, list(geometry))
    return {name: results[at] for at, name in enumerate(outputs)}
