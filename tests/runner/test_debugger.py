"""pdb inside a cell's container, typed at through a real terminal."""

import os
import re
import signal
from subprocess import PIPE

import pytest

from support.marks import SLOW_IN_DOCKER
from support.project import wait_for
from support.terminal import Terminal

PROMPT = r"\(Pdb\) "
SECRET = "a-token-for-nobody"
UP, LEFT = "\x1b[A", "\x1b[D"


def run(project, *arguments):
    return Terminal(project, "run", "--out", "out", *arguments)


def ask(terminal, line):
    terminal.enter(line)
    terminal.wait_for("\n")  # readline may draw the last prompt again
    return terminal.wait_for(PROMPT)


def test_pdb_is_a_real_prompt_in_the_cell(anywhere):
    project = anywhere
    project.env["TOKEN"] = SECRET
    project.matrix(setup="export FROM_SETUP=ready", secrets=["TOKEN"], workers=2, timeout="1s")
    project.suite("""
        @pytest.fixture(scope="session")
        def server():
            yield
            Path("torn-down").touch()
        def test_fails():
            print("before", "the failure")
            answer = 6 * 7
            assert answer == 0
        def test_hangs(server):
            depth = "deep"
            time.sleep(2.5)  # past its timeout
            Path("hanging").touch()
            while True: time.sleep(0.01)
        def test_never_reached(): pass
    """)
    with run(project, "--", "--pdb") as terminal:
        shown = terminal.wait_for(PROMPT)
        assert "[cpu/unit] tests/test_suite.py::test_fails: in the debugger" in shown
        assert "before the failure" in shown and "assert 42 == 0" in shown
        assert "('ready', '***')" in ask(terminal, "p os.environ['FROM_SETUP'], os.environ['TOKEN']")
        assert "43" in ask(terminal, "p answer + 1")
        assert "63" in ask(terminal, f"{UP}{LEFT}2")
        terminal.resize(30, 77)
        assert "columns=77, lines=30" in ask(terminal, "p os.get_terminal_size()")
        terminal.enter("p print('asl' + 'eep'), time.sleep(999)")
        terminal.wait_for("asleep")
        terminal.control("c")
        assert "KeyboardInterrupt" in terminal.wait_for(PROMPT)
        terminal.enter("c")

        wait_for((project.root / "hanging").exists)
        terminal.wait_for(r"1/3.*test_hangs")
        terminal.control("c")
        terminal.wait_for(PROMPT)
        assert "'deep'" in ask(terminal, "p depth")
        terminal.enter("q")
        finished = terminal.finish()
    assert finished.code == 130, finished
    assert finished.outcomes["test_fails"] == finished.outcomes["test_hangs"] == "failed"
    assert finished.outcomes["test_never_reached"] == "missing"
    assert (project.root / "torn-down").exists() and SECRET not in finished.output
    assert project.processes() == {}


@SLOW_IN_DOCKER
def test_breakpoints_take_turns_while_time_stands_still(anywhere):
    project = anywhere
    project.matrix(workers=2, timeout="4s")
    project.suite("""
        @pytest.mark.parametrize("name", ["one", "two"])
        def test_stops(name, capfd):
            Path(name).touch()
            breakpoint()
            print("after", name)
            assert capfd.readouterr().out == f"after {name}\\n"
    """)
    with run(project) as terminal:
        first = terminal.wait_for(PROMPT)
        wait_for(lambda: (project.root / "one").exists() and (project.root / "two").exists())
        first += ask(terminal, "p time.sleep(5.5), name * 2")
        terminal.enter("c")
        second = terminal.wait_for(PROMPT) + ask(terminal, "p name * 2")
        terminal.enter("c")
        finished = terminal.finish()
    assert finished.code == 0, finished
    seen = {(name, turn) for name in ("one", "two") for turn in (first, second) if f"[{name}]: in the" in turn}
    assert len(seen) == 2 and all(name * 2 in turn for name, turn in seen), finished
    assert all(result["duration"] < 5 for result in finished.results.values())


def test_ctrl_d_under_trace_is_not_a_pass(project):
    """pytest itself counts that test as passed, though none of it ran."""
    project.suite("import logging\ndef test_a():\n    print('step', 'ped'); logging.info(6 * 7)\n    assert False")
    with run(project, "--trace", "--log-cli-level=INFO") as terminal:
        terminal.wait_for(PROMPT)
        assert re.search(r"step ped\nINFO .* 42\n", ask(terminal, "n"))
        terminal.control("d")
        finished = terminal.finish()
    assert finished.code == 130 and finished.results["test_a"]["message"] == "the debugger was quit", finished


def test_without_a_terminal_nothing_waits(project):
    project.write("pytest.ini", "[pytest]\naddopts = --pdb")
    project.between_healthy_tests("""
        def test_stops():
            try:
                breakpoint()
            except Exception:
                pass
    """)
    finished = project.run()
    assert finished.outcomes == {"test_before": "passed", "test_stops": "failed", "test_after": "passed"}
    assert "this run has no terminal for the debugger" in finished.results["test_stops"]["message"]
    refused = project.run("--", "--pdb")
    assert refused.code == 2 and "need a terminal" in refused.output


@pytest.mark.parametrize("victim", ["worker", "gpumatrix", pytest.param("agent", marks=pytest.mark.slow)])
def test_the_terminal_is_restored_whatever_dies(project, victim):
    project.suite("def test_stops(): breakpoint(); pass")
    project.write(
        "outer.py",
        """
        import subprocess, sys
        run = subprocess.Popen([sys.executable, "-m", "gpumatrix", "run", "--out", "out"])
        open("pid", "w").write(str(run.pid))
        print("ended with", run.wait())
        input()
        """,
    )
    with Terminal(project, program="outer") as terminal:
        terminal.wait_for(PROMPT)
        assert not terminal.is_ordinary
        if victim == "worker":
            terminal.enter("p os.abort()")
        elif victim == "gpumatrix":
            os.kill(int(project.lines("pid")[0]), signal.SIGKILL)
        else:
            (agent,) = (pid for pid, command in project.processes().items() if command.endswith("boot.py "))
            os.kill(agent, signal.SIGKILL)
            terminal.wait_for("starting again")
            terminal.wait_for(PROMPT)
            terminal.enter("q")
        terminal.wait_for("ended with " + {"worker": "1", "gpumatrix": "-9", "agent": "130"}[victim])
        wait_for(lambda: terminal.is_ordinary)
        terminal.enter()
        terminal.finish()
    wait_for(lambda: not project.processes())


@pytest.mark.slow
def test_quitting_under_watch_ends_only_the_round(project):
    project.suite("def test_a(): assert 1 == 2")
    with run(project, "--watch", "--pdb") as terminal:
        for number in (3, 1):
            terminal.wait_for(PROMPT)
            assert "42" in ask(terminal, "p 6 * 7")
            terminal.enter("q")
            terminal.wait_for("waiting for a file")
            project.suite(f"def test_a(): assert 1 == {number}")
        terminal.wait_for("(?s)Passed.*Passed.*waiting for a file")
        terminal.type("q")
        assert terminal.finish().code == 0


@pytest.mark.slow
def test_the_terminal_of_a_ci_job_is_not_waited_at(project):
    project.env["CI"] = "true"
    project.suite("def test_stops(): breakpoint()")
    with run(project) as terminal:
        assert "no terminal" in terminal.finish().results["test_stops"]["message"]


@pytest.mark.slow
def test_imports_forks_and_what_a_step_starts(project):
    project.matrix(time_limit="15s")
    project.write("conftest.py", "import pdb, time\nwhere = 'conftest'\npdb.set_trace()\npass")
    project.suite("""
        import multiprocessing
        where = "import"
        breakpoint()
        def test_starts_a_server():
            breakpoint()
            server = subprocess.Popen("read _; echo still heard", shell=True, stdin=subprocess.PIPE)
            server.communicate(b"\\n")
            assert server.returncode == 0
        def rank(where):
            breakpoint()
            pass
        def test_ignores_its_fork():
            fork = multiprocessing.get_context("fork").Process(target=rank, args=["fork"])
            fork.start()
            fork.join()
    """)
    with run(project) as terminal:
        for where in ("conftest", "import"):
            terminal.wait_for(PROMPT)
            assert f"'{where}'" in ask(terminal, "p time.sleep(8), where")
            terminal.enter("c")
        terminal.wait_for(PROMPT)
        while "-> server.communicate" not in ask(terminal, "n"):
            pass
        terminal.enter("c")
        terminal.wait_for(PROMPT)
        assert "'fork'" in ask(terminal, "p where")
        terminal.enter("q")
        finished = terminal.finish()
    assert finished.code == 130, finished
    assert finished.outcomes == {"test_starts_a_server": "passed", "test_ignores_its_fork": "failed"}


@pytest.mark.slow
def test_cells_go_one_at_a_time_through_nox_with_the_projects_debugger(project):
    project.with_gpus("H100", "H100")
    project.matrix({"groups": {"a": {"tests": "tests", "workers": 2}, "b": {"tests": "tests"}}})
    project.write("noxfile.py", "import gpumatrix.nox\ngpumatrix.nox.sessions()")
    project.write("mine.py", "import pdb\nclass Mine(pdb.Pdb):\n    def do_hello(self, _): print('it is', 'mine')")
    project.suite("""
        with open("imports", "a") as file:
            print(os.environ["GPUMATRIX_GROUP"], file=file)
        @pytest.mark.parametrize("case", [1, 2])
        def test_fails(case): assert case == 1
    """)
    with Terminal(project, "--", "--pdb", "--pdbcls", "mine:Mine", "--out", "out", program="nox") as terminal:
        for imports in (["a"], ["a", "b"]):
            terminal.wait_for(PROMPT)
            assert "it is mine" in ask(terminal, "hello")
            assert "GPU-" in ask(terminal, "p os.environ['CUDA_VISIBLE_DEVICES']")
            assert project.lines("imports") == imports
            terminal.enter("c")
        assert set(terminal.finish().statuses.values()) == {"failed"}


@pytest.mark.slow
@pytest.mark.parametrize(("place", "runtime"), [("in_podman", "docker"), ("in_apptainer", "apptainer")])
def test_the_other_runtimes(request, place, runtime):
    project = request.getfixturevalue(place)
    project.suite("def test_stops():\n    print('said', os.environ['WORD'])\n    breakpoint()\n    pass")
    flags = "--runtime", runtime, "--env", "WORD=hello"
    with run(project, *flags, "-s") as terminal:
        assert "said hello" in terminal.wait_for(PROMPT)
        assert "'/workspace'" in ask(terminal, f"p os.getcwd){LEFT}(")
        terminal.enter("c")
        assert terminal.finish().code == 0
    shell = project.start("shell", *flags, "--", "sh", "-c", "echo $WORD; cat; exit 5", stdin=PIPE, stderr=PIPE)
    assert (shell.communicate("piped")[0], shell.returncode) == ("hello\npiped", 5)
