"""Each of pytest's options works, or is refused with what to use in its place."""

import shlex

import pytest

from gpumatrix.cli.parser import parse
from gpumatrix.cli.to_request import to_request
from gpumatrix.errors import UsageError
from gpumatrix.planning.pytest_options import OPTIONS

LIST_OPTIONS = """
    def pytest_cmdline_main(config):
        parser = config._parser
        for group in (*parser._groups, parser._anonymous):
            for option in group.options:
                attributes = option.attrs()
                is_flag = attributes.get("action") in ("store_true", "store_false", "store_const", "count")
                for name in option.names():
                    print(name, not is_flag and attributes.get("nargs") != 0)
        return 0
"""


def request_for(line):
    return to_request(parse(shlex.split(line)))


def test_every_option_of_pytest_and_xdist_is_classed(project):
    project.write("conftest.py", LIST_OPTIONS)
    listed = project.call("-p", "xdist.plugin", "-p", "xdist.looponfail", "-s", program="pytest")
    real = dict(map(str.split, listed.output.splitlines()))
    assert {"-k", "--dist", "--looponfail"} <= real.keys(), listed
    assert real.keys() - OPTIONS.keys() == set(), "class these in planning/pytest_options.py"
    assert {name: str(OPTIONS[name].takes_value) for name in real} == real


@pytest.mark.parametrize("dashes", ["", "--"])
def test_pytests_flags_need_no_dashes_before_them(dashes):
    request = request_for(f"run --target t {dashes} -v -k 'a or b' -xsmslow --tb short --lf -rA -W error tests/a.py")
    narrowing = request.selection.narrowing
    assert (narrowing.keyword, narrowing.markers, narrowing.paths) == ("a or b", "slow", ("tests/a.py",))
    assert narrowing.args == ("-v", "-s", "--tb", "short", "-rA", "-W", "error")
    assert (request.selection.targets, request.max_failures, request.last_failed) == (("t",), 1, True)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run -vn4", "use --workers"),
        ("run --setup-show", "`gpumatrix shell -- python -m pytest --setup-show`"),
        ("run -- --basetemp=x", "GPUMATRIX_ARTIFACTS"),
        ("run --sw", "--failed -x"),
        ("run --log-file log", "Add --log-file-mode=a"),
        ("run --lf --lfnf=some", "all or none"),
        ("run -k -v", "needs an expression"),
        ("run -vz", 'Unknown argument "-z"'),
        ("submit --lf", "only with `gpumatrix run`"),
    ],
)
def test_what_would_do_nothing_is_refused(line, said):
    with pytest.raises(UsageError) as refusal:
        request_for(line)
    assert said in str(refusal.value)


def test_lf_runs_the_failures_and_else_everything(project):
    project.suite("def test_a(): pass", "tests/test_other.py")
    project.suite("def test_b(): assert Path('fixed').exists()\ndef test_c(): pass")
    assert project.run("--lf", "-x").outcomes == {"test_a": "passed", "test_b": "failed", "test_c": "missing"}
    assert project.run("--lf", "tests/test_other.py").outcomes == {"test_a": "passed"}
    project.write("fixed", "")
    fixed = project.run("--lf")
    assert (fixed.code, fixed.outcomes) == (0, {"test_b": "passed"})
    assert project.run("--failed").outcomes == {"test_c": "passed"}
    assert len(project.run("--lf").outcomes) == 3


def test_lf_after_a_rename_and_a_flag_added_to_the_repro_command(project):
    project.suite("def test_a(): pass\ndef test_b(): assert 0")
    repro = project.run("-vl", "--tb", "short", "-W", "error").results["test_b"]["repro"]
    assert project.paste(f"{repro} --baseline out/report.json").outcomes == {"test_b": "failed"}
    project.suite("def test_a(): pass\ndef test_c(): assert 0")
    assert project.run("--lf").outcomes == {"test_a": "passed", "test_c": "failed"}
    assert project.run("--lf").outcomes == {"test_c": "failed"}


def test_a_value_that_pytest_refuses_is_bad_usage(project):
    project.suite("def test_a(): pass")
    refused = project.run("--tb=brief")
    assert refused.code == 2 and "--tb: invalid choice: 'brief'" in refused.output, refused
