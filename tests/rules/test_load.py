import dataclasses
import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from torch import nn

from layerswap import RuleError
from layerswap.builtin import FORMULAS, l1_norm, peephole
from layerswap.rules import KEEP, Match, Rule, load_rules, shipped_sets
from layerswap.rules.match import MATCH_KEYS
from layerswap.rules.parse import KINDS, RULE_KEYS

L1 = Rule(Match("batch_norm"), l1_norm)


@pytest.mark.parametrize(
    "spelling",
    [
        l1_norm,
        "l1_norm",
        "layerswap.builtin:l1_norm",
        [l1_norm],
        ("l1_norm",),
        L1,
        [L1],
        {"use": l1_norm},
        {"version": 1, "rules": [{"match": {"kind": "BatchNorm"}, "use": "l1_norm", "with": None}]},
    ],
)
def test_spellings(spelling):
    assert load_rules(spelling) == [L1]


def test_a_list_mixes_dicts_formulas_and_sets():
    rules = load_rules([{"match": {"name": "stem.*"}, "use": "keep"}, peephole, "zoneout", "stock_all"])
    assert [rule.use for rule in rules[:3]] == [KEEP, peephole, FORMULAS["zoneout"]]
    assert [rule.where for rule in rules[:3]] == ["rule 1", "rule 2", "rule 3"]
    assert {(rule.match.kind, rule.optional) for rule in rules[3:]} == {(kind, True) for kind in KINDS}
    with pytest.raises(dataclasses.FrozenInstanceError):
        rules[0].optional = True


def test_options_take_the_type_of_their_default():
    first, second = load_rules(
        [
            {"use": "batch_renorm", "with": {"r_max": 2, "d_max": "1e-5"}},
            {"use": "ghost_norm", "with": {"chunk_size": 8}},
        ]
    )
    assert repr(first.options) == "{'r_max': 2.0, 'd_max': 1e-05}"
    assert second.options == {"chunk_size": 8}


def test_switches():
    norm, cell = load_rules(
        [{"use": l1_norm, "sync": False, "fold": True}, {"use": "slstm", "restart_states": True}]
    )
    assert (norm.sync, norm.fold, norm.restart_states) == (False, True, False)
    assert (cell.sync, cell.fold, cell.restart_states) == (None, False, True)


def test_a_factory_gets_its_options_as_they_are():
    options = {"approximate": "1e-5", "anything": [object()]}
    (rule,) = load_rules({"match": {"type": nn.ReLU}, "use": "torch.nn:GELU", "with": options})
    assert (rule.match, rule.use, rule.options) == (Match(type=(nn.ReLU,)), nn.GELU, options)


def test_a_python_file_is_found_beside_the_rule_file(tmp_path):
    folder = tmp_path / "my rules"
    folder.mkdir()
    (folder / "my layers.py").write_text(
        "import layerswap as ls\nmine = ls.batch_norm(lambda x, layer: x * 7)"
    )
    (folder / "a b.yaml").write_text("# mine\n- use: my layers.py:mine\n")
    (rule,) = load_rules(str(folder / "a b.yaml"))
    assert (rule.use(2, None), rule.match.kind, rule.where) == (14, "batch_norm", f"{folder / 'a b.yaml'}:2")


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (None, "there are no rules"),
        ([], "there are no rules"),
        ([3], "rule 1: a rule is a mapping"),
        ("stok", "Did you mean 'stock'"),
        ("mine.py", "mine.py:my_formula"),
        ("rules:\n- use: keep", "not read from a string"),
        (Path("absent.yaml"), "cannot read the rule file absent.yaml"),
        ("absent.py:norm", "there is no file"),
        ({"rule": []}, "Did you mean 'rules'"),
        ({"version": 2, "rules": [{"use": "absent.py:norm"}]}, "version 2.*upgrade layerswap"),
        ({"version": "one", "rules": ["stock"]}, "write version: 1"),
        ({"match": {}}, "needs use:"),
        ({"use": "l1norm"}, "Did you mean 'l1_norm'"),
        ({"use": l1_norm, "match": None}, "match: takes a mapping"),
        ({"use": l1_norm, "name": "a"}, "'name' belongs inside match:"),
        ({"use": l1_norm, "match": {"optional": True}}, "belongs beside match:"),
        ({"use": l1_norm, "match": {"nmae": "a"}}, "Did you mean 'name'"),
        ({"use": l1_norm, "match": {"momentun": 0.1}, "optional": True}, "Did you mean 'momentum'"),
        ({"use": l1_norm, "match": {"name": []}}, "a name or a list of names"),
        ({"use": l1_norm, "match": {"kind": "lstm"}}, "matches lstm, but l1_norm is for batch_norm"),
        ({"use": l1_norm, "match": {"kind": "BatchNorm2d"}}, "write type: BatchNorm2d"),
        ({"use": l1_norm, "match": {"kind": "bach_norm"}}, "Did you mean 'batch_norm'"),
        ({"use": l1_norm, "with": {"scal": 1}}, "Did you mean 'scale'"),
        ({"use": l1_norm, "with": {"scale": "1,5"}}, "takes float values, not '1,5'"),
        ({"use": l1_norm, "optional": "maybe"}, "true or false"),
        ({"use": peephole, "sync": True}, "only for batch_norm"),
        ({"use": "keep", "with": {"a": 1}}, "takes no options"),
        (l1_norm.fn, "l1_norm is not a formula. Decorate it"),
        ({"match": {"type": "ReLU"}, "use": nn.GELU()}, "not an instance of GELU"),
    ],
)
def test_errors(rules, message):
    with pytest.raises(RuleError, match=message):
        load_rules(rules)


def test_a_misspelt_path_gets_a_suggestion(tmp_path):
    (tmp_path / "rules.yaml").touch()
    with pytest.raises(RuleError, match=r"Did you mean '.*rules\.yaml'"):
        load_rules(str(tmp_path / "rules.yml"))


@pytest.fixture(scope="module")
def schema():
    return json.loads((shipped_sets()["stock"].parent / "rules.schema.json").read_text())


@pytest.mark.parametrize("name", shipped_sets())
def test_shipped_sets_load_and_fit_the_schema(name, schema):
    assert load_rules(name)
    jsonschema.validate(yaml.safe_load(shipped_sets()[name].read_text()), schema)


def test_the_schema_knows_what_the_loader_knows(schema):
    match = schema["$defs"]["match"]["properties"]
    assert tuple(schema["$defs"]["rule"]["properties"]) == RULE_KEYS
    assert (tuple(match), tuple(match["kind"]["enum"])) == (MATCH_KEYS, KINDS)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate([{"use": "keep", "optinal": True}], schema)
