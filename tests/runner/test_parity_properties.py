"""Random suites: one worker must do as plain pytest does, and several as xdist. PARITY_SEEDS says how many seeds."""

import contextlib
import json
import os
import random
import signal
from collections import Counter

import pytest

from support.marks import slow
from support.plugins import take_trace
from support.project import wait_for
from support.random_suites import SHARED_TEARDOWN, random_suite

SEEDS = int(os.environ.get("PARITY_SEEDS", "7"))
SEVERAL = ({"workers": 2}, {"workers": 3, "split": "file"}, {"workers": 2, "isolate": "file"}, {"isolate": "test"})
REFERENCE = f"""
    import json, pytest
    seen = {{}}
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(call):
        report = (yield).get_result()
        # The one intended difference. It is known here by the error's text, which gpumatrix does not go by.
        if call.excinfo and {SHARED_TEARDOWN!r} in repr(call.excinfo.value):
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
    def pytest_runtest_logreport(report):
        is_xfail = report.skipped and hasattr(report, "wasxfail")
        if report.when == "call" or not report.passed:
            seen.setdefault(report.nodeid, []).append("xfailed" if is_xfail else report.outcome)
    pytest_collectreport = lambda report: pytest_runtest_logreport(report)
    def pytest_unconfigure(config):
        if hasattr(config, "workerinput"): return
        worst = {{test: min(all, key=["failed", "xfailed", "skipped", "passed"].index) for test, all in seen.items()}}
        (config.rootpath / "outcomes").write_text(json.dumps(worst))
"""


def write(project, files):
    for name, text in files.items():
        project.write(name, text)


def leave_history(project, files):
    for name, text in files.items():
        os.utime(project.write(name, text), (1e9, 1e9))  # or its bytecode could pass for that of the next version
    under_gpumatrix(project)


def under_pytest(project, *arguments):
    project.write("reference.py", REFERENCE)
    try:
        finished = project.call("tests", "-p", "reference", "--no-summary", *arguments, program="pytest")
    finally:
        for pid in project.processes():  # the suite's daemons
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not project.processes(), "the daemons to end")
    assert finished.code in (0, 1), finished
    return finished.code, json.loads((project.root / "outcomes").read_text()), take_trace(project)


def under_gpumatrix(project):
    run = project.run()
    return run.code, {result["test"]: result["outcome"] for result in run.report["results"]}, take_trace(project)


@pytest.fixture
def project(project):
    del project.env["PYTHONDONTWRITEBYTECODE"]  # each suite is imported many times
    project.write("pytest.ini", "[pytest]\naddopts = --continue-on-collection-errors\n")
    return project


@pytest.mark.parametrize("seed", [0, 1, 2, *map(slow, range(3, SEEDS))])
def test_one_worker_gives_pytests_outcomes_exit_code_order_and_fixtures(project, seed):
    suite = random_suite(seed, any_order=False)
    leave_history(project, suite.earlier)
    write(project, suite.now)
    code, outcomes, trace = under_gpumatrix(project)
    expected_code, expected_outcomes, expected_trace = under_pytest(project)
    assert outcomes == expected_outcomes
    assert code == expected_code
    assert trace == expected_trace


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, SEEDS // 2))])
def test_several_workers_give_xdists_outcomes_and_exit_code(project, seed):
    suite = random_suite(seed, any_order=True)
    project.env["PYTEST_ADDOPTS"] = "-p xdist.plugin"
    project.matrix(**SEVERAL[seed % len(SEVERAL)])
    if random.Random(seed).random() < 0.5:
        leave_history(project, suite.earlier)
    write(project, suite.now)
    code, outcomes, trace = under_gpumatrix(project)
    expected_code, expected_outcomes, expected_trace = under_pytest(project, "-n2")
    assert outcomes == expected_outcomes
    assert code == expected_code
    # A red test may run once more alone, to learn whether sharing was to blame.
    counted = Counter if code == 0 else set
    assert counted(noted("call", trace)) == counted(noted("call", expected_trace))
    assert noted("setup", trace) == noted("teardown", trace)


def noted(kind, trace):
    return Counter(rest for first, _, rest in (line.partition(" ") for line in trace) if first == kind)
