import gc
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

# Test workers share the cores; threads that spin while they wait would starve one another.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Hundreds of kernels, some with planted faults, do not belong in the user's cache.
os.environ.setdefault("LAYERSWAP_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "layerswap"))

import pytest
import torch

from layerswap.backends.cpp import build
from tests import mock_gpu

gc.set_threshold(50_000)  # at the default, tracing spends a twelfth of its time collecting


def pytest_configure():
    """Precompile immintrin.h, whose parsing takes a third of a kernel's compile time. Workers inherit CXX."""
    if "CXX" in os.environ or platform.machine() != "x86_64" or not shutil.which("g++"):
        return
    header = Path(__file__).parents[1] / ".pytest_cache" / "intrinsics.h"
    compiler = header.with_name("g++")  # a script, since torch 2.11's Inductor takes CXX for one path
    if not compiler.exists():
        header.parent.mkdir(exist_ok=True)
        header.write_text("#include <immintrin.h>\n")
        subprocess.run(["g++", *build._flags(), "-x", "c++-header", header], check=True)
        compiler.write_text(f'#!/bin/sh\nexec g++ -include {shlex.quote(str(header))} "$@"\n')
        compiler.chmod(0o755)
    os.environ["CXX"] = str(compiler)


@pytest.fixture(autouse=True, scope="module")
def nothing_compiled():
    # Dynamo limits the graphs of each `forward`, and a worker runs its files in any order.
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fp32_precision():
    """Sets PyTorch's TF32 switches for one test."""
    backends = torch.backends
    switches = {"rnn": backends.cudnn.rnn, "conv": backends.cudnn.conv, "matmul": backends.cuda.matmul}
    before = {name: switch.fp32_precision for name, switch in switches.items()}

    def choose(**values):
        for name, value in values.items():
            switches[name].fp32_precision = value

    yield choose
    choose(**before)


@pytest.fixture
def allow_rnn():
    """Without it, Dynamo breaks the graph at any `nn.LSTM`, stock or swapped."""
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@pytest.fixture
def without_tf32(fp32_precision):
    fp32_precision(rnn="ieee", conv="ieee")


@pytest.fixture
def unchecked(monkeypatch, tmp_path):
    """A function that lists the kernels which the mock saw serve, and never saw in a first-use check."""
    if not mock_gpu.ACTIVE:
        yield list
        return
    from layerswap.backends.compare import Probes
    from layerswap.programs.formulas import _builtin_source
    from tests.mock_gpu import gpu

    def fault(probes, kernel, real=Probes.fault):
        with gpu.watched() as launches:
            found = real(probes, kernel)
        checked.update(launch.compiled("cubin") for launch in launches if launch.files and not found)
        return found

    checked = set()
    monkeypatch.setenv("LAYERSWAP_CACHE", str(tmp_path))
    monkeypatch.setattr(Probes, "fault", fault)
    _builtin_source.cache_clear()  # as in a new process
    with gpu.watched() as launches:
        yield lambda: [one.name for one in launches if one.files and one.compiled("cubin") not in checked]


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if (sample := item.get_closest_marker("sample")) and not item.get_closest_marker("full"):
            test = item.function, bool(item.get_closest_marker("gpu"))
            if seen[test] % sample.args[0]:
                item.add_marker("full")
            seen[test] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or `python -m tests.mock_gpu`")
    if item.get_closest_marker("mock") and not mock_gpu.ACTIVE:
        pytest.skip("needs the mock GPU")


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """IPython, in this process."""
    interactive = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # which it replaces
    monkeypatch.setattr(sys, "ps1", "", raising=False)  # which it sets, and Lightning takes for a notebook
    running = interactive.instance()
    yield running
    running.history_manager.save_thread.stop()
    running.restore_sys_module_state()
    interactive.clear_instance()
