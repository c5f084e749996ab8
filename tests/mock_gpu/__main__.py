"""Run Python on the mock GPU. With `--idle` first, launches do nothing, which leaves the host's time."""

import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.mock_gpu import DEVICES

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# Apart from the user's caches, since a verdict of the mock says nothing about a GPU.
CACHE = Path(os.environ.get("MOCK_GPU_CACHE", ROOT / ".pytest_cache" / "mock-gpu")).absolute()
FLAGS = ["-std=c++20", "-O2", "-ftree-vectorize", "-march=native", "-fPIC", "-fvisibility=hidden", "-w"]
FLAGS += ["-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-frounding-math", "-fno-math-errno"]


def headers():
    """CUDA's, from the wheels that torch and Triton bring. Only Triton's has crt/."""
    site = Path(importlib.util.find_spec("triton").origin).parents[1]
    return [site / "nvidia" / "cu13" / "include", site / "triton" / "backends" / "nvidia" / "include"]


def build():
    sources = sorted((HERE / "native").iterdir())
    content = repr([FLAGS, headers(), [source.read_bytes() for source in sources]])
    library = CACHE / hashlib.sha256(content.encode()).hexdigest()[:16] / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as work, ThreadPoolExecutor(2) as pool:
            compiler = ["g++", *FLAGS, *(f"-I{folder}" for folder in headers())]
            units = [source for source in sources if source.suffix == ".cpp"]
            list(pool.map(lambda unit: subprocess.run([*compiler, "-c", unit], cwd=work, check=True), units))
            link = ["g++", "-shared", f"-Wl,-soname,{library.name}", "-o", library.name]
            subprocess.run([*link, *Path(work).glob("*.o")], cwd=work, check=True)
            Path(work, library.name).replace(library)
    return library


def main(arguments):
    library, idle = build(), arguments[:1] == ["--idle"]
    path = [HERE / "site", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {
        "MOCK_GPU_DEVICES": " ".join(str(number) for device in DEVICES.values() for number in device),
        "MOCK_GPU_IDLE": "1" * idle,
        "LD_PRELOAD": library,
        "DISABLE_ADDMM_CUDA_LT": 1,  # the mock has no cuBLASLt
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "LAYERSWAP_CACHE": CACHE / ("idle" if idle else "layerswap"),
        "TRITON_LIBCUDA_PATH": library.parent,
        "TRITON_CACHE_DIR": CACHE / "triton",
        "TORCHINDUCTOR_CACHE_DIR": CACHE / "inductor",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": 0,  # it loads machine code, and the mock needs the PTX
    }
    untuned = {"LAYERSWAP_TUNE": "0"}  # its clock means little, and the timed runs would take minutes
    environment = untuned | os.environ | {name: str(value) for name, value in settings.items()}
    os.execve(sys.executable, [sys.executable, *arguments[idle:]], environment)


if __name__ == "__main__":
    main(sys.argv[1:])
