"""Help, the version, and completion in a real shell."""

import re
import shlex
import subprocess
import sys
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


def test_the_reference_has_every_command_and_flag():
    sections = re.split(r"^## (\w+)$", (DOCS / "reference/commands.md").read_text(), flags=re.MULTILINE)
    text_of = dict(zip(sections[1::2], sections[2::2], strict=True))
    for name, flags in flags_by_command().items():
        assert [flag for flag in flags if flag not in sections[0] + text_of[name]] == []


def imported_by(project, *words):
    """The packages of gpumatrix, and the files of its commands."""
    script = f"""
import atexit, sys
from gpumatrix.cli import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main({list(words)})"""
    done = subprocess.run([sys.executable, "-c", script], cwd=project.root, env=project.env, capture_output=True)
    return set(re.findall(r"\bgpumatrix\.((?:commands\.)?\w+)", done.stderr.decode()))


def test_help_loads_every_command_and_none_of_their_machinery(project):
    light = {"cli", "commands", "errors", "matrix"}
    assert imported_by(project, "--help") - light == {f"commands.{name}" for name in COMMANDS}


def test_a_run_loads_no_other_commands_machinery(project):
    project.suite("def test_a(): pass")
    imported = imported_by(project, "run", "--python", sys.executable)
    assert {"execution", "output"} <= imported
    assert not imported & {"adopt", "ci", "remote", "commands.plan", "commands.submit"}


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
