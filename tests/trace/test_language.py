"""PyTorch's functions: each is lowered rightly, or runs eagerly with the warning."""

from types import SimpleNamespace

import pytest
import torch

import layerswap as ls
from layerswap import runtime
from tests.backends.agreement import run_norm
from tests.trace.interpreted import assert_lowered, define, program_of


def table(text):
    return [line.strip() for line in text.strip().splitlines()]


class Clipped(torch.autograd.Function):
    """The old style."""

    @staticmethod
    def forward(ctx, x, limit=1.0):
        ctx.save_for_backward(x)
        ctx.limit = limit
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[ctx.saved_tensors[0].abs() > ctx.limit] = 0
        return grad, None


class Tamed(torch.autograd.Function):
    """The new style, with a backward that is not linear."""

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.5, 0.5)


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mask = x > 0
        ctx.mark_non_differentiable(mask)
        return 2 * x, mask

    @staticmethod
    def backward(ctx, grad, _):
        return grad - grad.mean()


NAMES = {"Clipped": Clipped, "Tamed": Tamed, "Pair": Pair}

# Of x. Each is also tried outside its domain.
UNARY = """
    torch.abs torch.neg torch.sign torch.square torch.sqrt torch.rsqrt torch.reciprocal torch.exp torch.exp2
    torch.expm1 torch.log torch.log2 torch.log10 torch.log1p torch.sin torch.cos torch.tan torch.asin
    torch.acos torch.atan torch.sinh torch.cosh torch.tanh torch.asinh torch.acosh torch.atanh torch.erf
    torch.sigmoid torch.logit torch.sinc torch.floor torch.ceil torch.round torch.trunc torch.frac
    torch.deg2rad torch.special.ndtr torch.special.entr F.relu F.relu6 F.elu F.selu F.celu F.gelu F.silu
    F.mish F.softplus F.softsign F.logsigmoid F.hardtanh F.hardswish F.leaky_relu F.tanhshrink F.softshrink
    F.hardshrink
""".split()  # noqa: SIM905

# With w and b for the layer's weight and bias, and v for another tensor like x.
NORMS = table("""
    F.gelu(x, approximate="tanh") + F.softplus(x, 2, 3) + F.threshold(x, 0.5, -1) + x.round(decimals=1)
    F.prelu(x, w.reshape(1)) + x * F.hardsigmoid(x.detach())
    x ** 3 + x ** -2 + x ** 0 + 2 ** x + x.abs() ** 1.5 + (x.abs() + 1) ** w
    torch.maximum(x, v) + torch.minimum(x, w) + torch.max(x, b) + torch.fmax(x, v) + torch.fmin(x.log(), v)
    x.clamp(-1, 1) + x.clamp(min=w) + x.clamp(w, b) + x.clamp_max(0.5) + x.clamp(1, -1)
    torch.atan2(x, v) + torch.hypot(x, v + 0.1) + torch.copysign(x, v)
    torch.logaddexp(x, v) + torch.xlogy(x, v.abs() + 1) + torch.heaviside(x, v).detach()
    torch.lerp(x, v, 0.3) + torch.lerp(x, v, w) + torch.addcmul(x, v, x, value=2)
    torch.addcdiv(x, v, w.exp()) + x.signbit()
    torch.add(x, v, alpha=3) + torch.sub(x, v, alpha=-2) + torch.rsub(x, v, alpha=2) + (1 - x)
    x.log().nan_to_num(1, 2, -3).detach() + x.log().isnan() + (1 / x).isinf() + x.log().isfinite()
    x.masked_fill(x > 0, 2) + x.masked_fill(v < 0, w) + torch.where(x > v, 1, x)
    x % 2 + x % -0.5 + x.fmod(1) + x.detach() // 0.25 + x.div(0.3, rounding_mode="trunc")
    F.smooth_l1_loss(x, v, reduction="none") + F.huber_loss(x, v) + F.mse_loss(x, v) + F.l1_loss(x, v)
    F.dropout(x, 0.5, training=False) + F.dropout(x, 0.0)
    x * ((x > 0) + (v > 0)) + ((x > 0) * (v > 0)) + (x > 0).int() + (v > 0).long() * 3
    x * ((x > 0) & (v > 0) | ~(x < v) ^ (x == 0)) + torch.logical_xor(x, v) + x.bool()
    n = (3 * x).long(); x * (n // 2) + n % 3 + n.fmod(3) + n.div(-3, rounding_mode="floor") + n / 2 + n ** 2
    x * torch.full_like(x, 2.7, dtype=torch.long) + x.long().new_full((), -1.5) + x.int().abs().clamp(max=1)
    x * (x > 0).sum() + (x > 9).any() + (x > -9).all() + (x > 0).all(1, keepdim=True) + x.count_nonzero()
    x * torch.isclose(x, v, atol=0.5) + x.to(torch.int32).type_as(x)
    (x - x.mean()) / x.std() + x.var() + x.var(unbiased=False) + x.std(correction=2)
    var, mean = torch.var_mean(x); std, _ = torch.std_mean(x, 1, keepdim=True); (x - mean) / var + std
    x / x.amax() + x.amin() + x.max() + x.min() + x.amax(1, keepdim=True) * x.amin((0, 1))
    low, high = x.detach().aminmax(); (x - low) / (high - low)
    x / x.norm() + x.norm(p=1) + x.norm(p=3, dim=1, keepdim=True) + x.norm(p=math.inf)
    F.normalize(x, dim=1) + F.cosine_similarity(x, v)[:, None] + torch.linalg.vector_norm(x, 0).detach()
    x.softmax(1) + x.log_softmax(-1) + F.softmin(x, 1) + x.logsumexp(1, keepdim=True) + x.logsumexp((0, 1))
    x.flatten().softmax(0).view_as(x) + x.view(-1).std() + x.T.sum(0)[:, None] + x[None].mean((0, 2))[:, None]
    x + x.log().nansum().detach() + x.log().nanmean().detach()
    x - x.mean(1).mean() + x.mean(1, keepdim=True).var(0) + x.amax(1).amin() + x.sum(1).softmax(0)[:, None]
    F.layer_norm(x, x.shape, eps=layer.eps) + F.layer_norm(x, x.shape[1:]) * w
    F.rms_norm(x, x.shape[1:], eps=layer.eps) + F.rms_norm(x, x.shape[1:], eps=0.1)
    x / x.numel() + x.size(1) ** 0.5 + x.numel() / (x.numel() - 1) + x.shape[1] // 2 + x.shape[0] % 4
    x / torch.sym_max(x.shape[1] - 1, 1) if x.ndim == 2 and x.shape == v.shape and x.numel() > 0 else v
    torch.stack([x, v]).amax(0) + torch.stack([x, v], -1).softmax(-1)[..., 0] + torch.cat([x, v]).mean()
    x * torch.einsum("ns,ns->", x, v) + torch.einsum("ns,ns->n", x, v)[:, None] + x.flatten() @ v.flatten()
    (x[..., None] * torch.tensor([1.0, -2.0, 0.5])).relu().sum(-1)
    w.expand_as(x) + torch.ones_like(x).sum() + torch.zeros(x.shape) + w.expand_as(x).mean(1, keepdim=True)
    y = x - w; y *= v; y.clamp_(min=-1); y += b; F.relu(y, inplace=True)
    y = x.clone(); y[y < 0] = 0; y[:] = y * 2; y.masked_fill_(v > 1, 3); y
    y = x * 2; y.data.clamp_(-1, 1); y + x.data
    y = x * 2; z = y.view(-1); z += 1; y * v
    y = x * w; y.register_hook(lambda grad: grad.clamp(-0.1, 0.1)); y + v
    Clipped.apply(x, 0.5) * Clipped.apply(w[None], 2.0) + Tamed.apply(x * v) * Tamed.apply(b)
    y, mask = Pair.apply(x); y * mask
""")

# With the float option p, which must stay a run-time value.
OPTIONS = table("""
    x.clamp(-p, p) + x.clamp(0, p) + x.clamp(min=p) + torch.where(x > p, p, x)
    x.abs() ** p + p ** x + x / (1 - p) + (1 / p) * x + p ** 2 + abs(-p)
    torch.lerp(x, x.sin(), p) + x.masked_fill(x > 0, p) + torch.full_like(x, p)
    F.leaky_relu(x, p) + F.elu(x, p) + F.softplus(x, p) + F.threshold(x, p, -p)
    F.layer_norm(x, x.shape[1:], eps=p) + F.normalize(x, eps=p)
""")

# With i, f, g and o for the gates, and m for a parameter [4, H].
CELLS = table("""
    gates[0] * gates[-1] + gates[1:3].sum(0), gates[::2].amax(0) * c
    a, b = gates.chunk(2); (a * b).sum(0), gates.split([1, 3])[0].squeeze(0) + F.glu(gates, 0)[1]
    s = gates[:2].softmax(0); s[0] * c + s[1] * g, gates.log_softmax(1)[3]
    F.layer_norm(gates, gates.shape[1:])[1], F.layer_norm(gates.flatten(), (gates.numel(),)).view(4, -1)[2]
    gates.T.mean(1) + gates.flip(0)[0] + gates.roll(1, 0)[0], gates.view(2, 2, -1)[1, 0] + gates.cumsum(0)[2]
    gates[[0, 3, 3]].sum(0), gates.index_select(0, torch.tensor([2, 1]))[0] + gates.narrow(0, 1, 2)[1]
    gates.max(0).values + gates.min(0).indices, gates.argmax(0) * c
    gates.prod(0), gates[1:].detach().cumprod(0).sum(0)
    a, b, d, e = gates.flatten().chunk(4); a * e + b, gates.view(-1)[2 * h.shape[0] : 3 * h.shape[0]] * d
    torch.stack([h, c, g]).std(0), torch.cat([h, c]).mean() * torch.cat([gates, c[None]])[4]
    (m * gates).sum(0) + torch.einsum("gh,gh->h", m, gates), torch.tensor([1.0, 2, 3, 4]).to(c) @ gates
    (torch.eye(4, dtype=c.dtype).roll(1, 0) @ gates)[0], c.repeat(4, 1).mul(gates).sum(0)
    y = gates.clone(); y[1] += 1; y[2:] = y[2:].tanh(); y.sum(0), y[1] * y[3]
    h / h.norm() + c.dot(g) / c.shape[0], c - c.amax() + gates.var()
    layer.from_input[0] * layer.from_hidden[1] + layer.bias[2], gates[3]
    c, h
    torch.zeros_like(c), (i > 0)
    Tamed.apply(c * m[0]), g
""")

# With w for the weights, a for a parameter [9], and m for a parameter [2, 3].
CONVS = table("""
    x @ w + x.dot(a) + x[0] * x[-1] + x[layer.center] * a[2] + x.mean() * m[1, 2]
    (x.view(3, 3) * w.view(3, 3).T).sum() + x.view(3, 3)[1].sum() * x.view(3, 3)[:, 0].amax()
    (x.flip(0) * w).sum() + (x.roll(2) * a).sum() + x[::2].sum() + (x[1:] - x[:-1]).abs().sum()
    (x[[0, 2, 2, 8]] * w[:4]).sum() + x.view(3, 3)[[0, 1], [2, 1]].sum() + x[torch.arange(3) * 2].sum()
    (x.view(3, 3).rot90().flatten() * w).sum() + (x.view(3, 3).tril() * w.view(3, 3)).sum()
    (m @ x.view(3, 3)).relu().sum() + F.linear(x.view(3, 3), m, m[:, 0]).amax()
    (x * w.softmax(0)).sum() + (x * (x * w).softmax(0)).sum() + (x + w).logsumexp(0)
    x.max() + (x * w).max(0).values + x.min(0).indices + x.argmax() * w.sum()
    x.view(3, 3).max(1).values.sum()
    (x * torch.arange(9)).sum() + (x * torch.linspace(0, 1, 9, dtype=x.dtype)).sum() + len(x) * x.var()
    (x * (torch.arange(9) != layer.center)).sum() + (x * (torch.arange(9) % 3 - torch.arange(9) // 3)).sum()
    (x.cumsum(0) * w).sum() + x.prod() + (x * w).sigmoid().prod()
    (F.pad(x, (1, -1)) * w).sum() + F.pad(x, (1, 2), value=2.0).std() + torch.cat([x[4:], x[:4]]) @ w
    k = w.clone(); k[layer.center] = -w.sum(); k[:2] *= 2; (x * k).sum()
    torch.stack([x, w]).amax(0).sum() + sum(tap * weight for tap, weight in zip(x, w))
    F.cosine_similarity(x, w, 0) + (x - w).norm() + (x * F.normalize(w, dim=0)).sum()
    (x * Clipped.apply(w, 1.0)).sum()
    Tamed.apply(x * w).sum()
    layer.bias + w.sum()
    x.diff().amax()
    (x * (w - w.mean()).sign()).sum() + (x * (a * a).round()).sum() + (x * a.clamp(-1, 1)).sum()
""")

# Sound formulas that no kernel could run, with a word from the reason.
EAGER = [
    ("x - x.median()", "median"),
    ("x.sort(1).values", "sort"),
    ("x - x.mean(0)", "samples alone"),
    ("x - x.max(1, keepdim=True).values", "use amax"),
    ("x - x[0]", "along an axis"),
    ("x - x[:2].mean()", "axis|size"),
    ("x.cumsum(1) + x.flip(0)", "along an axis"),
    ("x @ x.T @ x", "pairs each"),
    ("x.T.reshape(x.shape)", "reshapes across|size"),
    ("x - x[x > 0].mean()", "torch.where"),
    ("x - x.mean().item()", "Python number"),
    ("x + torch.arange(x.shape[1])", "counts along"),
    ("x.lgamma() + x.erfc()", "no operation"),
    ("x % 0.1", "power of two"),
    ("x.half().float()", "float16"),
    ("((x + 1e4).double().square().mean() - (x + 1e4).double().mean() ** 2) * x", "float64"),
    ("x + ((x > 0).byte() - 1)", "uint8"),
    ("x + (x.long() & 1)", "bits"),
    ("x + x.detach().view(torch.int32).sign()", "bits"),
    ("x + x.detach().sum(dtype=torch.long)", "convert them first"),
    ("y = x * 2; y.data = y.data.round(); y", r"\.data"),
    ("x / math.sqrt(layer.eps)", "layer.eps as a Python number"),
    ("x / max(layer.eps, 0.5)", "layer.eps as a Python number"),
    ("x / math.sqrt(x.numel())", "size as a Python number"),
    ("x / len(x)", "size as a Python number"),
    ("x if x.shape[1] > 1 else -x", "size as a Python number"),
    ("-x if x.shape[0] == 6 else x", "size as a Python number"),
    ("x / max(x.shape[1] - 1, 1)", "size as a Python number"),
]


def norm(body, options=""):
    return define("batch_norm", f"w, b, v = layer.weight, layer.bias, x.cos() - 1; {body}", options, NAMES)


@pytest.mark.parametrize("name", UNARY)
def test_unary_functions(name):
    assert_lowered(program_of(define("batch_norm", f"{name}(x)")))


@pytest.mark.parametrize("body", NORMS)
def test_norms(body):
    assert_lowered(program_of(norm(body)))


@pytest.mark.parametrize("body", OPTIONS)
def test_functions_take_run_time_options(body):
    program = program_of(norm(body, "p=0.4"))
    assert_lowered(program)
    assert program.runtime == ("p",)


@pytest.mark.parametrize("body", CELLS)
def test_cells(body):
    body = f"i, f, g, o = gates; m = layer.m; {body}"
    assert_lowered(program_of(define("lstm", body, names=NAMES, params={"m": ls.Param(4)})))


@pytest.mark.parametrize("body", CONVS)
def test_convs(body):
    body, params = (
        f"w, a, m = layer.weight, layer.a, layer.m; {body}",
        {"a": ls.Param(9), "m": ls.Param(2, 3)},
    )
    program = program_of(define("depthwise_conv", body, names=NAMES, params=params))
    for _ in range(4):
        assert_lowered(program)


@pytest.mark.parametrize("taps", [1, 2, 3])
def test_static_sizes_may_equal_the_number_of_taps(taps):
    body = (
        "torch.stack([x.sum(), x.amax(), x[0]]).softmax(0) @ layer.a + (x * layer.weight).sum() * layer.b[1]"
    )
    formula = define("depthwise_conv", body, params={"a": ls.Param(3), "b": ls.Param(2)})
    assert_lowered(program_of(formula, (taps,)))


@pytest.mark.parametrize(("body", "reason"), EAGER)
def test_the_rest_runs_eagerly_with_the_warning(body, reason):
    formula, layer = define("batch_norm", body), SimpleNamespace(eps=0.25)
    binding = runtime.Binding(formula)
    with pytest.warns(ls.LayerSwapWarning, match=f"<formula>:.*({reason}).*runs eagerly"):
        binding.prepare(torch.float32, [])
    for x in (2 * torch.randn(6, 3, 1), 2 * torch.randn(6, 3, 5)):
        y = run_norm(binding, {"x": x}, eps=0.25)
        torch.testing.assert_close(y, torch.stack([formula(part, layer).float() for part in x.unbind(1)], 1))
    assert binding.last_backend == "eager"


@pytest.mark.parametrize(
    ("kind", "body", "reason"),
    [
        ("batch_norm", "F.dropout(x, 0.5)", "ls.Noise"),
        ("batch_norm", "x + torch.randn_like(x)", "ls.Noise"),
        ("batch_norm", "x * __import__('random').random()", "random numbers"),
        ("batch_norm", "x * __import__('numpy').random.rand()", "random numbers"),
        (
            "batch_norm",
            "x.register_hook(lambda g: g * __import__('random').random()); x * x",
            "random numbers",
        ),
        ("batch_norm", "x * __import__('numpy').sqrt(x.numel())", "size as a Python number"),
        ("lstm", "h.roll(1), c", "along an axis"),
        ("lstm", "h, gates.reshape(-1, 4).sum(1)", "reshapes across|size"),
        ("lstm", "h, gates.T.flatten().view(4, -1)[0]", "reshapes across"),
        ("lstm", "h * Tamed.apply(layer.a), c", "not linear"),
        ("depthwise_conv", "x.topk(3).values.sum()", "topk"),
        ("depthwise_conv", "x[layer.weight.argmax()]", "Python number|computed|values"),
        ("depthwise_conv", "(x[:, None] * x).sum()", "pairs each"),
        ("depthwise_conv", "x @ Tamed.apply(layer.weight)", "not linear"),
    ],
)
def test_what_a_kernel_would_get_wrong_is_refused(kind, body, reason):
    program = program_of(define(kind, body, names=NAMES, params={"a": ls.Param()}))
    with pytest.raises(ls.FormulaError, match=reason):
        _ = program.ir
