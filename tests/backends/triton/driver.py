"""A stand-in for the CUDA driver: launches on meta tensors compile for a real architecture and run nothing.

The compiler cannot share a process with the interpreter, so tests reach it through `in_compiler`.
"""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

# Processors and bytes of shared memory of an A100, an A10, an H100 and an RTX 5090.
ARCHITECTURES = {80: (108, 166_912), 86: (72, 101_376), 90: (132, 232_448), 120: (170, 101_376)}


@dataclasses.dataclass
class Launch:
    name: str
    grid: tuple
    bytes: int  # of the tensors that it reads or writes, each counted once
    warps: int
    shared: int
    registers: int
    spilled: int  # bytes of stack for each thread
    wide_loads: int  # 128-bit loads from global memory in the machine code
    narrow_loads: int
    wide_stores: int
    mma: int  # tensor-core instructions


def _tensors(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _used_pointers(metadata):
    """For each pointer among a kernel's arguments, whether the optimised code still uses it."""
    from triton.runtime.cache import get_cache_manager

    text = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ttir")).read_text()
    header, body = text[text.index("tt.func public") :].split("\n", 1)
    names = set(re.findall(r"%[\w.]+", body))
    return [name in names for name in re.findall(r"(%[\w.]+): !tt\.ptr", header)]


def _inspect(binary):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        tool = Path(knobs.nvidia.cuobjdump.path)
        env = {**os.environ, "NVDISASM_PATH": str(tool.parent)}
        command = [tool, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, capture_output=True, check=True, text=True, env=env).stdout
    loads = re.findall(r"\b(?:LDG|LDGSTS)\.\S+", text)
    wide = sum(".128" in load or ".256" in load for load in loads)
    return {
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", text)[1]),
        "wide_loads": wide,
        "narrow_loads": len(loads) - wide,
        "wide_stores": len(re.findall(r"\bSTG\.\S*(?:128|256)", text)),
        "mma": len(re.findall(r"\b[HD]G?MMA\b", text)),
    }


class Driver:
    """Each architecture is a device of its own, since Triton caches kernels by device."""

    def __init__(self, arch):
        self.arch, self.utils, self.launches = arch, self, []

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.arch, 32)

    def get_device_properties(self, device):
        processors, shared = ARCHITECTURES[device]
        return {"multiprocessor_count": processors, "max_shared_mem": shared, "max_num_regs": 65_536}

    def load_binary(self, name, binary, shared, device):
        facts = _inspect(binary)
        return name, facts, facts["registers"], facts["spilled"] // 4, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        used = _used_pointers(metadata)

        def launch(x, y, z, stream, facts, *args):
            from triton.runtime import driver

            assert 0 < x < 2**31 and 0 < min(y, z) <= max(y, z) < 2**16, f"CUDA refuses the grid {x, y, z}"
            pointers = zip(_tensors(args), used, strict=True)
            size = sum({id(tensor): tensor.nbytes for tensor, is_used in pointers if is_used}.values())
            made = Launch(metadata.name, (x, y, z), size, metadata.num_warps, metadata.shared, **facts)
            driver.active.launches.append(made)

        return launch


@contextlib.contextmanager
def compiling(arch):
    """Yields the list of launches. A kernel that needs too much shared memory raises `OutOfResources`."""
    from triton.runtime import driver

    driver.set_active(Driver(arch))
    yield driver.active.launches


def in_compiler(module, *args):
    """The JSON on the last line that `python -m module args` prints, in a process without the interpreter."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *args]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])
