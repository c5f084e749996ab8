"""Each use of a private name of torch's has a test in this folder, which fails when torch changes it."""

import ast
import re
from pathlib import Path

import pytest

import layerswap as ls
from layerswap import torch_private

FEATURES = sorted(set(Path(torch_private.__file__).parent.glob("[a-z]*.py")))


@pytest.mark.parametrize("file", FEATURES, ids=lambda file: file.stem)
def test_each_has_a_test(file):
    tree, tests = (
        ast.parse(file.read_text()),
        "".join(map(Path.read_text, Path(__file__).parent.glob("*.py"))),
    )
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    names += [node.target.id for node in tree.body if isinstance(node, ast.AnnAssign)]
    assert [
        name for name in names if name[0] != "_" and not re.search(rf"\b{file.stem}\.{name}\b", tests)
    ] == []


def test_a_name_that_is_gone_costs_only_its_own_feature():
    gone = torch_private.private("torch._C._no_such_function")
    with pytest.raises(ls.LayerSwapError, match=r"needs torch\._C\._no_such_function"):
        gone()
