"""A kept cache never changes a result, and stays warm while nothing changes."""

import json
import os
import re
import sys
import time
from pathlib import Path

import pytest

from gpumatrix.agent.compilers import COMPILERS
from gpumatrix.checkout.imports import joined_by_imports
from support.libraries import needs, needs_git
from support.project import wait_for

# A compiler that never looks at the code again, in a suite that may register a custom op.
COMPILES = """
    def custom_op(): from lib import helper
    def test_compiles():
        for name in ("TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR"):
            kept = Path(os.environ[name], "kernel")
            with open("found", "a") as file: print("warm" if kept.exists() else "cold", file=file)
            kept.touch()
        while os.path.exists("wait"): time.sleep(0.02)
"""
INSTALLS = """
    import os, site
    os.mkdir(site.getsitepackages()[0] + "/ops-" + open("../newest").read() + ".dist-info")
"""
PACKAGING = """
[project]
name = "lib"
version = "1"
[tool.hatch.build.targets.wheel]
packages = ["lib"]
shared-scripts = {"bin/factor-script" = "factor-script"}
"""
STORE = "cache/gpumatrix/caches/compilers"
WARM, COLD, ONLY_NATIVE_WARM = ["warm", "warm"], ["cold", "cold"], ["cold", "warm"]


def found(project, *arguments):
    (project.root / "found").unlink(missing_ok=True)
    run = project.run(*arguments)
    assert run.code == 0, run
    return project.lines("found")


def test_a_cache_is_warm_until_the_code_changes(in_each_runtime):
    project = in_each_runtime
    project.suite(COMPILES)
    project.write("lib/helper.py", "FACTOR = 2")
    assert found(project) == COLD
    project.write("README.md", "Prose.")
    project.write("lib/kernels.py", "# which no custom op reaches")
    project.write("lib/helper.py", "FACTOR = 2")
    project.commit()
    assert found(project) == WARM
    project.write("lib/helper.py", "FACTOR = 3")
    assert found(project) == ONLY_NATIVE_WARM
    project.write("lib/helper.cuh", "#define FACTOR 3")
    assert found(project) == COLD


def test_a_change_outside_the_source_empties_it_too(project):
    project.env["PYTHONPATH"] = str(project.root.parent / "library")
    project.suite(COMPILES + "    TABLE = 'data/table.npy'")
    project.write(".gitignore", "*.so")
    project.write("tests/factors.bin", "2")
    project.commit()
    changes = {
        "tracked data": lambda: project.write("tests/factors.bin", "3"),
        "untracked data that the code names": lambda: project.write("data/table.npy", "3"),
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
    project.write("output.txt", "which no code names")
    assert found(project, "-v", "--tb", "short", "-k", "compiles") == WARM


def test_the_command_lines_own_options_and_variables_count(project):
    project.suite(COMPILES)
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--factor')")
    assert [found(project, "--", "--factor", factor) for factor in "223"] == [COLD, WARM, ONLY_NATIVE_WARM]
    assert found(project, "--env", "FACTOR=3", "--", "--factor", "3") == COLD


@needs_git
def test_groups_and_entries_share_none_and_unknown_scripts_keep_none(project):
    entries = [{"name": mode, "tests": "tests", "env": {"MODE": mode}} for mode in "ab"]
    groups = {
        "entries": {"tests": entries},
        "exports": {"commands": ["export MODE=c", "A=1 python -m pytest tests 2>&1"]},
        "fetches": {"tests": "tests", "setup": "true && git --version"},
    }
    project.matrix({"groups": groups})
    project.suite(COMPILES)
    assert found(project) == COLD * 4
    assert [found(project, "--group", group) for group in groups] == [WARM * 2, WARM, COLD]


@pytest.mark.slow
def test_what_setup_installs_is_part_of_the_key(project):
    project.write("install.py", INSTALLS)
    project.matrix(setup="python install.py")
    project.suite(COMPILES)
    seen = []
    for version in "112":
        project.write("../newest", version)
        seen.append(found(project))
    assert seen == [COLD, WARM, COLD]


@pytest.mark.parametrize("ending", ["edited", "killed"])
def test_a_cache_is_not_trusted_after_an_edit_or_a_kill_during_its_run(project, ending):
    project.suite(COMPILES)
    project.write("lib/helper.py", "FACTOR = 2")
    project.write("wait", "")
    running = project.start("run", "--out", "out")
    wait_for(lambda: len(project.lines("found")) == 2)
    if ending == "edited":
        project.write("lib/helper.py", "FACTOR = 3")
    else:
        running.kill()
    (project.root / "wait").unlink()
    output = project.finish(running).output
    assert ("inductor is not kept" in output and "helper.py changed during the run" in output) == (ending == "edited")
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
    (old,) = (key.parent for key in project.root.parent.glob(f"{STORE}/*/cupy.key"))
    os.utime(old, (time.time() - 15 * 24 * 3600,) * 2)
    project.matrix({"groups": {"renamed": {"tests": "tests"}}})
    found(project)
    assert (old.exists(), len(list(old.parent.glob("*/cupy.key")))) == (False, 1)


def test_past_the_size_limit_the_oldest_kernels_go_whole_and_clean_removes_the_rest(project):
    project.suite("""
        def test_compiles():
            for days, kernel in enumerate(("new", "old", "older")):
                for part in ("code", "facts"):
                    file = Path(os.environ["TRITON_CACHE_DIR"], kernel, part)
                    file.parent.mkdir(exist_ok=True)
                    file.write_bytes(bytes(1000))
                    os.utime(file, (time.time() - days * 86400,) * 2)
    """)

    def kept():
        files = project.root.parent.glob(f"{STORE}/*/*/triton/*/*/*")
        return sorted(f"{file.parent.name}/{file.name}" for file in files)

    project.env["GPUMATRIX_CACHE_SIZE"] = "5kB"
    assert project.run().code == 0
    assert kept() == ["new/code", "new/facts", "old/code", "old/facts"]
    project.env["GPUMATRIX_CACHE_SIZE"] = "much"
    assert "GPUMATRIX_CACHE_SIZE: expected a size" in (refused := project.run()).output and refused.code == 2
    assert (project.call("clean").code, len(kept())) == (0, 4)
    assert (project.call("clean", "--caches").code, kept()) == (0, [])


def test_what_a_killed_builder_has_left_is_gone_by_the_next_run(project):
    project.suite("""
        import shutil
        def test_builds():
            top = Path(os.environ["TORCH_EXTENSIONS_DIR"])
            Path("found").write_text(" ".join(sorted(os.listdir(top))))
            for name in ("whole", "locked", "cut"):
                (top / name).mkdir(exist_ok=True)
                shutil.copyfile(sys.executable, top / name / "ops.so")
            (top / "locked/lock").touch()
            os.truncate(top / "cut/ops.so", 1000)
    """)
    assert [found(project), found(project)] == [[], ["whole"]]


def test_a_read_only_checkout_keeps_its_bytecode_and_an_edit_that_keeps_size_and_time_is_seen(in_docker):
    project = in_docker
    project.matrix({"mounts": [f"{project.root}:/workspace:ro", f"{project.root.parent}:/outside"]})
    project.suite("""
        import factor
        def test_it():
            kept = list(Path(os.environ["GPUMATRIX_BYTECODE_DIR"]).glob("*/[ft][ae][cs]t*.pyc"))
            Path("/outside/project/found").write_text(f"{factor.VALUE} {len(kept)}\\n{os.stat(factor.__cached__)[1]}")
    """)
    source = project.write("factor.py", "VALUE = 2")
    first = found(project)
    assert (first[0], found(project)) == ("2 2", first)
    before = source.stat()
    source.write_text("VALUE = 3")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert found(project)[0] == "3 3"


def test_every_compiler_gets_a_folder_under_the_users_cache(project):
    project.env |= {"NUMBA_CACHE_DIR": "/stale", "CCACHE_DIR": "/mine"}
    project.matrix(env={"CUPY_CACHE_DIR": "/chosen"})
    project.suite("import json\ndef test_it(): Path('found').write_text(json.dumps(dict(os.environ)))")
    env = json.loads(found(project)[0])
    assert (env["CCACHE_DIR"], env["CUPY_CACHE_DIR"]) == ("/mine", "/chosen")
    folders = [env[each.variable] for each in COMPILERS if each.folder not in ("ccache", "cupy")]
    assert all(folder.startswith(project.env["XDG_CACHE_HOME"]) and os.path.isdir(folder) for folder in folders)
    assert "JAX_COMPILATION_CACHE_MAX_SIZE" in env  # without which it takes no lock


def test_the_guide_lists_every_compiler():
    guide = (Path(__file__).parents[2] / "docs/guides/caches.md").read_text()
    assert sorted(re.findall(r"\| `(\w+)` \|", guide)) == sorted(each.variable for each in COMPILERS)


@pytest.mark.parametrize(
    ("ops", "joined"),
    [
        ("from . import (\n  maths,\n)", "lib/maths.py lib/__init__.py user.py fakes.py"),
        ("import importlib; importlib.import_module(name)", "lib/maths.py lib/__init__.py user.py fakes.py other.py"),
        ("", "lib/__init__.py user.py fakes.py"),
    ],
)
def test_a_custom_op_depends_on_what_it_imports_and_on_what_its_importers_may_hand_it(ops, joined):
    sources = {"lib/ops.py": ops, "user.py": "import fakes\nfrom lib.ops import register", "other.py": "import fakes"}
    sources |= dict.fromkeys(("lib/__init__.py", "lib/maths.py", "fakes.py"), "")
    assert joined_by_imports(["lib/ops.py"], sources) == {"lib/ops.py", *joined.split()}


@needs("torch")
@pytest.mark.slow
def test_torch_compile_is_warm_elsewhere_after_an_edited_function_and_gives_an_edited_backward(project, tmp_path):
    project.write("factor.py", "def scaled(gradient): return gradient * 2")
    project.write("models.py", "def kept(x): return x.sin()\ndef edited(x): return x + 1")
    project.write(
        "ops.py",
        """
        import torch, factor
        @torch.library.custom_op("mine::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor: return x * 2
        double.register_fake(torch.empty_like)
        double.register_autograd(lambda context, gradient: factor.scaled(gradient))
        """,
    )
    note = """
        import torch
        def note(value):
            counts = torch._dynamo.utils.counters["aot_autograd"]
            with open("found", "a") as file: print(value.item(), counts.pop("autograd_cache_hit", 0), file=file)
    """
    test = """
        import ops
        def test_gradient():
            x = torch.ones(1, requires_grad=True)
            torch.compile(lambda x: ops.double(x))(x).backward(torch.ones(1))
            note(x.grad)
    """
    project.suite(note + test, "tests/test_gradient.py")
    test = """
        import models
        def test_values():
            for function in (models.kept, models.edited): note(torch.compile(function)(torch.zeros(1)))
    """
    project.suite(note + test, "tests/test_values.py")
    project.patience *= 3
    carried = ("--cache", tmp_path / "carried")
    assert found(project, *carried) == ["2.0 0", "0.0 0", "1.0 0"]
    project = project.on_another_machine(tmp_path / "elsewhere")
    project.write("models.py", "def kept(x): return x.sin()\ndef edited(x): return x + 5")
    assert found(project, *carried) == ["2.0 1", "0.0 1", "5.0 0"]
    project.write("factor.py", "def scaled(gradient): return gradient * 300")
    assert found(project, *carried, "--test", "tests/test_gradient.py") == ["300.0 0"]


@needs("torch")
@pytest.mark.slow
def test_a_torch_extension_is_built_again_though_its_edited_header_looks_old(project):
    header = project.write("factor.h", "#define FACTOR 2")
    project.write("ops.cpp", '#include "factor.h"\nextern "C" int factor() { return FACTOR; }')
    project.suite("""
        from torch.utils.cpp_extension import load
        def test_it():
            library = load("ops", ["ops.cpp"], is_python_module=False)
            Path("found").write_text(f"{ctypes.CDLL(library).factor()}\\n{os.stat(library).st_mtime}")
    """)
    first = found(project)
    assert (first[0], found(project)) == ("2", first)
    before = header.stat()
    header.write_text("#define FACTOR 3")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert found(project)[0] == "3"


@needs("torch")
@pytest.mark.slow
def test_a_killed_build_of_an_extension_holds_up_nobody_and_a_failed_one_leaves_no_old_library(project):
    project.matrix(timeout=30)
    suite = """
        from torch.utils import cpp_extension
        def load(): cpp_extension.load_inline("ops", SOURCE, is_python_module=False, no_implicit_headers=True)
        @pytest.mark.parametrize("n", range(2))
        def test_loads(n):
            Path(f"ready{n}").touch()
            while TOGETHER and not os.path.exists(f"ready{1 - n}"): time.sleep(0.01)
            if n == 0 and not TOGETHER: cpp_extension._run_ninja_build = lambda *_, **__: os.kill(os.getpid(), 9)
            load()
    """
    project.suite(suite + "    SOURCE, TOGETHER = 'int f() { return 2; }', False")
    assert project.run().outcomes == {"test_loads[0]": "crashed", "test_loads[1]": "passed"}
    for n in "01":
        (project.root / f"ready{n}").unlink()
    project.suite(suite + "    SOURCE, TOGETHER = '#include <regex>\\nint f() { return two; }', True")
    assert project.run("--workers", "2").outcomes == {"test_loads[0]": "failed", "test_loads[1]": "failed"}


@needs("numba")
def test_numba_calls_an_edited_helper(project):
    project.write("helper.py", "import numba\n@numba.njit\ndef inner(x): return x + 1")
    project.write("kernel.py", "import numba, helper\n@numba.njit(cache=True)\ndef outer(x): return helper.inner(x)")
    project.suite("import kernel\ndef test_it(): Path('found').write_text(str(kernel.outer(1)))")
    assert found(project) == ["2"]
    project.write("helper.py", "import numba\n@numba.njit\ndef inner(x): return x + 100")
    assert found(project) == ["101"]


@pytest.mark.slow
def test_an_untracked_file_that_the_build_reads_installs_the_project_again(project):
    project.matrix({"image": {"install": {"options": "--no-build-isolation"}}})
    project.write("pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "hatchling.build"\n' + PACKAGING)
    project.write("lib/__init__.py", "")
    project.suite("def test_script(): subprocess.run(['factor-script'], check=True)")
    for factor in "23":
        project.write("bin/factor-script", f"#!/bin/sh\necho {factor} > found\n").chmod(0o755)
        assert found(project, "--python", sys.executable) == [factor]


def test_a_store_that_cannot_be_used_costs_only_warmth(project):
    project.write(f"../{STORE}", "a file in the folder's place")
    project.suite(COMPILES)
    assert [found(project), found(project)] == [COLD, COLD]
