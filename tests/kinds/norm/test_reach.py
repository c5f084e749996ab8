"""Where other norms than BatchNorm hide in real models."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import layerswap as ls

SHIFT = 0.25


@ls.layer_norm
def shifted(x, layer):
    return ls.builtin.stock_batch_norm(x, layer) + SHIFT


def twins(stock, kind="layer_norm"):
    """A model with a changed formula, and a stock one whose biases imitate it."""
    model = ls.swap_layers(
        copy.deepcopy(stock), {"match": {"kind": kind}, "use": shifted}, backend="eager", strict=True
    )
    for module in stock.modules():
        if isinstance(module, nn.LayerNorm | nn.GroupNorm):
            module.bias.data += SHIFT
    return model, stock


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("built", ["swapped", "norm alone", "layer_class"])
def test_the_transformers_fast_path_does_not_bypass_the_formula(built):
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    other = copy.deepcopy(stock)
    model, stock = twins(stock)
    if built != "swapped":
        model = other
        for block in model.layers:
            for name in ("norm1", "norm2"):
                own = ls.layer_class(nn.LayerNorm, shifted, backend="eager")(8)
                setattr(
                    block,
                    name,
                    own
                    if built == "layer_class"
                    else ls.swap_layers(getattr(block, name), shifted, backend="eager"),
                )
    x, padded = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([5, 2, 4])[:, None]
    with torch.no_grad():
        assert_close(model(x), stock(x))
        assert_close(model(x, src_key_padding_mask=padded), stock(x, src_key_padding_mask=padded))
    assert [row.calls for row in ls.report(model)] == [2] * 4


class OwnNorm(nn.Module):
    eps = 1e-5

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return F.layer_norm(x, (8,), self.weight, self.bias, self.eps)


def test_the_transformers_fast_path_does_not_bypass_a_functional_call():
    stock = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    model, x = copy.deepcopy(stock), torch.randn(3, 5, 8)
    model.norm1, model.norm2 = OwnNorm(), OwnNorm()
    ls.swap_layers(model, shifted, backend="eager", strict=True)
    with torch.no_grad():
        assert_close(model(x), twins(stock)[1](x))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_side_inputs_follow_a_padded_batch_that_the_encoder_nests():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    ls.swap_layers(model, {"match": {"kind": "layer_norm"}, "use": "modulated_norm"}, backend="eager")
    x, padded = torch.randn(3, 6, 8), torch.arange(6) >= torch.tensor([5, 2, 4])[:, None]
    with ls.feed(model, gain=torch.randn(3, 1, 8), shift=torch.randn(3, 6)):
        expected = model(x, src_key_padding_mask=padded)  # with gradients, it stays padded
        with torch.no_grad():
            found = model(x, src_key_padding_mask=padded)
    assert_close(found, expected * ~padded[..., None])


@pytest.mark.parametrize("ragged", [1, 2])
def test_a_jagged_batch(ragged):
    model = twins(nn.LayerNorm(8))[0]
    x = torch.nested.nested_tensor([torch.randn(2, 3, 8), torch.randn(5, 3, 8)], layout=torch.jagged)
    x = x.transpose(1, 2) if ragged == 2 else x
    assert_close((model(x) + x).values(), F.layer_norm(x.values(), (8,)) + SHIFT + x.values())
    assert model(x)._maybe_max_seqlen == 5


@pytest.mark.parametrize("name", ["LayerNorm2d", "LayerNormAct2d", "GroupNormAct", "GroupNorm1"])
def test_timms_subclasses_keep_their_own_forward(name):
    stock = getattr(pytest.importorskip("timm.layers"), name)(32)
    model, stock = twins(stock, "group_norm" if "Group" in name else "layer_norm")
    x = torch.randn(2, 32, 3, 5)
    assert_close(model(x), stock(x))
    assert model(x).stride() == stock(x).stride()


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.gain = nn.Parameter(torch.rand(6)), nn.Parameter(torch.rand(4))

    def forward(self, x, shift=0.0):
        x = (F.group_norm(x, 2, self.gain) + shift).sin()
        x = (F.instance_norm(x) + shift).sin()
        x = (F.layer_norm(x, x.shape[-1:]) + shift).sin()
        return F.rms_norm(x, (6,), self.scale)


@pytest.mark.parametrize("form", ["module", "exported"])
def test_functional_calls(form):
    stock, x = Functional(), torch.randn(3, 4, 6)
    model = copy.deepcopy(stock) if form == "module" else torch.export.export(stock, (x,)).module()
    rules = [{"match": {"kind": f"{kind}_norm"}, "use": shifted} for kind in ("group", "instance", "layer")]
    ls.swap_layers(model, [*rules, "stock_rms_norm"], backend="eager", strict=True)
    assert_close(model(x), stock(x, SHIFT))
    assert [row.calls for row in ls.report(model)] == [1] * 4


def test_a_rule_that_replaces_a_class_does_not_match_calls():
    model = nn.Sequential(Functional(), nn.LayerNorm(6))
    ls.swap_layers(model, {"match": {"type": "LayerNorm"}, "use": lambda module: nn.Sequential(module)})
    assert type(model[1]) is nn.Sequential


def test_a_hand_written_rms_norm_is_listed_with_the_rule_that_replaces_it():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    model, x = nn.Sequential(llama.LlamaRMSNorm(8, 1e-2)), torch.randn(3, 8)
    weight = nn.init.normal_(model[0].weight)
    before, (row,) = model(x), ls.plan(model, "stock_all")
    assert (row.kind, row.action) == ("rms_norm", "skip")
    rule = row.reason[row.reason.index("{") : row.reason.rindex("}") + 1]
    ls.swap_layers(model, pytest.importorskip("yaml").safe_load(rule), backend="eager")
    assert_close(model(x), before)
    assert model[0].weight is weight and ls.report(model)[0].formula == "stock_rms_norm"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gemmas_norm_takes_a_formula_and_keeps_its_checkpoint(dtype):
    gemma = pytest.importorskip("transformers.models.gemma.modeling_gemma")
    stock, x = nn.Sequential(gemma.GemmaRMSNorm(64)).to(dtype), torch.randn(3, 64, dtype=dtype)
    nn.init.normal_(stock[0].weight, std=0.003)  # which 1 + weight would lose in bfloat16
    rule = {"match": {"type": "GemmaRMSNorm"}, "use": "layerswap.builtin.rms:as_rms_norm"}
    for then in ({}, {"then": "stock_rms_norm"}):
        model = ls.swap_layers(copy.deepcopy(stock), rule | then, strict=True)
        assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
        y, expected = model(x), stock(x)
        assert (y == expected).float().mean() > 0.95 or dtype == torch.float32
        assert_close(y, expected)
        assert_close(*(torch.autograd.grad(z.sum(), m[0].weight) for z, m in ((y, model), (expected, stock))))
    assert ls.report(model)[0].backend == "cpp"

    ls.swap_layers(model, ls.rms_norm(ls.builtin.dynamic_tanh))
    scale = 1 + stock[0].weight.float()
    assert_close(copy.deepcopy(model)(x), (torch.tanh(0.5 * x.float()) * scale).to(dtype))
    assert type(ls.restore(model)[0]) is gemma.GemmaRMSNorm


def test_an_rms_norm_with_other_maths_is_refused():
    gemma = pytest.importorskip("transformers.models.gemma.modeling_gemma")

    class Doubled(gemma.GemmaRMSNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    rule = {"match": {"type": "Doubled"}, "use": "layerswap.builtin.rms:as_rms_norm"}
    with pytest.raises(ls.RuleError, match="does not compute"):
        ls.swap_layers(nn.Sequential(Doubled(8)), rule)


def test_an_rms_norm_with_another_contract_is_refused():
    from layerswap.builtin.rms import as_rms_norm

    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")

    class Gated(t5.T5LayerNorm):
        def forward(self, x, gate=1.0):
            return super().forward(x * gate)

    with pytest.raises(ls.RuleError, match="takes more than its input"):
        as_rms_norm(Gated(8))
    with pytest.raises(ls.RuleError, match="over the last axes"):
        as_rms_norm(pytest.importorskip("timm.layers").RmsNorm2d(8))
    with pytest.raises(ls.RuleError, match="casts float32 input"):
        as_rms_norm(t5.T5LayerNorm(8).half())


def test_evonorm_s0_is_timms():
    theirs = pytest.importorskip("timm.layers").EvoNorm2dS0(8, groups=2)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours = ls.swap_layers(nn.GroupNorm(2, 8), "evonorm_s0", backend="eager")
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 8, 4, 5)
    assert_close(ours(x), theirs(x))
