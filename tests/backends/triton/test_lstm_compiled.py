"""The real compiler on the real launch code. A kernel that needs too much shared memory fails its case."""

import pytest

from tests.backends.agreement import CELLS
from tests.backends.triton.driver import ARCHITECTURES, in_compiler

# The rows of the benchmark, as dtype, steps, batch, hidden and projection.
LONG, SMALL, WIDE = "float16,1024,16,768,0", "float32,100,64,128,0", "float32,100,64,512,0"


def compiled(*cases):
    return zip(cases, in_compiler("tests.backends.triton.lstm_compiled", *cases), strict=True)


def assert_fast(*cases):
    for case, variants in compiled(*cases):
        (found,) = variants.values()
        processors, shared = ARCHITECTURES[int(case.split(",")[-2])]
        assert found["count"] == 2, case
        for kernel in found["kernels"]:
            assert kernel["grid"][0] * kernel["grid"][1] <= processors, case
            assert kernel["shared"] <= shared, case
            assert kernel["mma"] and kernel["wide_loads"] and not kernel["spilled"], (case, kernel)


def test_the_main_paths_use_tensor_cores_and_do_not_spill():
    rows = [(LONG, 90), (WIDE, 80), (SMALL, 86), (LONG, 120)]
    assert_fast(*(f"choice_lstm,{row},{arch},0" for row, arch in rows))


@pytest.mark.full
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_row_on_every_architecture(arch):
    rows = [LONG, SMALL, WIDE, LONG.replace("float16", "bfloat16"), WIDE.replace("float32", "tf32")]
    assert_fast(*(f"choice_lstm,{row},{arch},0" for row in rows))


@pytest.mark.full
def test_every_built_in_cell():
    assert_fast(*(f"{name},{LONG},90,0" for name in CELLS))


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [
        "zoneout,float16,3,5,100,0,90",
        "layer_norm_lstm,float32,3,5,19,0,86",
        "episode_reset,float64,3,5,300,70,86",
        "slstm,bfloat16,3,200,4096,1024,120",
    ],
)
def test_every_variant_compiles_and_fits(case):
    ((_, variants),) = compiled(f"{case},all")
    assert len(variants) >= 2 and all(len(found["kernels"]) == 2 for found in variants.values())
