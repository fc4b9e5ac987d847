"""A kept cache never changes a result, and stays warm while nothing changes."""

import importlib.util
import os
import sys
import time

import pytest

from support.project import wait_for
from support.services import apptainer_env

# A compiler that never looks at the code again.
COMPILES = """
    def test_compiles():
        for name in ("TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR"):
            kept = Path(os.environ[name], "kernel")
            with open("found", "a") as file: print("warm" if kept.exists() else "cold", file=file)
            kept.parent.mkdir(exist_ok=True)
            kept.touch()
        while os.path.exists("wait"): time.sleep(0.02)
"""
PACKAGING = """
[project]
name = "lib"
version = "1"
[tool.hatch.build.targets.wheel]
packages = ["lib"]
shared-scripts = {"bin/factor-script" = "factor-script"}
"""
WARM, COLD, ONLY_NATIVE_WARM = ["warm", "warm"], ["cold", "cold"], ["cold", "warm"]


def needs(library):
    return pytest.mark.skipif(importlib.util.find_spec(library) is None, reason=f"{library} is not installed")


def found(project, *arguments):
    (project.root / "found").unlink(missing_ok=True)
    run = project.run(*arguments)
    assert run.code == 0, run
    return project.lines("found")


@pytest.mark.parametrize("runtime", ["process", "docker", "apptainer"])
def test_a_cache_is_warm_until_the_code_changes(request, tmp_path_factory, runtime):
    project = request.getfixturevalue("project" if runtime == "process" else "in_docker")
    if runtime == "apptainer":
        project.env |= apptainer_env(project.env["PATH"], tmp_path_factory)
    project.matrix({"runtime": runtime})
    project.suite(COMPILES)
    project.write("lib/helper.py", "FACTOR = 2")
    assert found(project) == COLD
    project.write("README.md", "Prose.")
    project.write("lib/helper.py", "FACTOR = 2")
    project.commit()
    assert found(project) == WARM
    project.write("lib/helper.py", "FACTOR = 3")
    assert found(project) == ONLY_NATIVE_WARM
    project.write("lib/helper.cuh", "#define FACTOR 3")
    assert found(project) == COLD


def test_a_change_outside_the_source_empties_it_too(project):
    project.env["PYTHONPATH"] = str(project.root.parent / "library")
    project.suite(COMPILES)
    project.write(".gitignore", "*.so")
    project.write("tests/factors.bin", "2")
    project.commit()
    changes = {
        "tracked data": lambda: project.write("tests/factors.bin", "3"),
        "an ignored build": lambda: project.write("lib/ops.so", "built"),
        "another package": lambda: project.write("../library/ops.py", "FACTOR = 3"),
        "the caller's variable": lambda: project.env.update(FACTOR="3"),
        "the group's variable": lambda: project.matrix(env={"FACTOR": "4"}),
    }
    assert found(project) == COLD
    for name, change in changes.items():
        change()
        assert found(project)[0] == "cold", name
    project.env["SSH_TTY"] = "another"
    assert found(project) == WARM


def test_groups_and_entries_share_none_and_scripts_keep_none(project):
    entries = [{"name": mode, "tests": "tests", "env": {"MODE": mode}} for mode in "ab"]
    project.matrix({"groups": {"entries": {"tests": entries}, "installs": {"tests": "tests", "setup": "true"}}})
    project.suite(COMPILES)
    assert found(project) == COLD * 3
    assert [found(project, "--group", group) for group in ("entries", "installs")] == [WARM * 2, COLD]


@pytest.mark.parametrize("ending", ["edited", "killed"])
def test_a_cache_is_not_trusted_after_an_edit_or_a_kill_during_its_run(project, ending):
    project.suite(COMPILES)
    project.write("helper.py", "FACTOR = 2")
    project.write("wait", "")
    running = project.start("run", "--out", "out")
    wait_for(lambda: len(project.lines("found")) == 2)
    if ending == "edited":
        project.write("helper.py", "FACTOR = 3")
    else:
        running.kill()
    (project.root / "wait").unlink()
    project.finish(running)
    wait_for(lambda: not project.processes())
    assert found(project)[0] == "cold"


def test_two_runs_at_once_have_a_folder_each(project):
    project.suite(COMPILES)
    project.write("wait", "")
    runs = []
    for turn in (1, 2):
        runs.append(project.start("run", "--out", f"out{turn}"))
        wait_for(lambda: len(project.lines("found")) == 2 * len(runs))
    (project.root / "wait").unlink()
    assert ([project.finish(run).code for run in runs], project.lines("found")) == ([0, 0], COLD * 2)


def test_a_folder_that_no_run_has_used_for_weeks_is_removed(project):
    project.suite(COMPILES)
    found(project)
    store = project.root.parent / "cache/gpumatrix/caches/keyed"
    (old,) = store.iterdir()
    os.utime(old, (time.time() - 15 * 24 * 3600,) * 2)
    project.matrix({"groups": {"renamed": {"tests": "tests"}}})
    found(project)
    assert (old.exists(), len(list(store.iterdir()))) == (False, 1)


@needs("torch")
def test_torch_compile_gives_the_gradient_of_an_edited_backward(project):
    project.env["TMPDIR"] = str(project.root.parent)  # where torch keeps its cache by default
    project.write("factor.py", "def scaled(gradient): return gradient * 2")
    project.suite("""
        import torch, factor
        @torch.library.custom_op("mine::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor: return x * 2
        double.register_fake(torch.empty_like)
        double.register_autograd(lambda context, gradient: factor.scaled(gradient))
        def test_gradient():
            x = torch.ones(3, requires_grad=True)
            torch.compile(lambda x: double(x))(x).backward(torch.ones(3))
            hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
            Path("found").write_text(f"{x.grad[0].item()} {hits}")
    """)
    assert [found(project), found(project)] == [["2.0 0"], ["2.0 1"]]
    project.write("factor.py", "def scaled(gradient): return gradient * 300")
    assert found(project) == ["300.0 0"]


@needs("numba")
def test_numba_calls_an_edited_helper(project):
    project.write("helper.py", "import numba\n@numba.njit\ndef inner(x): return x + 1")
    project.write("kernel.py", "import numba, helper\n@numba.njit(cache=True)\ndef outer(x): return helper.inner(x)")
    project.suite("import kernel\ndef test_it(): Path('found').write_text(str(kernel.outer(1)))")
    assert found(project) == ["2"]
    project.write("helper.py", "import numba\n@numba.njit\ndef inner(x): return x + 100")
    assert found(project) == ["101"]


def test_an_untracked_file_that_the_build_reads_installs_the_project_again(project):
    project.matrix({"image": {"install": {"options": "--no-build-isolation"}}})
    project.write("pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "hatchling.build"\n' + PACKAGING)
    project.write("lib/__init__.py", "")
    project.suite("def test_script(): subprocess.run(['factor-script'], check=True)")
    for factor in "23":
        project.write("bin/factor-script", f"#!/bin/sh\necho {factor} > found\n").chmod(0o755)
        assert found(project, "--python", sys.executable) == [factor]


def test_a_store_that_cannot_be_used_costs_only_warmth(project):
    project.write("../cache/gpumatrix/caches/keyed", "a file in the folder's place")
    project.suite(COMPILES)
    assert [found(project), found(project)] == [COLD, COLD]
