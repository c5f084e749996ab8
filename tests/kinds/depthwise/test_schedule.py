import pytest
import torch

from layerswap.builtin import FORMULAS
from layerswap.ir import Ref
from layerswap.kinds.depthwise import schedule as schedules
from tests.trace.interpreted import program_of


def schedule_of(name, size=3):
    return schedules.schedule_of(program_of(FORMULAS[name], (size, size), torch.float32))


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [("stock_depthwise_conv", 1, 1), ("weight_standardised", 1, 1), ("funnel", 1, 2), ("dilation", 1, 3)],
)
def test_sweep_counts(name, forward, backward):
    schedule = schedule_of(name)
    assert (len(schedule.forward.sweeps), len(schedule.backward.sweeps)) == (forward, backward)


@pytest.mark.parametrize("name", ["weight_standardised", "binary_taps"])
def test_work_on_the_weights_alone_leaves_a_plain_convolution(name):
    schedule = schedule_of(name)
    ((term,),) = (sweep.terms for sweep in schedule.forward.sweeps)
    assert (term.op, set(term.args)) == ("mul", {schedule.x, *schedule.tables})
    assert len(schedule.totals) == 2  # for the weights and for the bias


def test_the_centre_tap_is_read_and_written_alone_at_any_size():
    for size in (3, 51):
        schedule = schedule_of("funnel", size)
        assert [pick.attr for pick in schedule.picks] == [size * size // 2]
        assert Ref("x_at", size * size // 2) in schedule.backward.results
        assert len(schedule.tables) == 1
