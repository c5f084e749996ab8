"""Run a formula on a back end and compare outputs and all gradients with a float64 reference.

The reference is the independent one in tests/references for a built-in's name. For any other formula it is
the user's own function under autograd: in a plain loop for a cell, and on the eager back end for the rest.
"""

import math
import warnings
from types import SimpleNamespace

import pytest
import torch

from layerswap import LayerSwapWarning, runtime
from layerswap.builtin import FORMULAS
from layerswap.kinds.norm.geometry import Update
from layerswap.trace.kind import TracedKind
from tests.references import cells, convs, norms

# The largest error, as a share of the largest expected value.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
NORMS, CELLS, CONVS = (
    [name for name, formula in FORMULAS.items() if formula.kind in kinds]
    for kinds in (["batch_norm"], ["lstm", "gru", "rnn"], ["depthwise_conv"])
)
DEVICES = {"cpp": "cpu", "triton": "cuda"}
each_backend = pytest.mark.parametrize("backend", ["cpp", pytest.param("triton", marks=pytest.mark.gpu)])


def assert_agrees(actual, expected, dtype, what="", floor=0.0):
    """`floor` is the size of the terms, where the expected values cancel to nothing."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    scale = max(floor, expected.nan_to_num(0, 0, 0).abs().max().item()) if expected.numel() else 0.0
    torch.testing.assert_close(
        actual,
        expected,
        rtol=0,
        atol=TOLERANCE[dtype] * scale,
        equal_nan=True,
        msg=lambda text: f"{what}: {text}",
    )


def _compare(formula, options, backend, device, dtype, tensors, fixed, run, reference, floor=0.0):
    """`run(binding, tensors)` and `reference(name, tensors, options)` return dicts of outputs."""
    name, formula = (formula, FORMULAS[formula]) if isinstance(formula, str) else (None, formula)
    rounded = {key: value.to(dtype) for key, value in tensors.items()}
    ours = {key: value.to(device).clone().requires_grad_(key not in fixed) for key, value in rounded.items()}
    theirs = {key: value.double().clone().requires_grad_(key not in fixed) for key, value in rounded.items()}
    binding = runtime.Binding(formula, options, backend=backend)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*can get no gradient", LayerSwapWarning)
        actual = run(binding, ours)
        if name or formula.gates:
            expected = reference(name, theirs, dict(binding.options))
        else:
            expected = run(runtime.Binding(formula, options, backend="eager"), theirs)
    assert binding.last_backend == backend
    assert actual["y"].dtype == dtype
    for key in expected:
        assert_agrees(actual[key], expected[key], dtype, key)

    live = [key for key in expected if expected[key].requires_grad and key not in fixed]
    arriving = [torch.randn(expected[key].shape).to(dtype) for key in live]
    torch.autograd.backward([actual[key] for key in live], [grad.to(device) for grad in arriving])
    torch.autograd.backward([expected[key] for key in live], [grad.double() for grad in arriving])
    for key in ours.keys() - fixed:
        grads = [torch.zeros_like(t) if t.grad is None else t.grad for t in (ours[key], theirs[key])]
        assert_agrees(*grads, dtype, f"gradient of {key}", floor)
    return actual


def _laid_out(x, channels_last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def _declared(formula):
    return FORMULAS[formula] if isinstance(formula, str) else formula


def run_norm(binding, tensors, training=True, update=Update.NONE, eps=1e-5):
    return runtime.run(binding, tensors, training, (update, 0), (eps, 0.1))[0]


def check_norm(
    formula, backend, *, shape=(6, 5, 3, 7), dtype=torch.float32, training=True, channels_last=False,
    affine=True, options=None, device="cpu", x=None, floor=0.0,
):  # fmt: skip
    declared, x = _declared(formula), 2 * torch.randn(shape) + 1 if x is None else x
    samples, channels = x.shape[:2]
    tensors = {"x": _laid_out(x, channels_last)}
    tensors |= {"running_mean": torch.randn(channels), "running_var": torch.rand(channels) + 0.5}
    tensors |= {"weight": torch.rand(channels) + 0.5, "bias": torch.randn(channels)} if affine else {}
    for key, param in (declared.params | declared.buffers).items():
        tensors[key] = torch.rand(channels, *param.lead) + 0.25
    for key in declared.inputs:
        tensors[key] = (torch.rand(samples, x.shape[2:].numel()) < 0.7).float()
        tensors[key][:2] = 1
    buffers = ["running_mean", "running_var", *declared.buffers]

    def run(binding, given):
        moved = {key: given[key].clone() for key in buffers}
        return {
            "y": run_norm(binding, given | moved, training, Update.EXPONENTIAL if training else Update.NONE),
            **moved,
        }

    def reference(name, given, options):
        inputs = {key: given[key].reshape(samples, *x.shape[2:]) for key in declared.inputs}
        y, moved = norms.REFERENCES[name](
            given["x"], given, options, training=training, eps=1e-5, momentum=0.1, inputs=inputs
        )
        return {"y": y, **moved}

    fixed = {*buffers, *declared.inputs}
    return _compare(formula, options, backend, device, dtype, tensors, fixed, run, reference, floor)


def check_conv(
    formula, backend, *, shape=(2, 5, 9, 11), kernel=3, stride=1, padding=1, dilation=1, multiplier=1,
    bias=True, dtype=torch.float32, channels_last=False, options=None, device="cpu", x=None, floor=0.0,
):  # fmt: skip
    declared, x = _declared(formula), torch.randn(shape) if x is None else x
    kernel, stride, padding, dilation = (
        (value,) * (x.ndim - 2) if isinstance(value, int) else tuple(value)
        for value in (kernel, stride, padding, dilation)
    )
    channels = x.shape[1] * multiplier
    weight = torch.randn(channels, 1, *kernel) / math.sqrt(math.prod(kernel))
    tensors = {"x": _laid_out(x, channels_last), "weight": weight}
    tensors |= {"bias": torch.randn(channels)} if bias else {}
    tensors |= {key: torch.rand(channels, *param.lead) + 0.25 for key, param in declared.params.items()}

    def run(binding, given):
        return {"y": runtime.run(binding, given, True, (stride, padding, dilation))[0]}

    def reference(name, given, options):
        geometry = {"stride": stride, "padding": padding, "dilation": dilation}
        return {"y": convs.REFERENCES[name](given["x"], given, options, **geometry)}

    return _compare(formula, options, backend, device, dtype, tensors, set(), run, reference, floor)


def check_lstm(
    formula, backend, *, steps=4, batch=3, features=5, hidden=19, lengths=None, reverse=False, projection=0,
    bias=True, dtype=torch.float32, training=True, options=None, device="cpu", single_step=False, used=None,
    floor=0.0,
):  # fmt: skip
    """`lengths`, in falling order, packs the input. Only the outputs in `used` get a gradient."""
    declared = _declared(formula)
    packed, lengths = lengths is not None, lengths or [1 if single_step else steps] * batch
    steps, batch = lengths[0], len(lengths)
    sizes = [sum(length > step for length in lengths) for step in range(steps)]
    rows, width, names = (
        sum(sizes),
        len(declared.gates) * hidden,
        TracedKind.named(declared.kind).states(declared),
    )
    tensors = {"x": torch.randn(rows, features), "h": torch.randn(batch, projection or hidden) / 2}
    tensors |= {key: torch.randn(batch, hidden) for key in names[1:2]} | {
        key: torch.rand(batch, hidden) + 1 for key in names[2:]
    }
    tensors["weight_ih"] = torch.randn(width, features) / math.sqrt(features)
    tensors["weight_hh"] = torch.randn(width, projection or hidden) / math.sqrt(projection or hidden)
    tensors |= {key: torch.randn(width) / 3 for key in ("bias_ih", "bias_hh")} if bias else {}
    tensors |= {"weight_hr": torch.randn(projection, hidden) / math.sqrt(hidden)} if projection else {}
    tensors |= {key: torch.rand(*param.lead, hidden) + 0.25 for key, param in declared.params.items()}
    for key, noise in declared.noise.items():
        draw = torch.rand if noise.distribution == "uniform" else torch.randn
        tensors[key] = draw(rows if noise.per == "step" else batch, hidden)
    tensors |= {key: (torch.rand(rows) < 0.4).float() for key in declared.inputs}

    def run(binding, given):
        given = given | ({"batch_sizes": torch.tensor(sizes)} if packed else {})
        found = dict(
            zip(("y", *names), runtime.run(binding, given, training, (reverse, single_step)), strict=True)
        )
        return {key: value if key in (used or found) else value.detach() for key, value in found.items()}

    def reference(name, given, options):
        """Each sample and step on its own."""
        weights = dict.fromkeys(("bias_ih", "bias_hh"), torch.zeros(width, dtype=torch.float64)) | given
        y, finals = torch.zeros(rows, hidden, dtype=torch.float64), []
        for sample, length in enumerate(lengths):
            state = [given[key][sample] for key in names]
            for row in [sum(sizes[:step]) + sample for step in range(length)][:: -1 if reverse else 1]:
                noise = {
                    key: given[key][row if one.per == "step" else sample]
                    for key, one in declared.noise.items()
                }
                side = {key: given[key][row] for key in declared.inputs}
                step = _built_in_step if name else _own_step
                y[row], state = step(
                    declared, given["x"][row], state, weights, options, training, noise, side
                )
                state[0] = given["weight_hr"] @ state[0] if projection else state[0]
            finals.append(state)
        found = {
            "y": y,
            **{key: torch.stack([state[at] for state in finals]) for at, key in enumerate(names)},
        }
        return {key: value if key in (used or found) else value.detach() for key, value in found.items()}

    return _compare(
        formula,
        options,
        backend,
        device,
        dtype,
        tensors,
        {*declared.noise, *declared.inputs},
        run,
        reference,
        floor,
    )


def _built_in_step(formula, x, state, weights, options, training, noise, side):
    noise = {
        key: row[None, None] if formula.noise[key].per == "step" else row[None] for key, row in noise.items()
    }
    y, state = cells.REFERENCES[formula.name](
        x[None, None], tuple(part[None] for part in state), weights, options, training=training,
        noise=noise, inputs={key: value[None, None] for key, value in side.items()},
    )  # fmt: skip
    return y[0, 0], [part[0] for part in state]


def _own_step(formula, x, state, weights, options, training, noise, side):
    products = (
        weights["weight_ih"] @ x,
        weights["weight_hh"] @ state[0],
        weights["bias_ih"] + weights["bias_hh"],
    )
    terms = dict(
        zip(
            ("from_input", "from_hidden", "bias"),
            (t.view(len(formula.gates), -1) for t in products),
            strict=True,
        )
    )
    terms |= {key: weights[key].view(len(formula.gates), -1) for key in ("bias_ih", "bias_hh")}
    outputs, gates = [], terms["from_input"] + terms["from_hidden"] + terms["bias"]
    layer = SimpleNamespace(**weights | terms | noise | side, training=training, output=outputs.append)
    layer.nonlinearity = torch.tanh
    state = (
        [*formula(gates, tuple(state), layer, **options)]
        if state[1:]
        else [formula(gates, *state, layer, **options)]
    )
    return [*outputs, state[0]][0], state
