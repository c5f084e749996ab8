"""Random formulas, sizes, options and geometries, against the formula itself under autograd.

Each example compiles a kernel, so a run tries few. `LAYERSWAP_EXAMPLES=200` tries more.
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

import layerswap as ls
from tests.backends.agreement import DEVICES, check_conv, check_lstm, check_norm, each_backend
from tests.trace.interpreted import assert_lowered, define, program_of

MORE = int(os.environ.get("LAYERSWAP_EXAMPLES", "0"))

# All stay finite and well conditioned. Ties arise only between values that are computed alike.
POINTWISE = [
    *("{} + {}", "{} - {}", "{} * {}", "{} * {}", "{} / (1 + ({}).abs())", "-{} + p", "{} * p"),
    *("torch.maximum({}, {})", "torch.minimum({}, {})", "torch.where({} > 0.1234, {}, {})"),
    *("{}.tanh()", "{}.sigmoid()", "{}.sin()", "F.silu({})", "F.gelu({})", "F.softplus({})"),
    *("({} - 0.321).relu()", "({} + 0.321).abs()", "{}.clamp(-p, 1.1)", "({}.square() + 1).rsqrt()"),
    *("{}.detach() * {}", "({} + 0.123).round() * {}", "{} * ({} < 0.4321)"),
]
WHOLE = ["{}.mean()", "{}.sum() / 16", "{}.amax()", "{}.amin()", "{}.var(correction=0)", "{}.logsumexp(0)"]
ROWS = [f"{{}}.{reduction}(1, keepdim=True)" for reduction in ("mean", "amax", "amin", "logsumexp")]
REDUCTIONS = {
    "batch_norm": [
        *WHOLE[:-1],
        *ROWS,
        *(f"{row}.{reduction}()" for row in ROWS[:2] for reduction in ("mean", "amax")),
    ],
    "lstm": [*WHOLE, "({} * gates).mean()"],
    "depthwise_conv": [*WHOLE, "{}[0]", "{}[layer.center]", "{}.flip(0)", "{}.softmax(0)"],
}
LEAVES = {
    "batch_norm": [
        "layer.weight",
        "layer.bias",
        "layer.a[0]",
        "layer.a[1]",
        "layer.running_var",
        "layer.side",
    ],
    "lstm": ["gates[1]", "gates[-1]", "h", "c", "state[2]", "layer.a[1]", "layer.side", "layer.z"],
    "depthwise_conv": ["layer.weight", "layer.weight", "layer.bias", "layer.a[0]", "layer.a[2]"],
}


def examples(count):
    def decorate(test):
        # One draw seeds all choices: left to draw each, Hypothesis spends a short run on trivial formulas.
        return settings(
            max_examples=MORE or count,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )(given(rng=st.randoms(use_true_random=True))(test))

    return decorate


def random_formula(rng, kind, fed=True):
    """Straight-line code in which each step reads a recent value and some older ones."""
    data = "gates[0]" if kind == "lstm" else "x"
    leaves = [
        leaf for leaf in LEAVES[kind] if fed or leaf not in ("layer.side", "layer.z", "layer.running_var")
    ]
    if kind == "lstm" and rng.random() < 0.3:
        leaves += ["layer.from_input[0]", "layer.from_hidden[1]", "layer.bias[1]"]
    values, lines = [data], []
    for step in range(rng.randint(1, 8)):
        recent = rng.choice(values[-2:])
        if rng.random() < 0.3:
            text = rng.choice(REDUCTIONS[kind]).format(f"({recent} + 0 * {data}.detach())")
        else:
            text = rng.choice(POINTWISE).format(recent, *rng.choices([*values, *leaves], k=2))
        lines.append(f"v{step} = {text}")
        values.append(f"v{step}")
    last, other, leaf = values[-1], rng.choice(values), rng.choice(leaves)
    result = rng.choice([f"{last} * {leaf} + {other}", f"({data} - {last}) * {other}", last])
    declared = {"params": {"a": ls.Param(3)}}
    if kind == "batch_norm":
        lines += [f"layer.track(running_mean={other}.mean())"] * (fed and rng.random() < 0.5)
        result = f"({result}).expand_as(x)"
        declared |= {"inputs": {"side": 1.0}, "chunk_size": rng.choice([None, None, 4])} if fed else {}
    elif kind == "lstm":
        lines += [f"layer.output({other}.expand_as(c))"] * (rng.random() < 0.3)
        states = [f"({result}).tanh()", f"{other}.tanh() + c / 2", rng.choice(["h", "c", "state[2]", last])]
        result = ", ".join(f"({state}).expand_as(c)" for state in states)
        declared |= {"gates": rng.randint(2, 5), "states": {"n": 0.0}}
        noise = {"z": ls.Noise("normal", rng.choice(["step", "sequence"]))}
        declared |= {"inputs": {"side": 0.0}, "noise": noise} if fed else {}
    else:
        result = f"({result}).{rng.choice(['sum', 'sum', 'mean', 'amax'])}()"
        declared |= {"pad_value": rng.choice([0.0, 0.0, -1.5]), "padding": rng.choice([None, None, "causal"])}
    body = "; ".join([*lines, result])
    note(f"{body}\n{declared}")
    torch.manual_seed(rng.getrandbits(32))
    return define(kind, body, f"p={rng.uniform(0.3, 0.9)}", **declared)


def checked(check, formula, backend, **how):
    note(str(how))
    # A random formula's gradients may cancel, as those of `x - x.mean()` do in a sum.
    check(formula, backend, **how, dtype=torch.float64, device=DEVICES[backend], floor=1e-3)


@pytest.mark.parametrize("kind", LEAVES)
@examples(8)
def test_the_ir_means_what_the_formula_does(kind, rng):
    program = program_of(random_formula(rng, kind, fed=False), rng.choice([(1,), (3,), (2, 2), (3, 3)]))
    assert_lowered(program, rng.choice([1, 5]), rng.choice([1, 7]), ties=False)


@each_backend
@examples(3)
def test_norms(backend, rng):
    formula = random_formula(rng, "batch_norm")
    space = [rng.choice([1, 2, 3, 5, 9]) for _ in range(rng.randint(0, 3))]
    shape = (rng.choice([1, 2, 5, 9]), rng.choice([1, 3, 8, 17]), *space)
    checked(
        check_norm, formula, backend, shape=shape, channels_last=rng.random() < 0.5, affine=rng.random() < 0.8
    )


@each_backend
@examples(3)
def test_cells(backend, rng):
    formula = random_formula(rng, "lstm")
    steps, batch = rng.randint(1, 4), rng.choice([1, 2, 7])
    lengths = sorted((rng.randint(1, 4) for _ in range(batch)), reverse=True) if rng.random() < 0.4 else None
    checked(
        check_lstm, formula, backend, steps=steps, batch=batch, lengths=lengths,
        hidden=rng.choice([1, 3, 8, 21]), features=rng.randint(1, 6), reverse=rng.random() < 0.5,
        bias=rng.random() < 0.8,
    )  # fmt: skip


@each_backend
@examples(3)
@pytest.mark.full
def test_convs(backend, rng):
    formula, axes = random_formula(rng, "depthwise_conv"), rng.choice([1, 2, 2, 3])
    kernel = [rng.randint(1, (7, 4, 2)[axes - 1]) for _ in range(axes)]
    stride, dilation = ([rng.choice([1, 1, 2, 3]) for _ in range(axes)] for _ in range(2))
    space = [
        (size - 1) * step + rng.randint(1, (40, 12, 4)[axes - 1])
        for size, step in zip(kernel, dilation, strict=True)
    ]
    checked(
        check_conv, formula, backend, shape=(rng.randint(1, 3), rng.choice([2, 3, 9]), *space), kernel=kernel,
        stride=stride, dilation=dilation, padding=[rng.randint(0, 3) for _ in range(axes)],
        multiplier=rng.choice([1, 1, 2]), bias=rng.random() < 0.8, channels_last=rng.random() < 0.5,
    )  # fmt: skip
