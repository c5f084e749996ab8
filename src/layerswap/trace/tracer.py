"""Trace a formula and its autograd backward, on fake tensors with symbolic sizes, to the IR."""

from __future__ import annotations

import itertools
import math
import re
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx

from layerswap.errors import FormulaError
from layerswap.formula import Formula, Option
from layerswap.ir import Graph, Node, Ref, Role, Trace, gradient, option, walk
from layerswap.ir.rewrite import is_linear, is_zero
from layerswap.torch_private.modes import version_of
from layerswap.torch_private.tracing import (
    forget_symbolic_sizes,
    isolated,
    mutates,
    needs_real_data,
    on_size_decision,
    symbolic_friendly,
    symbolic_sizes,
)
from layerswap.trace.arrays import Arrays, NodeArray, Unsupported
from layerswap.trace.decompose import decompositions
from layerswap.trace.kind import Operand, TracedKind
from layerswap.trace.lower import lower
from layerswap.trace.shapes import mentions_piece
from layerswap.trace.view import Signature, View
from layerswap.trace.watch import (
    CAPTURED,
    LIBRARIES,
    SIZE_AS_NUMBER,
    Watch,
    no_outside_randomness,
    users_line,
)

# Stand-in lengths, unlike each other and unlike any static size that a formula is likely to use.
_HINTS = {"N": 1009, "S": 1013, "H": 1019, "C": 1021, "k": 1031, "v": 1033}
_DEPENDS_ON_SIZE = "PyTorch cannot trace an operation here for all sizes; write it with others"


def trace(
    formula: Formula, signature: Signature, options: Mapping[str, Option], runtime: Collection[str]
) -> Trace:
    """The formula in the IR, with the options in `runtime` as inputs. Raises FormulaError or Unsupported."""

    def trace_in_isolation() -> Trace:
        start_autograd()
        kind = TracedKind.named(formula.kind)
        numbers = [Operand(name, role=Role.OPTION, learns=False) for name in runtime]

        def attempt(operands: Sequence[Operand], read: set[str]) -> Trace:
            present = [one for one in operands if one.name not in signature.absent]
            return _trace(formula, signature, options, [*present, *numbers], read)

        return kind.trace(formula, signature, attempt)

    return isolated(trace_in_isolation)


def start_autograd() -> None:
    """Started among fake tensors, autograd would make threads for a fake GPU, and so fail after a fork."""
    try:
        torch.ones((), device="cpu", requires_grad=True).backward()
    except RuntimeError as error:
        raise Unsupported(
            "autograd cannot trace it in a forked process; call the layer this way once before the fork"
        ) from error


def _trace(
    formula: Formula,
    signature: Signature,
    options: Mapping[str, Option],
    operands: Sequence[Operand],
    read: set[str],
) -> Trace:
    kind, taps = TracedKind.named(formula.kind), math.prod(signature.kernel_size)
    mode, symbols = symbolic_sizes(_HINTS)
    sizes: dict[str, Any] = symbols | {"K": taps}
    watch = Watch(formula, mode.shape_env.guards)
    on_size_decision(mode.shape_env, _refuse_users_decision)
    outputs: list[str] = []
    reached: list[str] = []
    shared: list[bool] = []  # whether a Function takes parameters alone

    def joint(*tensors: Tensor) -> list[Tensor]:
        given = {one.ref: tensor for one, tensor in zip(operands, tensors, strict=True)}
        learning = [one.name for one in operands if one.learns]
        leaves = {name: given[Ref(name)].detach().requires_grad_() for name in learning}
        # Copies, since a formula may change its arguments in place.
        plain = {
            ref.name: leaves.get(ref.name, given[ref]).clone() for ref in given if ref.role is Role.OPERAND
        }
        numbers = {name: given.get(option(name), value) for name, value in options.items()}
        runtime = {name: number for name, number in numbers.items() if isinstance(number, Tensor)}
        with watch.over(runtime | {f"layer.{name}": plain[name] for name in kind.numbers if name in plain}):
            results = kind.apply(View(formula, signature, plain, numbers, read))
        for name, tensor in plain.items():
            if version_of(tensor):
                is_buffer = name in kind.buffers(formula)
                cure = "use layer.track" if is_buffer else "compute a new tensor"
                raise FormulaError(f"{formula.where}: {formula.name} changes {name} in place; {cure}")
        live = [name for name in results if results[name].requires_grad]
        roots, arriving = [results[name] for name in live], [given[gradient(name)] for name in live]
        with no_outside_randomness():
            grads = (
                torch.autograd.grad(roots, [*leaves.values()], arriving, allow_unused=True) if live else ()
            )
        found = {name: grad for name, grad in zip(learning, grads, strict=False) if grad is not None}
        outputs[:], reached[:] = results, found
        data = [leaf for name, leaf in leaves.items() if name not in ("weight", "bias", *formula.params)]
        shared.append(kind.sums_parameter_terms and _has_function_apart_from(data, roots))
        return [*results.values(), *found.values()]

    with mode:
        shapes = [(*operand.lead, *(sizes[axis] for axis in operand.axes)) for operand in operands]
        fakes = [torch.empty(shape, dtype=signature.dtype, device="cpu") for shape in shapes]
        try:
            module = record(joint, fakes, decompositions())
        except Exception as error:
            names = {str(symbol): axis for axis, symbol in symbols.items()}
            raise _explained(error, formula, watch, names) from None
        finally:
            forget_symbolic_sizes(mode.shape_env)
    check_guards(mode.shape_env, watch.first_guard or formula.where)
    if any(node.op == "get_attr" and not is_literal(node) for node in module.graph.nodes):
        raise FormulaError(f"{formula.where}: the backward of {formula.name} {CAPTURED}")
    graph = Graph({"K": taps} if signature.kernel_size else {})
    arrays = Arrays(graph, {symbol.node.expr: axis for axis, symbol in symbols.items()})
    inputs = [_input(arrays, operand, shape) for operand, shape in zip(operands, shapes, strict=True)]
    values = lower(arrays, module, inputs, signature.dtype)

    def flat(names: list[str], values: list[NodeArray]) -> dict[Ref, Node]:
        # A parameter has an entry for each index, even if it happens to be as long as the taps.
        return {
            Ref(name, at): node
            for name, value in zip(names, values, strict=True)
            for at, node in enumerate(
                (arrays.unrolled(value) if name in formula.params else value.items).flat
            )
        }

    results, grads = flat(outputs, values[: len(outputs)]), flat(reached, values[len(outputs) :])
    if any(shared) and not all(map(is_linear, grads.values())):
        # Autograd hands such a Function the summed gradient; a kernel would hand it each term of the sum.
        raise Unsupported("a backward on parameters alone is not linear in its gradient; use a hook instead")
    for ref, node in grads.items():
        if signature.kernel_size and ref.name != "x" and ("P" in node.axes or not is_zero(node)):
            grads[ref] = graph.reduce("sum", node, "P")
    if any(node.op == "size" and node.attr == "P" for node in walk(grads.values())):
        raise Unsupported("its backward gives a gradient that does not depend on the one it receives")
    return Trace(graph, results, grads)


def _has_function_apart_from(data: list[Tensor], roots: list[Tensor]) -> bool:
    """Whether a `torch.autograd.Function` on the way to `roots` depends on none of `data`."""
    return any(
        all(getattr(earlier, "variable", None) is not leaf for earlier in behind([step]) for leaf in data)
        for step in behind([root.grad_fn for root in roots])
        if isinstance(step, BackwardCFunction)
    )


def behind(steps: list[Any]) -> set[Any]:
    """`steps` of autograd's graph, and all that they lead to."""
    seen = set()
    while steps:
        if (step := steps.pop()) and step not in seen:
            seen.add(step)
            steps += (earlier for earlier, _ in step.next_functions)
    return seen


def is_literal(constant: torch.fx.Node) -> bool:
    """Whether the formula made this tensor itself, with `torch.tensor`."""
    return all("lift_fresh" in str(user.target) for user in constant.users)


def record(joint: Callable[..., Any], fakes: list[Tensor], table: Mapping[Any, Any]) -> torch.fx.GraphModule:
    with fx_traceback.preserve_node_meta(), symbolic_friendly():
        module = make_fx(joint, table)(*fakes)
        if any(mutates(node.target) for node in module.graph.nodes):
            run = torch.func.functionalize(torch.fx.Interpreter(module).run)
            module = make_fx(lambda *tensors: run(*tensors), table)(*fakes)
    module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return module


def _input(arrays: Arrays, operand: Operand, shape: tuple[Any, ...]) -> NodeArray:
    axes = set(operand.axes + operand.unseen) - set(operand.repeated)
    nodes = [arrays.g.input(operand.ref._replace(at=at), axes) for at in range(math.prod(operand.lead))]
    if arrays.taps == 1:
        nodes = [arrays.g.tap(node, 0) for node in nodes]
    return arrays.value(np.array(nodes, dtype=object).reshape(operand.lead + (1,) * len(operand.axes)), shape)


def _refuse_users_decision(file: str) -> None:
    # PyTorch takes each size to be 2 or more, and so would decide `x.shape[1] > 1` without leaving a guard.
    if not file.startswith(LIBRARIES):
        raise Unsupported(SIZE_AS_NUMBER)


def check_guards(shape_env: Any, where: str | None) -> None:
    """Refuse a trace in which PyTorch took a decision on a size, unless every size would decide the same."""
    for guard in shape_env.guards:
        symbols = sorted(guard.expr.free_symbols, key=str)
        named = {abs(int(atom)) for atom in guard.expr.atoms() if atom.is_Integer} - {0}
        for sizes in itertools.product({1, 2, 3, 2**20, *named}, repeat=len(symbols)):
            if not guard.expr.subs(dict(zip(symbols, sizes, strict=True))):
                # `len` and `int` pin a size. A bound comes from a function that picks its algorithm.
                raise Unsupported(SIZE_AS_NUMBER if guard.expr.is_Equality else _DEPENDS_ON_SIZE, where)


def _explained(error: Exception, formula: Formula, watch: Watch, names: Mapping[str, str]) -> Exception:
    """`error` with the user's line, and with the axes' names for the symbols."""
    where = users_line(reversed([*traceback.walk_tb(error.__traceback__)])) or watch.where
    if needs_real_data(error):
        error = Unsupported("it needs the values of a tensor while tracing; use torch.where")
    elif isinstance(error, RuntimeError) and re.search("symbolic (shapes|sizes)|concrete int", str(error)):
        error = Unsupported(_DEPENDS_ON_SIZE)
    elif isinstance(error, TypeError) and re.search("type:? (non-nested )?Sym(Int|Float)", str(error)):
        error = Unsupported(SIZE_AS_NUMBER)  # it went to NumPy, or into a dict
    if isinstance(error, Unsupported):
        error.where = where
        return error
    text, notes = str(error), list(getattr(error, "__notes__", ()))
    if watch.cut and mentions_piece(text):
        text = watch.cut.message(formula)
    elif not isinstance(error, FormulaError):
        text = f"{where}: {formula.name} fails with {type(error).__name__}: {text.strip()}"
    elif CAPTURED in text and (otherwise := TracedKind.named(formula.kind).otherwise):
        notes.append(f"{otherwise}.")
    return FormulaError(
        re.sub(r"\bs\d+\b", lambda match: names.get(match[0], match[0]), "\n".join([text, *notes]))
    )
