"""Dynamo as a reader of Python: it gives a graph and guards, and neither runs nor installs anything.

This goes below `torch.compile`, so the user's compiled code, caches, limits and stance play no part in it.
"""

from __future__ import annotations

import builtins
import copy
import inspect
import re
import traceback
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx

from layerswap.torch_private.tracing import quiet_fake_tensors, size_hint, without_dispatch_modes

Arguments = dict[str, Any]  # of the function that is read, by name
Stack = Sequence[traceback.FrameSummary]

_SETTINGS: dict[str, Any] = {
    # Every number is a constant of the graph, and every hook and default is guarded.
    "specialize_int": True,
    "specialize_float": True,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "install_free_tensors": False,
    "trace_autograd_ops": True,
    "allow_rnn": True,
    "replay_side_effects": False,
    "side_effect_replay_policy": "warn",  # or it would not note the line of each
}
# A size of 1 stays symbolic, and sizes that happen to be equal stay apart.
_SIZE_SETTINGS = {"backed_size_oblivious": True, "use_duck_shape": False}


class Unreadable(Exception):
    """Dynamo gave up. If the code `raises`, it would probably do so when it is run too."""

    def __init__(self, text: str, stack: Stack, raises: bool) -> None:
        super().__init__(text)
        self.stack, self.raises = stack, raises


class Effect(NamedTuple):
    """A change to an object that was there before the call. `source` is an expression for the object."""

    source: str
    attribute: str | None
    value: fx.Node | None  # if the attribute is set to a tensor
    stack: Stack


@dataclass
class Reading:
    """Each node of `module` has a fake tensor or a size as its `example`."""

    module: fx.GraphModule
    sources: dict[fx.Node, str]  # an expression for each placeholder
    result: Any  # what the function returns, with tensors on the meta device
    nodes: dict[torch.Tensor, fx.Node]  # that compute those
    effects: list[Effect]
    hooks_an_input: bool
    guarded: list[str]  # an expression for each thing that was read
    conditions: list[Any]  # on the symbolic sizes, in SymPy's terms
    symbols: dict[Any, str]  # an expression for each symbol in those
    scope: dict[str, Any]  # in which the expressions are meant
    holds: Callable[[Arguments], bool]  # whether all that was read is still the same, but for the conditions

    def getter(self, sources: Sequence[str]) -> Callable[[Arguments], list[Any]]:
        return eval(f"lambda L: [{', '.join(sources)}]", self.scope)  # type: ignore[no-any-return]


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def stack_of(node: fx.Node) -> Stack:
    places = re.findall(r'File "(.+)", line (\d+), in (.+)', node.meta.get("stack_trace") or "")
    return [traceback.FrameSummary(file, int(line), name, lookup_line=False) for file, line, name in places]


def vary_first_size(tensor: torch.Tensor) -> None:
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, 0)


def read(
    function: Any,
    arguments: Arguments,
    *,
    unguarded: Collection[str],
    varying: Collection[str],
    substitutes: Mapping[Any, Callable[..., Any]],
    enters_torch: bool,
    guards: bool,
) -> Reading:
    """Read a call of `function`.

    The arguments named in `unguarded` get no guards, and the tensors at the sources `varying` get symbolic
    sizes. It reads `substitutes` in the place of torch's functions. If it `enters_torch`, it also reads the
    parts of torch that it usually leaves alone.
    """
    from torch._dynamo import config, convert_frame, exc
    from torch._dynamo import guards as guarding
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if enters_torch:
        _look_up_divergences()
    # Dynamo leaves helpers in the globals, so it gets a copy.
    names = {
        name: value for name, value in function.__globals__.items() if name in function.__code__.co_names
    }
    names |= {"__builtins__": vars(builtins), "__name__": function.__module__}
    seen: dict[str, Any] = {}
    no_cells: Any = ()

    def backend(module: fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        output = InstructionTranslator.current_tx().output
        placeholders = module.graph.find_nodes(op="placeholder")
        seen.update(
            module=module,
            sources={node: node.meta["grapharg"].source.name for node in placeholders},
            effects=list(_effects(output.side_effects)),
            hooks_an_input=bool(output.side_effects.tensor_hooks),
            guarded=[guard.name for guard in output.guards if guard.name],
            conditions=[guard.expr for guard in output.shape_env.guards],
            symbols={
                symbol: found[0].name for symbol, found in output.shape_env.var_to_sources.items() if found
            },
        )
        if output.random_calls:
            raise Unreadable("random", (), False)
        if any("importlib" in code.co_filename for code in output.tracing_context.traced_code):
            raise Unreadable("it imports a module by its name", (), False)  # whose values would get no guards
        outputs: Any = module.graph.output_node().args[0]
        results = [_without_data(example(node)) for node in outputs]
        seen["nodes"] = {
            t: node for t, node in zip(results, outputs, strict=True) if isinstance(t, torch.Tensor)
        }
        return lambda *inputs: results

    try:
        with _reading(varying, substitutes), config.patch(**_SETTINGS, dont_skip_tracing=enters_torch):
            code = function.__code__
            traced = convert_frame.compile_frame(
                code, names, arguments, vars(builtins), no_cells, backend, True, set()
            )
            holds = _guard(traced, code, unguarded) if guards else lambda _: False
    except exc.BackendCompilerFailed as error:
        raise error.inner_exception from None
    except Exception as error:
        raises = isinstance(error, exc.TorchRuntimeError) or "Observed exception" in str(error)
        raise Unreadable(
            str(error) or repr(error), getattr(error, "real_stack", None) or (), raises
        ) from error
    # The new bytecode only calls the graph and builds the result around its outputs.
    result = FunctionType(traced.bytecode, names)(**arguments)
    return Reading(result=result, scope={**guarding._get_closure_vars(), "G": names}, holds=holds, **seen)


def _look_up_divergences() -> None:
    """Dynamo cannot read the search for a KL divergence's formula, but it can read torch's cache of them."""
    kl, classes = torch.distributions.kl, [torch.distributions.Distribution]
    for cls in classes:
        classes += cls.__subclasses__()
    with warnings.catch_warnings(action="ignore"):
        for pair in {*kl._KL_REGISTRY, *zip(classes, classes, strict=True)} - kl._KL_MEMOIZE.keys():
            kl._KL_MEMOIZE[pair] = kl._dispatch_kl(*pair)


def _without_data(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    with without_dispatch_modes():
        return torch.empty([*map(size_hint, value.shape)], dtype=value.dtype, device="meta")


def switches_autocast(node: fx.Node) -> bool:
    return node.target in (torch.amp._enter_autocast, torch.amp._exit_autocast)  # type: ignore[attr-defined]


def differentiable_again(body: fx.GraphModule) -> fx.GraphModule:
    """Dynamo switches gradients off around a Function's backward, which would lose second derivatives."""
    switches = [node for node in body.graph.nodes if node.target is torch._C._set_grad_enabled]
    calls = [node for node in body.graph.nodes if node.op not in ("placeholder", "output")]
    if switches and switches[0] is calls[0] and switches[0].args == (False,):
        graph = copy.deepcopy(body.graph)
        for node in graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
            if node.name in (switches[0].name, switches[-1].name):
                graph.erase_node(node)
        return fx.GraphModule(body, graph)
    return body


@contextmanager
def _reading(varying: Collection[str], substitutes: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    from unittest.mock import patch

    from torch._dynamo import convert_frame, utils, variables
    from torch._dynamo.variables import builder
    from torch._guards import CompileContext, CompileId, compile_context
    from torch.fx.experimental import _config

    size_config: Any = _config
    compiler_config: Any = torch.compiler.config

    def in_graph(substitute: Callable[..., Any]) -> Callable[..., Any]:
        stand_in = variables.TorchInGraphFunctionVariable(substitute)
        return lambda _, tx, *args, **kwargs: stand_in.call_function(tx, list(args), kwargs)

    handlers = {function: in_graph(substitute) for function, substitute in substitutes.items()}
    # By this `torch.distributions` checks its arguments. A kernel cannot raise, so they go unchecked.
    handlers[torch._is_all_true] = lambda *_: variables.ConstantVariable.create(True)
    # torch 2.11 can only make all of a tensor's sizes symbolic.
    first_only = ":0" if "dim" in inspect.signature(builder.is_dynamic_source).parameters else ""
    # While this thread holds the lock, no other runs Dynamo, so none meets these handlers.
    with (
        convert_frame.compile_lock,
        patch.dict(variables.TorchInGraphFunctionVariable._get_handlers(), handlers),
        size_config.patch(_SIZE_SETTINGS),
        compiler_config.patch(dynamic_sources=",".join(source + first_only for source in varying)),
        utils.get_metrics_context(),
        compile_context(CompileContext(CompileId(frame_id=0, frame_compile_id=0))),
        utils.dynamo_timed("layerswap"),
        quiet_fake_tensors(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module=r"torch\._dynamo")  # the caller gives the one that counts
        warnings.filterwarnings("ignore", ".*side effects")
        yield


def _effects(side_effects: Any) -> Iterator[Effect]:
    for changed in side_effects._get_modified_vars():
        if type(changed.mutation_type).__name__.endswith("New"):  # the call made it
            continue
        stack = (side_effects.mutation_user_stacks.get(changed) or [()])[0]
        source = changed.source.name if changed.source else ""
        stores = side_effects.store_attr_mutations.get(changed) or {None: None}
        for name, value in stores.items():
            node = value.as_proxy().node if value is not None and value.is_tensor() else None
            yield Effect(source, name, node, stack)


def _guard(traced: Any, code: Any, unguarded: Collection[str]) -> Callable[[Arguments], bool]:
    from torch._dynamo.guards import CheckFunctionManager

    # Some guards compare addresses, and another object may get the address of one that has died.
    watchers, died = list[weakref.ref[Any]](), list[Any]()

    class Watching(CheckFunctionManager):
        def id_ref(self, obj: object, obj_str: str) -> int:
            with suppress(TypeError):
                watchers.append(weakref.ref(obj, died.append))
            return super().id_ref(obj, obj_str)

    # Not by Dynamo's filter, which builds each guard twice, and then fails on that of a NumPy array.
    output = traced.tracer_output.output_graph
    guards = output.guards.inner
    for guard in list(guards):
        if guard.create_fn_name() == "SHAPE_ENV" or any(name in guard.name for name in unguarded):
            guards.remove(guard)
    check = Watching(code, output).guard_manager.check
    # Dynamo trusts that nobody patches a class's methods, or changes a number among the builtins.
    read = set(output.tracing_context.traced_code)
    methods = [
        (ref, name, method)
        for ref in {id(ref()): ref for ref in watchers}.values()
        for name in ({code.co_name for code in read} if isinstance(ref(), type) else ())
        if getattr(method := getattr(ref(), name, None), "__code__", None) in read
        and inspect.isfunction(method)
    ]
    added = vars(builtins).keys() & {name for code in read for name in code.co_names}
    numbers = {name: value for name in added if not callable(value := vars(builtins)[name])}.items()

    def holds(arguments: Arguments, _: object = watchers) -> bool:
        for ref, name, method in methods:
            if getattr(ref(), name, None) is not method:
                return False
        return not died and numbers <= vars(builtins).items() and check(arguments)

    return holds


@contextmanager
def outside_of_tracers() -> Iterator[None]:
    """Step out of `torch.export`, or of another tracer that is running the caller."""
    from torch._guards import tracing
    from torch.utils._python_dispatch import _disable_current_modes

    with ExitStack() as stack:
        if torch.compiler.is_compiling():
            for _ in range(torch._C._len_torch_function_stack()):
                stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(tracing(None))
        yield
