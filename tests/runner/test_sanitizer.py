"""The `sanitizer` key, on a stub tool that replays real reports. test_real_sanitizer.py runs the real one."""

import re
import shutil
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from gpumatrix.agent.sanitizer import log, tool
from support.fleet import SOURCES
from support.marks import slow
from support.project import wait_for
from support.services import apptainer_env

REPORTS = Path(__file__).with_name("data") / "sanitizer"
HELPERS = f"""
    def says(text):
        with open(os.environ["STUB_SANITIZER_LOG"], "a") as file: file.write(text)
    def launch(kernel): subprocess.run([os.environ["STUB_SANITIZER_PROGRAM"], "launch", kernel], check=True)
    def finds(tool): says(Path({str(REPORTS)!r}, tool + ".log").read_text())
"""
WRITE = "Invalid __global__ write of size 4 bytes in kernel guilty_of_memcheck (kernels.cu:3)"


def install_stub(folder, fleet, python):
    program = folder / "bin" / tool.NAME
    program.parent.mkdir(parents=True)
    program.write_text(f"#!{python}\n{(SOURCES / 'compute_sanitizer.py').read_text()}")
    program.chmod(0o755)
    shutil.copy(fleet.folder / "libnvidia-ml.so.1", program.with_name("libsanitizer-collection.so"))
    return program


@pytest.fixture
def checked(project):
    """The toolkit's folder is not on PATH, as on many machines."""
    program = install_stub(project.root.parent / "toolkit", project.with_gpus("H100"), sys.executable)
    folders = [folder for folder in project.env["PATH"].split(":") if not shutil.which(tool.NAME, path=folder)]
    project.env |= {"CUDA_HOME": str(program.parents[1]), "PATH": ":".join(folders)}
    return project


def test_each_finding_costs_the_test_that_caused_it(checked):
    targets = {"hopper": {"gpu": "hopper"}, "cpu": {"gpu": "none"}}
    group = {"sanitizer_args": "--print-limit\xa01 --padding=32", "workers": 2, "retry_any": True, "retries": 1}
    checked.matrix({"targets": targets}, sanitizer="memcheck", **group)
    checked.suite(f"""{HELPERS}
    def test_before():
        stub_gpu.allocate(1)
        assert eval(os.environ["STUB_SANITIZER_OPTIONS"])["--padding"] == "32"
        assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
    def test_passes_otherwise():
        if not os.path.exists("tried"): Path("tried").touch(); finds("memcheck")
    def test_spoils_its_context(): finds("memcheck"); stub_gpu.spoil(); stub_gpu.synchronize()
    def test_dies_of_it(): finds("memcheck"); os.abort()
    @pytest.mark.xfail
    def test_known(): finds("memcheck"); assert False
    def test_crashes(): ctypes.string_at(0)
    def test_untracked(): says("========= Internal Sanitizer Error: The Sanitizer did not track a launch.\\n")
    @pytest.mark.xfail
    def test_known_and_untracked(): test_untracked(); assert False
    def test_after(): stub_gpu.allocate(1)
    """)
    run = checked.run()
    guilty = ("test_passes_otherwise", "test_spoils_its_context", "test_dies_of_it", "test_known")
    others = {"test_crashes": "crashed", "test_untracked": "missing", "test_known_and_untracked": "missing"}
    assert run.outcomes == {
        "test_before": "passed",
        "test_after": "passed",
        **others,
        **dict.fromkeys(guilty, "failed"),
    }
    assert {(run.results[name]["cause"], run.results[name]["message"]) for name in guilty} == {
        ("sanitizer", f"memcheck: {WRITE}")
    }
    assert (run.code, list(run.cells)) == (1, ["hopper/unit"])
    assert "SIGSEGV" in run.results["test_crashes"]["message"]
    assert "memcheck could not check it: Internal Sanitizer Error" in run.results["test_untracked"]["message"]
    text = run.log("test_spoils_its_context")
    assert ("by thread (63,0,0)" in text, "illegal memory access" in text, "in libc.so" in text) == (True, True, False)


@pytest.mark.parametrize(
    "outside", ['finds("memcheck")', 'import atexit; atexit.register(finds, "memcheck")'], ids=["import", "exit"]
)
def test_a_finding_outside_any_test_fails_the_cell(checked, outside):
    checked.matrix(sanitizer="memcheck")
    checked.suite(f"{HELPERS}\n    {outside}\n    def test_innocent(): pass")
    run = checked.run()
    assert (run.code, run.outcomes["test_innocent"] != "failed") == (1, True), run
    assert f"memcheck, outside any test: {WRITE}" in run.cell["reason"]


def test_the_summary_shows_the_start_of_a_report_and_no_host_frames(checked):
    checked.matrix(sanitizer="memcheck")
    checked.suite(f"{HELPERS}\n    def test_guilty(): finds('memcheck')")
    run = checked.run()
    for text in (run.output, (run.out / "report.md").read_text()):
        assert ("is 1 bytes after the nearest allocation" in text, "Host Frame" in text) == (True, False), run


def two_checked_groups(project, runtime, network):
    """Each has a container and a GPU of its own, and may end once the file `go` exists."""
    install_stub(project.root / "toolkit", project.with_gpus("H100", "H100"), "/usr/bin/env python3")
    group = {"tests": "tests", "sanitizer": "memcheck", "workers": "auto", "env": {"CUDA_HOME": "/workspace/toolkit"}}
    image = {"base": project.base_image, "network": "host"}
    if network != "host":  # for the build, which needs one
        built = project.call("build")
        assert built.code == 0, built
        image = {"name": re.search(r"gpumatrix:\w+", built.output)[0], "network": network}
    project.matrix({"runtime": runtime, "image": image, "groups": {"one": group, "two": {**group}}})
    project.suite("""
        def test_it():
            subprocess.run([os.environ["STUB_SANITIZER_PROGRAM"], "launch", "fill"], check=True)
            with open("started", "a") as file: print(os.readlink("/proc/self/ns/pid"), file=file)
            while not os.path.exists("go"): time.sleep(0.02)
    """)
    return project.start("run", "--out", "out")


@pytest.fixture
def queue_to_itself(tmp_path_factory):
    """The turns are the machine's, so another test's container could come between two that wait for each other."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "sanitizer.lock"):
        yield


@pytest.mark.usefixtures("queue_to_itself")
def test_containers_that_share_a_network_but_no_process_ids_take_turns(in_docker):
    running = two_checked_groups(in_docker, "docker", "host")
    try:
        events = in_docker.root / "out" / "events.jsonl"
        wait_for(lambda: in_docker.lines("started") and events.read_text().count('"proven"') == 2)
        time.sleep(2)
        assert len(in_docker.lines("started")) == 1
    finally:
        in_docker.write("go", "")
        run = in_docker.finish(running)
    assert (run.code, len(in_docker.lines("started")), "`image.network`" in run.output) == (0, 2, True), run


@pytest.mark.usefixtures("queue_to_itself")
@pytest.mark.parametrize(("runtime", "network", "numberings"), [("docker", "none", 2), slow("apptainer", "host", 1)])
def test_containers_whose_tools_cannot_meet_run_together(in_docker, tmp_path_factory, runtime, network, numberings):
    if runtime == "apptainer":
        in_docker.env |= apptainer_env(in_docker.env["PATH"], tmp_path_factory)
    running = two_checked_groups(in_docker, runtime, network)
    try:
        wait_for(lambda: len(in_docker.lines("started")) == 2 or running.poll() is not None)
    finally:
        in_docker.write("go", "")
        run = in_docker.finish(running)
    assert (run.code, len(set(in_docker.lines("started"))), in_docker.processes()) == (0, numberings, {}), run


@pytest.mark.parametrize(
    ("arguments", "kernel", "code"),
    [("--kernel-name kns=mylib", "mylib_fill", 0), ("--kernel-name kns=mylbi", "mylib_fill", 3), slow("", None, 3)],
)
def test_a_group_in_which_no_kernel_is_checked_is_not_green(checked, arguments, kernel, code):
    checked.matrix(sanitizer="memcheck", sanitizer_args=arguments)
    checked.suite(f"""{HELPERS}
    def test_kernel(): {kernel!r} and launch({kernel!r})
    def test_plain(): pass
    """)
    run = checked.run()
    assert (run.code, "checked no kernel" in run.output) == (code, bool(code)), run
    assert [checked.run("--shard", f"{n}/2", out=f"shards/{n}").code for n in (1, 2)] == [0, 0]
    assert checked.merge("shards").code == code


@pytest.mark.parametrize(
    ("tool", "env", "allocator"),
    [("memcheck", {}, None), ("memcheck", {"GPUMATRIX_CUPY_POOL": "1"}, "pool"), ("racecheck", {}, "pool")],
)
def test_cupys_pool_is_turned_off_where_it_would_hide_faults(checked, tool, env, allocator):
    checked.matrix(sanitizer=tool, env=env)
    checked.write("cupy/__init__.py", "from . import cuda\ncuda.set_allocator('pool')")
    checked.write("cupy/cuda.py", "def set_allocator(given): globals().update(allocator=given)")
    checked.suite(f"""{HELPERS}
    def test_kernel():
        launch("fill")
        assert __import__("importlib.util").util.find_spec("cupy")
        import cupy
        assert cupy.cuda.allocator == {allocator!r}
    """)
    run = checked.run()
    assert run.code == 0, run


def test_commands_are_checked_too(checked):
    guilty = f'cat {REPORTS}/racecheck.log >> "$STUB_SANITIZER_LOG"'
    checked.matrix(sanitizer="racecheck", commands=["export KEPT=1", guilty, 'test "$KEPT"'])
    run = checked.run()
    assert run.outcomes == {"export KEPT=1": "passed", guilty: "failed", 'test "$KEPT"': "passed"}, run


@pytest.mark.parametrize(
    ("broken", "arguments", "words"),
    [
        ("unsupported", "", "missed a planted fault (Error: Device not supported."),
        ("runs nothing", "", "missed a planted fault"),
        ("detached", "--kernel-name kns=mine", "not attached to the test's process"),
        ("logs no launch", "--kernel-name kns=mine", "does not tell whether the filter"),
        ("", "--no-such-option 1", "refuses the group's sanitizer_args"),
        ("absent", "", "use `image: {flavor: devel}`"),
    ],
)
def test_a_tool_that_checks_nothing_is_never_green(checked, broken, arguments, words):
    if broken == "absent" and Path("/usr/local/cuda/bin", tool.NAME).exists():
        pytest.skip("this machine has the real tool")
    checked.env |= {"CUDA_HOME": ""} if broken == "absent" else {"STUB_SANITIZER": broken}
    checked.matrix(sanitizer="memcheck", sanitizer_args=arguments)
    checked.suite("def test_kernel(): stub_gpu.allocate(1)")
    run = checked.run()
    assert (run.code, run.cell["status"], words in " ".join(run.output.split())) == (3, "incomplete", True), run
    assert "gpumatrix_planted_fault" not in run.output


@pytest.mark.parametrize(
    ("group", "words"),
    [
        ({"sanitizer": "memchek"}, "memcheck"),
        ({"sanitizer": "memcheck"}, 'a sanitizer needs a GPU, and target "cpu" has none'),
        ({"sanitizer_args": "--padding 8"}, 'the group has no "sanitizer"'),
        ({"sanitizer": "memcheck", "sanitizer_args": "--log-file=x"}, "--log-file would keep gpumatrix from"),
    ],
)
def test_mistakes_in_the_matrix_are_named(project, group, words):
    project.matrix(**group)
    done = project.call("plan")
    assert (done.code, words in " ".join(done.output.split())) == (2, True), done


@pytest.mark.parametrize(
    ("text", "summary"),
    [
        ("racecheck", "Race on shared memory in kernel guilty_of_racecheck (kernels.cu:7)"),
        (
            "initcheck",
            "Uninitialized __global__ memory read of size 4 bytes in kernel guilty_of_initcheck (kernels.cu:4)",
        ),
        ("synccheck", "Barrier error detected. Invalid arguments in kernel guilty_of_synccheck (kernels.cu:11)"),
        (
            "Invalid __shared__ read of size 2 bytes\n    at load(int)+0xb0 in a.cuh:9\n"
            "        Device Frame: void attend<64>(half *)+0x30 in a.cu:44",
            "Invalid __shared__ read of size 2 bytes in kernel void attend<64>(half *) (a.cuh:9)",
        ),
        (
            "Warning: Potential RAW hazard detected at __shared__ 0x8c in block (0,0,0) :\n"
            "    Write Thread (35,0,0) at total(int *)+0x90",
            "Potential RAW hazard detected in kernel total(int *)",
        ),
        pytest.param(f"Fault\n    at {'k' * 201}+0x90", f"Fault in kernel {'k' * 200}...", id="long name"),
        ("Leaked 1,024 bytes at 0x7879c0800000\n    Saved host backtrace", "Leaked 1,024 bytes"),
    ],
)
def test_a_summary_names_the_kernel_and_no_address(tmp_path, text, summary):
    lines = "".join(f"========= {line}\n" for line in text.splitlines())
    Path(log.log_path(tmp_path)).write_text((REPORTS / f"{text}.log").read_text() if text.isalpha() else lines)
    assert log.read(tmp_path)[:2] == (summary, True)


def test_a_clean_retry_of_the_job_clears_no_finding(checked):
    checked.matrix(sanitizer="racecheck")
    checked.suite(f"""{HELPERS}
    def test_races():
        launch("races")
        if not os.path.exists("tried"): Path("tried").touch(); finds("racecheck")
    """)
    assert [checked.run(out=f"jobs/{turn}").code for turn in (1, 2)] == [1, 0]
    merged = checked.merge("jobs")
    assert (merged.code, merged.outcomes) == (1, {"test_races": "failed"})
