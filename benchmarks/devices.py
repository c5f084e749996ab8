"""Time `ls.placement` on 100,000 tensors, and `layerswap devices` on 10 GB checkpoints.

Prints the table in docs/performance.md.
The checkpoints are sparse files, so they need little disk. Peak memory is read as Linux reports it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import layerswap as ls

TENSORS, SIDE = 150, 4096  # 64 MiB each
# A fresh parent, since a child inherits the peak memory of the process that forks it.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def write_torch(path: Path) -> None:
    # Pages that are never touched take no memory, and skip_data leaves holes in the file.
    state = {f"layers.{index}.weight": torch.empty(SIDE, SIDE) for index in range(TENSORS)}
    with torch.serialization.skip_data():
        torch.save({"state_dict": state}, path)


def write_safetensors(path: Path) -> None:
    size = SIDE * SIDE * 4
    entry = {"dtype": "F32", "shape": [SIDE, SIDE]}
    entries = {
        f"layers.{i}.weight": entry | {"data_offsets": [i * size, (i + 1) * size]} for i in range(TENSORS)
    }
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + TENSORS * size)


def command(label: str, *arguments: str) -> tuple[str, str, str]:
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, *arguments])
    return label, f"{time.perf_counter() - start:.1f} s", f"{int(peak) / 1024:.0f} MiB"


def in_process(label: str, model: nn.Module, **options: object) -> tuple[str, str, str]:
    start = time.perf_counter()
    str(ls.placement(model, **options))
    return label, f"{time.perf_counter() - start:.1f} s", ""


def main() -> None:
    rows = [command("`import torch` alone", "-c", "import torch")]
    with tempfile.TemporaryDirectory() as folder:
        for suffix, write in ((".pt", write_torch), (".safetensors", write_safetensors)):
            write(path := Path(folder, f"large{suffix}"))
            label = f"`layerswap devices` on a {path.stat().st_size / 1e9:.0f} GB `{suffix}`"
            rows.append(command(label, "-m", "layerswap", "devices", str(path)))

    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(2, 2) for _ in range(100))) for _ in range(500)))
    rows.append(in_process("`str(ls.placement(model))`, 100,000 tensors", model))
    model[250][50].to("meta")
    rows.append(in_process('The same with `to="cuda"` and one layer astray', model, to="cuda"))
    print("| Case | Time | Peak memory |\n|---|---|---|")
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    main()
