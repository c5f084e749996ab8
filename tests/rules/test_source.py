"""Rule files as people type them."""

import json
import math
import textwrap

import pytest
import yaml

from layerswap import RuleError
from layerswap.builtin import funnel, l1_norm
from layerswap.rules import Match, Rule, load_rules
from layerswap.rules.typed import MAX_BYTES

CLEAN = """\
rules:
  - match: {kind: batch_norm, name: "layer[34].*"}  # café
    use: l1_norm
    with: {scale: 0.00001}
  - match:
      kernel_size: [7, 7]
    use: funnel
    optional: true
"""
EXPECTED = [
    Rule(Match("batch_norm", ("layer[34].*",)), l1_norm, {"scale": 1e-5}),
    Rule(Match("depthwise_conv", attributes={"kernel_size": (7, 7)}), funnel, optional=True),
]
SAME = {
    **{
        code: CLEAN.encode(code) for code in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")
    },
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "exponent": CLEAN.replace("0.00001", "1e-5"),
    "quoted number": CLEAN.replace("0.00001", "'1e-5'"),
    "yes": CLEAN.replace("true", "Yes"),
    "bare list": textwrap.dedent(CLEAN.removeprefix("rules:\n")),
    "version": "version: 1\n" + CLEAN,
    "document marks": f"---\n{CLEAN}---\n",
    "json": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    "json with a comment": "// mine\n" + json.dumps(yaml.safe_load(CLEAN)),
    "code fence": f"```yaml\n{CLEAN}```\n",
    "class as kind": CLEAN.replace("batch_norm", "BatchNorm"),
    "tuple": CLEAN.replace("[7, 7]", "(7, 7)"),
    "7x7": CLEAN.replace("[7, 7]", "7x7"),
    "dumped tuple": CLEAN.replace("[7, 7]", "!!python/tuple [7, 7]"),
    "harmless tabs": CLEAN.replace(": ", ":\t").replace("\n", "\t\n\t\n"),
    "pasted spaces": CLEAN.replace(" ", "\xa0"),
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        (tmp_path / "r.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_rules("r.yaml")

    return load


@pytest.mark.parametrize("variant", SAME)
def test_variants_give_the_clean_result(load, variant):
    assert load(SAME[variant]) == EXPECTED


def test_names_that_look_like_other_things_stay_as_typed(load):
    (rule,) = load("- match: {name: [1.10, 0, no], after: 2.0}\n  use: keep")
    assert (rule.match.name, rule.match.after) == (("1.10", "0", "no"), ("2.0",))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("010", 10), ("1.E3", 1000), ("-.5", -0.5), (".inf", math.inf), ("Infinity", math.inf)],
)
def test_numbers(load, typed, meant):
    assert load(f"use: batch_renorm\nwith: {{r_max: {typed}}}")[0].options == {"r_max": meant}


def test_anchors_and_merges(load):
    first, second = load("- &a {use: l1_norm, with: {scale: 2}}\n- {with: {scale: 3}, <<: *a}")
    assert (first.options, second.options, second.use) == ({"scale": 2}, {"scale": 3}, l1_norm)


def test_all_problems_are_listed_in_order(load):
    with pytest.raises(RuleError) as caught:
        load("- use: funel\n  optinal: true\n- use: l1_norm\n  with:\n   scale: 1\n   scale: 2\n   scal: 3")
    head, *lines = str(caught.value).splitlines()
    assert head == "4 problems in the rules:"
    expected = [(1, "'funnel'?"), (2, "'optional'?"), (6, "first on line 5."), (7, "'scale'?")]
    for line, (number, hint) in zip(lines, expected, strict=True):
        assert line.startswith(f"  r.yaml:{number}: ") and hint in line


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
REFUSED = {
    "empty": ("# nothing\n", "r.yaml:1: there are no rules"),
    "tab": ("rules:\n\t- use: keep", "r.yaml:2: indent with spaces"),
    "bare glob": ("- match:\n    name: *.bn\n  use: keep", "r.yaml:2: .*glob in quotes"),
    "bare brackets": ("- match: {name: layer[34].*}\n  use: keep", "r.yaml:1: .*glob in quotes"),
    "curly quotes": ("- use: keep\n  match:\n    name: “a.*”", "r.yaml:3: .*curly quotes"),
    "backslash": ('- use: "C:\\my.py:f"', "r.yaml:1: .*single quotes"),
    "no space": ("- use: keep\n  match: {kind:lstm}", "r.yaml:2: .*space after the colon"),
    "no dash": ("- use: keep\n  use: funnel", "r.yaml:2: duplicate key.*lack its '- '"),
    "decimal comma": ("- use: l1_norm\n  with: {scale: 1,5}", "r.yaml:2: .*no option '5'"),
    "no brackets": ("- use: funnel\n  match: {kernel_size: 7,7}", r"r.yaml:2: .*as \[7, 7\]"),
    "no value": ("- use: keep\n  match:\n    name:", "r.yaml:3: name: takes a name"),
    "encoding": ("- use: keep\n  match: {name: café}".encode("cp1252"), "r.yaml:2: .*save the file as UTF-8"),
    "binary": (b"PK\x03\x04 weights", "control character"),
    "two documents": ("- use: keep\n---\n- use: keep", "r.yaml:3: a second YAML document"),
    "python tag": ("- use: !!python/object/apply:print [x]", "r.yaml:1: the tag .* is not allowed"),
    "large": ("#" * (MAX_BYTES + 1), "at most 256 KiB"),
    "aliases": (LAUGHS, "50,000 values once aliases are expanded"),
    "cycle": ("&a [*a]", "alias holds itself"),
    "deep": ("- " * 2000 + "x", "nested more than 32 deep"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_refused(load, fault):
    content, message = REFUSED[fault]
    with pytest.raises(RuleError, match=message):
        load(content)
