"""Faults of the compiler and the cache end in right results or a clear error."""

import errno
import multiprocessing
import os
import shlex
import stat
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import layerswap as ls
from layerswap import backends, runtime
from layerswap.backends import cache, eager
from layerswap.backends.cpp import build
from tests.trace.interpreted import define

pytestmark = [
    pytest.mark.filterwarnings("error::layerswap.LayerSwapWarning"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
X = torch.linspace(-2, 2, 24).view(4, 2, 3)


def forget(patch):
    """As in a new process."""
    patch.setattr(build, "_loaded", {})
    patch.setattr(build, "_locks", defaultdict(Lock))
    patch.setattr(cache, "_unusable", set())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERSWAP_CACHE", str(tmp_path / "a cache"))
    forget(monkeypatch)
    return cache.directory()


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets CXX to a script that runs `before` and then the real one. Returns a count of its runs."""
    real, script, log = shlex.join(build.compiler()), tmp_path / "my c++", tmp_path / "runs"

    def install(before=""):
        script.write_text(f'#!/bin/sh\necho >> "{log}"\n{before}\nexec {real} "$@"\n')
        script.chmod(0o700)
        log.touch()
        monkeypatch.setenv("CXX", str(script))
        return lambda: len(log.read_text())

    return install


def negating(**how):
    return ls.swap_layers(nn.BatchNorm1d(2, track_running_stats=False), define("batch_norm", "-x"), **how)


def answer():
    return build.load("probe", SOURCE).answer()


def assert_eager_or_error_when_strict(cause):
    with pytest.warns(ls.LayerSwapWarning, match=f"{cause}.*runs eagerly") as caught:
        layer = negating()
        torch.testing.assert_close([layer(X), layer(X)], [-X, -X])
    assert (len(caught), ls.report(layer)[0].backend) == (1, "eager")
    with pytest.raises(ls.BackendError, match=cause):
        negating(strict=True)(X)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("PATH", "", r"no C\+\+ compiler; install"),
        ("CXX", "absent++", "absent"),
        ("CXX", "'g++", "cannot be read"),
    ],
)
def test_no_compiler(monkeypatch, variable, value, cause):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    assert_eager_or_error_when_strict(cause)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo 'fatal error: no stdint.h' >&2; exit 1", "no stdint.h"),
        ("kill -KILL $$", "exit status -9"),
        ("exit 0", "could not be built or loaded"),
        ('for last; do :; done; echo rubbish > "$last"; exit 0', "could not be built or loaded"),
    ],
)
def test_a_failing_compiler_is_tried_once(compiler, script, cause):
    runs = compiler(script)
    assert_eager_or_error_when_strict(cause)
    assert runs() == 1


def test_a_device_without_kernels(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda self: False))
    monkeypatch.delitem(backends.BY_DEVICE, "cpu")
    assert_eager_or_error_when_strict("no kernels for cpu devices")


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_cache_gives_way_to_a_temporary_one(monkeypatch, folder, code):
    def replace(source, target, stock=os.replace):  # permissions would not stop a test that runs as root
        if target.parent == folder:
            raise OSError(code, os.strerror(code))
        stock(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.warns(ls.LayerSwapWarning, match=f"{os.strerror(code)}.*set LAYERSWAP_CACHE"):
        assert answer() == 42
    assert not list(folder.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's mount flags")
def test_a_noexec_cache_gives_way_to_a_temporary_one(monkeypatch, folder):
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.warns(ls.LayerSwapWarning, match="mounted noexec.*set LAYERSWAP_CACHE"):
        assert answer() == 42
    assert not list(folder.iterdir())


def test_no_room_anywhere_is_a_clear_error(monkeypatch):
    def write(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "write", write)
    with pytest.warns(ls.LayerSwapWarning), pytest.raises(ls.BackendError, match="No space left"):
        cache.put("new entry", b"")


def test_a_cache_that_is_a_file(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LAYERSWAP_CACHE", str(tmp_path / "file"))
    with pytest.warns(ls.LayerSwapWarning, match="cannot be used"):
        assert answer() == 42


def test_the_cache_is_private(folder):
    answer()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    folder.chmod(0o777)
    with pytest.warns(ls.LayerSwapWarning, match="others can write"):
        assert cache.directory() != folder


@pytest.mark.parametrize("kept", [0, 20, 4096, -1])
def test_a_truncated_entry_is_built_again(monkeypatch, compiler, folder, kept):
    runs = compiler()
    answer()
    for path in list(folder.iterdir()):
        cache.write(path, path.read_bytes()[:kept])  # a new file, since the old one is mapped
    for _ in range(2):
        forget(monkeypatch)
        assert (answer(), runs()) == (42, 2)


def test_an_interrupt_leaves_nothing_behind_and_the_next_call_works(compiler, folder, tmp_path):
    compiler(f'if mkdir "{tmp_path}/once"; then exec "{sys.executable}" -S -c "raise KeyboardInterrupt"; fi')
    with pytest.raises(KeyboardInterrupt):
        answer()
    assert [path.suffix for path in folder.iterdir()] == [".cpp"]
    assert answer() == 42


def test_each_cpu_and_set_of_flags_has_its_own_entry(monkeypatch, compiler):
    runs = compiler()
    for cpu, flags, expected in [("a", "", 1), ("b", "", 2), ("a", "", 2), ("a", "-O1", 3)]:
        forget(monkeypatch)
        monkeypatch.setattr(build, "cpu_features", lambda cpu=cpu: cpu)
        monkeypatch.setenv("LAYERSWAP_CXXFLAGS", flags)
        assert (answer(), runs()) == (42, expected)


def test_threads_that_need_one_kernel_compile_it_once(compiler):
    runs, layer = compiler(), negating()
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(layer, [X] * 4)), [-X] * 4)
    assert (runs(), ls.report(layer)[0].backend) == (1, "cpp")


def test_processes_may_compile_one_kernel_at_once(compiler, folder):
    compiler("sleep 0.2")
    workers = [
        multiprocessing.get_context("fork").Process(target=lambda: os._exit(answer())) for _ in range(4)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [42] * 4
    assert sorted(path.suffix for path in folder.iterdir()) == [".cpp", ".so"]


def test_a_forked_loader_worker_runs_old_kernels_and_builds_new_ones():
    layer, x = negating(strict=True), torch.randn(64, 2, 4096)
    layer(x)  # large enough to start the threads, which the worker will not inherit

    def collate(_):
        return layer(x), layer(x.double())

    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=collate, multiprocessing_context="fork", timeout=120
    )
    torch.testing.assert_close(list(loader), [(-x, -x.double())])


@pytest.mark.parametrize("backend", ["cpp", "triton"])
@pytest.mark.parametrize(
    ("kind", "body", "make"),
    [
        ("batch_norm", "x * layer.marker_a * marker_p", lambda: nn.BatchNorm1d(2)),
        ("lstm", "gates.sum(0) * layer.marker_a * marker_p, c", lambda: nn.LSTM(3, 2)),
        ("depthwise_conv", "x.sum() * layer.marker_a * marker_p", lambda: nn.Conv1d(2, 2, 3, groups=2)),
    ],
)
def test_no_name_or_option_of_the_users_reaches_the_source(backend, kind, body, make, folder):
    package = pytest.importorskip(f"layerswap.backends.{backend}")
    text = '*/ "\n#error marker ../'
    declared = {"params": {"marker_a": ls.Param()}} | ({"gates": ("i", text)} if kind == "lstm" else {})
    formula = define(kind, body, f"marker_p=1.0, marker_s={text!r}", **declared)
    formula.fn.__name__ = formula.fn.__doc__ = text
    layer, sources = ls.swap_layers(make(), getattr(ls, kind)(**declared)(formula.fn)), []

    def handler(binding, call):
        sources.append(package.source(call))
        return eager.run(call)

    with runtime.intercepted(handler):
        layer(X)
    assert [source.count("marker") for source in sources] == [0]
    assert cache.store(text, ".txt", "").parent == folder
