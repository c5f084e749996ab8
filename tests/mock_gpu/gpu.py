"""Hands Triton's launches to the mock, and lets tests watch and steer it."""

import contextlib
import ctypes
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher
from triton.compiler import CompiledKernel

from tests.mock_gpu import DEVICES, assemble, ptx

native = ctypes.CDLL("libcuda.so.1")


class State(ctypes.Structure):
    """See native/device.h."""

    _fields_ = [
        (name, ctypes.c_long)
        for name in (
            *("executes", "resident", "serialised", "launches", "waits", "replays", "last_graph"),
            *("tf32_products", "narrow_sums", "asserted"),
        )
    ]


state = State.in_dll(native, "mock_state")


class KernelFault(BaseException):
    """Not an Exception, which the product would take for a kernel that fails, and work around."""


@dataclass
class Launch:
    """A Triton kernel, or an operation of ATen's or cuBLAS's, which has only a name and bytes."""

    name: str
    bytes: int  # of its tensors, each counted once
    grid: tuple = ()
    stream: int = 0
    files: dict | None = None  # what Triton compiled, by file name

    def compiled(self, suffix):
        return Path(self.files[f"{self.name}.{suffix}"])

    @property
    def machine_code(self):
        return _dumped(self.compiled("cubin"), "-res-usage", "-sass")

    @property
    def spilled(self):
        """Bytes of stack for each thread."""
        return _stack(self.compiled("cubin"))


def _stack(cubin):
    return int(re.search(r"STACK:(\d+)", _dumped(cubin, "-res-usage"))[1])


@functools.cache
def _dumped(cubin, *flags):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = {"NVDISASM_PATH": str(tool.parent), "TMPDIR": tempfile.gettempdir()}
    return subprocess.check_output([tool, *flags, cubin], text=True, env=environment)


watchers = []
_compiled = {}  # by the handle of each loaded kernel


@ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 5)
def _note_product(m, n, k, operands, result):
    size = {0: 4, 1: 8}  # by cudaDataType_t
    for launches in watchers:
        launches.append(Launch("cublas", (m + n) * k * size.get(operands, 2) + m * n * size.get(result, 2)))


@contextlib.contextmanager
def watched():
    """Yields the list of launches, which grows as the block runs."""
    watchers.append([])
    try:
        yield watchers[-1]
    finally:
        watchers.pop()


@contextlib.contextmanager
def setting(**values):
    """Change fields of `state` for a block. With `executes=False`, tensors of any size cost nothing."""
    before = {name: getattr(state, name) for name in values}
    try:
        for name, value in values.items():
            setattr(state, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(state, name, value)


def tensors_in(values):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def total_bytes(tensors):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())


def load(function, text):
    """Make `text` the PTX that the handle `function` runs. Returns the memory of its tables."""
    code, tables = assemble.assemble(
        ptx.parse(text), functools.cache(lambda name: native.mock_knows(name.encode()))
    )
    native.mock_load(ctypes.c_void_p(function), code.encode())
    return tables


@functools.cache
def _loaded(function):
    name, files = _compiled[function]
    return load(function, Path(files[f"{name}.ptx"]).read_text())


class _Launcher:
    """Tells the mock which memory a launch was given, since only Python knows where tensors end."""

    def __init__(self, source, metadata):
        self.real = CudaLauncher(source, metadata) if metadata.target.backend == "cuda" else None
        self.names = source.fn.arg_names

    def touched(self, arguments):
        """A norm's launch that only joins partial sums is handed the data too, and leaves it alone."""
        given = dict(zip(self.names, arguments, strict=True))
        if given.get("job") == 1:
            given["streams"] = given["outs"] = None
        return tensors_in(given)

    def __call__(self, x, y, z, stream, function, *arguments):
        (name, files), tensors = _compiled[function], tensors_in(arguments[4:])
        if any(tensor.device.index != torch.cuda.current_device() for tensor in tensors):
            raise KernelFault(f"{name} was given a tensor that is not on the current device")
        for launches in watchers:
            launches.append(Launch(name, total_bytes(self.touched(arguments[4:])), (x, y, z), stream, files))
        if self.real is None:
            assert not state.executes, "ROCm kernels are only compiled"
            return
        if state.executes:
            bounds = [end for tensor in tensors for end in _extent(tensor)]
            for table in _loaded(function):
                bounds += ctypes.addressof(table), ctypes.addressof(table) + len(table)
            native.mock_allow((ctypes.c_uint64 * len(bounds))(*bounds), len(bounds) // 2)
        try:
            self.real(x, y, z, stream, function, *arguments)
        except RuntimeError as error:
            if "kernel fault: " in str(error):
                raise KernelFault(f"{name}: {str(error).partition('kernel fault: ')[2]}") from None
            raise


def install():
    start, target = CudaDriver.__init__, CudaDriver.get_current_target

    def with_our_launcher(driver):
        start(driver)
        driver.launcher_cls = _Launcher

    def current_target(driver):
        is_amd = list(DEVICES)[driver.get_current_device()] == "MI300X"
        return GPUTarget("hip", "gfx942", 64) if is_amd else target(driver)

    def with_spills(kernel, stock=CompiledKernel._init_handles):
        """The driver would read them from the machine code."""
        is_new = kernel.module is None
        stock(kernel)
        if is_new and (cubin := kernel.metadata_group.get(f"{kernel.name}.cubin")):
            kernel.n_spills = _stack(Path(cubin)) // 4

    def note(module, function, name, files, digest):
        _compiled[function] = name, files

    CompiledKernel._init_handles = with_spills
    CudaDriver.__init__, CudaDriver.get_current_target = with_our_launcher, current_target
    triton.knobs.runtime.kernel_load_end_hook.add(note)
    native.mock_watch_products(_note_product)
    state.executes = True
