"""Every use of torch's private names, so that a new release of torch breaks this file and no other."""

from __future__ import annotations

import inspect
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch.fx.experimental.sym_node import DynamicInt
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves

T = TypeVar("T")

dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
function_modes_active: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
jit_tracing: Callable[[], bool] = torch._C._is_tracing
func_transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active


def forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def exporting() -> bool:
    """`torch.compiler.is_exporting()`, which in torch 2.11 is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's test of whether tensors are like these: in class, sizes, strides, dtype, device,
    `requires_grad` and dispatch keys, which tell of autocast, inference mode, tracing and transforms.
    It overlooks torch's own dispatch modes, such as that of `make_fx`.
    """
    places = {id(tensor): at for at, tensor in enumerate(tensors)}
    distinct = [tensors[at] for at in places.values()]
    sizes, strides = [list(t.shape) for t in distinct], [list(t.stride()) for t in distinct]
    guards: Any = torch._C._dynamo.guards
    check = guards.TensorGuards(*distinct, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    if len(distinct) == len(tensors):
        return check  # type: ignore[no-any-return]
    # It fails if one tensor comes twice, as h and c often do.
    twins, kept = [places[id(tensor)] for tensor in tensors], list(places.values())
    return lambda *given: (
        all(given[at] is t for at, t in zip(twins, given, strict=True)) and check(*[given[at] for at in kept])
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python part, which serves only `torch.func`."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)  # type: ignore[no-any-return]


def raw_empty(device_type: str) -> Callable[..., torch.Tensor]:
    """Inductor's `empty_strided(sizes, strides, dtype)` on the current device, which skips the dispatcher."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}")  # type: ignore[no-any-return]


def cuda_stream_reader() -> Callable[[int], int]:
    """A function from a device's index to its current stream, as a plain number."""
    return torch._C._cuda_getCurrentRawStream


def cuda_device_switches() -> tuple[Callable[[int], int], Callable[[int], int]]:
    """What `torch.cuda.device` calls on entry and on exit. Each takes an index and returns the old one."""
    return torch._C._cuda_exchangeDevice, torch._C._cuda_maybeExchangeDevice


def cuda_sleep(cycles: int) -> None:
    """Keep the current stream busy."""
    torch.cuda._sleep(cycles)


def dynamic_int(value: int) -> int:
    """An int that `torch.compile` takes as an input of the graph, and not as a constant."""
    return DynamicInt(value)


def isolated(fn: Callable[[], T]) -> T:
    """Run `fn` free of the caller's modes (no_grad, autocast, fake tensors, a compiler's tracing).

    Another thread has none of them, except those of `torch.export`, which are global.
    """
    with _disable_current_modes():
        return _tracing_thread(os.getpid()).submit(modes_restored()(fn)).result()


@contextmanager
def modes_restored() -> Iterator[None]:
    """Dynamo's graphs switch gradients and autocast by plain calls, which an error leaves unpaired."""
    with torch.set_grad_enabled(torch.is_grad_enabled()), torch._C._PreserveDispatchKeyGuard():
        yield


@cache
def _tracing_thread(process: int) -> ThreadPoolExecutor:
    # Only one, since make_fx patches globals. It must stay alive: without a GPU, torch 2.11 keeps a pointer
    # into the first thread that made fake tensors.
    return ThreadPoolExecutor(1, thread_name_prefix="layerswap-trace")


@contextmanager
def autograd_inside_op() -> Iterator[None]:
    """Let autograd and vmap work again within a custom op, which runs below them."""
    keys = torch._C.DispatchKey
    vmap = [key for name, key in keys.__members__.items() if name.startswith("FuncTorch")]
    with ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.ADInplaceOrView, *vmap):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def symbolic_sizes(hints: Mapping[str, int]) -> tuple[Any, dict[str, Any]]:
    """A fake tensor mode, and a symbolic size in it for each name."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    example = torch.empty(tuple(hints.values()), device="meta")
    return mode, dict(zip(hints, mode.from_tensor(example, static_shapes=False).shape, strict=True))


def forget_symbolic_sizes(shape_env: Any) -> None:
    """Its caches lie on the class or lead back to it through C++, and would keep it alive for ever."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shape_env.fake_tensor_cache.clear()
    for method in vars(ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions

    return dict(core_aten_decompositions())


def is_fake(tensor: torch.Tensor) -> bool:
    from torch._subclasses.fake_tensor import is_fake

    return is_fake(tensor)


def is_subclass(tensor: torch.Tensor) -> bool:
    """Whether its class computes in a way of its own, as a DTensor's does. Those of tracing do not."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    return type(tensor) not in (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


@contextmanager
def uncached_parametrizations() -> Iterator[None]:
    """Within `parametrize.cached()`, a trace would leave its fake weights in the cache."""
    from torch.nn.utils import parametrize

    depth, parametrize._cache_enabled = parametrize._cache_enabled, 0
    try:
        yield
    finally:
        parametrize._cache_enabled = depth


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def wrapped_after_dynamo(wrapper: Callable[..., Any], body: Callable[[], Any]) -> Any:
    """Dynamo traces `body` to a graph.

    What runs is `wrapper(graph)`, on the tensors and sizes that it reads.
    """
    return torch.ops.higher_order.dynamo_bypassing_wrapper(wrapper, body)


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback for each shape error, even one that is caught."""
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()
    logger.addFilter(of_other_threads := lambda record: record.thread != thread)
    try:
        yield
    finally:
        logger.removeFilter(of_other_threads)


def needs_real_data(error: BaseException) -> bool:
    """Whether `error` says that a fake tensor cannot stand in for a real one."""
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(
        error,
        GuardOnDataDependentSymNode
        | fake_tensor.DataDependentOutputException
        | fake_tensor.DynamicOutputShapeException
        | fake_tensor.UnsupportedOperatorException,
    )


def mutates(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def constant_when_compiled(fn: T) -> T:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether `tensor` stands for many, as a gradient does under `is_grads_batched=True`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or func_transforms_active()


def is_zero_without_memory(tensor: torch.Tensor) -> bool:
    """Autograd gives such a gradient for `sgn`, or for `abs` twice over."""
    return tensor._is_zerotensor()


def allow_rnn() -> None:
    """Dynamo refuses every `nn.LSTM` subclass without this."""
    import torch._dynamo

    torch._dynamo.config.allow_rnn = True


def backward_task() -> int | None:
    """Which backward pass this thread is running, if any."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def running_node_number() -> int | None:
    """The number of the autograd node whose backward this thread is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def saved_tensor_hook() -> object:
    """The innermost hook that packs tensors saved for backward, such as a checkpoint's, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def keep_during_backward(value: object) -> None:
    """Keep `value` alive for just as long as the running backward pass, even if that fails."""
    torch.autograd.Variable._execution_engine.queue_callback(partial(lambda _: None, value))


def fake_mode() -> Any:
    """A mode in which tensors have fixed shapes and no data."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def expose_device(fake: torch.Tensor) -> None:
    """Let a function mode see reads of `fake.device`, which FakeTensor answers in Python."""
    if type(fake).__name__ == "FakeTensor":
        fake.__class__ = _with_plain_device(type(fake))


@cache
def _with_plain_device(kind: type) -> type:
    return type("StandIn", (kind,), {"device": torch.Tensor.device})


@contextmanager
def simulating() -> Iterator[None]:
    """Keep swapped layers on their registered ops, as any dispatch mode does, and mute fake tensors."""

    class PassThrough(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **(kwargs or {}))

    log = logging.getLogger("torch._subclasses.fake_tensor")
    disabled, log.disabled = log.disabled, True
    try:
        with PassThrough():  # type: ignore[no-untyped-call]
            yield
    finally:
        log.disabled = disabled


def map_tensors(fn: Callable[[torch.Tensor], Any], tree: T) -> T:
    """`tree` with `fn` applied to each tensor in it."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, fn, tree)  # type: ignore[no-any-return]


def recomputed_region() -> tuple[object, bool]:
    """A value that changes on entering a checkpoint, reentrant or not, or an `autograd.Function`."""
    return region(autograd_context())


def region(context: AutogradContext) -> tuple[object, bool]:
    _, infers, hooks, forward_grad = context
    is_checkpoint = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return hooks[0] if is_checkpoint else None, forward_grad or infers


def checkpoint_frames() -> tuple[object, list[object]]:
    """Of non-reentrant checkpoints: the one being recomputed, if any, and those whose forward is running."""
    stack, autograd = [], torch._C._autograd
    while hooks := _saved_tensor_hooks(True):  # only the innermost can be read
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    packs = [pack for pack, _ in stack if getattr(pack, "__module__", "") == "torch.utils.checkpoint"]
    held = [inspect.getclosurevars(inspect.unwrap(pack)).nonlocals for pack in packs]
    recomputed = next((one["target_frame_ref"]() for one in held if "target_frame_ref" in one), None)
    return recomputed, [one["frame"] for one in held if "frame" in one]


def reusable_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`. Dynamo's graphs make a Function for each call, which keeps what it saves itself."""
    if not function.__qualname__.startswith("AutogradFunctionApply."):
        return function.apply  # type: ignore[no-any-return]
    methods = function.forward, function.setup_context, function.backward
    held = {name: value for one in methods for name, value in inspect.getclosurevars(one).nonlocals.items()}
    places = {name: value for name, value in held.items() if name.endswith("_idx")}
    return partial(torch.ops.higher_order.autograd_function_apply, held["fwd"], held["bwd"], **places)


def floats_as_constants() -> Any:
    """A context for Dynamo to trace, in which it guards on the value of each float that it meets."""
    patch = torch._dynamo.config.patch(specialize_float=True)
    return torch._dynamo.decorators.DynamoConfigPatchProxy(patch)


def in_autograd_function() -> bool:
    return not recomputed_region()[1]


AutogradContext = tuple[bool, bool, Any, bool]
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def autograd_context() -> AutogradContext:
    """The gradient mode, then all else that decides how an operation is recorded."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        _saved_tensor_hooks(True),
        torch._C._is_fwd_grad_enabled(),
    )


@contextmanager
def within_autograd_context(context: AutogradContext) -> Iterator[None]:
    records, infers, hooks, _ = context
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(infers))
        stack.enter_context(torch.set_grad_enabled(records))
        if hooks != autograd_context()[2]:  # the innermost pair alone counts, and none can be taken off
            pair = hooks or (torch.Tensor.detach, lambda tensor: tensor)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*pair))
        yield


# None, unless Dynamo looks at each frame that this thread enters, as it does after a graph break.
dynamo_callback: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_traced_or_transformed() -> bool:
    """By anything but Dynamo."""
    return bool(dispatch_modes()) or jit_tracing() or func_transforms_active() or forward_ad_active()


def global_module_hooks() -> tuple[dict[int, Any], ...]:
    """The tables of the hooks that are called for every module."""
    home: Any = torch.nn.modules.module
    return (
        home._global_forward_hooks,
        home._global_forward_pre_hooks,
        home._global_backward_hooks,
        home._global_backward_pre_hooks,
    )


as_subclass: Callable[[type, torch.Tensor, bool], Any] = torch.Tensor._make_subclass  # with `requires_grad`


def become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`torch.utils.swap_tensors`, which refuses weak references. `value` ends as a detached alias."""
    alias = value.detach()  # a saved-tensor hook may be holding `value`
    torch._C._swap_tensor_impl(tensor, value)
    torch._C._swap_tensor_impl(value, alias)
    tensor.__class__ = torch.Tensor


def extension_path() -> str:
    """The library through which all that PyTorch links, such as its OpenMP runtime, can be looked up."""
    return torch._C.__file__


def assume(condition: Any) -> None:
    """Tell the exporter a fact about sizes that it cannot derive."""
    torch._check(condition)


def checkpoint_context() -> tuple[object, bool]:
    """What changes on entering a checkpoint, reentrant or not. It is `(None, True)` in plain training."""
    return saved_tensor_hook(), torch.is_grad_enabled()


def on_size_decision(shape_env: Any, callback: Callable[[str], None]) -> None:
    """Call `callback`, with the file that asks, whenever a symbolic size decides a Python value."""
    stock, inside = shape_env.evaluate_sym_node, (torch.__file__, torch.fx.experimental.sym_node.__file__)

    def evaluate(node: Any, *args: Any, **kwargs: Any) -> Any:
        if node.hint is not None and node.expr.free_symbols:
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
            callback(next(file for file in files if file not in inside))
        return stock(node, *args, **kwargs)

    shape_env.evaluate_sym_node = evaluate


@contextmanager
def symbolic_friendly() -> Iterator[None]:
    """Use the forms of operations that take symbolic sizes, and differentiate views without their strides."""
    from torch._dispatch.python import enable_python_dispatcher

    with enable_python_dispatcher(), torch.autograd.grad_mode._force_original_view_tracking(True):
        yield


@contextmanager
def closing_transforms() -> Iterator[None]:
    """A traced graph opens and closes `vmap` in separate nodes, so an error between them leaves it open."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def norm_being_converted() -> Any:
    """The layer that `convert_sync_batchnorm`, torch's or timm's, is copying, if that called the caller."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "convert_sync_batchnorm":
            return frame.f_locals.get("module")
    return None


def metadata_of(state_dict: object) -> dict[str, dict[str, Any]]:
    """What a state dict says of each module, by its path. A plain dict says nothing."""
    return getattr(state_dict, "_metadata", None) or {}


def before_loading(callback: Callable[[Any, Any], None]) -> None:
    """Call `callback(model, state_dict)` as any `load_state_dict` starts. torch has no global hook for it."""
    stock = torch.nn.Module._load_from_state_dict

    def _load_from_state_dict(self: Any, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        if not prefix:
            callback(self, state_dict)
        return stock(self, state_dict, prefix, *args, **kwargs)

    torch.nn.Module._load_from_state_dict = _load_from_state_dict  # type: ignore[method-assign]


def size_hint(size: Any) -> int:
    """A symbolic size's value in the example, without fixing it. One that depends on data gets any."""
    hint = size if isinstance(size, int) else size.node.hint
    return 2 if hint is None else int(hint)


def functional_mode() -> type:
    """The dispatch mode under which an exported program's operations are decomposed."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    return FunctionalTensorMode


def stock_flops(op: Any, shapes: Sequence[Any], result: Any) -> int:
    """What `FlopCounterMode` counts for an ATen op, given shapes in the place of tensors."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry[op](*shapes, out_val=result)  # type: ignore[no-any-return]


def autocast_devices(op: str) -> tuple[str, ...]:
    """The types of device on which autocast has a rule for `aten::<op>`."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(
        d for d in ("cpu", "cuda", "xpu", "mps") if has_kernel(f"aten::{op}", f"Autocast{d.upper()}")
    )


def jagged_like(like: Any, values: torch.Tensor) -> torch.Tensor:
    """`values` with the sequences of `like`. Attention reads their extreme lengths, so those are kept."""
    extremes = like._maybe_min_seqlen, like._maybe_max_seqlen
    return torch.nested.nested_tensor_from_jagged(
        values, like.offsets(), like.lengths(), like._ragged_idx, *extremes
    )
