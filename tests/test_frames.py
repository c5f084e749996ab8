"""Errors and warnings show the user's own lines."""

import inspect
import warnings

import pytest
import torch
from torch import nn

import layerswap as ls

CELL = """import layerswap as ls
from torch import nn
@ls.batch_norm
def nchw(x, layer):
    return x - x.mean([0, 2, 3])
@ls.batch_norm
def ordered(x, layer):
    return x.sort(1).values
"""


def test_in_ipython_an_error_is_a_few_lines(shell, capsys):
    shell.run_cell(CELL, store_history=True)
    result = shell.run_cell("ls.swap_layers(nn.BatchNorm2d(3), nchw)", store_history=True)
    assert isinstance(result.error_in_exec, ls.FormulaError)
    call, line, message, shapes = capsys.readouterr().out.strip().splitlines()
    assert call == "In[2]:1  ls.swap_layers(nn.BatchNorm2d(3), nchw)"
    assert line == "In[1]:5  return x - x.mean([0, 2, 3])"
    assert message.startswith("FormulaError: In[1]:5: nchw fails") and shapes.endswith("x is [N, S].")
    with pytest.warns(ls.LayerSwapWarning, match=r"^In\[1\]:8: ordered cannot run"):
        shell.run_cell("ls.swap_layers(nn.BatchNorm2d(3), ordered)")


def test_a_short_traceback_keeps_the_users_error_behind_it():
    try:
        try:
            {}["missing"]
        except KeyError as cause:
            raise ls.ExportError("the model does not export") from cause
    except ls.ExportError as error:
        lines = error._render_traceback_()
    assert lines[0].endswith('{}["missing"]') and lines[1] == "KeyError: 'missing'"
    assert lines[-1] == "ExportError: the model does not export"


def test_warnings_point_at_the_callers_line(monkeypatch):
    ordered = ls.batch_norm(lambda x, layer: x.sort(1).values)
    model = nn.Sequential(nn.BatchNorm1d(3))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first = inspect.currentframe().f_lineno + 1
        ls.swap_layers(model, ordered)
        ls.swap_layers(model, ls.batch_norm(lambda x, layer: x * 1.0625))(torch.ones(2, 3))
        model[0] = None
    ours = [(w.filename, w.lineno - first) for w in caught if issubclass(w.category, ls.LayerSwapWarning)]
    assert ours == [(__file__, 0), (__file__, 1), (__file__, 2)]
