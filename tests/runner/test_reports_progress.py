import io
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from gpumatrix.events.types import Outcome
from gpumatrix.reports.progress import BriefDisplay, LineDisplay, Progress, open_progress
from gpumatrix.reports.stream import SafeStream
from support.project import wait_for
from support.verdicts import HOSTILE, assert_inert

RUN = """
import os, sys, time
from gpumatrix.events.types import Outcome
from gpumatrix.reports.progress import open_progress
sys.stdin.read()
with open_progress(sys.stdout, os.environ) as progress:
    progress.build_started("hopper", None)
    progress.build_line("Collecting six\\nCollecting torch")
    time.sleep(0.15)
    progress.tick()
    progress.build_finished(True)
    progress.cell_started("hopper/dcp", 2)
    progress.test_started("hopper/dcp", 0, "test_slow[bold]")
    progress.test_finished("hopper/dcp", 1, "test_bad[\\u65e5\\x1b[2J]", Outcome.FAILED, True)
    time.sleep(0.15)
    progress.tick()
    progress.cell_finished("hopper/dcp", 3)
print("summary")
print("rich" in sys.modules, file=sys.stderr)
"""


def start(stdout, **variables):
    environ = {"TERM": "xterm", "PYTHONIOENCODING": "utf-8", "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", RUN], stdin=pipe, stdout=stdout, stderr=pipe, env=environ)


def on_a_terminal(**variables):
    """What the terminal got, and whether rich was imported."""
    ours, theirs = pty.openpty()
    process = start(theirs, **variables)
    os.close(theirs)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    return shown.decode(), errors == b"True\n"


def test_lines_and_the_heartbeat():
    stream, now = io.StringIO(), 0.0
    with Progress(LineDisplay(SafeStream(stream)), lambda: now) as progress:
        progress.cell_started("ada/dcp", None)
        progress.cell_started("ada/dcp", 3)
        progress.test_started("ada/dcp", 0, "hangs")
        now = 10.0
        progress.test_started("ada/dcp", 1, "bad")
        progress.test_finished("ada/dcp", 1, "bad", Outcome.FAILED, False)
        progress.test_finished("ada/dcp", 1, "bad", Outcome.CRASHED, True)
        progress.test_started("ada/dcp", 1, "good")
        for now in (29.0, 31.0, 45.0):  # noqa: B007
            progress.tick()
        progress.test_finished("ada/dcp", 1, "good", Outcome.PASSED, True)
        progress.cell_finished("ada/dcp", 62)
        now = 100.0
        progress.tick()
    assert stream.getvalue().splitlines() == [
        "[ada/dcp] collecting",
        "[ada/dcp] running 3 tests",
        "[ada/dcp] failed, will retry: bad",
        "[ada/dcp] CRASHED bad",
        "[ada/dcp] 1/3 after 31s: 1 crashed; running for 31s: hangs",
        "[ada/dcp] finished in 1m02s: 1 crashed, 1 passed",
    ]


def test_a_pipe_gets_no_line_for_a_green_cell_and_a_rarer_heartbeat_for_the_oldest_test():
    stream, now = io.StringIO(), 0.0
    with Progress(BriefDisplay(SafeStream(stream)), lambda: now) as progress:
        for now, label in enumerate(["old", "young"]):  # noqa: B007
            progress.cell_started(label, 1)
            progress.test_started(label, 0, "test")
        for now in range(200):  # noqa: B007
            progress.tick()
        progress.test_finished("young", 0, "test", Outcome.PASSED, True)
        progress.cell_finished("young", now)
    assert [line.split(";")[0] for line in stream.getvalue().splitlines()] == [
        "[old] 0/1 after 1m00s",
        "[old] 0/1 after 3m00s",
    ]


def test_a_quiet_build_keeps_its_job_alive_and_shows_its_log_once_it_fails():
    stream, now = io.StringIO(), 0.0
    with Progress(LineDisplay(SafeStream(stream)), lambda: now) as progress:
        progress.build_started("ada", Path("ada.log"))
        progress.build_line("Step 1/2\nnvcc kernel.cu\n")
        now = 31.0
        wait_for(lambda: "31s" in stream.getvalue())
        progress.build_finished(False)
    assert stream.getvalue().splitlines() == [
        "[ada] preparing the image (log: ada.log)",
        "[ada] preparing the image for 31s: nvcc kernel.cu",
        "[ada] Step 1/2",
        "[ada] nvcc kernel.cu",
        "[ada] the image could not be prepared (log: ada.log)",
    ]


def test_threads_lose_no_count_and_red_lines_are_capped():
    stream = io.StringIO()

    def work(worker):
        for _ in range(2000):
            progress.test_started("a", worker, "t")
            progress.test_finished("a", worker, "t", Outcome.FAILED, True)

    with open_progress(stream, {}) as progress:
        progress.cell_started("a", 8000)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        progress.cell_finished("a", 1)
    assert stream.getvalue().count("FAILED") == 20
    assert stream.getvalue().endswith("further failures are left to the report\n[a] finished in 1.0s: 8,000 failed\n")


def test_users_text_stays_text_on_an_ascii_stream():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with open_progress(stream, {"CI": "true"}) as progress:
        progress.say(HOSTILE + "日")
        progress.build_started(HOSTILE, Path(HOSTILE))
        progress.build_line(HOSTILE)
        progress.build_finished(False)
        progress.cell_started(HOSTILE, 1)
        progress.test_finished(HOSTILE, 0, HOSTILE, Outcome.FAILED, True)
        progress.cell_finished(HOSTILE, 1)
    shown = stream.buffer.getvalue().decode()
    assert_inert(shown)
    assert "\\u65e5" in shown


def test_a_closed_pipe_does_not_break_the_run():
    reader, writer = os.pipe()
    process = start(writer)
    os.close(writer)
    os.close(reader)
    assert process.communicate(timeout=60)[1] == b"False\n"
    assert process.returncode == 0


def test_a_terminal_gets_a_live_display():
    shown, imported_rich = on_a_terminal()
    assert imported_rich
    assert "\x1b[31m[hopper/dcp] FAILED test_bad[日]" in shown
    assert " 1/2 " in shown
    assert ("Collecting six" in shown, "Collecting torch" in shown) == (False, True)
    assert "[hopper] prepared the image in" in shown
    assert "test_slow[bold]" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # the cursor is back


def test_a_terminal_without_colour_or_unicode():
    shown, _ = on_a_terminal(NO_COLOR="1", PYTHONIOENCODING="ascii")
    assert "hopper/dcp ######....... 1/2" in shown
    assert "\x1b[0m" not in shown


@pytest.mark.parametrize("variables", [{"TERM": "dumb"}, {"CI": "true"}])
def test_a_dumb_terminal_and_ci_get_lines(variables):
    shown, imported_rich = on_a_terminal(**variables)
    assert not imported_rich
    assert "\x1b" not in shown
    assert ("[hopper/dcp] running 2 tests" in shown) == ("CI" in variables)
    assert "[hopper/dcp] FAILED" in shown
