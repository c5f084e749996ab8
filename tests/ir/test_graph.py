import math

import torch

from layerswap.ir import Graph, Ref, Trace, walk
from layerswap.ir.interpret import evaluate


def test_equal_expressions_are_one_node():
    g = Graph()
    x, w = g.input(Ref("x"), "NS"), g.input(Ref("w"))
    assert g("mul", x, w) is g("mul", w, x)
    assert g("sub", x, w) is not g("sub", w, x)
    assert len({g.const(value) for value in (0, 0.0, -0.0, False)}) == 3


def test_only_what_changes_nothing_is_dropped():
    g = Graph()
    x = g.input(Ref("x"), "S")
    same = [g("add", 0, x), g("mul", 1, x), g("div", x, 1), g("neg", g("neg", x)), g("where", True, x, 2)]
    assert set(same) == {x}
    assert g.truth(g.number(g("lt", x, 0))) is g("lt", x, 0)
    # None of these is constant, since x may be infinite or NaN.
    kept = [g("mul", x, 0), g("sub", x, x), g("div", x, x), g.number(g("ne", x, x))]
    nan = torch.tensor([math.nan])
    torch.testing.assert_close(
        evaluate(kept, {x: nan}, None, {}, nan), [nan, nan, nan, torch.ones(1)], equal_nan=True
    )


def test_a_fold_of_what_does_not_vary_counts_it():
    g = Graph({"K": 9})
    w, row = g.input(Ref("w")), g.input(Ref("row"), "N")
    assert g.reduce("amax", w, "NS") is w
    assert g.reduce("sum", w, "K") is g("mul", w, 9)
    assert g.reduce("sum", row, "NS") is g("mul", g.reduce("sum", row, "N"), g.size("S"))


def test_a_tap_reads_inputs_at_one_position_and_leaves_folds_whole():
    g = Graph({"K": 3})
    x, values = g.input(Ref("x"), "K"), torch.tensor([1.0, 2.0, 4.0])
    node = g.tap(g("add", g("mul", x, g.index()), g.reduce("sum", x, "K")), 2)
    assert not node.axes
    assert evaluate([node], {x: values}, None, {"K": 0}, values)[0].item() == 4 * 2 + 7


def test_walk_takes_arguments_first_at_any_depth():
    g = Graph()
    chain = [g.input(Ref("x"))]
    for _ in range(5000):
        chain.append(g("mul", chain[-1], chain[-1]))
    assert walk(chain[-1:]) == chain
    assert walk(chain[-1:], stop={chain[-3]}) == chain[-3:]


def test_the_digest_tells_maths_apart():
    def digest(factor, at=0):
        g = Graph()
        return Trace(g, {Ref("y"): g("mul", g.input(Ref("a", at)), factor)}, {}).digest

    assert digest(2.0) == digest(2.0)
    assert len({digest(2.0), digest(math.nextafter(2, 3)), digest(2.0, at=1)}) == 3
