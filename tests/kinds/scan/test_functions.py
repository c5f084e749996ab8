"""Each published function, with each of its arguments, against its reference."""

import random

import pytest
import torch
from torch import rand, randn
from torch.utils._pytree import tree_leaves, tree_map_only

import layerswap as ls
from tests.backends.agreement import DEVICES, assert_agrees
from tests.kinds.scan.packages import Delta, Selective
from tests.references import scans

full = pytest.mark.full
PACKED = torch.tensor([[0] * 3 + [1] * 15 + [2], [0] * 19])
BOUNDS = torch.tensor([0, 3, 3, 18, 19])


def scan(groups=()):
    tensors = {name: randn(2, 12, 19) for name in ("u", "delta", "z")} | {"A": -0.5 - rand(12, 5)}
    tensors |= {"B": randn(2, *groups, 5, 19), "C": randn(2, *groups, 5, 19), "D": randn(12)}
    return "scan", tensors | {"delta_bias": randn(12), "delta_softplus": True, "return_last_state": True}


def update(*heads):
    units, groups = (*heads, 12 // sum(heads or [1])), (2,) * len(heads)
    tensors = {name: randn(2, *units) for name in ("x", "dt", "z")} | {"A": -0.5 - rand(*units, 5)}
    tensors |= {"B": randn(2, *groups, 5), "C": randn(2, *groups, 5), "state": randn(2, *units, 5)}
    return "update", tensors | {"D": randn(units), "dt_bias": randn(units), "dt_softplus": True}


def chunks(**more):
    tensors = {"x": randn(2, 19, 4, 3), "dt": randn(2, 19, 4), "A": -0.5 - rand(4), "D": randn(4)}
    tensors |= {"B": randn(2, 19, 2, 5), "C": randn(2, 19, 2, 5), "initial_states": randn(2, 4, 3, 5)}
    how = {"chunk_size": 4, "dt_softplus": True, "dt_limit": (0.2, 1.5), "return_final_states": True}
    return "chunks", tensors | how | {"dt_bias": randn(4)} | more


def inner():
    tensors = {"xz": randn(2, 24, 19), "conv1d_weight": randn(12, 1, 4), "conv1d_bias": randn(12)}
    tensors |= {"x_proj_weight": randn(13, 12) / 4, "delta_proj_weight": randn(12, 3), "D": randn(12)}
    tensors |= {"out_proj_weight": randn(7, 12), "out_proj_bias": randn(7), "delta_bias": randn(12)}
    return "inner", tensors | {"A": -0.5 - rand(12, 5)}


def combined(**more):
    tensors = {"zxbcdt": randn(2, 19, 48), "conv1d_weight": randn(32, 4), "conv1d_bias": randn(32)}
    tensors |= {"dt_bias": randn(4), "A": -0.5 - rand(4), "D": randn(4), "rmsnorm_weight": randn(12)}
    how = {"chunk_size": 4, "headdim": 3, "ngroups": 2, "rmsnorm_eps": 0.1}
    return "combined", tensors | {"outproj_weight": randn(7, 12)} | how | more


def delta(batch=2, **more):
    tensors = {"q": randn(batch, 19, 2, 5), "k": randn(batch, 19, 2, 5), "v": randn(batch, 19, 4, 3)}
    tensors |= {"g": -rand(batch, 19, 4), "beta": rand(batch, 19, 4), "initial_state": randn(batch, 4, 5, 3)}
    return "delta", tensors | {"use_qk_l2norm_in_kernel": True, "output_final_state": True} | more


def gated(*keys, **more):
    raw = {"g": randn(2, 19, 4, *keys), "A_log": randn(4), "dt_bias": randn(4, *keys).flatten()}
    return delta(**raw, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True, **more)


CALLS = {
    "scan": scan,
    "scan with groups": lambda: scan([3]),
    "update": update,
    "update of heads": lambda: update(4),
    "chunks": chunks,
    "chunks with a gate": lambda: chunks(z=randn(2, 19, 4, 3), D=randn(4, 3), initial_states=None),
    "packed chunks": lambda: chunks(seq_idx=PACKED),
    "inner": inner,
    "combined": combined,
    "packed and combined": lambda: combined(seq_idx=PACKED, norm_before_gate=False),
    "delta": delta,
    "delta with values first": lambda: delta(initial_state=randn(2, 4, 3, 5), state_v_first=True, scale=0.3),
    "delta with its gates": lambda: gated(allow_neg_eigval=True),
    "delta by key": lambda: gated(5),
    "delta with a bound": lambda: gated(5, lower_bound=-3.0),
    "packed delta": lambda: delta(1, cu_seqlens=BOUNDS, initial_state=None, output_final_state=False),
    "packed delta with states": lambda: delta(1, cu_seqlens=BOUNDS, initial_state=randn(4, 4, 5, 3)),
}


def results(layer, which, arguments, dtype, device="cpu"):
    def leaf(t):
        return t.to(device, dtype, copy=True).requires_grad_() if t.is_floating_point() else t.to(device)

    arguments = tree_map_only(torch.Tensor, leaf, arguments)
    outputs = [one for one in tree_leaves(layer(which, **arguments)) if one is not None]
    leaves = [t for t in arguments.values() if torch.is_tensor(t) and t.requires_grad]
    return [*outputs, *torch.autograd.grad(sum(one.sin().sum() for one in outputs), leaves)]


def check(call, rules, backend, monkeypatch=None):
    which, arguments = call
    make, device = Delta if which == "delta" else Selective, DEVICES.get(backend, "cpu")
    layer = ls.swap_layers(make(), rules, backend=backend).to(device)
    if hasattr(layer, "feedback"):
        torch.nn.init.normal_(layer.feedback), torch.nn.init.normal_(layer.correction)
        changes = (t.detach().cpu().double()[:, None] for t in (layer.feedback.sigmoid(), layer.correction))
        monkeypatch.setitem(scans.CHANGES, "comba", tuple(changes))
    expected = results(make(), which, arguments, torch.float64)
    scans.CALLS.clear()
    for one, other in zip(results(layer, which, arguments, torch.float32, device), expected, strict=True):
        assert_agrees(one, other, torch.float32)
    assert not scans.CALLS and ls.report(layer)[0].backend == backend


def cases(in_ci):
    on = {"eager": [full], "cpp": [], "triton": [pytest.mark.gpu]}
    return [
        pytest.param(name, backend, marks=[*marks, *[full] * ((name, backend) not in in_ci)])
        for name in CALLS
        for backend, marks in on.items()
    ]


ON_THE_CPU = {(name, "cpp") for name in CALLS if "groups" not in name and "heads" not in name}


@pytest.mark.parametrize(("name", "backend"), cases({*ON_THE_CPU, ("delta", "triton")}))
def test_the_stock_maths(name, backend):
    check(CALLS[name](), "state_space", backend)


@pytest.mark.parametrize(("name", "backend"), cases({("inner", "cpp"), ("delta", "cpp")}))
def test_changed_maths(name, backend, monkeypatch):
    monkeypatch.setitem(scans.CHANGES, "zoh", True)
    check(CALLS[name](), "comba" if "delta" in name else "zoh_ssm", backend, monkeypatch)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=full) for seed in range(1, 12))])
def test_random_sizes(seed):
    chance = random.Random(seed)
    batch, steps, groups, each, keys, values = (chance.choice([1, 2, 3, 17]) for _ in range(6))
    lead, heads = (batch, steps), groups * each
    keyed = {name: randn(*lead, groups, keys) for name in "qk"}
    arguments = {"v": randn(*lead, heads, values), "g": -rand(*lead, heads), "beta": rand(*lead, heads)}
    arguments |= {"initial_state": randn(batch, heads, keys, values), "output_final_state": True}
    check(("delta", arguments | keyed | {"k": keyed["k"].tanh() / keys**0.5}), "state_space", "cpp")
    arguments = {"x": arguments["v"], "dt": arguments["beta"], "A": -rand(heads), "chunk_size": 4}
    arguments |= {"B": keyed["k"], "C": keyed["q"], "initial_states": randn(batch, heads, values, keys)}
    check(("chunks", arguments), "state_space", "cpp")


def test_a_call_that_no_formula_can_make():
    which, arguments = update()
    arguments["state_batch_indices"] = torch.tensor([1, 0])
    with pytest.raises(ls.FormulaError, match=r"zoh_ssm cannot take over .* it sets state_batch_indices"):
        ls.swap_layers(Selective(), "zoh_ssm")(which, **arguments)
    layer = ls.swap_layers(Selective(), "state_space")
    torch.testing.assert_close(layer(which, **arguments), Selective()(which, **arguments))
    assert ls.report(layer)[0].backend == "stock"


def test_tensors_that_do_not_fit():
    which, arguments = chunks(C=randn(2, 19, 2, 6))
    with pytest.raises(RuntimeError, match="the C of stock_ssm does not fit"):
        ls.swap_layers(Selective(), "state_space")(which, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("rules", "device", "backend"), [("fast", "cuda", "stock"), ("fast", "cpu", "cpp")])
def test_fast_leaves_a_hand_written_kernel_alone(rules, device, backend):
    layer = ls.swap_layers(Selective(), rules)
    results(layer, *scan(), torch.float32, device)
    assert ls.report(layer)[0].backend == backend
    assert ls.rules_of(layer)[0]["keep_cuda_kernel"]
