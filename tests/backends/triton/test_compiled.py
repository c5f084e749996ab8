"""Norms and convolutions through the real compiler. Triton itself checks that shared memory fits."""

import json

import pytest

from tests.backends.agreement import CONVS, NORMS
from tests.backends.triton.driver import ARCHITECTURES, in_compiler

NORM = {"name": "l1_norm", "shape": (256, 64, 56, 56)}
SMALL, LARGE = ({"name": "funnel", "shape": (128, 96, 56, 56), "kernel": size} for size in (3, 7))
BENCHMARK = [row | {"last": last} for row in (NORM, SMALL, LARGE) for last in (False, True)]
HALF = {"dtype": "bfloat16"}


def compiled(rows):
    return zip(rows, in_compiler("tests.backends.triton.compiled", json.dumps(rows)), strict=True)


def test_the_benchmarks_launches_have_wide_loads_and_no_spills(request):
    rows = [row | {"arch": 90} for row in BENCHMARK]
    rows += [
        NORM | HALF | {"arch": 80},
        SMALL | HALF | {"arch": 86, "last": True},
        SMALL | HALF | {"arch": 120},
    ]
    if request.config.getoption("full", False):
        rows = [
            row | kind | {"arch": arch} for row in BENCHMARK for kind in ({}, HALF) for arch in ARCHITECTURES
        ]
    for row, variants in compiled(rows):
        (launches,) = variants.values()
        assert len(launches) <= (5 if row["name"] == "l1_norm" else 4), row
        assert launches[-1]["wide_stores"], row
        for launch in launches:
            assert launch["wide_loads"] and not launch["spilled"], (row, launch)


def harder_rows():
    for at, name in enumerate([*NORMS, *CONVS]):
        yield {"name": name, "last": bool(at % 2)}
    for last in (False, True):
        for name in ("range_norm", "dilation"):
            yield {"name": name, "last": last, "dtype": "float64"}
            yield {"name": name, "last": last, "dtype": "float16", "shape": (3, 7, 5, 9, 11)}
            yield {"name": name, "last": last, "shape": (4096, 256, 56, 56)}  # past 2³¹ elements
        for kernel, stride in ((3, 2), (5, 2), (51, 1)):
            yield {"name": "stock_depthwise_conv", "last": last, "kernel": kernel, "stride": stride}
        yield from (row | {"last": last, "every": True} for row in (NORM, SMALL))
    yield {"name": "stock_batch_norm", "training": False}
    yield {"name": "stock_batch_norm", "shape": (2, 1)}
    yield {"name": "causal_conv_silu", "shape": (8, 768, 1024), "kernel": 4} | HALF


@pytest.mark.full
def test_every_builtin_and_harder_cases_compile_without_spills():
    for row, variants in compiled([{"arch": 90, "shape": (16, 96, 28, 28)} | row for row in harder_rows()]):
        for launches in variants.values():
            assert launches and not any(launch["spilled"] for launch in launches), (row, launches)
