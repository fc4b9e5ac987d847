"""What a group's keys do."""

import subprocess
import xml.etree.ElementTree as ElementTree

import pytest

from support.marks import SLOW_IN_DOCKER

SECRET = "hf_s3cr3t/Value-0123456789abcdefghijklmnopqrstuvwxyz"


@SLOW_IN_DOCKER
def test_setup_runs_once_and_its_exports_and_servers_reach_the_tests(anywhere):
    setup = ["echo ran >> ../setups", "export FROM_SETUP=$LITERAL", "sleep 1000 & export SERVER=$!", "cd /"]
    anywhere.matrix(setup=setup, env={"LITERAL": "$HOME"}, workdir="tests", workers=2, isolate="test")
    anywhere.suite("""
        @pytest.mark.parametrize("n", range(2))
        def test_n(n):
            assert os.environ["FROM_SETUP"] == "$HOME" and Path.cwd().name == "tests"
            assert b"sleep" in Path(f"/proc/{os.environ['SERVER']}/cmdline").read_bytes()
    """)
    run = anywhere.run()
    assert (run.code, anywhere.lines("setups")) == (0, ["ran"]), run
    assert run.results["test_n[0]"]["test"] == "tests/test_suite.py::test_n[0]"


@SLOW_IN_DOCKER
def test_a_failed_setup_fails_the_cell(anywhere):
    anywhere.matrix(setup=["echo no such wheel; false | true", "touch later"])
    anywhere.suite("def test_ok(): pass")
    run = anywhere.run()
    assert (run.code, run.cell["status"], run.report["results"]) == (1, "failed", [])
    assert "no such wheel" in run.cell["detail"] and not (anywhere.root / "later").exists()


def test_what_setup_installs_stays_in_its_group(anywhere):
    install = """python -c "import sysconfig; open(sysconfig.get_path('purelib') + '/extra.py', 'w')" """
    anywhere.matrix(
        {"groups": {"first": {"tests": "tests", "setup": install, "user": "root"}, "second": {"tests": "tests"}}}
    )
    anywhere.suite("def test_extra(): import extra")
    assert anywhere.run().statuses == {"cpu/first": "passed", "cpu/second": "failed"}


def test_entries_run_one_test_under_two_settings(project):
    entries = [{"name": f"mode {mode}", "tests": "tests/test_suite.py", "env": {"MODE": mode}} for mode in "ab"]
    project.matrix(tests=[*entries, "tests/test_p*.py"], setup="echo ran >> setups")
    project.suite("def test_mode(): assert os.environ['MODE'] == 'a'")
    project.suite("def test_plain(): assert 'MODE' not in os.environ", "tests/test_plain.py")
    results = project.run().report["results"]
    assert {r["entry"]: r["outcome"] for r in results} == {"mode a": "passed", "mode b": "failed", None: "passed"}
    assert project.lines("setups") == ["ran"]
    again = project.paste(next(result["repro"] for result in results if result["outcome"] == "failed"))
    assert [(r["entry"], r["outcome"]) for r in again.report["results"]] == [("mode b", "failed")]


@SLOW_IN_DOCKER
def test_commands_keep_their_state_and_go_on_after_a_failure(anywhere):
    check = 'test "$A $(basename "$PWD")" = "1 tests"'
    commands = ["export A=1; B=2; cd tests", "test $B = 2", "false | true", check, "exit 4", check, "sleep 1000", check]
    anywhere.matrix(commands=commands, timeout=3)
    anywhere.suite("")
    run = anywhere.run()
    assert [result["outcome"] for result in run.report["results"]] == [
        *["passed", "passed", "failed", "passed", "failed", "passed", "timeout", "passed"]
    ]
    assert [result["test"] for result in run.report["results"]][3::2] == [check, f"{check} #2", f"{check} #3"]


@pytest.mark.parametrize(
    ("command", "code"),
    [("pytest -q tests", 3), ("pytest -qq tests", 3), ("pytest -k nothing", 1), ("pytest -k no || true", 3)],
)
def test_a_pytest_command_that_runs_no_test_is_not_green(project, command, code):
    project.matrix(commands=["true", command])
    project.suite("def test_skips(): pytest.skip('never')")
    assert project.run().code == code


def test_commands_are_retried_in_place_and_never_sharded(project):
    flaky = "test -e seen || { touch seen; echo 'OSError: [Errno 98] Address already in use'; false; }"
    project.matrix(commands=["echo 1 >> order", f"echo 2 >> order; {flaky}", "echo 3 >> order"])
    runs = [project.run("--shard", f"{index}/2", out=f"shards/{index}") for index in (1, 2)]
    assert ([run.code for run in runs], project.lines("order")) == ([0, 0], ["1", "2", "2", "3"])
    assert project.merge("shards").cell["counts"] == {"passed": 2, "flaky": 1}


def test_a_secret_reaches_the_tests_and_nothing_else(anywhere):
    anywhere.env["TOKEN"] = SECRET
    anywhere.matrix(secrets=["TOKEN", "UNSET"], setup="echo $TOKEN")
    anywhere.suite("""
        token = os.environ["TOKEN"]
        def test_has_it():
            assert len(token) == 52
            listed = subprocess.run("cat /proc/[0-9]*/cmdline", shell=True, capture_output=True).stdout
            assert b"forkserver" in listed and token.encode() not in listed
        def test_prints(): print(token); assert token == "other"
        def test_crashes(): print(token); os.abort()
        def test_skips(): pytest.skip(token)
        @pytest.mark.parametrize("value", [token])
        def test_id(value): assert False
    """)
    run = anywhere.run()
    assert run.outcomes["test_has_it"] == "passed" and "UNSET is not set" in run.output
    stored = run.output + "".join(path.read_text() for path in run.out.rglob("*") if path.is_file())
    assert "***" in stored
    assert not [SECRET[at : at + 8] for at in range(len(SECRET) - 8) if SECRET[at : at + 8] in stored]


def test_a_users_own_junit_file_holds_every_workers_tests(project):
    project.env["TOKEN"] = "hunter2-hunter2"
    project.matrix(args="--junitxml=mine/result.xml", isolate="test", secrets="TOKEN")
    project.suite("""
        @pytest.mark.parametrize("n", range(2))
        def test_n(n, record_property, testrun_uid):
            record_property("<speed>", n); record_property("key", os.environ["TOKEN"])
            record_property("run", testrun_uid)
    """)
    assert project.run().code == 0
    cases = ElementTree.parse(project.root / "mine/result.xml").iter("testcase")
    first, second = ({each.get("name"): each.get("value") for each in case.iter("property")} for case in cases)
    assert (first, second) == tuple({"<speed>": n, "key": "***", "run": first["run"]} for n in "01")


@SLOW_IN_DOCKER
def test_shell_opens_where_the_tests_run(anywhere):
    anywhere.matrix(setup="export B=2", env={"A": "1"}, workdir="tests")
    anywhere.suite("")
    process = anywhere.start("shell", "--target", "cpu", "--group", "unit", stdin=subprocess.PIPE)
    output = process.communicate('echo "seen $A $B $(basename "$PWD")"; exit 5\n')[0]
    assert (process.returncode, "seen 1 2 tests" in output) == (5, True), output


def test_an_entry_that_collects_nothing_is_not_green(project):
    project.matrix(tests=["tests", {"name": "other", "tests": "tests", "args": "-k nothing"}])
    project.suite("def test_ok(): pass")
    run = project.run()
    assert (run.code, run.cell["reason"]) == (3, 'no test was collected in the entry "other"')


def test_ordinary_commands_are_not_taken_for_anything_else(project):
    project.matrix(commands=["continue", "break", "echo 3 files in 0.5s", "pytest -qq tests"])
    project.suite("@pytest.mark.parametrize('n', range(300))\ndef test_n(n): n and pytest.skip('only the first')")
    assert project.run().cell["counts"] == {"passed": 4}


def test_args_mean_what_they_would_in_the_workdir(project):
    project.matrix(tests="package/tests", workdir="package", args="--deselect tests/test_a.py::test_b")
    project.suite("def test_a(): pass\ndef test_b(): assert False", "package/tests/test_a.py")
    assert [result["test"] for result in project.run().report["results"]] == ["package/tests/test_a.py::test_a"]


def test_settings_and_tests_above_the_matrix_and_behind_links_are_seen(anywhere):
    anywhere.matrix(tests="../tests")
    anywhere.write("ci/matrix.yaml", (anywhere.root / "matrix.yaml").read_text())
    anywhere.write("pytest.ini", "[pytest]\nxfail_strict = true\n")
    anywhere.suite("@pytest.mark.xfail\ndef test_strict(): pass")
    anywhere.suite("def test_linked(): assert False", "../outside/test_linked.py")
    (anywhere.root / "tests/linked").symlink_to("../../outside")
    run = anywhere.run("--matrix", "ci/matrix.yaml")
    assert {result["test"]: result["outcome"] for result in run.report["results"]} == {
        "../tests/linked/test_linked.py::test_linked": "failed",
        "../tests/test_suite.py::test_strict": "failed",
    }


def test_a_users_own_junit_file_follows_the_mounts(in_docker):
    in_docker.matrix({"mounts": "results:/results"}, args="--junitxml=/results/mine.xml")
    in_docker.write("results/.keep", "")
    in_docker.between_healthy_tests("")
    assert in_docker.run().code == 0
    assert "".join(in_docker.lines("results/mine.xml")).count("<testcase") == 2


def test_a_workdir_that_is_not_there_is_named(project):
    project.matrix(workdir="nowhere")
    run = project.run()
    assert (run.code, run.cell["reason"]) == (1, "workdir nowhere does not exist")
