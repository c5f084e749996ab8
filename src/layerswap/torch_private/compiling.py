"""Living inside the graphs of `torch.compile` and `torch.export`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.fx.experimental.sym_node

from layerswap.torch_private import private

T = TypeVar("T")


def dynamic_int(value: int) -> int:
    """An int that `torch.compile` takes as an input of the graph, and not as a constant."""
    return torch.fx.experimental.sym_node.DynamicInt(value)


def constant_when_compiled(fn: T) -> T:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


@constant_when_compiled
def current_trace() -> str:
    """For Dynamo to trace: a text that is another after each graph break."""
    return str(torch._guards.CompileContext.current_compile_id())


def never_compiled(fn: T) -> T:
    """Dynamo will compile no frame of `fn`, nor any below it. Unlike a wrapper, this costs a call nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))  # type: ignore[attr-defined]
    return fn


# None, unless Dynamo looks at each frame that this thread enters, as it does after a graph break.
dynamo_callback: Callable[[], Any] = private("torch._C._dynamo.eval_frame.get_eval_frame_callback")


def wrapped_after_dynamo(wrapper: Callable[..., Any], body: Callable[[], Any]) -> Any:
    """Dynamo traces `body` to a graph.

    What runs is `wrapper(graph)`, on the tensors and sizes that it reads.
    """
    return torch.ops.higher_order.dynamo_bypassing_wrapper(wrapper, body)


def with_side_effects(fn: Callable[..., object], *args: Any) -> None:
    """Call `fn`. Dynamo lets it change objects even within a checkpoint, so the caller must undo that."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(fn, *args)
    else:
        fn(*args)


def floats_as_constants() -> Any:
    """A context for Dynamo to trace, in which it guards on the value of each float that it meets."""
    patch = torch._dynamo.config.patch(specialize_float=True)
    return torch._dynamo.decorators.DynamoConfigPatchProxy(patch)


@contextmanager
def autograd_inside_op() -> Iterator[None]:
    """Let autograd and vmap work again within a custom op, which runs below them."""
    keys = torch._C.DispatchKey
    vmap = [key for name, key in keys.__members__.items() if name.startswith("FuncTorch")]
    with ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.ADInplaceOrView, *vmap):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def functional_mode() -> type:
    """The dispatch mode under which an exported program's operations are decomposed."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    return FunctionalTensorMode


def stock_flops(op: Any, shapes: Sequence[Any], result: Any) -> int:
    """What `FlopCounterMode` counts for an ATen op, given shapes in the place of tensors."""
    from torch.utils.flop_counter import flop_registry

    return flop_registry[op](*shapes, out_val=result)  # type: ignore[no-any-return]
