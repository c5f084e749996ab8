"""An optimizer that was built before the swap, and not passed to it."""

import warnings

import pytest
import torch
from torch import nn

import layerswap as ls
from tests.swap.models import Functional, block, shifted_norm, swap

pytestmark = pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning")


@pytest.mark.parametrize(
    ("build", "rules", "name"),
    [
        (lambda: nn.LSTM(4, 3), "coupled_lstm", "weight_ih_l0"),
        (block, shifted_norm, "1.shift"),
        (Functional, shifted_norm, "batch_norm_call.shift"),
        (block, {"match": {"type": "ReLU"}, "use": nn.PReLU}, "2.weight"),
    ],
)
def test_tensors_that_it_will_miss_are_named(build, rules, name):
    model = build()
    optimizer, keys = torch.optim.SGD(model.parameters()), list(model.state_dict())
    with pytest.raises(ls.LayerSwapWarning, match=f"^{name}.*SGD.*optimizer="):
        swap(model, rules)
    assert list(model.state_dict()) == keys and not ls.report(model)  # the warning was an error
    swap(model, rules, optimizer=optimizer)


def test_restore_and_a_second_optimizer():
    model = swap(nn.ModuleList([nn.LSTM(4, 3), nn.LSTM(4, 3)]), "coupled_lstm")
    optimizers = [torch.optim.Adam(layer.parameters()) for layer in model]
    with pytest.warns(ls.LayerSwapWarning, match=r"^1\.weight_ih_l0.*to restore"):
        ls.restore(model, optimizer=optimizers[0])


def test_restore_gives_it_back_the_parameters_that_it_still_has():
    model = nn.Sequential(nn.Linear(2, 2), nn.PReLU())
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.warns(ls.LayerSwapWarning, match="drops the tensor weight"):
        swap(model, {"match": {"type": "PReLU"}, "use": nn.ReLU})
    ls.restore(model.double())
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert model[1].weight.dtype == torch.float64


def test_nothing_is_said_unless_it_would_miss_something():
    model = nn.ModuleList([nn.LSTM(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)])
    cycle = [torch.optim.SGD(model.parameters())]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        swap(model, "stock")  # the same parameters
        cycle.append(cycle)
        del cycle
        others = torch.optim.SGD(model[2].parameters()), torch.optim.SGD(nn.LSTM(4, 3).parameters())
        swap(model, ["coupled_lstm", shifted_norm])
    assert others and not caught


def test_a_replacements_parameters_take_the_groups_of_their_predecessors():
    def groups():
        names = {parameter: name for name, parameter in model.named_parameters()}
        return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]

    model = block()
    parts = model[0].parameters(), [model[1].weight], [model[1].bias]
    optimizer = torch.optim.SGD([{"params": part} for part in parts], 0.1)
    expected, options = groups(), {"num_groups": 2, "num_channels": 4}
    with pytest.warns(ls.LayerSwapWarning, match="drops the tensors"):
        swap(
            model,
            {"match": {"type": "BatchNorm2d"}, "use": nn.GroupNorm, "with": options},
            optimizer=optimizer,
        )
    assert groups() == expected
    ls.restore(model, optimizer=optimizer)
    assert groups() == expected
