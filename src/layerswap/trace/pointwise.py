"""ATen's pointwise operations in terms of the IR's. Each entry takes the graph, then ATen's own arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from layerswap.ir import Graph, Node
from layerswap.trace.arrays import Unsupported

Scalar = Node | float


def _same(op: str) -> Callable[..., Node]:
    return lambda g, *args: g(op, *args)


def _sign(g: Graph, x: Scalar) -> Node:
    return g("where", g("lt", 0, x), 1, g("where", g("lt", x, 0), -1, 0))


def _ceil(g: Graph, x: Scalar) -> Node:
    return g("neg", g("floor", g("neg", x)))


def trunc(g: Graph, x: Scalar) -> Node:
    return g("where", g("lt", x, 0), _ceil(g, x), g("floor", x))


def _round(g: Graph, x: Scalar, decimals: int = 0) -> Node:
    return g("div", g("round", g("mul", x, 10.0**decimals)), 10.0**decimals)


def _pow(g: Graph, x: Scalar, y: Scalar) -> Node:
    y = g.number(y)
    if y.op != "const":
        return g("pow", x, y)
    if abs(y.attr) == 0.5:
        return g("sqrt" if y.attr > 0 else "rsqrt", x)
    if abs(y.attr) > 8 or not y.attr.is_integer():
        return g("pow", x, y)
    power = g.const(1)
    for _ in range(int(abs(y.attr))):
        power = g("mul", power, x)
    return power if y.attr >= 0 else g("div", 1, power)


def _clamp(g: Graph, x: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Node:
    x = x if min is None else g("max", x, min)
    return g.number(x if max is None else g("min", x, max))


def _gelu(g: Graph, x: Scalar, approximate: str = "none") -> Node:
    if approximate == "tanh":
        cubic = g("add", x, g("mul", 0.044715, _pow(g, x, 3)))
        curve = g("tanh", g("mul", math.sqrt(2 / math.pi), cubic))
    else:
        curve = g("erf", g("mul", x, math.sqrt(0.5)))
    return g("mul", g("mul", x, 0.5), g("add", 1, curve))


def _elu(g: Graph, x: Scalar, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Node:
    below = g("mul", g("expm1", g("mul", x, input_scale)), alpha)
    return g("mul", g("where", g("lt", 0, x), x, below), scale)


def _half_exp(g: Graph, x: Scalar) -> Node:
    """e^|x| / 2, which is finite a little further than e^|x|."""
    root = g("exp", g("mul", g("abs", x), 0.5))
    return g("mul", g("mul", root, 0.5), root)


def _sinh(g: Graph, x: Scalar) -> Node:
    excess = g("expm1", g("abs", x))
    near = g("mul", g("add", excess, g("div", excess, g("add", excess, 1))), 0.5)
    size = g("where", g("lt", g("abs", x), 20), near, _half_exp(g, x))
    return g("where", g("lt", x, 0), g("neg", size), size)


def _cosh(g: Graph, x: Scalar) -> Node:
    return g("add", _half_exp(g, x), g("div", 0.25, _half_exp(g, x)))


def _asinh(g: Graph, x: Scalar) -> Node:
    size = g("abs", x)
    excess = g("div", g("mul", x, x), g("add", 1, g("sqrt", g("add", 1, g("mul", x, x)))))
    far = g("add", g("log", size), math.log(2))  # where x² could overflow
    return g("mul", _sign(g, x), g("where", g("lt", size, 1e9), g("log1p", g("add", size, excess)), far))


def _cosine_of(g: Graph, sine: Scalar) -> Node:
    return g("sqrt", g("mul", g("sub", 1, sine), g("add", 1, sine)))


def _acosh(g: Graph, x: Scalar) -> Node:
    above = g("sub", x, 1)
    near = g("log1p", g("add", above, g("mul", g("sqrt", above), g("sqrt", g("add", x, 1)))))
    return g("where", g("lt", x, 1e9), near, g("add", g("log", x), math.log(2)))


def _signbit(g: Graph, x: Scalar) -> Node:
    return g("or", g("lt", x, 0), g("lt", g("div", 1, x), 0))


def _copysign(g: Graph, size: Scalar, of: Scalar) -> Node:
    return g("where", _signbit(g, of), g("neg", g("abs", size)), g("abs", size))


def _slope(g: Graph, rise: Node, run: Node) -> Node:
    """`rise / run` for sizes, where 0 / 0 is 0 and ∞ / ∞ is 1."""
    return g("where", g("eq", rise, run), g("ne", rise, 0), g("div", rise, run))


def _atan2(g: Graph, y: Scalar, x: Scalar) -> Node:
    angle = g("atan", _slope(g, g("abs", y), g("abs", x)))
    return _copysign(g, g("where", _signbit(g, x), g("sub", math.pi, angle), angle), y)


def _hypot(g: Graph, a: Scalar, b: Scalar) -> Node:
    large, small = (g(op, g("abs", a), g("abs", b)) for op in ("max", "min"))
    return g("mul", large, g("sqrt", g("add", 1, _pow(g, _slope(g, small, large), 2))))


def _ignoring_nan(op: str) -> Callable[..., Node]:
    return lambda g, a, b: g("where", g("ne", a, a), b, g("where", g("ne", b, b), a, g(op, a, b)))


def _quotient(g: Graph, a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Node:
    ratio = g("div", a, b)
    return (
        ratio if rounding_mode is None else trunc(g, ratio) if rounding_mode == "trunc" else g("floor", ratio)
    )


def _rest(g: Graph, a: Scalar, b: Scalar, rounding_mode: str) -> Node:
    return g("sub", a, g("mul", _quotient(g, a, b, rounding_mode), b))


def _exactly(rule: Callable[..., Node]) -> Callable[..., Node]:
    """`rule` for floats, whose rounded ratio can mislead: 1 / 0.1 is 10, 1 // 0.1 is 9."""

    def checked(g: Graph, a: Scalar, b: Scalar) -> Node:
        divisor = g.number(b)
        if divisor.op != "const" or abs(math.frexp(divisor.attr)[0]) != 0.5:
            raise Unsupported("it uses // or % on floats, not by a power of two; write torch.floor(a / b)")
        return rule(g, a, b)

    return checked


def _div(g: Graph, a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Node:
    return RULES["floordiv"](g, a, b) if rounding_mode == "floor" else _quotient(g, a, b, rounding_mode)


_WHOLE: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("floordiv", "floor_divide"), partial(_quotient, rounding_mode="floor")),
    **dict.fromkeys(("mod", "remainder"), partial(_rest, rounding_mode="floor")),
    "fmod": partial(_rest, rounding_mode="trunc"),
}
# These take the place of `RULES` where the result is an integer.
INTEGER_RULES: dict[str, Callable[..., Node]] = {**_WHOLE, "div": _quotient}

RULES: dict[str, Callable[..., Node]] = {
    **{name: _exactly(rule) for name, rule in _WHOLE.items()},
    **{op: _same(op) for op in ("neg", "abs", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh")},
    **{op: _same(op) for op in ("sigmoid", "erf", "sin", "cos", "atan", "floor", "mul", "where")},
    **{op: _same(op) for op in ("lt", "le", "eq", "ne")},
    **{f"{kind}_{op}": _same(op) for kind in ("logical", "bitwise") for op in ("and", "or", "not")},
    **{f"{kind}_xor": lambda g, a, b: g("ne", g.truth(a), g.truth(b)) for kind in ("logical", "bitwise")},
    "add": lambda g, a, b, alpha=1: g("add", a, g("mul", b, alpha)),
    "sub": lambda g, a, b, alpha=1: g("sub", a, g("mul", b, alpha)),
    "div": _div,
    "gt": lambda g, a, b: g("lt", b, a),
    "ge": lambda g, a, b: g("le", b, a),
    "maximum": _same("max"),
    "minimum": _same("min"),
    "fmax": _ignoring_nan("max"),
    "fmin": _ignoring_nan("min"),
    "signbit": _signbit,
    "copysign": _copysign,
    "atan2": _atan2,
    "hypot": _hypot,
    "acosh": _acosh,
    "reciprocal": lambda g, x: g("div", 1, x),
    "isnan": lambda g, x: g("ne", x, x),
    "isinf": lambda g, x: g("eq", g("abs", x), math.inf),
    "sign": _sign,
    "ceil": _ceil,
    "trunc": trunc,
    "round": _round,
    "pow": _pow,
    "clamp": _clamp,
    "hardtanh": lambda g, x, min_val=-1.0, max_val=1.0: _clamp(g, x, min_val, max_val),
    "relu": lambda g, x: g("max", x, 0),
    "leaky_relu": lambda g, x, negative_slope=0.01: g("where", g("lt", 0, x), x, g("mul", x, negative_slope)),
    "elu": _elu,
    "gelu": _gelu,
    "exp2": lambda g, x: g("pow", 2, x),
    "log2": lambda g, x: g("div", g("log", x), math.log(2)),
    "log10": lambda g, x: g("div", g("log", x), math.log(10)),
    "tan": lambda g, x: g("div", g("sin", x), g("cos", x)),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "atanh": lambda g, x: g("mul", g("sub", g("log1p", x), g("log1p", g("neg", x))), 0.5),
    "asin": lambda g, x: g("atan", g("div", x, _cosine_of(g, x))),
    "acos": lambda g, x: g("mul", g("atan", g("sqrt", g("div", g("sub", 1, x), g("add", 1, x)))), 2),
    # Python's arithmetic, on sizes and on options that an operation took as plain numbers.
    "truediv": _same("div"),
    "sym_float": lambda g, x: g.number(x),
    "sym_sqrt": _same("sqrt"),
    "sym_max": _same("max"),
    "sym_min": _same("min"),
}
