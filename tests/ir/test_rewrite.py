"""That the rewrites keep the values is checked on every formula in tests/trace/test_language.py."""

import pytest

from layerswap.ir import Graph, Ref, Trace, gradient, walk
from layerswap.ir.rewrite import exact_nodes, invert_divisors, is_linear, is_zero, push_sums

g = Graph()
x, grad, w = g.input(Ref("x"), "NS"), g.input(gradient("y"), "NS"), g.input(Ref("weight"))


def rewritten(rewrite, node, *args):
    return rewrite(Trace(g, {Ref("y"): node}, {}), *args).outputs[Ref("y")]


def test_a_divisor_is_inverted_once_unless_the_last_bit_matters():
    ratio = g("div", x, w)
    assert rewritten(invert_divisors, ratio, "S") is g("mul", x, g("div", 1, w))
    for node in (g("div", w, x), g("round", ratio), g("le", ratio, 1), g("sqrt", g("sub", 1, ratio))):
        assert rewritten(invert_divisors, node, "S") is node


def test_exactness_stops_at_a_sum():
    square = g("mul", x, x)
    scaled = g("mul", x, g.reduce("sum", square, "NS"))
    exact = exact_nodes([g.reduce("amax", scaled, "NS")])
    assert scaled in exact
    assert square not in exact


def test_sums_of_gradients_move_inward_and_the_formulas_own_stay():
    def total(node):
        return g.reduce("sum", node, "NS")

    node = total(g("add", g("mul", grad, w), g("mul", x, total(grad))))
    assert rewritten(push_sums, node) is g("add", g("mul", w, total(grad)), g("mul", total(grad), total(x)))
    own = total(g("sub", x, total(x)))
    assert rewritten(push_sums, own) is own


@pytest.mark.parametrize("other", [0.0, g("mul", w, 0)])
def test_no_sum_over_positions_needs_their_number(other):
    node = g.reduce("sum", g("where", g("lt", w, 0), g.input(gradient("h"), "P"), other), "P")
    assert "size" not in {part.op for part in walk([rewritten(push_sums, node)])}


def test_zero_and_linear_gradients():
    zero = g("mul", g("neg", g("mul", grad, 0)), x)
    assert is_zero(g("add", zero, g("div", zero, w)))
    assert not any(map(is_zero, [g("add", zero, w), g("div", w, zero), g("exp", zero)]))
    assert is_linear(g("add", g("where", g("lt", x, 0), g("div", grad, x), 0), g.reduce("sum", grad, "NS")))
    bent = [g("max", grad, 0), g("mul", grad, grad), g("div", x, grad), g("add", grad, w)]
    assert not any(map(is_linear, [*bent, g("where", g("lt", grad, 0), grad, 0)]))
