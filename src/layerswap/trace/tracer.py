"""Trace a formula and its autograd backward, on fake tensors with symbolic sizes, to the IR."""

from __future__ import annotations

import math
import re
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from layerswap import torch_private
from layerswap.errors import FormulaError
from layerswap.formula import Formula, Option
from layerswap.ir import Graph, Node, Ref, Trace, walk
from layerswap.trace.decompose import decompositions
from layerswap.trace.lower import Lowering, Unsupported, Value
from layerswap.trace.view import APART, Signature, call, state_names

# Stand-in lengths, unlike each other and unlike any static size that a formula is likely to use.
_HINTS = {"N": 1009, "S": 1013, "H": 1019}
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_READS_VALUE = {"item", "tolist", "numpy", "__float__", "__int__", "__index__", "__array__"}


@dataclass(frozen=True)
class _Operand:
    lead: tuple[int, ...] = ()
    axes: str = ""  # those that the formula sees as dimensions
    learns: bool = True


def _operands(formula: Formula, signature: Signature) -> dict[str, _Operand]:
    """What the formula is given, then the gradients of what it may return."""
    own = "H" if formula.kind == "lstm" else ""
    found = {name: _Operand(param.lead, own) for name, param in formula.params.items()}
    found |= {name: _Operand(param.lead, learns=False) for name, param in formula.buffers.items()}
    if formula.kind == "batch_norm":
        found |= {"x": _Operand(axes="NS"), "weight": _Operand(), "bias": _Operand()}
        found |= dict.fromkeys(("running_mean", "running_var", "eps"), _Operand(learns=False))
        found |= dict.fromkeys((*formula.inputs, "grad.y"), _Operand(axes="NS", learns=False))
    elif formula.kind == "lstm":
        states = state_names(formula)
        found |= dict.fromkeys(("gates", *APART), _Operand((len(formula.gates),), "H"))
        found |= dict.fromkeys(states, _Operand(axes="H"))
        found |= dict.fromkeys(formula.inputs, _Operand(learns=False))
        fixed = (*formula.noise, *(f"grad.{name}" for name in ("y", *states)))
        found |= dict.fromkeys(fixed, _Operand(axes="H", learns=False))
    else:
        found |= {"x": _Operand(axes="K"), "weight": _Operand(axes="K"), "bias": _Operand()}
        found["grad.y"] = _Operand(learns=False)
    return {name: operand for name, operand in found.items() if name not in signature.absent}


class _Watch(TorchFunctionMode):
    """Marks each operation with the user's line, and stops at what no kernel can do."""

    def __init__(self, formula: Formula, guards: list[Any]) -> None:
        super().__init__()
        self.formula, self.guards = formula, guards
        self.where = formula.where
        self.first_guard: str | None = None
        self.made: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = traceback.walk_stack(sys._getframe(1))
        frame, line = next((f, n) for f, n in frames if not f.f_code.co_filename.startswith(_LIBRARIES))
        if frame.f_code.co_name != "trace_in_isolation":
            self.where = f"{frame.f_code.co_filename}:{line}"
        fx_traceback.set_stack_trace([self.where])
        name, said = getattr(func, "__name__", ""), f"{self.where}: {self.formula.name}"
        for arg in torch_private.tree_leaves((args, kwargs)):
            if isinstance(arg, Tensor) and not torch_private.is_fake(arg):
                raise FormulaError(
                    f"{said} uses a tensor from outside, which would not be saved, moved or trained; "
                    "declare it in params="
                )
        if name == "__bool__":
            raise FormulaError(f"{said} branches on the values of a tensor; use torch.where")
        if name in _READS_VALUE:
            raise Unsupported("it turns a tensor into a Python number; keep it a tensor")
        if name == "__format__":  # so that print works while tracing
            return repr(args[0])
        result = func(*args, **(kwargs or {}))
        if self.guards and self.first_guard is None:
            self.first_guard = self.where
        return result


def trace(
    formula: Formula, signature: Signature, options: Mapping[str, Option], runtime: Collection[str]
) -> Trace:
    """The formula in the IR, with the options in `runtime` as inputs. Raises FormulaError or Unsupported."""

    def trace_in_isolation() -> Trace:
        operands = _operands(formula, signature) | {f"option.{n}": _Operand(learns=False) for n in runtime}
        read: set[str] = set()
        result = _trace(formula, signature, options, operands, read)
        if formula.kind == "lstm" and read & set(APART):
            del operands["gates"]
            result = _trace(formula, signature, options, operands, read)
        if signature.projected and Ref("h") in result.inputs:
            raise FormulaError(
                f"{formula.where}: {formula.name} reads the old h, which proj_size has made another size"
            )
        return result

    return torch_private.isolated(trace_in_isolation)


def _trace(
    formula: Formula,
    signature: Signature,
    options: Mapping[str, Option],
    operands: Mapping[str, _Operand],
    read: set[str],
) -> Trace:
    taps = math.prod(signature.kernel_size)
    mode, symbols = torch_private.symbolic_sizes(_HINTS)
    sizes: dict[str, Any] = symbols | {"K": taps}
    watch = _Watch(formula, mode.shape_env.guards)
    outputs: list[str] = []
    reached: list[str] = []

    def joint(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(operands, tensors, strict=True))
        learning = [name for name in operands if operands[name].learns]
        leaves = {name: given[name].detach().requires_grad_() for name in learning}
        # Copies, since a formula may change its arguments in place.
        plain = {name: leaves.get(name, given[name]).clone() for name in operands if "." not in name}
        numbers = {name: given.get(f"option.{name}", value) for name, value in options.items()}
        with watch:
            results = call(formula, signature, plain, numbers, read)
        for name, tensor in plain.items():
            if torch_private.version(tensor):
                cure = "use layer.track" if name in ("running_mean", "running_var", *formula.buffers) else ""
                raise FormulaError(
                    f"{formula.where}: {formula.name} changes {name} in place; {cure or 'compute a new tensor'}"
                )
        live = [name for name in results if results[name].requires_grad]
        roots, arriving = [results[name] for name in live], [given[f"grad.{name}"] for name in live]
        grads = torch.autograd.grad(roots, [*leaves.values()], arriving, allow_unused=True) if live else ()
        found = {name: grad for name, grad in zip(learning, grads, strict=False) if grad is not None}
        outputs[:], reached[:] = results, found
        return [*results.values(), *found.values()]

    with mode:
        shapes = [(*operand.lead, *(sizes[axis] for axis in operand.axes)) for operand in operands.values()]
        fakes = [torch.empty(shape, dtype=signature.dtype, device="cpu") for shape in shapes]
        try:
            module = _record(joint, fakes)
        except Exception as error:
            names = {str(symbol): axis for axis, symbol in symbols.items()}
            raise _explained(error, formula, watch.where, names) from None
    graph = Graph({"K": taps} if signature.kernel_size else {})
    _check_guards(mode.shape_env, watch.first_guard or formula.where)
    lowering = Lowering(graph, {symbol.node.expr: axis for axis, symbol in symbols.items()})
    inputs = [_input(lowering, *entry, shape) for entry, shape in zip(operands.items(), shapes, strict=True)]
    values = lowering.run(module, inputs)

    def flat(names: list[str], values: list[Value]) -> dict[Ref, Node]:
        pairs = zip(names, values, strict=True)
        return {Ref(name, at): node for name, value in pairs for at, node in enumerate(value.items.flat)}

    results, grads = flat(outputs, values[: len(outputs)]), flat(reached, values[len(outputs) :])
    for ref, node in grads.items():
        if signature.kernel_size and ref.name != "x":
            grads[ref] = graph.fold("sum", node, "P")
    traced = Trace(graph, results, grads)
    if any(node.op == "size" and node.attr == "P" for node in walk(grads.values())):
        raise Unsupported("its backward gives a gradient that does not depend on the one it receives")
    return traced


def _record(joint: Callable[..., Any], fakes: list[Tensor]) -> torch.fx.GraphModule:
    with fx_traceback.preserve_node_meta():
        module = make_fx(joint, decompositions())(*fakes)
        if any(torch_private.mutates(node.target) for node in module.graph.nodes):
            run = torch.func.functionalize(torch.fx.Interpreter(module).run)
            module = make_fx(lambda *tensors: run(*tensors), decompositions())(*fakes)
    module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return module


def _input(lowering: Lowering, name: str, operand: _Operand, shape: tuple[Any, ...]) -> Value:
    graph = lowering.g
    axes = operand.axes + ("P" if lowering.taps and name in ("x", "grad.y") else "")
    nodes = [graph.input(Ref(name, at), axes) for at in range(math.prod(operand.lead))]
    if lowering.taps == 1:
        nodes = [graph.tap(node, 0) for node in nodes]
    return lowering.value(
        np.array(nodes, dtype=object).reshape(operand.lead + (1,) * len(operand.axes)), shape
    )


def _check_guards(shape_env: Any, where: str) -> None:
    """Refuse a trace that took a decision on a size, unless every size would decide the same."""
    for guard in shape_env.guards:
        symbols = sorted(guard.expr.free_symbols, key=str)
        grid = np.array(np.meshgrid(*[[1, 2, 3, 2**20]] * len(symbols))).reshape(len(symbols), -1).T
        if not all(guard.expr.subs(dict(zip(symbols, map(int, sizes), strict=True))) for sizes in grid):
            error = Unsupported(
                "it needs a size as a Python number; keep sizes in tensor arithmetic, "
                "as in torch.full_like(mean, x.numel()).log()"
            )
            error.where = where
            raise error


def _explained(error: Exception, formula: Formula, where: str, names: Mapping[str, str]) -> Exception:
    """`error` with the user's line, and with the axes' names for the symbols."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_LIBRARIES)]
    where = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else where
    if torch_private.needs_real_data(error):
        error = Unsupported("it needs the values of a tensor while tracing; use torch.where")
    if isinstance(error, Unsupported):
        error.where = where
        return error
    text = re.sub(r"\bs\d+\b", lambda match: names.get(match[0], match[0]), str(error))
    if isinstance(error, FormulaError):
        return FormulaError(text)
    return FormulaError(f"{where}: {formula.name} fails with {type(error).__name__}: {text}")
