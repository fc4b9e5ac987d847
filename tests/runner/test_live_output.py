"""`-s` and live logging: output is shown while the test runs, and is still in its log."""

import pytest

from support.terminal import Terminal

SECRET = "a-token-for-nobody"


def test_prints_show_while_the_test_runs_until_ctrl_c(anywhere):
    project = anywhere
    project.env["TOKEN"] = SECRET
    project.matrix(secrets=["TOKEN"])
    project.write("conftest.py", "print('from', 'conftest')")
    project.suite("""
        def test_first():
            print("out", 1); print("err", 2, file=sys.stderr); os.system("echo child 3"); print("no", "end", end="")
        def test_waits():
            print("token", os.environ["TOKEN"][:9], end="", flush=True)
            time.sleep(0.3)
            print(os.environ["TOKEN"][9:], "\\x1b[2J.")
            time.sleep(999)
    """)
    with Terminal(project, "run", "--out", "out", "--", "-s") as terminal:
        shown = terminal.wait_for(r"token \*\*\* \.")
        terminal.control("c")
        finished = terminal.finish()
    assert "from conftest" in shown and "test session starts" not in shown
    assert "[cpu/unit] tests/test_suite.py::test_first\nout 1\nerr 2\nchild 3\n" in shown and "no end\n" in shown
    assert finished.code == 130 and SECRET[:9] not in finished.output
    assert "out 1\nerr 2\nchild 3\nno end" in finished.log("test_first")
    assert project.processes() == {}


@pytest.mark.parametrize("asked_by", ["flag", pytest.param("settings", marks=pytest.mark.slow)])
def test_live_logs_reach_a_pipe_from_several_workers(project, asked_by):
    project.matrix(workers=2)
    project.suite("""
        import logging
        @pytest.mark.parametrize("n", range(3))
        def test_logs(n):
            print("not", "asked for")
            logging.debug("too fine")
            logging.info("loaded %s", n)
            while not Path("seen").exists(): time.sleep(0.01)
    """)
    if asked_by == "settings":
        project.write("pytest.ini", "[pytest]\nlog_cli = true\nlog_cli_level = INFO")
    process = project.start("run", "--out", "out", *["--", "--log-cli-level", "INFO"] * (asked_by == "flag"))
    lines = []
    for line in process.stdout:
        lines.append(line.rstrip())
        if "loaded" in line:
            project.write("seen", "")
    finished = project.finish(process)
    assert finished.code == 0, lines
    for n in range(3):
        (at,) = (at for at, line in enumerate(lines) if line.endswith(f"loaded {n}"))
        assert lines[at - 1] == f"[cpu/unit] tests/test_suite.py::test_logs[{n}]"
        assert f"loaded {n}" in finished.log(f"test_logs[{n}]")
    assert not [line for line in lines if "asked for" in line or "too fine" in line]


@pytest.mark.slow
def test_commands_crashes_and_floods(project):
    groups = {"unit": {"tests": "tests", "timeout": "3s"}, "script": {"commands": ["echo from $((1 + 1))"]}}
    project.matrix({"groups": groups})
    project.suite("""
        def test_crashes(): print("last", "words", end=""); os.abort()
        def test_floods():
            while True: print("x" * 10000)
        def test_after(): print("still", "here\\n::error::x")
    """)
    finished = project.run("--", "-s")
    assert "\nfrom 2\n" in finished.output and "::test_crashes\nlast words\n" in finished.output
    assert "::test_after\nstill here\n: :error::x\n" in finished.output
    assert [finished.outcomes[name] for name in ("test_crashes", "test_floods")] == ["crashed", "timeout"]
