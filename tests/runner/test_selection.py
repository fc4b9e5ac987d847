"""Which cells and tests a command line asks for."""

import pytest


@pytest.fixture
def project(project):
    groups = {
        "fast": {"tests": "tests/test_fast.py", "args": "-k 'not huge'", "tags": "quick"},
        "slow": {"tests": "tests/test_slow.py"},
        "script": {"commands": "true"},
        "nightly": {"tests": "tests/test_slow.py", "optional": True, "tags": "quick"},
        "kernels": {"tests": "tests/test_slow.py", "targets": "hopper"},
    }
    project.matrix({"targets": {"cpu": {"gpu": "none"}, "hopper": {"gpu": "hopper"}}, "groups": groups})
    project.suite("def test_add(): pass\ndef test_add_huge(): assert False\ndef test_mul(): pass", "tests/test_fast.py")
    project.suite("def test_train(): pass", "tests/test_slow.py")
    return project


@pytest.mark.parametrize(
    ("arguments", "code", "passed"),
    [
        ("", 0, "fast slow script"),
        ("--optional", 0, "fast slow script nightly"),
        ("--all", 3, "fast slow script"),
        ("--group nightly", 0, "nightly"),
        ("--tag quick --group slow", 0, "fast slow"),
        ("--group kernels --group slow", 3, "slow"),
        ("--target hopper", 3, ""),
        ("--test tests/test_slow.py::test_train", 0, "slow"),
        ("--test tests/test_slow.py --test tests/test_fast.py::test_typo", 3, "slow"),
        ("-- tests/test_slow.py", 0, "slow"),
        ("-- -k nothing", 3, ""),
        ("--group slow -- --deselect tests", 3, ""),
        ("-- -rA tests/test_slow.py", 0, "slow"),
        ("-- --runxfail tests", 0, "fast slow"),
        ("-vk train --group slow --tb short tests", 0, "slow"),
        ("-- --tb short -W error", 0, "fast slow script"),
    ],
)
def test_the_cells_that_run(project, arguments, code, passed):
    run = project.run(*arguments.split())
    ran = [cell["group"] for cell in run.report["cells"] if cell["status"] == "passed"]
    assert (run.code, ran) == (code, passed.split()), run


@pytest.mark.parametrize("arguments", [["-k", "add"], ["-qkadd"], ["-k", "add or train", "tests/test_fast.py"]])
def test_pytest_arguments_only_narrow(project, arguments):
    run = project.run("--", *arguments)
    assert (run.code, run.outcomes) == (0, {"test_add": "passed"})
    assert run.statuses["cpu/slow"] == run.statuses["cpu/script"] == "deselected"


def test_the_matrix_is_found_upwards_and_paths_are_taken_as_typed(project):
    run = project.call("run", "--out", "../out", "--", "test_slow.py", cwd=project.root / "tests")
    assert (run.code, run.outcomes) == (0, {"test_train": "passed"})


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("run --target hoper", 'Did you mean "hopper"?'),
        ("run --tag quik", 'Did you mean "quick"?'),
        ("run --group kernels --target cpu", "runs on hopper"),
        ("run --shard 0/2", "I/N"),
        ("run --workers many", "or auto"),
        ("run --traget cpu", 'Did you mean "--target"?'),
        ("run --runslow", "after `--`"),
        ("run hopper", 'Unknown argument "hopper"'),
        ("run -- --bogus", "unrecognized arguments: --bogus"),
        ("run -- -k (", "Wrong expression"),
        ("run -- -n 4", "--workers"),
        ("run -- --collect-only", "gpumatrix plan"),
        ("plan --deadline soon", "expected a duration"),
        ("run --runtime podman", "expected auto, docker, apptainer or process"),
        ("run --image some/image --runtime process", "--runtime docker"),
        ("run --python nowhere", "no such program"),
        ("run --matrix nowhere.yaml", "nowhere.yaml"),
        ("run --out matrix.yaml", "not a folder"),
        ("run --out=", "it is empty"),
        (f"run --test {'a' * 300}", "File name too long"),
        ("run --workers 5000", "from 1 to 1024 or auto"),
        ("run --retries 101", "from 0 to 100"),
        ("run --failed", "no earlier run"),
        ("rnu", 'Did you mean "run"?'),
        ("", "Name a command"),
    ],
)
def test_a_mistake_gets_its_fix(project, arguments, said):
    finished = project.call(*arguments.split())
    assert (finished.code, said in finished.output) == (2, True), finished


def test_a_strangers_report_is_not_overwritten(project):
    project.write("out/report.md", "my notes")
    assert (project.run().code, project.lines("out/report.md")) == (2, ["my notes"])


def test_a_file_that_skips_on_import_is_not_what_a_keyword_asked_for(project):
    project.suite("pytest.importorskip('not_installed')", "tests/test_slow.py")
    run = project.run("--", "-k", "mul")
    assert (run.code, run.statuses["cpu/slow"]) == (0, "deselected")
