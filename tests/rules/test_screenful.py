import pytest
from torch import nn

import layerswap as ls


def norms(count):
    return nn.Sequential(*(nn.BatchNorm1d(width + 1) for width in range(count)))


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ([{"use": "l1_norm", f"key{i}": 1} for i in range(300)], "^300 problems(.|\n)*and 285 more$"),
        ([{"match": {"name": f"no{i}"}, "use": "l1_norm"} for i in range(300)], r"and 29\d more$"),
        ({"match": {"num_features": 0}, "use": "l1_norm", "optional": True}, r"and \d+ more$"),
        ([list(range(10_000))], "a rule is a mapping"),
    ],
)
def test_an_error_fits_a_screen(rules, words):
    with pytest.raises(ls.RuleError, match=words) as caught:
        ls.swap_layers(norms(100), rules)
    assert str(caught.value).count("\n") < 24 and len(str(caught.value)) < 2500


def test_so_does_that_of_a_checkpoint():
    wrong = {key: tensor.new_zeros(500) for key, tensor in norms(100).state_dict().items()}
    for state in (wrong, {}):
        with pytest.raises(ls.LayerSwapError, match=r"0\.weight") as caught:
            ls.load_stock_state(norms(100), state)
        assert str(caught.value).count("\n") < 24 and len(str(caught.value)) < 3000
