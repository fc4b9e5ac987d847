"""`gpumatrix shell -- COMMAND`."""

import os
import signal
import subprocess

import pytest

from support.project import wait_for
from support.terminal import Terminal


def shell(project, *arguments, given=""):
    process = project.start("shell", *arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    return (*process.communicate(given, timeout=project.patience), process.returncode)


def test_the_command_has_the_cell_and_the_streams_to_itself(anywhere):
    anywhere.write("sub/folder/keep", "")
    anywhere.matrix(setup=["echo noise; cat", "export A=from-setup"], workdir="sub/folder")
    script = 'echo "$A $B ${PWD##*/} $1"; cat; echo complaint >&2; exit 7'
    out, errors, code = shell(anywhere, "--env", "B=b", "--", "sh", "-c", script, "sh", "$x '--out", given="piped\n")
    assert (out, code) == ("from-setup b folder $x '--out\npiped\n", 7), errors
    assert "noise" in errors and "complaint" in errors


@pytest.mark.parametrize("keys", [{"setup": "false\ntrue"}, {"setup": "exit 0"}, {"workdir": "absent"}], ids=str)
def test_it_does_not_run_in_a_cell_that_is_not_ready(project, keys):
    project.matrix(**keys)
    out, errors, code = shell(project, "--", "echo", "ran")
    assert (out, code) == ("", 3) and errors.count("the command did not run") == 1, errors


@pytest.mark.slow
def test_on_a_terminal_and_with_mistakes(anywhere):
    with Terminal(anywhere, "shell", "--", "python", "-c", "import os; exit(len(input('say: ')) * os.isatty(1))") as at:
        at.wait_for("say: ")
        at.enter("four")
        assert at.finish().code == 4
    assert shell(anywhere, "--", "no-such-program")[2] == 127
    assert "`gpumatrix shell -- nvidia-smi`" in shell(anywhere, "nvidia-smi")[1]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_command_ends_with_gpumatrix(anywhere, number):
    process = anywhere.start("shell", "--", "sh", "-c", "touch started; exec sleep 999", start_new_session=True)
    wait_for((anywhere.root / "started").exists)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # Ctrl-C goes to them all
    assert anywhere.finish(process).code == 128 + number
    assert anywhere.processes() == {}
