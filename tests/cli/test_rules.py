from typer.testing import CliRunner

from layerswap.builtin import FORMULAS
from layerswap.cli import app
from layerswap.rules import shipped_sets


def test_lists_every_set_and_formula_with_a_summary():
    result = CliRunner().invoke(app, ["rules"])
    assert result.exit_code == 0
    sets, _, formulas = result.output.split("\n\n")
    for block, names in ((sets, shipped_sets()), (formulas, FORMULAS)):
        rows = block.splitlines()[2:]
        assert sorted(row.split()[0] for row in rows) == sorted(names)
        assert all(row.endswith(".") for row in rows)
    assert "r_max=3.0, d_max=5.0" in formulas
