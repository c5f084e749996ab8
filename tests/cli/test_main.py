import subprocess
import sys

import pytest
from typer.testing import CliRunner

from layerswap import LayerSwapError
from layerswap.cli import app

HELP = """
import sys
from typer.testing import CliRunner
from layerswap.cli import app

commands = [[command.callback.__name__, "--help"] for command in app.registered_commands]
for arguments in (["--help"], ["-h"], ["--version"], *commands):
    result = CliRunner().invoke(app, arguments, prog_name="layerswap")
    assert result.exit_code == 0 and "layerswap" in result.output, arguments
assert "torch" not in sys.modules
"""


def test_help_does_not_import_torch():
    subprocess.run([sys.executable, "-c", HELP], check=True)


@pytest.mark.parametrize("command", ["plan", "verify", "bench", "devices", "export -o m.onnx --input 2"])
def test_rules_are_given_once_in_either_spelling(command):
    for rules, message in ((["stock", "--rules", "stock"], "once"), (["--rules", ""], "empty")):
        with pytest.raises(LayerSwapError, match=message):
            CliRunner().invoke(app, [*command.split(), "torch.nn:ReLU", *rules], catch_exceptions=False)
