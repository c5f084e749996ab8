import os.path
import subprocess
import sys

import cloudpickle
import pytest

from layerswap import LayerSwapError
from layerswap.loading import load_attribute, split_spec


def test_a_module_and_a_dotted_attribute():
    assert load_attribute("os:path.join") is os.path.join


def test_a_drive_letter_is_part_of_the_path():
    assert split_spec(r"C:\my models\net.py:Net.build") == (r"C:\my models\net.py", "Net.build")


def test_a_file_runs_once_for_each_content(tmp_path):
    path = tmp_path / "my models" / "a b.py"
    path.parent.mkdir()
    path.write_text("value = [1]")
    first = load_attribute("my models/a b.py:value", tmp_path)
    assert load_attribute(f"{path}:value") is first
    path.write_text("value = [2]")
    assert load_attribute(f"{path}:value") == [2]


def test_each_folder_has_its_own_siblings(tmp_path):
    path_before = list(sys.path)
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "neighbour.py").write_text(f"name = {name!r}")
        (tmp_path / name / "main.py").write_text("from neighbour import name")
        assert load_attribute(f"{name}/main.py:name", tmp_path) == name
    assert sys.path == path_before


def test_what_a_file_defines_loads_in_a_process_that_lacks_the_file(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "maths.py").write_text("def double(x): return 2 * x")
    (tmp_path / "main.py").write_text(
        "from __future__ import annotations\nimport dataclasses\nfrom parts.maths import double\n"
        "@dataclasses.dataclass\nclass Box:\n    size: int\n"
        "def run(x): return double(Box(x).size)"
    )
    payload = cloudpickle.dumps(load_attribute("main.py:run", tmp_path))
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(21))"
    assert subprocess.check_output([sys.executable, "-c", code], input=payload).strip() == b"42"


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "net.py", r"net\.py:NAME"),
        ("", "net", "neither"),
        ("", "nett.py:a", "no file .* Did you mean 'net.py'"),
        ("model = 1", "net.py:modle", "Did you mean 'model'"),
        ("import os\nbuild = 1", "net.py:zzz", "It has build."),
        ("\nraise ValueError('first\\nsecond')", "net.py:a", r"ValueError: first \(line 2\)"),
        ("def (", "net.py:a", "SyntaxError"),
        ("raise SystemExit(0)", "net.py:a", "__main__"),
        ("from . import b", "net.py:a", "package.module:NAME"),
        ("", "no_such_package.net:a", "Install it"),
    ],
)
def test_errors_take_one_line(source, spec, message, tmp_path):
    (tmp_path / "net.py").write_text(source)
    with pytest.raises(LayerSwapError, match=message) as caught:
        load_attribute(spec, tmp_path)
    assert "\n" not in str(caught.value)
