import copy

import pytest
import torch
from torch import nn

from layerswap import LayerSwapError
from layerswap.inputs import as_call, preserved


def test_as_call():
    x = torch.ones(2, 1)
    packed = nn.utils.rnn.pack_sequence([x])
    assert as_call(x) == ((x,), {})
    assert as_call((x, 3)) == ((x, 3), {})
    assert as_call({"x": x}) == ((), {"x": x})
    assert as_call(packed)[0][0] is packed
    with pytest.raises(LayerSwapError, match="list"):
        as_call([x])


def test_preserved_undoes_a_forward_that_fails():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout().eval())
    model.register_buffer("grown", torch.ones(1))
    model.register_buffer("expanded", torch.ones(1).expand(3))
    pending = model(torch.randn(4, 2))
    state, buffers, rng = copy.deepcopy(model.state_dict()), list(model.buffers()), torch.get_rng_state()
    with pytest.raises(KeyError), preserved(model):
        model.train()(torch.randn(4, 2))
        model.grown.resize_(5).fill_(7)
        model.expanded = torch.zeros(3)
        model.register_buffer("late", torch.ones(1))
        raise KeyError
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert list(map(id, model.buffers())) == list(map(id, buffers))
    assert [module.training for module in model] == [True, False]
    assert torch.equal(torch.get_rng_state(), rng)
    pending.sum().backward()
