import math

import pytest
import torch

import layerswap as ls
from layerswap.backends.triton import emit
from layerswap.builtin import FORMULAS
from layerswap.ir import POINTWISE, Graph, Ref
from layerswap.ir.interpret import evaluate
from layerswap.kinds.depthwise.schedule import schedule_of
from layerswap.runtime import Binding
from tests.backends.triton.pointwise import every_op, run

EDGES = [0.0, 1e-30, 1e-9, 1e-4, 0.1, 0.2499, 0.26, 0.4999, 0.5, 1, 1.5, 2, 2.5, 3, 7.3, 20, 1e9, math.inf]
VALUES = [*EDGES, *(-value for value in EDGES), math.nan]


def test_every_op_has_text():
    assert set(emit.OPS) == set(POINTWISE)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.sample(2)
def test_ops_agree_with_torch_at_edges_and_ties(dtype):
    a, b = torch.cartesian_prod(*[torch.tensor(VALUES, dtype=dtype, device="cuda")] * 2).T.contiguous()
    inputs, nodes = every_op()
    found = run(inputs, list(nodes.values()), a, b)
    wanted = evaluate(nodes.values(), dict(zip(inputs, (a, b), strict=False)), None, {}, a)
    for op, mine, theirs in zip(nodes, found, wanted, strict=True):
        # The error of exp grows with its argument, which reaches 88 in float32 and 709 in float64.
        units = {"pow": 512, "exp": 32, "expm1": 32, "sigmoid": 32}.get(op, 4)
        info = torch.finfo(dtype)
        torch.testing.assert_close(
            mine, theirs, rtol=units * info.eps, atol=info.tiny, equal_nan=True, msg=op
        )


@pytest.mark.gpu
@pytest.mark.parametrize("value", [0.1, -1e-300, 1.0, 0.0, 1e300, -math.inf])
def test_options_and_constants_keep_float64_precision(value):
    inputs, _ = every_op()
    ones = torch.ones(1, dtype=torch.float64, device="cuda")
    assert run(inputs, [inputs[2], Graph().const(value)], ones, ones, value).tolist() == [[value], [value]]


def test_no_name_of_the_users_reaches_the_source():
    graph = Graph()
    option = graph.input(Ref("import os"))
    assert "import" not in emit.function("f", {"s": [option]}, [graph("exp", option)])
    with pytest.raises(TypeError, match="cannot hold"):
        emit.constants(A="import os")


def test_a_comparison_of_recomputed_values_gets_exact_arithmetic():
    def scaled(x, layer):
        return (x * layer.weight + x / layer.bias).amax()

    def plan(formula):
        program = Binding(formula).program(True, torch.float32, ("x", "weight", "bias"), (3,))
        return schedule_of(program)

    schedule = plan(ls.depthwise_conv(scaled))
    arguments = {"tap": [schedule.x, *schedule.tables], "channel": schedule.channel}
    terms, exact = schedule.forward.sweeps[0].terms, schedule.forward.exact
    assert "exact_div(" in emit.function("f", arguments, terms, exact=exact)
    assert not emit.may_contract(schedule.forward)
    assert emit.may_contract(plan(FORMULAS["funnel"]).forward)
