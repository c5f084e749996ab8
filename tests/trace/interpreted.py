"""Check a formula's IR, without a compile, against the formula itself under autograd."""

import math
import warnings

import torch

import layerswap as ls
from layerswap.ir import Ref, Role
from layerswap.ir.interpret import evaluate
from layerswap.ir.rewrite import invert_divisors, push_sums
from layerswap.kinds.recurrent.operands import TERMS, separate_gate_terms
from layerswap.programs.formulas import Source
from layerswap.trace import view

NAMES = {"torch": torch, "F": torch.nn.functional, "math": math}
DIMS = {"N": 0, "S": 1, "H": 1, "P": 0, "K": 1}
INNER = {"batch_norm": "S", "lstm": "H", "depthwise_conv": "K"}


def define(kind, body, options="", names=None, **declared):
    """A formula from text. The last of the statements in `body`, which `;` separates, is its result."""
    *steps, result = body.split("; ")
    arguments = "gates, state, layer" if kind == "lstm" else "x, layer"
    if kind == "lstm":
        steps.insert(0, "h, c, *_ = state")
    lines = [f"def formula({arguments}{options and ', *, '}{options}):", *steps, f"return {result}"]
    scope = NAMES | (names or {})
    exec(compile("\n    ".join(lines), "<formula>", "exec"), scope)
    return getattr(ls, kind)(**declared)(scope["formula"])


def program_of(formula, kernel_size=(3, 3), dtype=torch.float64, training=True):
    size = kernel_size if formula.kind == "depthwise_conv" else ()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*can get no gradient")
        signature = view.Signature(training, dtype, frozenset(), size)
        return Source(formula).program(signature, formula.defaults)


def _draw(shape, ties):
    """With `ties`, half are multiples of 1/2, so that there are zeros, ties, and values at kinks."""
    values = 1.5 * torch.randn(shape, dtype=torch.float64)
    return torch.where(torch.rand(shape) < 0.5 * ties, (2 * values).round() / 2 + 0.0, values)


def _operands(program, sizes, ties):
    formula = program.formula
    own = (sizes["H"],) if formula.kind == "lstm" else ()
    shapes = {name: (*param.lead, *own) for name, param in formula.params.items()}
    if formula.kind == "batch_norm":
        shapes |= {"x": (sizes["N"], sizes["S"]), "weight": (), "bias": ()}
    elif formula.kind == "lstm":
        shapes |= dict.fromkeys(
            TERMS if separate_gate_terms(program.ir) else ["gates"], (len(formula.gates), *own)
        )
        shapes |= dict.fromkeys(program.differentiable[1:], own)
    else:
        shapes |= {"x": (sizes["K"],), "weight": (sizes["K"],), "bias": ()}
    return {name: _draw(shape, ties).requires_grad_() for name, shape in shapes.items()}


def assert_lowered(program, samples=6, positions=17, ties=True):
    """The trace, and the trace after the rewrites, give the formula's outputs and gradients."""
    formula, trace = program.formula, program.ir
    sizes = {"N": samples, "S": positions, "H": positions, "K": math.prod(program.signature.kernel_size)}
    operands = _operands(program, sizes, ties)
    eps = {"eps": 0.01} if formula.kind == "batch_norm" else {}
    unread = dict.fromkeys(TERMS, operands["gates"].detach()) if "gates" in operands else {}
    values = operands | eps | unread
    outputs = program.kind.apply(view.View(formula, program.signature, values, formula.defaults))
    arriving = {name: torch.randn_like(value) for name, value in outputs.items()}
    total = sum((outputs[name] * arriving[name]).sum() for name in outputs)
    grads = dict.fromkeys(operands)
    if total.requires_grad:
        grads = dict(
            zip(operands, torch.autograd.grad(total, [*operands.values()], allow_unused=True), strict=True)
        )
    given = {Role.OPERAND: operands | eps, Role.GRADIENT: arriving, Role.OPTION: formula.defaults}

    def entries(name, tensor):
        """One `[rows, columns]` tensor for each `Ref`."""
        if formula.kind == "lstm":
            return tensor.reshape(-1, 1, positions)
        return tensor.reshape(-1, 1, 1) if name in formula.params else torch.atleast_2d(tensor)[None]

    def leaf(node):
        if node.op == "size":
            return sizes[node.attr]
        if node.op == "index":
            return torch.arange(sizes["K"], dtype=torch.float64)[None]
        name, at, role = node.attr
        value = given[role][name]
        return entries(name, value.detach())[at] if torch.is_tensor(value) else value

    for form in (trace, invert_divisors(push_sums(trace), INNER[formula.kind])):
        for nodes, wanted in ((form.outputs, outputs), (form.grads, grads)):
            assert {ref.name for ref in nodes} == {name for name in wanted if wanted[name] is not None}
            found = dict(zip(nodes, evaluate(nodes.values(), {}, leaf, DIMS, total), strict=True))
            for name in {ref.name for ref in nodes}:
                for at, expected in enumerate(entries(name, wanted[name].detach())):
                    actual = found[Ref(name, at)].expand_as(expected)
                    if form is not trace:  # in another order, a sum of infinities may be NaN instead
                        actual = torch.where(expected.isfinite() | actual.isfinite(), actual, expected)
                    torch.testing.assert_close(
                        actual,
                        expected,
                        rtol=1e-9,
                        atol=1e-9,
                        equal_nan=True,
                        msg=lambda text: f"{name}: {text}",  # noqa: B023
                    )
