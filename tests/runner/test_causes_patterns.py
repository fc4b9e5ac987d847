"""Skipping alternatives by their words finds just what the regular expressions find."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumatrix.causes.patterns import PatternSet, built_in, vocabulary


def starts(source, text):
    return [match.start() for match in re.finditer(source, text, re.MULTILINE)]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("colou?r", "color"),
        ("gpus? lost", "gpu lost"),
        ("(very ){0,2}slow", "slow"),
        ("(cuda|) error", " error"),
        (r"(cuda|\d)x", "1x"),
        ("memory(?! leak)", "memory full"),
        ("(?<!not )found", "found"),
        (r"\bport\b", "port"),
        (r"a\|b|c\(d", "c(d"),
        ("[|)a]bc|zz", ")bc"),
        ("[]x]yz", "]yz"),
        ("café", "café \udc80"),
        (r"try (\d) of \1", "try 3 of 3"),
    ],
)
def test_syntax_hides_no_match(source, text):
    assert PatternSet([source]).occurs_in(text)
    assert PatternSet([source]).offsets(text, vocabulary(text)) == starts(source, text)


ATOMS = st.sampled_from(["a", "ab", "bc", " ", ".", r"\d", "[ab]", r"\.", "1"])
REPEATS = st.sampled_from(["", "", "?", "{0,2}", "{1,2}", "{2}", "??"])


def expressions(atoms):
    branch = st.lists(st.tuples(atoms, REPEATS).map("".join), min_size=1, max_size=3).map("".join)
    return st.lists(branch, min_size=1, max_size=2).map("|".join)


GROUPS = st.tuples(st.sampled_from(["(", "(?:", "(?!", "(?="]), expressions(ATOMS), st.just(")")).map("".join)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(expressions(ATOMS | GROUPS), st.lists(st.text("abc .1", max_size=8), min_size=5, max_size=10))
def test_any_expression_agrees_with_re(source, texts):
    wording = PatternSet([source])
    for text in texts:
        assert wording.occurs_in(text) == bool(re.search(source, text))


def test_the_built_in_rules_agree_with_re_on_every_message():
    files = (Path(__file__).parent / "data" / "causes").glob("*.jsonl")
    lines = [line for path in files for line in path.read_text(encoding="utf-8").splitlines()]
    texts = [json.loads(line)["text"].lower() for line in lines]
    assert texts
    for rule in built_in().rules:
        whole = "|".join(rule.match.sources)
        for text in texts:
            assert rule.match.offsets(text, vocabulary(text)) == starts(whole, text), text
