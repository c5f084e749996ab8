"""The templates under other compilers, narrower vectors and the sanitizers, on awkward sizes."""

import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch

from tests.backends.agreement import check_conv, check_lstm, check_norm

SANITIZE = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
# These checks pin every small array of the unrolled loops to memory, and take five times as long to compile.
SANITIZE += " -fno-sanitize=pointer-overflow,null,alignment -fno-sanitize-address-use-after-scope"
X86 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() != "DEFAULT"


def awkward_sizes():
    for shape in [(2, 1, 1, 3), (33, 17, 11, 11), (3, 35, 1, 2)]:
        check_norm("filter_response_norm", "cpp", shape=shape)
        check_norm("masked_norm", "cpp", shape=shape, channels_last=True, dtype=torch.float16)
    for shape in [(1, 16, 1, 2), (2, 17, 5, 13), (1, 35, 61, 67)]:
        check_conv("funnel", "cpp", shape=shape, kernel=(3, 2), padding=(4, 1))
        check_conv("stock_depthwise_conv", "cpp", shape=shape, kernel=2, stride=3, channels_last=True)
    for hidden, lengths in [(2, [1]), (17, [9, 8, 3]), (270, [3, 3, 3, 3, 2, 2, 1])]:
        check_lstm("slstm", "cpp", hidden=hidden, features=19, lengths=lengths, projection=hidden // 3 + 1)


def run_with(compiler, flags, **environment):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    environment = os.environ | {"CXX": compiler, "LAYERSWAP_CXXFLAGS": flags} | environment
    command = [sys.executable, "-m", "tests.backends.cpp.test_toolchains"]
    root = __file__.rpartition("tests")[0]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "all sizes agree" in done.stdout


@pytest.mark.full
def test_clang():
    run_with("clang++", "")


@pytest.mark.skipif(not X86, reason="needs AVX2")
@pytest.mark.full
def test_avx2():
    run_with("clang++", "-march=haswell")


@pytest.mark.skipif(not X86 or not shutil.which("g++"), reason="needs g++ on x86-64")
@pytest.mark.full
def test_sanitizers():
    # Without AVX, as on NEON, partial vectors move by memcpy, which the sanitizer can see.
    runtimes = [
        subprocess.run(["g++", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    run_with("g++", f"-march=x86-64 {SANITIZE}", LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")


if __name__ == "__main__":
    torch.manual_seed(0)
    awkward_sizes()
    print("all sizes agree")
