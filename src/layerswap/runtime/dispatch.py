"""Take a layer's call to its plan, to a registered op, or to the user's own function."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from layerswap.backends import eager
from layerswap.backends.plan import PLAIN, CallPlan, remembered
from layerswap.errors import BackendError, LayerSwapError, PlacementError
from layerswap.ir import Ref, Role
from layerswap.programs.call import Call, Tensors
from layerswap.runtime import library, plain_onnx
from layerswap.runtime.binding import Binding
from layerswap.runtime.overrides import NO_OVERRIDES, count, overrides
from layerswap.runtime.runner import PLANS, Runner
from layerswap.torch_private.modes import (
    dispatch_modes,
    forward_ad_active,
    func_transforms_active,
    jit_tracing,
)
from layerswap.torch_private.recomputing import in_checkpoint

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
Run = Callable[..., tuple[Tensor, ...]]  # `run`, or what a fold puts in its place


def run(
    binding: Binding,
    tensors: Tensors,
    training: bool,
    settings: tuple[Hashable, ...] = (),
    numbers: tuple[float, ...] = (),
) -> tuple[Tensor, ...]:
    """The differentiable outputs of one call.

    `tensors` are the operands, `x` first. `settings` go to the kind's `geometry`, and `numbers` are its
    `numbers`.
    """
    if not is_dynamo_compiling() and overrides() is NO_OVERRIDES:
        operands = tuple(tensors.values())
        if type(operands[0]) in PLAIN and not (forward_ad_active() or dispatch_modes()):
            options = binding.options
            # As `_cache_key`, whose call would take a twentieth of a small layer's time.
            key = (training, settings, torch.is_grad_enabled(), options.stamp, operands[0].shape, *tensors)
            for plan in binding.plans.get(key, ()):
                if plan.guard(*operands):
                    outputs = plan.run(operands, (*numbers, *options.floats.values()))
                    binding.count(plan.backend, plan.calls)
                    return outputs

    geometry = _checked(binding, tensors, settings)
    arguments = (binding, tensors, training, settings, numbers, geometry)
    if not is_dynamo_compiling():
        return _run_cold(*arguments)
    facts = library.facts(binding, training, tensors, geometry)
    if facts is None or binding.kind.local(geometry) is not geometry:
        return torch.compiler.disable(_run_cold)(*arguments)  # type: ignore[no-any-return]
    call: Call[Any] = Call(facts, tensors, _named(binding, numbers), geometry)
    return _committed(binding, call, library.through_op(binding, binding.protected(call)))


def warm_plan(binding: Binding, tensors: Tensors, training: bool, settings: Hashable) -> CallPlan | None:
    """The plan that `run` would replay for this call, outside any override, mode or transform."""
    plans = binding.plans.get(_cache_key(binding, tensors, training, settings), ())
    return next((plan for plan in plans if plan.guard(*tensors.values())), None)


def _cache_key(binding: Binding, tensors: Tensors, training: bool, settings: Hashable) -> Hashable:
    return (training, settings, torch.is_grad_enabled(), binding.options.stamp, tensors["x"].shape, *tensors)


def _checked(binding: Binding, tensors: Tensors, settings: tuple[Any, ...]) -> Any:
    x, name = tensors["x"], binding.formula.name
    geometry = binding.kind.geometry(binding, tensors, *settings)
    if x.dtype not in _FLOATS:
        raise LayerSwapError(f"{name} takes float32, float64, float16 or bfloat16, not {x.dtype}")
    for operand, tensor in tensors.items():
        if tensor.device != x.device and operand not in binding.kind.on_host:
            raise PlacementError(
                f"Expected all tensors to be on the same device: the input of {name} is on {x.device}, "
                f"but {operand!r} is on {tensor.device}"
            )
    return geometry


def _named(binding: Binding, numbers: tuple[float, ...]) -> dict[Ref, float]:
    return {Ref(name): numbers[at] for at, name in enumerate(binding.kind.numbers)}


def _committed(runner: Runner, call: Call, outputs: Tensors) -> tuple[Tensor, ...]:
    runner.kind.commit(call, outputs)
    return tuple([outputs[name] for name in call.program.differentiable])


def _run_cold(
    binding: Binding,
    tensors: Tensors,
    training: bool,
    settings: Hashable,
    numbers: tuple[float, ...],
    geometry: Any,
) -> tuple[Tensor, ...]:
    binding.visits += 1
    checking = bool(overrides().interceptor)
    program = binding.program(*library.traits(binding, training, tensors, geometry, checking))
    options = {Ref(name, 0, Role.OPTION): value for name, value in binding.options.floats.items()}
    call = Call(program, tensors, _named(binding, numbers) | options, geometry)
    return run_call(binding, call, _cache_key(binding, tensors, training, settings))


def run_call(runner: Runner, call: Call, key: Hashable) -> tuple[Tensor, ...]:
    """The differentiable outputs of `call`. A plan that it makes goes into `runner.plans[key]`."""
    (program, tensors, _, geometry), x, kind = call, call.x, runner.kind
    interceptor = overrides().interceptor
    if interceptor:
        return _committed(runner, call, interceptor(runner, call._replace(geometry=kind.local(geometry))))
    plain = all(type(tensor) in PLAIN for tensor in tensors.values()) and not x.is_meta
    if (not plain or jit_tracing()) and torch.onnx.is_in_onnx_export():
        y = plain_onnx.output(call, kind.local(geometry) is not geometry)
        count(runner if plain else None, "eager")  # or a parent would report the formula as bypassed
        return (y,)

    transformed = func_transforms_active() or forward_ad_active()
    if program.trace is not None and not transformed:
        # The op saves what a kernel would. A checkpoint's recomputation may lack the mode, and must match.
        is_watched = dispatch_modes() and not (runner.backend == "eager" and in_checkpoint())
        if not plain or is_watched or jit_tracing():
            return _committed(runner, call, library.through_op(runner, runner.protected(call)))
        backend, kernel = library.choose(runner, call)
        if kernel is not None:
            direct = kind.commits_in_kernel(program)
            planned = call if direct else runner.protected(call)
            # The warm path finds only a plan that takes the call as it stands, on the layer's own back end.
            slot = key if direct and not overrides().backend else (key, backend)
            operands = tuple(planned.tensors.values())
            plan = remembered(runner.plans, slot, operands, lambda: CallPlan(planned, backend, kernel), PLANS)
            try:
                results = plan.run(operands, tuple(planned.numbers.values()))
            except BackendError:
                runner.plans.clear()
                if library.choose(runner, call)[1] is kernel:
                    raise
                # The last variant has just failed its check for such calls, so this one runs eagerly.
                return run_call(runner, call, key)
            count(runner, backend, plan.calls)
            return (
                results if direct else _committed(runner, call, dict(zip(plan.outputs, results, strict=True)))
            )
    outputs = eager.run(runner.protected(call))
    count(runner, "eager", kind.counts_as(call))
    return _committed(runner, call, outputs)
