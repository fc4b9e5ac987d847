"""The summary shows what pytest's would, and obeys pytest's options for it."""

import re
import textwrap

import pytest

SUITE = """
    import logging, warnings
    warnings.warn("old module", DeprecationWarning)
    def test_fails():
        local_value = 41
        print("to stdout")
        logging.warning("to the log")
        assert local_value + 1 == 43
    @pytest.fixture
    def slow(): time.sleep(0.3)
    def test_prints(slow): print("all is well")
    @pytest.mark.parametrize("size", [1, 2])
    def test_warns(size): warnings.warn(f"size {size} is slow with {os.environ.get('TOKEN')}")
    @pytest.mark.parametrize("case", range(3))
    def test_skips(case): pytest.skip("not today")
    @pytest.mark.xfail(reason="known")
    def test_xfails(): assert "expected" == "failure"
    @pytest.mark.xfail(reason="mended")
    def test_xpasses(): pass
    @pytest.mark.needs_gpu(count=2)
    def test_large(): pass
    @pytest.mark.parametrize("case", range(50))
    def test_left_out(case): pass
"""
TWO_TARGETS = {"targets": {"one": {"gpu": "none"}, "two": {"gpu": "none"}}}


def section(run, title):
    found = re.search(rf"^{title}\n((?:  .*\n|\n(?=  ))*)", run.output, re.MULTILINE)
    return textwrap.dedent(found[1]).splitlines() if found else []


def test_by_default_and_after_a_merge(project):
    project.matrix(TWO_TARGETS, args="-k 'not left_out'", secrets=["TOKEN"])
    project.env["TOKEN"] = "hush-hush-hush"
    project.suite(SUITE)
    for index in (1, 2):
        project.run("--shard", f"{index}/2", out=f"runs/{index}")
    merged = project.merge("runs")
    quoted = [line.removeprefix("  | ") for line in section(merged, "Failures")]
    for line in (">       assert local_value + 1 == 43", "----- Captured stdout call -----", "to stdout"):
        assert quoted.count(line) == 1, merged
    assert "An unfit test did not run" in merged.output
    assert not re.search("all is well|PASSED|Slowest|test_left_out", merged.output)
    assert merged.findings("no-group") == {"tests/test_suite.py": "every group's args deselect 50 of its tests"}

    told = [(each["category"], each["targets"], each["tests"]) for each in merged.report["warnings"]]
    assert told == [("UserWarning", ["one", "two"], 2), ("DeprecationWarning", ["one", "two"], 0)]
    assert merged.output.count("is slow with ***") == 1 and "in 2 tests on one, two" in merged.output
    for name in ("report.md", "report.html"):
        assert "old module" in (merged.out / name).read_text()
    assert not [path for path in project.root.rglob("*") if path.is_file() and b"hush-hush" in path.read_bytes()]


def test_options_from_the_settings_the_group_and_the_command_line(project):
    project.write("pytest.ini", "[pytest]\naddopts = -rA --disable-warnings")
    project.matrix(args="-k 'not left_out' --durations=1 --show-capture=stdout", workers=2)
    project.suite(SUITE)
    run = project.run("-vl", "--xfail-tb")
    assert "[cpu/unit] PASSED tests/test_suite.py::test_prints\n" in run.output
    assert "[cpu/unit] SKIPPED tests/test_suite.py::test_skips[0] (not today)\n" in run.output
    assert "local_value = 41\n" in run.output and "| to stdout" in run.output and "| WARNING" not in run.output
    assert not section(run, "Warnings") and len(run.report["warnings"]) == 2
    assert "  | all is well" in section(run, "Output of passing tests")
    assert "'expected' == 'failure'" in "".join(section(run, "Expected failures"))
    (slowest,) = section(run, "Slowest durations")
    assert re.fullmatch(r"\d+\.\d\ds (setup|call|teardown) +tests/test_suite.py::\S+ \(cpu/unit\)", slowest)
    assert section(run, "Short test summary")[3:] == [
        "SKIPPED [3] tests/test_suite.py (cpu) - not today",
        "UNFIT [1] tests/test_suite.py (cpu) - needs 2 GPUs, had no GPU",
        "XFAILED tests/test_suite.py::test_xfails (cpu) - known",
        "XPASSED tests/test_suite.py::test_xpasses (cpu) - mended",
        "FAILED tests/test_suite.py::test_fails (cpu) - assert (41 + 1) == 43",
    ]


@pytest.mark.parametrize(
    ("options", "shown", "hidden"),
    [
        ("-q --tb=line", r"\| \S+test_suite.py:\d+: assert", r"^group|Captured|\x1b"),
        pytest.param("--tb=no --color=yes", r"\x1b\[31mFailed", r"\| ", marks=pytest.mark.slow),
        pytest.param("--no-summary -ra", "^group", "Failures|Warnings|Short", marks=pytest.mark.slow),
    ],
)
def test_options_that_say_less(project, options, shown, hidden):
    project.suite(SUITE)
    run = project.run("-k", "test_fails", *options.split())
    assert run.code == 1
    assert re.search(shown, run.output, re.MULTILINE) and not re.search(hidden, run.output, re.MULTILINE), run


def test_endless_kinds_of_warning_are_bounded(project):
    project.suite("""
        import warnings
        @pytest.mark.parametrize("first", "abcdefgh")
        def test_warns(first):
            for count in range(100): warnings.warn(first + "x" * count + "!" * 5000)
    """)
    run = project.run()
    assert len(run.report["warnings"]) == 201 and "were not kept" in run.report["warnings"][-1]["message"]
    assert len(run.output) < 8000 and (run.out / "events.jsonl").stat().st_size < 300_000


def advised(run):
    """The command under each piece of advice."""
    return re.findall(r"^    Advice: .*\n(?:    \S.*\n)*?      (gpumatrix .*)", run.output, re.MULTILINE)


def test_the_advice_for_a_faulted_kernel_can_be_pasted(project):
    project.suite("""
        def test_faults():
            raise RuntimeError(f"CUDA error: an illegal memory access, blocking={os.getenv('CUDA_LAUNCH_BLOCKING')}")
    """)
    run = project.run("--env", "NOTE=it's here", "--tb=short")
    (command,) = advised(run)
    assert command == run.results["test_faults"]["advice_command"]
    again = project.paste(command)
    assert "blocking=1" in again.results["test_faults"]["message"]
    assert "Advice: " in again.output and not advised(again)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "said"),
    [
        ("CUDA out of memory. Tried to allocate 2 GiB", "1 of 1 test on hopper failed"),
        ("CUDA driver version is insufficient for CUDA runtime version", "Problems: "),
        ("NCCL error: unhandled system error, {os.getenv('NCCL_DEBUG')}", "system error, INFO"),
        ("DataLoader worker (pid 1) is killed by signal: Bus error.", "/dev/shm"),
        ("[Errno 28] No space left on device", "Filesystem"),
        ("CUDA error: uncorrectable ECC error encountered", "Problems: "),
        ("DefaultCPUAllocator: can't allocate memory", "1 of 1 test on hopper failed"),
    ],
)
def test_each_advised_command_can_be_pasted(project, error, said):
    project.with_gpus("H100")
    project.suite(f'def test_fails(): raise RuntimeError(f"{error}")')
    (project.root / "matrix.yaml").rename(project.root / "my matrix.yaml")
    run = project.run("--matrix", "my matrix.yaml", "--retries", "0", "--env", "NOTE=it's here", "-l")
    (command,) = advised(run)
    pasted = project.paste(command)
    assert pasted.code != 2 and said in pasted.output, (command, pasted)
