"""Help, the version, and completion in a real shell."""

import re
import shlex
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from gpumatrix.cli.parser import COMMANDS, flags_by_command, parse

DOCS = Path(__file__).parents[2] / "docs"


def test_the_version_is_the_packages(project):
    assert project.call("--version").output == f"gpumatrix {metadata.version('gpumatrix')}\n"


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit):
        parse([*filter(None, [name]), "--help"])
    examples = re.findall(r"^  gpumatrix (.*?)(?:  .*| > .*)?$", capsys.readouterr().out, re.MULTILINE)
    assert examples
    for example in examples:
        assert name in ("", parse(shlex.split(example)).command)


@pytest.mark.parametrize(
    ("words", "said"),
    [(["help"], "usage: gpumatrix"), (["help", "audit"], "--strict"), (["init", "."], "`gpumatrix init --help`")],
)
def test_the_way_to_help(project, words, said):
    assert said in project.call(*words).output


def test_the_manual_has_every_command_and_flag():
    assert [name for name in COMMANDS if f"| `{name}" not in (DOCS / "commands.md").read_text()] == []
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    assert {flag for flags in flags_by_command().values() for flag in flags if flag not in manual} == set()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("gpumatrix pl", ["plan"]),
        ("gpumatrix run --changed", ["--changed-since"]),
        ("gpumatrix run --target ", ["cpu"]),
        ("gpumatrix run --matrix other.yaml --group ", ["a", "b"]),
        ("gpumatrix ci git", ["github", "gitlab"]),
    ],
)
def test_bash_completes(project, typed, offered):
    project.write("other.yaml", "{version: 1, targets: {t: {gpu: any}}, groups: {a: {tests: t}, b: {tests: t}}}")
    script = """
        eval "$(gpumatrix completion bash)"
        COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
        $(complete -p gpumatrix | sed 's/.*-F \\([^ ]*\\).*/\\1/') gpumatrix
        echo "${COMPREPLY[@]}"
    """
    done = subprocess.run(["bash", "-c", script, "-", typed], cwd=project.root, env=project.env, capture_output=True)
    assert sorted(done.stdout.decode().split()) == offered, done.stderr
