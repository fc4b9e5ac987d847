"""`image.install`: Python files come from the checkout, and what the build made from the image."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpumatrix.errors import InfrastructureError
from gpumatrix.images.engine import connect
from gpumatrix.images.recipe import make_recipe
from gpumatrix.matrix.image import ImageSpec, Install
from gpumatrix.runtimes.docker import DockerRuntime
from support.containers import HOPPER, matrix_in, write
from support.marks import slow
from support.reuse import Reusing, files, red_files
from support.terminal import Watch

EXAMPLE = Path(__file__).parents[2] / "examples" / "cuda-extension"

# A build backend that needs no download. Its "compiler" is a copy, with the target's flags.
BACKEND = """
    import os, pathlib, zipfile
    def build_wheel(folder, *_, **__):
        with zipfile.ZipFile(f"{folder}/demo-1.0-py3-none-any.whl", "w") as wheel:
            for file in pathlib.Path(PACKAGE).rglob("*.py"):
                wheel.write(file, f"demo/{file.relative_to(PACKAGE)}")
            if os.path.exists("kernel.cu"):
                made = open("kernel.cu").read() + os.environ["CUDAARCHS"]
                wheel.writestr("demo/_built.py", f"made = {made!r}")
                wheel.writestr("demo/lib/kernel.bin", made)
                wheel.writestr("demo/fast.abi3.so", made)
            wheel.writestr("demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: demo\\nVersion: 1.0\\n")
            wheel.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
            wheel.writestr("demo-1.0.dist-info/entry_points.txt", "[console_scripts]\\ndemo = demo:main\\n")
            wheel.writestr("demo-1.0.dist-info/RECORD", "")
        return "demo-1.0-py3-none-any.whl"
"""
SUITE = """
    import importlib.metadata, importlib.util, demo
    def test_demo():
        assert importlib.metadata.version("demo") == "1.0"
        assert subprocess.check_output(["demo"], cwd="/", text=True).strip() == demo.describe()
        assert os.path.relpath(demo.describe.__code__.co_filename).startswith(("demo/", "src/", "lib/"))
        modules = [name for name in ("old", "new") if importlib.util.find_spec(f"demo.{name}")]
        for name in modules: importlib.import_module(f"demo.{name}")
        print(demo.describe(), *modules, file=open("seen", "a"))
"""
COMPILED = """
    from pathlib import Path
    from importlib.resources import files
    from demo._built import made
    assert files("demo").joinpath("lib/kernel.bin").read_text() == made
    assert (Path(__file__).resolve().parent / "lib/kernel.bin").read_text() == made
"""


def demo_project(project, package, version, compiled=True, **top):
    project.write("pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n')
    project.write("backend.py", f"    PACKAGE = {package!r}{BACKEND}")
    functions = f"    def describe(): return f'{version} {{made}}'\n    def main(): print(describe())\n"
    project.write(f"{package}/__init__.py", (COMPILED if compiled else "    made = 'pure'\n") + functions)
    project.write("conftest.py", "")  # which puts the checkout first on sys.path
    project.suite(SUITE)
    project.matrix(top)
    matrix = yaml.safe_load((project.root / "matrix.yaml").read_text())
    matrix.setdefault("image", {})["install"] = True
    project.write("matrix.yaml", yaml.safe_dump(matrix))


def passes(project, *arguments):
    """In a process, on this Python, which has pytest already."""
    run = project.run(*arguments, *([] if project.base_image else ["--python", sys.executable]))
    assert run.code == 0, run
    return [cell["image"] for cell in run.report["cells"]]


@pytest.mark.parametrize(
    ("anywhere", "package"),
    [("docker", "demo"), slow("process", "demo"), slow("process", "src/demo")],
    indirect=["anywhere"],
)
def test_edits_are_live_and_the_build_is_the_targets(anywhere, package):
    anywhere.with_gpus("L4", "H100")
    targets = {"ada": {"gpu": "ada"}, "hopper": {"gpu": "hopper"}}
    demo_project(anywhere, package, "first", targets=targets)
    anywhere.write("kernel.cu", "one-")
    old = anywhere.write(f"{package}/old.py", "")
    images = passes(anywhere)
    assert sorted(anywhere.lines("seen")) == ["first one-89 old", "first one-90 old"]

    demo_project(anywhere, package, "the second", targets=targets)
    old.rename(old.with_name("new.py"))
    anywhere.write(f"{package}/_built.py", "made = 'built in place, for another GPU'")
    assert passes(anywhere, "--target", "hopper")[1] == images[1]
    assert anywhere.lines("seen")[-1] == "the second one-90 new"

    (anywhere.root / package / "_built.py").unlink()
    anywhere.write("kernel.cu", "two-")
    assert passes(anywhere, "--target", "hopper")[1] != images[1]
    assert anywhere.lines("seen")[-1] == "the second two-90 new"


@pytest.mark.slow
def test_a_watch_builds_again_only_for_native_sources(anywhere):
    demo_project(anywhere, "demo", "first")
    anywhere.write("kernel.cu", "one")
    anywhere.write(".gitignore", "seen")
    anywhere.env["CUDAARCHS"] = ""
    python = [] if anywhere.base_image else ["--python", sys.executable]
    with Watch(anywhere, "run", "--watch", "--out", "out", *python) as watch:
        image = watch.round().cell["image"]
        source = (anywhere.root / "demo/__init__.py").read_text()
        assert watch.after_saving("demo/__init__.py", source.replace("first", "second")).cell["image"] == image
        assert watch.after_saving("kernel.cu", "two").cell["image"] != image
        watch.type("q")
        assert watch.finish().code == 0
    assert [line.split()[0] for line in anywhere.lines("seen")] == ["first", "second", "second"]
    assert "two" in anywhere.lines("seen")[-1]


@pytest.mark.slow
def test_reuse_follows_the_live_python_and_the_build(anywhere):
    demo_project(anywhere, "src/demo", "first", defaults={"paths": ["tests/**"]})
    anywhere.write("src/demo/__init__.py", "from demo._built import made")
    (anywhere.root / "tests/test_suite.py").unlink()
    anywhere.write("kernel.cu", "one")
    anywhere.write("src/demo/extra.py", "N = 1\ndef f(): return 1")
    anywhere.env["CUDAARCHS"] = ""
    anywhere.suite("import demo\ndef test(): assert 'one' in demo.made", "tests/test_native.py")
    anywhere.suite("from demo import extra\ndef test(): assert extra.f() == 1", "tests/test_body.py")
    anywhere.suite("from demo import extra\ndef test(): assert extra.N == 1", "tests/test_constant.py")
    anywhere.write("src/demo/copied.py", "import os\ndef text(): return open(os.path.realpath(__file__)).read()\n#1")
    anywhere.suite("from demo import copied\ndef test(): assert '#1' in copied.text()", "tests/test_copy.py")
    reusing = Reusing(anywhere, None if anywhere.base_image else sys.executable)
    assert reusing.run().code == 0
    assert reusing.reasons() == {}
    reusing.edit("src/demo/extra.py", "N = 1\ndef f(): return 1", "N = 2\ndef f(): return 2")
    finished = reusing.run()
    assert red_files(finished) == files(finished) == {"body", "constant"}
    reusing.edit("src/demo/copied.py", "#1", "#2")
    assert red_files(reusing.run()) == {"body", "constant", "copy"}
    reusing.edit("kernel.cu", "one", "two")
    assert red_files(reusing.run()) == {"body", "constant", "copy", "native"}


def test_a_pure_package_under_another_name_with_setup_on_top(project):
    demo_project(project, "lib", "first", compiled=False, defaults={"setup": "demo"})
    images = passes(project)
    demo_project(project, "lib", "the second", compiled=False, defaults={"setup": "demo"})
    assert passes(project) == images
    assert project.lines("seen") == ["first pure", "the second pure"]


def test_a_module_that_the_build_compiled_is_never_stale(project):
    demo_project(project, "demo", "first")
    project.write("kernel.cu", "one")
    project.write("demo/fast.py", "")
    project.env["CUDAARCHS"] = ""
    passes(project)
    project.write("demo/fast.py", "edited = True")
    run = project.run("--python", sys.executable)
    assert run.code == 1 and "Name it in image.install.inputs" in run.report["results"][0]["message"], run


def test_a_template_that_the_build_copies_into_the_package_is_live(project):
    demo_project(project, "demo", "first", compiled=False)
    copying = 'wheel.write("kernel.jinja", "demo/data/kernel.jinja")\n            if os.path'
    project.write("backend.py", "    PACKAGE = 'demo'" + BACKEND.replace("if os.path", copying))
    project.suite("""
        import demo
        def test_demo(): print(TEMPLATE.read_text(), file=open("seen", "a"))
        TEMPLATE = Path(demo.__file__).parent / "data/kernel.jinja"
    """)
    for text in ("one", "two"):
        project.write("kernel.jinja", text)
        passes(project)
    assert project.lines("seen") == ["one", "two"]
    assert project.lines(".gpumatrix/environments/.gitignore") == ["*"]


@pytest.mark.slow
def test_a_setup_py_alone_installs_with_the_distributions_own_pip(in_docker):
    in_docker.write("setup.py", "from setuptools import setup\nsetup(name='demo', package_dir={'': 'src'})")
    in_docker.write("src/demo/__init__.py", "")
    in_docker.suite("def test_demo(): import demo")
    in_docker.matrix({"image": {"base": in_docker.base_image, "network": "host", "install": True}})
    passes(in_docker)


def test_a_failed_build_says_why(project):
    demo_project(project, "demo", "first")
    project.write("backend.py", "def build_wheel(*_, **__): raise SystemExit('kernel.cu(1): error: no such type')")
    run = project.run()
    assert run.code == 3 and "the project did not install" in run.cell["reason"], run
    assert "no such type" in run.cell["reason"] + run.cell["detail"]


@pytest.mark.parametrize("in_git", [False, True])
@pytest.mark.parametrize(
    ("file", "rebuilds"),
    {
        "src/demo/__init__.py": False,
        "src/demo/new/deep.py": False,
        "tests/helper.py": False,
        "README.md": False,
        "out/report.json": False,
        "src/demo/_C.so": False,
        "pyproject.toml": True,
        "csrc/new.cuh": True,
        "csrc/generate/__init__.py": True,
        "build_tools/__init__.py": True,
        "src/other/__init__.py": True,
        "src/demo/version.py": True,
    }.items(),
)
def test_what_rebuilds(tmp_path, file, rebuilds, in_git):
    for name in ("pyproject.toml", "src/demo/__init__.py", "build_tools/__init__.py", "csrc/generate/__init__.py"):
        write(tmp_path / name, "")
    write(tmp_path / "setup.py", "from build_tools import flags")
    if in_git:
        for words in (["init", "-q"], ["add", "."]):
            subprocess.run(["git", *words], cwd=tmp_path, check=True)
    spec = ImageSpec(install=(Install(tmp_path, inputs=("src/*/version.py",)),))
    before = make_recipe(HOPPER, spec, tmp_path)
    address = before.address
    write(tmp_path / file, "# changed")
    after = make_recipe(HOPPER, spec, tmp_path)
    assert (after.address != address, after.parent.parent.address) == (rebuilds, before.parent.parent.address)


def test_an_edit_during_the_build_is_not_stored_under_the_old_address(in_docker):
    demo_project(in_docker, "demo", "first")
    kernel = in_docker.write("kernel.cu", "one")
    spec = ImageSpec(base=in_docker.base_image, network="host", install=(Install(in_docker.root),))
    runtime = DockerRuntime(matrix_in(in_docker.root), connect())
    with pytest.raises(InfrastructureError, match="changed while"):
        runtime.prepare(HOPPER, spec, lambda line: kernel.write_text("two"))


@pytest.mark.slow
def test_the_example_compiles_its_kernel_for_each_target(in_docker):
    """On the tests' base, with the compiler from NVIDIA's wheels in place of the nvidia/cuda image."""
    in_docker.with_gpus("L4", "H100", "B200")
    in_docker.patience = 900
    shutil.copytree(EXAMPLE, in_docker.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    example = yaml.safe_load((EXAMPLE / "matrix.yaml").read_text())
    tools = ("cuda-nvcc", "cuda-crt", "cuda-cccl", "cuda-runtime", "nvvm")
    in_docker.write(
        "tools.txt", "".join(f"nvidia-{tool}==13.0.*\n" for tool in tools) + "nvidia-cuda-cuobjdump==13.2.*"
    )
    image = {
        "base": in_docker.base_image,
        "network": "host",
        "apt": ["g++", "libpython3-dev"],
        "requirements": "tools.txt",
        "run": [
            "cuda=$(echo /usr/local/lib/gpumatrix/lib/*/site-packages/nvidia/cu13)",
            """printf '#!/bin/sh\\nexec %s/bin/nvcc -L%s/lib "$@"\\n' $cuda $cuda > /usr/local/bin/nvcc""",
            "chmod +x /usr/local/bin/nvcc && ln -s $cuda/bin/cuobjdump /usr/local/bin",
        ],
        "install": example["image"]["install"],
    }
    kernel = "$(python -c 'import saxpy._kernel as k; print(k.__file__)')"
    listing = f'cuobjdump --list-elf --list-ptx {kernel} > "built for $CUDAARCHS"'
    groups = {"binary": {"commands": listing}, "import": {"tests": "tests", "args": "-k lengths"}}
    in_docker.matrix({"image": image, "targets": example["targets"], "groups": groups})
    passes(in_docker, "--all")
    built = {
        file.name[10:]: set(re.findall(r"sm_\d+\.\w+", file.read_text())) for file in in_docker.root.glob("built *")
    }
    assert built == {"89": {"sm_89.cubin"}, "90": {"sm_90.cubin"}, "100;103": {"sm_100.cubin", "sm_103.cubin"}}
