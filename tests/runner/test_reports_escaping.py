import os
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumatrix.reports.escaping import one_line, pasteable, plain
from gpumatrix.reports.wording import duration
from support.verdicts import HOSTILE, assert_inert

PIECES = [*"#[:-+ \n\r\t\x1b\x85\xa0\udc80'\"\\$a", "##", "::", "--- ", "+++ ", "\x1b[0m", "vso"]
tricky = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tests/a.py::test_b[日本-1]\n\tnext", "tests/a.py::test_b[日本-1]\n\tnext"),
        ("\x1b[31mred\x1b[0m \x1b]0;title\x07", "red "),
        ("a\x00b\x1b\udc80\u202e", r"a\x00b\x1b\udc80\u202e"),
        ("a\r\nb\r::error::c", "a\nb\n: :error::c"),
        ("  ::error::x", "  : :error::x"),
        ("say #\x1b[0m#[error]x", "say ## [error]x"),
        ("--- a\n+++ b\n~~~ c\n^^^ +++\n------", " --- a\n +++ b\n ~~~ c\n ^^^ +++\n------"),
    ],
)
def test_plain(text, expected):
    assert plain(text) == expected


@settings(derandomize=True, max_examples=300, deadline=None)
@given(tricky)
def test_any_text_becomes_inert_and_stays_put(text):
    for made in (plain(text), one_line(text, 9), pasteable(shlex.quote(text))):
        assert_inert(made)
        assert plain(made) == made


def test_bash_reads_a_pasted_command_as_the_original():
    words = [
        HOSTILE.replace("\x00", "").replace("\ud800", ""),
        "a.py::t[##[x]]",
        "it's\n$HOME",
        "\t",
        "##vso[a]",
        "日本",
    ]
    command = pasteable(shlex.join(["printf", r"%s\0", *words]) + ' "a##[b\x1b" c##[d')
    assert_inert(command)
    assert "\n" not in command
    printed = subprocess.run(["bash", "-c", command], capture_output=True, check=True).stdout
    assert printed.split(b"\0")[:-1] == [os.fsencode(word) for word in [*words, "a##[b\x1b", "c##[d"]]


def test_an_ordinary_command_is_left_alone():
    command = "cd sub && X=1 gpumatrix run --test 'a.py::t[it'\"'\"'s]' -- -k \"a or b\""
    assert pasteable(command) == command


def test_durations():
    seconds = (0.04, 9.96, 59.6, 62, 3599.7, 7500)
    assert [duration(each) for each in seconds] == ["0.0s", "10s", "1m00s", "1m02s", "1h00m", "2h05m"]
