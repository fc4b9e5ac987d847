"""Shell that users write stops at its first failing line."""

import subprocess

import yaml

from support.marks import SLOW_IN_DOCKER

FAILING = {
    "plain": ("true\nfalse\ntouch went-on", "code 1 at line 2 (false)"),
    "one line": ("false; touch went-on", "code 1"),
    "pipe": ("false | cat\ntouch went-on", "code 1 at line 1 (false | cat)"),
    "loop": ("for n in 1 2; do\n  test $n = 2\n  touch went-on\ndone", "code 1 at line 2 (test $n = 2)"),
    "function": ("true\nfails\ntouch went-on", "code 3 at line 2 (fails)"),
    "sourced": ("source fails.sh\ntouch went-on", "code 1 at line 1 (source fails.sh)"),
    "subshell": ("(false; touch went-on)\ntouch went-on", "code 1 at line 1 ((false; touch went-on))"),
    "last list": ("true\nfalse && true", "code 1"),
}


@SLOW_IN_DOCKER
def test_a_command_stops_at_its_first_failing_line_and_its_shell_lives_on(anywhere):
    first = "KEPT=1; fails() { (exit 3); touch went-on; }; sleep 1000 &"
    last = 'test "$KEPT" && declare -F fails && kill %1'
    anywhere.write("fails.sh", "false\ntouch went-on\n")
    anywhere.matrix(commands=[first, *(command for command, _ in FAILING.values()), last])
    run = anywhere.run()
    expected = [f"the command exited with {how}" for _, how in FAILING.values()]
    assert [result["message"] for result in run.report["results"]] == [None, *expected, None], run
    assert (run.code, (anywhere.root / "went-on").exists()) == (1, False)


def test_a_failure_that_the_script_handles_stops_nothing(project):
    handled = ["false || true\ntrue", "if false; then false; fi\ntrue", "set +e\nfalse\ntest $? = 1", "false\ntrue"]
    project.matrix(commands=handled)
    assert [result["outcome"] for result in project.run().report["results"]] == [*["passed"] * 3, "failed"]


def test_setup_stops_at_its_first_failing_line_in_a_run_and_in_a_shell(project):
    project.matrix(setup=["export A=1", "true\nls no-such-wheel\ntouch went-on", "touch went-on"])
    project.suite("def test_ok(): pass")
    run = project.run()
    assert (run.code, run.report["results"]) == (1, []), run
    assert "at line 2 (ls no-such-wheel)" in run.cell["reason"]
    shell = project.start("shell", stdin=subprocess.PIPE)
    output = shell.communicate('false\necho "seen $A"\n')[0]
    assert (shell.returncode, "setup stopped" in output, "seen 1" in output) == (0, True, True), output
    assert not (project.root / "went-on").exists()


def test_an_images_run_step_stops_at_its_first_failing_line(in_docker):
    in_docker.matrix({"image": {"base": in_docker.base_image, "network": "host", "run": "false | cat\ntrue"}})
    built = in_docker.call("build")
    assert (built.code, "did not build" in built.output) == (3, True), built


def test_a_buildkite_job_stops_at_a_failing_pipe_in_its_setup(project):
    project.matrix({"ci": {"install": False, "setup": "false | cat\ntouch went-on"}})
    steps = yaml.safe_load(project.call("ci", "buildkite", stderr=subprocess.DEVNULL).output)["steps"]
    assert (project.paste(steps[0]["command"]).code, (project.root / "went-on").exists()) == (1, False)
