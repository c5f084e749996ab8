"""Group, instance, layer and RMS norms, and side inputs of every form, against whole-tensor references."""

import copy
import io

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import layerswap as ls
from layerswap.checks.samples import Sample
from layerswap.layers import kind_of
from tests.backends.agreement import DEVICES, assert_agrees, each_backend
from tests.backends.triton.variants import each_variant, kernels, launches_of, sampled
from tests.references.other_norms import REFERENCES, expected

gpu, full = pytest.mark.gpu, pytest.mark.full
IMAGE, ROWS = (3, 20, 5, 7), (3, 9, 37)
LAYERS = {
    "batch_norm": (lambda: nn.BatchNorm2d(20), IMAGE),
    "group_norm": (lambda: nn.GroupNorm(2, 20), IMAGE),
    "instance_norm": (lambda: nn.InstanceNorm2d(20, affine=True), IMAGE),
    "layer_norm": (lambda: nn.LayerNorm(37), ROWS),
    "rms_norm": (lambda: nn.RMSNorm(37, 1e-3), ROWS),
}
NEW = list(LAYERS)[1:]
SHARED = [name for name in REFERENCES if not name.startswith("stock")]


def swapped(stock, formula, backend="auto"):
    layer = ls.swap_layers(stock, {"match": {"kind": kind_of(stock)}, "use": formula}, backend=backend)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return layer


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def agree(stock, formula, x, backend, dtype=torch.float32, reference=None, **sides):
    """Outputs and all gradients, against float64 on the same rounded operands."""
    device = DEVICES.get(backend, "cpu")
    layer = swapped(stock, formula, backend).to(dtype)
    exact, arriving = copy.deepcopy(layer).double(), torch.randn(x.shape).to(dtype)

    def step(module, run, device, wide):
        given = {
            name: t.to(dtype).to(device, wide).requires_grad_(name != "mask") for name, t in sides.items()
        }
        leaf = x.detach().to(dtype).to(device, wide).requires_grad_()
        y = run(leaf, **given)
        leaves = [leaf, *(t for t in given.values() if t.requires_grad), *module.parameters()]
        return y, *torch.autograd.grad(y, leaves, arriving.to(y), materialize_grads=True)

    sides = {name: t.detach() for name, t in sides.items()}
    actual = step(layer.to(device), layer, device, dtype)
    wanted = step(
        exact, lambda x, **given: (reference or expected)(formula, exact, x, **given), "cpu", torch.float64
    )
    assert ls.report(layer)[0].backend == backend and actual[0].dtype == dtype
    for at, pair in enumerate(zip(actual, wanted, strict=True)):
        assert_agrees(*pair, dtype, f"result {at}")
    return actual


def on_each(backend, check, *args, **kwargs):
    """On Triton, every variant is checked."""
    return each_variant(check, *args, **kwargs) if backend == "triton" else check(*args, **kwargs)


def built_ins():
    for kind in NEW:
        for name in (f"stock_{kind}", *SHARED):
            yield pytest.param(kind, name, "eager")
            in_ci = name.startswith("stock") or (kind, name) in (
                ("group_norm", "range_norm"),
                ("layer_norm", "dice"),
            )
            yield pytest.param(kind, name, "cpp", marks=() if in_ci or name == "l1_norm" else full)
            yield pytest.param(kind, name, "triton", marks=gpu if in_ci else (gpu, full))


@pytest.mark.parametrize(("kind", "name", "backend"), list(built_ins()))
@pytest.mark.sample(3)
def test_every_formula_on_every_kind(kind, name, backend):
    make, shape = LAYERS[kind]
    x, mask = 2 * torch.randn(shape) + 1, torch.rand(3, 1, *shape[2:]) < 0.7
    on_each(backend, lambda: agree(make(), name, x, backend, **({"mask": mask} if "mask" in name else {})))


@each_backend
@pytest.mark.parametrize("dtype", sampled([torch.bfloat16, torch.float16, torch.float64], [torch.bfloat16]))
def test_other_layouts_and_dtypes(backend, dtype):
    x = channels_last(torch.randn(IMAGE))
    on_each(backend, lambda: agree(nn.GroupNorm(4, 20), "l1_norm", x, backend, dtype))
    y = agree(nn.LayerNorm(20), "l1_norm", torch.randn(IMAGE).permute(0, 2, 3, 1), backend, dtype)[0]
    assert y.is_contiguous()


@pytest.mark.parametrize(
    ("stock", "shape", "laid_out"),
    [
        (nn.GroupNorm(1, 40), (1, 40, 50, 51), torch.clone),  # the threads share one group
        (nn.GroupNorm(1, 40), (1, 40, 50, 51), channels_last),
        (nn.GroupNorm(20, 40), (5, 40, 30, 31), channels_last),
        (nn.GroupNorm(4, 40), (2000, 40), torch.clone),
        (nn.InstanceNorm2d(3, affine=True), (1, 3, 200, 201), torch.clone),
        (nn.LayerNorm(37), (5000, 37), torch.clone),
        (nn.LayerNorm((300, 301)), (1, 300, 301), torch.clone),
        (nn.LayerNorm(37), (3, 700, 37), lambda x: x.mT.contiguous().mT),
        (nn.LayerNorm(37), (37,), torch.clone),
    ],
)
def test_work_that_threads_share(stock, shape, laid_out):
    agree(stock, f"stock_{kind_of(stock)}", laid_out(torch.randn(shape) + 3), "cpp")


@gpu
@pytest.mark.parametrize(
    ("stock", "shape"),
    [
        (nn.GroupNorm(1, 80), (1, 80, 9, 9)),  # too wide a group for one program
        pytest.param(nn.LayerNorm(1500), (1100, 1500), marks=full),  # each program takes several rows
        pytest.param(nn.LayerNorm(9000), (3, 9000), marks=full),  # the backward cannot hold a row
        pytest.param(nn.LayerNorm(200_000), (1, 200_000), marks=full),
    ],
)
def test_work_that_programs_share(stock, shape):
    each_variant(
        lambda: agree(copy.deepcopy(stock), f"stock_{kind_of(stock)}", torch.randn(shape) + 3, "triton")
    )


def test_a_large_mean_and_many_rows_lose_no_accuracy():
    layer, x = swapped(nn.LayerNorm(37), "stock_layer_norm", "cpp"), torch.randn(400_000, 37) + 1e4
    y = layer(x)
    y.backward(torch.full_like(x, 0.1))
    assert_agrees(layer.bias.grad, torch.full((37,), 40_000.0), torch.float32)
    spread = ((y - layer.bias) / layer.weight).var(1, correction=0)
    assert (spread - 1).abs().max() < 1e-3


def modulated(name, layer, x, gain, shift):
    if kind_of(layer) != "batch_norm":
        return expected(name, layer, x, gain=gain, shift=shift)
    return nn.functional.batch_norm(x, None, None, layer.weight, layer.bias, True) * gain + shift


def forms():
    images = [((3, 20, 1, 1), (3, 1, 5, 7)), (IMAGE, (1, 20, 5, 1)), ((), (1, 20, 1, 1))]
    rows = [((3, 1, 37), (3, 9, 1)), (ROWS, (1, 9, 37)), ((1, 1, 37), ())]
    for kind, (_, shape) in LAYERS.items():
        for at, shapes in enumerate(images if shape == IMAGE else rows):
            in_ci = (kind, at) in (("batch_norm", 0), ("batch_norm", 1), ("layer_norm", 0), ("group_norm", 0))
            yield pytest.param(kind, shapes, "eager")
            yield pytest.param(kind, shapes, "cpp", marks=() if in_ci else full)
            yield pytest.param(kind, shapes, "triton", marks=gpu if in_ci and not at else (gpu, full))


@pytest.mark.parametrize(("kind", "shapes", "backend"), list(forms()))
@pytest.mark.sample(3)
def test_side_inputs_get_their_gradients_on_the_kernels(kind, shapes, backend):
    (make, shape), (gain, shift) = LAYERS[kind], map(torch.randn, shapes)
    for laid_out in (torch.clone, channels_last)[: 1 + (shape == IMAGE and backend != "triton")]:
        x = laid_out(torch.randn(shape))
        on_each(
            backend,
            lambda x=x: agree(
                make(), "modulated_norm", x, backend, reference=modulated, gain=gain, shift=shift
            ),
        )


@ls.layer_norm(
    params={"mix": ls.Param(2, init=0.5)}, buffers={"floor": ls.Param(init=0.25)}, inputs={"skip": 0.0}
)
def mixed(x, layer):
    layer.track(floor=x.mean())
    return (
        (x - x.mean()) * layer.mix[0]
        + x.tanh() * layer.mix[1]
        + layer.floor
        + layer.weight.mean()
        + layer.skip
    )


def mixed_by_hand(name, layer, x, skip):
    shape, dims = ((-1,), (-1,)) if x.ndim == 3 else ((-1, 1, 1), (2, 3, 4))
    groups = x if x.ndim == 3 else x.unflatten(1, (2, -1))
    mean = groups.mean(dims, keepdim=True).expand_as(groups).reshape(x.shape)
    weight = (
        layer.weight.mean()
        if x.ndim == 3
        else layer.weight.view(2, -1).mean(1).repeat_interleave(10).view(shape)
    )
    first, second = (layer.mix[:, at].view(shape) for at in (0, 1))
    return (x - mean) * first + x.tanh() * second + layer.floor.view(shape) + weight + skip


@pytest.mark.parametrize("backend", ["eager", "cpp", pytest.param("triton", marks=(gpu, full))])
@pytest.mark.parametrize("kind", ["group_norm", "layer_norm"])
@pytest.mark.sample(2)
def test_added_tensors_and_a_residual(kind, backend):
    make, shape = LAYERS[kind]
    on_each(
        backend,
        lambda: agree(
            make(), mixed, torch.randn(shape), backend, reference=mixed_by_hand, skip=torch.randn(shape)
        ),
    )


def test_a_side_input_keeps_its_own_precision():
    layer = swapped(nn.LayerNorm(37, elementwise_affine=False), "modulated_norm", "cpp")
    x, shift = torch.randn(ROWS).bfloat16(), torch.randn(ROWS, requires_grad=True)
    standard = nn.functional.layer_norm(x.float(), (37,))
    assert layer(x, shift=shift - shift.detach() - standard).abs().max() < 1e-5


def test_keywords_and_feed():
    layer, x, gain = (
        swapped(nn.GroupNorm(2, 20), "modulated_norm", "eager"),
        torch.randn(IMAGE),
        torch.randn(3, 20, 1, 1),
    )
    with ls.feed(layer, gain=torch.zeros(()), shift=torch.ones(3, 5, 7)):
        torch.testing.assert_close(
            layer(x, gain=gain, shift=None), expected("modulated_norm", layer, x, gain=gain, shift=1)
        )
    with pytest.raises(TypeError, match=r"no side input 'gian'.*Did you mean 'gain'"):
        layer(x, gian=gain)
    with pytest.raises(ls.LayerSwapError, match=r"\[3, 20\], but this layer needs \[3, 5, 7\]"):
        layer(x, gain=gain[..., 0, 0])
    with pytest.raises(TypeError, match="declares no inputs="):
        swapped(nn.BatchNorm2d(20), "l1_norm", "eager")(x, gain=gain)


class Conditioned(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.norms = nn.ModuleList(
            swapped(LAYERS[kind][0](), "modulated_norm", backend) for kind in ("batch_norm", "group_norm")
        )
        self.rows = swapped(nn.LayerNorm(35), "modulated_norm", backend)
        self.embedding = nn.Linear(4, 90)

    def forward(self, x, condition):
        of_channels, of_positions, of_features = self.embedding(condition).split([20, 35, 35], 1)
        for norm in self.norms:
            x = norm(x, gain=of_channels[..., None, None], shift=of_positions.view(-1, 1, 5, 7)).sin()
        x = x.flatten(2)
        return self.rows(x, gain=of_features[:, None], shift=x.mean(2, keepdim=True))


def test_side_inputs_with_one_gradient_do_not_share_its_memory():
    formula = ls.instance_norm(inputs={"a": 0.0, "b": 0.0})(lambda x, layer: x + layer.a + layer.b)
    norm, x = ls.swap_layers(nn.InstanceNorm1d(3), formula, backend="cpp"), torch.randn(2, 3, 5)
    a, b = (torch.zeros(2, 3, 1, requires_grad=True) for _ in range(2))
    for _ in range(2):
        norm(x, a=a, b=b).sum().backward()
    assert a.grad.unique().tolist() == b.grad.unique().tolist() == [10]


def test_a_side_input_of_an_unbatched_input_has_no_batch_axis():
    norm, x, gain = (
        swapped(nn.InstanceNorm1d(3), "modulated_norm", "eager"),
        torch.randn(3, 5),
        torch.randn(3, 1),
    )
    with ls.feed(norm, gain=gain):
        torch.testing.assert_close(norm(x), nn.InstanceNorm1d(3)(x) * gain)


def test_a_mask_puts_no_guard_on_a_dynamic_length():
    class Masked(nn.Sequential):
        def forward(self, x, mask):
            return self[0](x, mask=mask)

    model, axes = ls.swap_layers(Masked(nn.BatchNorm1d(3)), "masked_norm").eval(), torch.export.Dim("length")
    example = torch.randn(2, 3, 5), torch.ones(2, 5)
    program = torch.export.export(model, example, dynamic_shapes=({2: axes}, {1: axes})).module()
    x, mask = torch.randn(2, 3, 3), torch.eye(2, 3)
    torch.testing.assert_close(program(x, mask), nn.BatchNorm1d(3).eval()(x) * mask[:, None])


def gradients(model, run, batch):
    torch.manual_seed(batch)
    y = run(torch.randn(batch, *IMAGE[1:]), torch.randn(batch, 4))
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))


@pytest.mark.full
@pytest.mark.parametrize("way", ["compiled", "checkpointed", "pickled"])
def test_a_conditioned_model(way):
    model, plain = Conditioned("cpp"), Conditioned("eager")
    plain.load_state_dict(model.state_dict())
    if way == "pickled":
        torch.save(model, file := io.BytesIO())
        run = model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert b"cloudpickle" not in file.getvalue()
    elif way == "compiled":
        run = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        run = lambda *inputs: checkpoint(model, *inputs, use_reentrant=False)  # noqa: E731
    for batch in (3, 6):
        torch.testing.assert_close(
            gradients(model, run, batch), gradients(plain, plain, batch), atol=2e-3, rtol=1e-3
        )
    assert {row.backend for row in ls.report(model)} == {"cpp"}


def test_verify_checks_the_gradient_of_a_side_input(monkeypatch):
    from layerswap.kinds.norm.passes import NormPass

    model, inputs = Conditioned("cpp"), (torch.randn(IMAGE), torch.randn(3, 4))
    assert [row.status for row in ls.verify(model, inputs)] == ["ok"] * 3

    def spoilt(self, needs, right=NormPass.gradients):
        found = right(self, needs)
        return found | {"gain": self.stages.add(torch.neg, found["gain"])}

    monkeypatch.setattr(NormPass, "gradients", spoilt)
    assert all("wrong gradient of gain" in row.note for row in ls.verify(model, inputs))


@pytest.mark.parametrize("kind", NEW)
def test_second_derivatives_and_restore(kind):
    make, shape = LAYERS[kind]
    stock, x = make(), torch.randn(shape, requires_grad=True)
    layer = ls.swap_layers(copy.deepcopy(stock), "stock_all", backend="cpp")

    def curvature(module):
        (slope,) = torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, module.weight])

    torch.testing.assert_close(curvature(layer), curvature(stock), atol=1e-3, rtol=1e-3)
    assert ls.restore(layer).__class__ is type(stock) and not layer._forward_pre_hooks


@pytest.mark.parametrize("momentum", [0.3, None])
def test_instance_norm_keeps_running_statistics_as_the_stock_layer_does(momentum):
    stock = nn.InstanceNorm1d(4, momentum=momentum, affine=True, track_running_stats=True)
    layer = ls.swap_layers(copy.deepcopy(stock), "stock_all", backend="cpp")
    for training, x in (
        (True, torch.randn(3, 4, 9) + 2),
        (True, torch.randn(4, 9)),
        (False, torch.randn(2, 4, 9)),
    ):
        torch.testing.assert_close(layer.train(training)(x), stock.train(training)(x))
        torch.testing.assert_close(layer.state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    ("stock", "shape"),
    [
        (nn.GroupNorm(2, 4), (2, 3, 5)),
        (nn.GroupNorm(2, 4), (2, 6, 5)),
        (nn.GroupNorm(4, 4), (1, 4)),
        (nn.GroupNorm(2, 4), (4,)),
        (nn.InstanceNorm1d(4), (2, 4, 1)),
        (nn.InstanceNorm1d(4, affine=True), (2, 3, 5)),
        (nn.InstanceNorm2d(4), (4, 5)),
        (nn.LayerNorm(4), (2, 3)),
        (nn.LayerNorm((2, 4)), (4,)),
        (nn.RMSNorm(4), (2, 3)),
    ],
)
def test_bad_input_gets_the_stock_error(stock, shape):
    errors = []
    for layer in (stock, ls.swap_layers(copy.deepcopy(stock), "stock_all", backend="eager")):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            layer(torch.randn(shape))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("kind", NEW)
def test_autocast_gives_the_stock_dtype(kind, device):
    make, shape = LAYERS[kind]
    stock, x = make().to(device), torch.randn(shape, device=device).bfloat16()
    layer = ls.swap_layers(copy.deepcopy(stock), "stock_all", backend="eager")
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
        with FakeTensorMode(allow_non_fake_inputs=True):  # the mock lacks some of ATen's norms
            assert stock(x).dtype == y.dtype
    assert_agrees(y, stock.cpu()(x.cpu().float()), y.dtype)


@pytest.mark.parametrize("kind", NEW)
def test_nothing_of_the_inputs_size_is_saved_but_the_input(kind):
    make, shape = LAYERS[kind]
    layer, saved = ls.swap_layers(make(), "stock_all", backend="cpp"), []
    x = torch.randn(shape) if shape == IMAGE else torch.randn(3, 37, 9).mT
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    assert [t.data_ptr() for t in saved if t.numel() > x.numel() // 8] == [x.data_ptr()]


def test_a_formula_takes_another_kind_by_rule_by_decorator_or_by_class():
    model = nn.Sequential(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(4))
    assert [row.action for row in ls.plan(model, "l1_norm")] == ["swap", "keep", "keep"]
    assert [row.action for row in ls.plan(model, "stock")] == ["swap", "keep", "keep"]
    assert ls.group_norm(ls.builtin.dice) is ls.group_norm(ls.layer_norm(ls.builtin.dice))
    ls.swap_layers(model, ls.group_norm(ls.builtin.dice), backend="eager")
    assert ls.rules_of(model) == [{"match": {"kind": "group_norm", "name": "1"}, "use": "dice"}]
    assert ls.layer_class(nn.LayerNorm, "l1_norm", backend="eager")(4, scale=2.0).scale == 2.0
    for formula in ("ghost_norm", "funnel"):
        with pytest.raises(ls.RuleError, match=f"matches group_norm, but {formula} is for"):
            ls.plan(model, {"match": {"kind": "group_norm"}, "use": formula})


@gpu
@pytest.mark.mock
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("stock_layer_norm", (32768, 768), torch.bfloat16),
        pytest.param("stock_layer_norm", (262144, 96), torch.float32, marks=full),
        pytest.param("stock_rms_norm", (8192, 4096), torch.bfloat16, marks=full),
        pytest.param("stock_layer_norm", (4096, 8192), torch.float32, marks=full),
    ],
)
def test_a_row_is_read_once_each_way(name, shape, dtype):
    launches = launches_of(Sample(ls.builtin.FORMULAS[name], shape, dtype))
    assert [launch.name for launch in launches] == ["norm", "norm", "total"]
    forward, backward, _ = launches
    assert not (forward.spilled or backward.spilled)
    loads = [launch.compiled("ttir").read_text().count("tt.load") for launch in (forward, backward)]
    # x, weight and bias; then x, its gradient, the weight and the statistics
    assert loads == ([3, 5] if name == "stock_layer_norm" else [2, 4])


@gpu
@pytest.mark.mock
def test_a_single_sample_with_few_groups_fills_the_chip():
    layer = ls.swap_layers(nn.GroupNorm(2, 64), "stock_all")
    launches = kernels(launches_of(Sample(ls.builtin.stock_group_norm, (1, 64, 256, 256)), layer=layer))
    assert sum(launch.grid[0] >= 132 for launch in launches) == 4  # the rest combine partial sums
