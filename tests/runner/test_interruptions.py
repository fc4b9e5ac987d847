"""The runner itself is hit."""

import os
import resource
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from gpumatrix.images.engine import connect
from support.marks import SLOW_IN_DOCKER
from support.project import wait_for

BLOCKS_ONCE = """
    @pytest.mark.parametrize("n", range(4))
    def test_n(n):
        with open("ran", "a") as file: print(n, file=file)
        if n == 2 and not Path("blocked").exists():
            subprocess.Popen(["sleep", "1000"], start_new_session=True)
            Path("blocked").touch()
            time.sleep(1000)
"""
HALF = {"test_n[0]": "passed", "test_n[1]": "passed", "test_n[2]": "missing", "test_n[3]": "missing"}


def blocked_run(project, *arguments, **options):
    project.suite(BLOCKS_ONCE)
    process = project.start(*(arguments or ("run", "--out", "out")), **options)
    wait_for((project.root / "blocked").exists)
    wait_for(lambda: sum('"attempt"' in line for line in project.lines("out/events.jsonl")) == 2)
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_ends_the_run_with_reports(anywhere, number):
    process = blocked_run(anywhere)
    process.send_signal(number)
    run = anywhere.finish(process)
    assert (run.code, run.outcomes, anywhere.processes()) == (130, HALF, {})
    assert run.cell["reason"] == "the run was interrupted"


def test_a_test_that_gets_sigterm_just_before_the_run_has_not_crashed(project):
    """As when Slurm ends a job."""
    project.suite("""
        def test_a():
            Path("signalled").touch()
            os.kill(os.getpid(), signal.SIGTERM)
    """)
    process = project.start("run", "--out", "out")
    wait_for((project.root / "signalled").exists)
    time.sleep(0.2)
    process.terminate()
    run = project.finish(process)
    assert (run.code, run.outcomes) == (130, {"test_a": "missing"})


@SLOW_IN_DOCKER
def test_ctrl_c_through_nox_waits_for_the_reports(anywhere):
    anywhere.write("noxfile.py", "import gpumatrix.nox\ngpumatrix.nox.sessions()\n")
    process = blocked_run(anywhere, "--", "--out", "out", program="nox", start_new_session=True)
    os.killpg(process.pid, signal.SIGINT)
    run = anywhere.finish(process)
    assert (run.code, run.outcomes, anywhere.processes()) == (130, HALF, {})


def test_sigterm_to_nox_alone_stops_the_run(project):
    project.write("noxfile.py", "import gpumatrix.nox\ngpumatrix.nox.sessions()\n")
    process = blocked_run(project, "--", "--out", "out", program="nox")
    process.terminate()
    run = project.finish(process)
    assert (run.code, run.outcomes, project.processes()) == (130, HALF, {})


def test_a_killed_run_can_be_reported_and_resumed(anywhere):
    process = blocked_run(anywhere)
    process.kill()
    anywhere.finish(process)
    wait_for(lambda: not anywhere.processes() and not anywhere.containers(), "the agent to notice")
    merged = anywhere.merge("out")
    assert (merged.code, merged.outcomes) == (3, HALF)

    source = anywhere.write("helper.py", "changed = True")
    refused = anywhere.run("--resume")
    assert (refused.code, "the source has changed" in refused.output) == (2, True)
    source.unlink()
    assert anywhere.run("--resume", "--", "-k", "0").code == 2

    resumed = anywhere.run("--resume")
    assert (resumed.code, resumed.cell["counts"]) == (0, {"passed": 4}), resumed
    assert anywhere.run("--resume").code == anywhere.merge("out").code == 0
    assert anywhere.lines("ran") == ["0", "1", "2", "2", "3"]


def test_a_removed_container_is_replaced(in_docker):
    process = blocked_run(in_docker)
    with connect().client() as api:
        api.remove_container(in_docker.containers()[0], force=True)
    run = in_docker.finish(process)
    assert (run.code, run.cell["counts"]) == (0, {"passed": 4}), run
    assert sorted(in_docker.lines("ran")) == ["0", "1", "2", "2", "3"]


@pytest.mark.slow
def test_when_the_engine_goes_the_finished_results_are_kept(in_docker):
    if os.geteuid():
        pytest.skip("no Docker engine to spare: starting a second one needs root")
    script = Path(__file__).parents[2] / ".ci" / "engine"
    with tempfile.TemporaryDirectory() as folder:
        try:
            subprocess.run([script, "start", folder], check=True, capture_output=True)
            in_docker.env["DOCKER_HOST"] = f"unix://{folder}/docker.sock"
            process = blocked_run(in_docker)
        finally:
            subprocess.run([script, "stop", folder], check=True)
        run = in_docker.finish(process)
    assert (run.code, run.outcomes, in_docker.processes()) == (3, HALF, {}), run


def test_a_test_that_kills_the_agent_is_blamed_the_second_time(project):
    project.between_healthy_tests("""
        def test_kills_the_agent():
            pid = os.getpid()
            while b"forkserver" in Path(f"/proc/{pid}/cmdline").read_bytes():
                pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            os.kill(pid, signal.SIGKILL)
            time.sleep(100)
    """)
    outcomes = project.run().outcomes
    assert outcomes == {"test_before": "passed", "test_kills_the_agent": "crashed", "test_after": "passed"}


def test_output_that_cannot_be_written_is_a_clear_error(project):
    project.suite('@pytest.mark.parametrize("n", range(2000))\ndef test_n(n): pytest.skip("x" * 500)')

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    run = project.call("run", "--out", "out", preexec_fn=limit_files)
    assert (run.code, project.processes()) == (3, {})
    assert "Cannot write out/events.jsonl" in run.output


def test_maxfail_stops_the_whole_run(project):
    project.matrix({"groups": {name: {"tests": "tests"} for name in ("first", "second")}})
    project.suite("def test_bad(): assert False\ndef test_slow(): time.sleep(1000)")
    run = project.run("--", "-x")
    assert (run.code, run.statuses) == (1, {"cpu/first": "failed", "cpu/second": "incomplete"})
