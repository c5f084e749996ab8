"""Each function of the language on elements, on scalars and on both, in every kind and on every back end."""

import os
import subprocess
import sys

import pytest
import torch

from tests.backends.agreement import DEVICES, check_conv, check_lstm, check_norm
from tests.trace.interpreted import define
from tests.trace.test_language import UNARY

# Of `a` and `b`, which lie between 0.1 and 0.9.
POWERS = ["a ** b", "a ** 1.5", "a ** 9", "(-a) ** 3", "1.5 ** a", "a ** p", "p ** a", "a.exp2()"]
BINARY = [f"torch.{name}(a, b)" for name in ("atan2", "hypot", "logaddexp", "xlogy", "maximum", "minimum")]
BINARY += ["torch.where(a < b, a, b * b)", "a.clamp(b / 2, b)", "torch.lerp(a, b, a)", "a.copysign(-b)"]
OF_ONE = [f"{name}(a + {int(name == 'torch.acosh')})" for name in UNARY]
GROUPS = {"powers": POWERS, "binary": BINARY, **{f"unary {at}": OF_ONE[at::4] for at in range(4)}}

# The check, an element, a scalar, and the result from `total`.
KINDS = {
    "batch_norm": (check_norm, "x", "layer.weight", "total"),
    "depthwise_conv": (check_conv, "x", "x.mean()", "(total * layer.weight).sum()"),
    "lstm": (check_lstm, "gates[0]", "gates[1].mean()", "total / 64, c / 2 + gates[2] * gates[3]"),
}
SIZES = {"batch_norm": {"shape": (2, 3, 5)}, "depthwise_conv": {"shape": (2, 3, 5), "kernel": 2}, "lstm": {}}


def check(kind, group, backend, dtype, device):
    run, element, scalar, result = KINDS[kind]
    terms = []
    for text in GROUPS[group]:
        pairs = (
            [("e", "e * e"), ("s", "s * s"), ("e", "s"), ("s", "e")]
            if group in ("powers", "binary")
            else ["ee", "ss"]
        )
        terms += [f"(lambda a, b: {text})({a}, {b})" for a, b in pairs]
    body = f"e = {element}.sigmoid() * 0.8 + 0.1; s = {scalar}.sigmoid() * 0.7 + 0.13"
    formula = define(kind, f"{body}; total = {' + '.join(terms)}; {result}", "p=1.7")
    run(
        formula,
        backend,
        dtype=dtype,
        device=device,
        **(SIZES[kind]),
    )


def rows():
    for at, group in enumerate(GROUPS):
        for place, kind in enumerate(KINDS):
            yield kind, group, "cpp", torch.float32
            for dtype in (torch.float32, torch.float64):
                in_ci = dtype == torch.float32 and (group == "powers" or at % 3 == place)
                yield pytest.param(
                    kind, group, "triton", dtype, marks=[pytest.mark.gpu, *[pytest.mark.full] * (not in_ci)]
                )


@pytest.mark.parametrize(("kind", "group", "backend", "dtype"), list(rows()), ids=str)
@pytest.mark.sample(3)
def test_functions(kind, group, backend, dtype, without_tf32):
    check(kind, group, backend, dtype, DEVICES[backend])


@pytest.mark.full
def test_powers_in_tritons_interpreter():
    pytest.importorskip("triton")
    command, root = [sys.executable, "-m", "tests.backends.test_functions"], __file__.rpartition("tests")[0]
    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=root, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.split()) == (0, list(KINDS)), done.stderr[-3000:]


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in KINDS:
        check(name, "powers", "triton", torch.float32, "cpu")
        print(name)
