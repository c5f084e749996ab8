import inspect
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import layerswap as ls
from tests.unrolling.looping import loop, with_gradients

XS, H = randn(3, 2, 4), randn(2, 4)


def line(function, offset=0):
    return re.escape(f"{__file__}:{inspect.getsourcelines(function)[1] + offset}: ")


@pytest.mark.parametrize(
    ("arguments", "settings", "text"),
    [
        ((None, XS, H), {}, "a module or a function"),
        ((torch.add, XS[0, 0], H), {}, r"xs as \[T, B, ...\] tensors"),
        ((torch.add, (XS, XS[1:]), H), {}, r"same T and B, but they are \(\[3, 2, 4\], \[2, 2, 4\]\)"),
        ((torch.add, XS, None), {}, "the state as .* but it is None"),
        ((torch.add, XS, H), {"batch_first": True}, r"B is 3 .* but it is \[2, 4\]"),
        ((torch.add, XS[:0], H), {}, "at least one step"),
        ((torch.add, XS, H), {"lengths": [1]}, "each of the 2 samples"),
        ((torch.add, XS, H), {"lengths": [1.0, 2.0]}, "one integer"),
        ((torch.add, XS, H), {"lengths": [1, 4]}, "between 0 and the 3 steps of xs, but has 4"),
        ((torch.add, XS, H), {"backend": "cuda"}, "unknown back end"),
        ((torch.add, XS, H.to("meta")), {}, "same device"),
    ],
)
def test_bad_arguments(arguments, settings, text):
    with pytest.raises(ls.LayerSwapError, match=text):
        ls.unroll(*arguments, **settings)


def test_a_wrong_state():
    def grows(x, h):
        return torch.cat([x, h], 1)

    def multiplies(x, h):
        y = x + 1
        return y + h @ torch.ones(5, 4)

    with pytest.raises(ls.FormulaError, match=line(grows) + r"grows turns .* \[2, 4\] into one of \[2, 8\]"):
        ls.unroll(grows, XS, H)
    with pytest.raises(
        ls.FormulaError, match=r"returns \(\[2, 4\], \[2, 4\], \[2, 4\]\), but its state is \[2, 4\]"
    ):
        ls.unroll(lambda x, h: (h, h, h), XS, H)
    with pytest.raises(ls.FormulaError, match=line(multiplies, 2) + r".*2x4 and 5x4.*\n.*the state \[2, 4\]"):
        ls.unroll(multiplies, XS, H)


def test_a_branch_on_values_takes_the_loop():
    def step(x, h):
        if x.sum() > 0:
            return x
        return h

    with pytest.warns(ls.LayerSwapWarning, match=line(step, 1) + ".* branches on the values.*torch.where"):
        assert_close(ls.unroll(step, XS, H), loop(step, XS, H))


class Changing(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.count, self.seen = how, 0, []
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, h):
        if self.how == 2:
            self.count += 1
        if self.how == 4:
            self.seen.append(h)
        if self.how == 6:
            self.total.add_(1)
        if self.how == 8:
            self.total = x.sum()
        return x + h


@pytest.mark.parametrize("offset", [2, 4, 6, 8])
def test_a_step_that_changes_its_module_does_so_at_each_step(offset):
    ours, theirs = Changing(offset), Changing(offset)
    with pytest.raises(ls.FormulaError, match=line(Changing.forward, offset) + "Changing .* changes"):
        ls.unroll(ours, XS, H, strict=True)
    assert (ours.count, ours.seen, type(ours.total), ours.total.item()) == (0, [], torch.Tensor, 0)
    with pytest.warns(ls.LayerSwapWarning, match=line(Changing.forward, offset) + "Changing .* changes"):
        assert_close(ls.unroll(ours, XS, H), loop(theirs, XS, H))
    assert_close(*((cell.count, cell.seen, cell.total) for cell in (ours, theirs)))


def test_a_neuron_that_keeps_its_potential_on_its_module():
    class Neuron(nn.Module):
        v = 0.0

        def forward(self, x, count):
            self.v = 0.5 * self.v + x
            return count + (self.v > 1)

    with pytest.warns(ls.LayerSwapWarning, match="changes 'v'; keep that in the state"):
        assert_close(ls.unroll(Neuron(), XS, H), loop(Neuron(), XS, H))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.1, 0.1)


class ClippedScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        return h * weight

    @staticmethod
    def backward(ctx, grad):
        h, weight = ctx.saved_tensors
        return grad * weight, (grad * h).sum(0).clamp(-0.1, 0.1)


LOG = []
OUTSIDE = {
    "no operation 'cumsum'": lambda x, h, w: (x + h).cumsum(1),
    "no operation 'convolution'": lambda x, h, w: x + torch.conv1d(h[:, None], w[None, None, :1])[:, 0],
    "no operation 'sort'": lambda x, h, w: x + h.sort(1)[0],
    "mixes the samples": lambda x, h, w: x + h - h.sum(0),
    "merges the batch axis": lambda x, h, w: x + h.T.flatten().softmax(0).view(h.T.shape).T,
    "no fused attention": lambda x, h, w: F.scaled_dot_product_attention(*[h[:, None, None]] * 3)[:, 0, 0],
    "mixes the samples of": lambda x, h, w: x + h.flip(0),
    "batch size as a number": lambda x, h, w: x + h / len(x),
    "an operation here for all sizes": lambda x, h, w: x + torch.cdist(h, w[None]),
    "a Python number": lambda x, h, w: x + h * w[0].item(),
    "changes 'LOG'": lambda x, h, w: LOG.append(1) or x + h,
    "not linear": lambda x, h, w: x + h * Clipped.apply(w),
    "gradient is not linear": lambda x, h, w: x + ClippedScale.apply(h, w),
    "hooks a tensor": lambda x, h, w: (h.register_hook(torch.sign), x + h * w)[1],
    "as_strided": lambda x, h, w: x + h * w.as_strided((4,), (0,)),
    "computes in torch.float16": lambda x, h, w: x + h.half().float(),
}


@pytest.mark.parametrize("text", OUTSIDE)
def test_outside_the_language_the_loop_runs_with_one_warning(text):
    arguments = (OUTSIDE[text], XS, H.clone().requires_grad_(), randn(4, requires_grad=True))
    where = line(OUTSIDE[text]) if "linear" not in text else re.escape(__file__)  # in the Function's backward
    with pytest.warns(ls.LayerSwapWarning, match=f"{where}.*({text})") as caught:
        for _ in range(2):
            assert_close(with_gradients(ls.unroll, arguments), with_gradients(loop, arguments))
    assert len(caught) == 1
    for settings in ({"strict": True}, {"backend": "cpp"}):
        with pytest.raises(ls.FormulaError, match=text):
            ls.unroll(*arguments, **settings)


def test_integers_that_a_float_would_round_are_not_rounded():
    def step(times, h):
        return h + (times[0] - times[1])[:, None]

    now = torch.full((3, 2), 2**40)
    with pytest.warns(ls.LayerSwapWarning, match="integers"):
        assert_close(ls.unroll(step, (now + 1, now), H)[1], H + 3)


def test_a_private_generator_and_a_changed_constant_take_the_loop():
    generator, log = np.random.default_rng(0), []
    with pytest.warns(ls.LayerSwapWarning, match="random numbers outside PyTorch"):
        ys = ls.unroll(lambda x, h: h * 0 + generator.normal(), XS, H)[0]
    assert len(ys.unique()) == 3
    with pytest.warns(ls.LayerSwapWarning, match="changes one of its constants"):
        ls.unroll(lambda x, h, kept: kept.append(h) or x + h, XS, H, log)
    assert [type(one) for one in log] == [torch.Tensor] * 3
