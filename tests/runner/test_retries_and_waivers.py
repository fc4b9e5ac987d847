"""Causes, retries, waivers, the audit, and the commands that repeat a failure."""

from collections import Counter

from support.marks import SLOW_IN_DOCKER

NETWORK = "raise OSError('socket.gaierror: [Errno -3] Temporary failure in name resolution')"


def test_only_a_transient_failure_is_retried_and_in_a_fresh_worker(project):
    project.suite(f"""
        @pytest.fixture(scope="module")
        def weights():
            if not Path("tried").exists():
                Path("tried").touch()
                {NETWORK}
        def test_download(weights): pass
        def test_down(): {NETWORK}
        def test_timeout_nccl_out_of_memory():
            print("UserWarning: NCCL timeout, out of memory")
            assert 1 == 2
        def test_child():
            subprocess.run([sys.executable, "-c", "raise RuntimeError('CUDA out of memory.')"], check=True)
        def test_chain():
            try: raise OSError(28, "No space left on device")
            except OSError as error: raise ValueError("cannot save") from error
        def test_healthy(): pass
    """)
    run = project.run()
    assert {name: (r["outcome"], r["cause"], r["attempts"]) for name, r in run.results.items()} == {
        "test_download": ("flaky", "network", 2),
        "test_down": ("failed", "network", 3),
        "test_timeout_nccl_out_of_memory": ("failed", None, 1),
        "test_child": ("failed", "cuda-oom", 1),
        "test_chain": ("failed", "disk-full", 1),
        "test_healthy": ("passed", None, 1),
    }
    assert "No space left" in run.results["test_chain"]["message"]


def test_a_matrix_adds_its_own_causes(project):
    project.matrix({"causes": [{"cause": "licence", "pattern": "no seat", "advice": "Wait a bit.", "transient": True}]})
    project.suite("def test_seat(): raise RuntimeError('no seat left')")
    run = project.run("--retries", "1")
    assert (run.results["test_seat"]["cause"], run.results["test_seat"]["attempts"]) == ("licence", 2)
    assert "Wait a bit." in run.output


def test_waivers_hold_until_they_expire_and_are_audited(project):
    def waiver(test, **more):
        return {"test": f"tests/test_suite.py::{test}", "reason": f"about {test}", **more}

    waivers = [
        waiver("test_known[*]"),
        waiver("test_old", until="2020-01-01"),
        waiver("test_fixed"),
        waiver("test_gone"),
    ]
    project.matrix({"waivers": waivers})
    project.suite("""
        @pytest.mark.parametrize("n", [1])
        def test_known(n): os.abort()
        def test_old(): assert False
        def test_fixed(): pass
    """)
    run = project.run()
    assert (run.code, run.outcomes) == (1, {"test_known[1]": "waived", "test_old": "failed", "test_fixed": "passed"})
    assert {test.rpartition("::")[2]: why.partition(" (")[0] for test, why in run.findings("stale-waiver").items()} == {
        "test_old": "it expired on 2020-01-01",
        "test_fixed": "its tests pass now",
        "test_gone": "it matches no test",
    }
    assert len(project.run("--", "-k", "known").findings("stale-waiver")) == 1


def test_the_audit_finds_what_no_group_runs(project):
    project.matrix(tests="tests/test_suite.py", args="-k 'not forgotten'")
    project.suite("def test_ok(): pass\ndef test_forgotten(): pass")
    project.suite("def test_orphan(): pass", "tests/test_orphan.py")
    run = project.run()
    assert list(run.findings("no-group")) == ["tests/test_orphan.py", "tests/test_suite.py::test_forgotten"]
    assert (run.code, project.run("--strict").code) == (0, 3)
    waivers = [{"test": test, "reason": "known"} for test in run.findings("no-group")]
    project.matrix({"waivers": waivers}, tests="tests/test_suite.py", args="-k 'not forgotten'")
    assert project.run("--strict").code == 0


def test_never_ran_blocks_only_once_every_target_has_run(project):
    project.with_gpus("H100")
    project.matrix({"targets": {name: {"gpu": name} for name in ("ada", "hopper", "blackwell")}})
    project.suite(
        "def test_ok(): stub_gpu.allocate(1)\n@pytest.mark.needs_gpu(capability='10.0')\ndef test_new(): pass"
    )
    run = project.run("--strict")
    (detail,) = run.findings("never-ran").values()
    assert run.code == 0 and "had 9.0" in detail and detail.endswith("Might run on: blackwell")
    project.matrix()
    assert project.run("--strict").code == 3


@SLOW_IN_DOCKER
def test_a_repro_command_runs_just_its_test(anywhere):
    anywhere.suite("""
        ids = ["a b", "it's", '"$(touch owned)"', "x::y[0]", "-k", "é\\n", "a", "a]b"]
        @pytest.mark.parametrize("value", ids)
        def test_odd(value): assert False
    """)
    results = anywhere.run().report["results"]
    for result in results[:2] if anywhere.base_image else results:
        again = anywhere.paste(result["repro"])
        assert (again.code, [r["test"] for r in again.report["results"]]) == (1, [result["test"]])
    assert len(results) == 8 and not (anywhere.root / "owned").exists()


def test_failed_runs_only_the_last_runs_failures(project):
    project.between_healthy_tests("def test_bad(): assert Path('fixed').exists()")
    assert project.run().code == 1
    project.write("fixed", "")
    run = project.run("--failed")
    assert (run.code, run.outcomes) == (0, {"test_bad": "passed"})
    run = project.run("--failed")
    assert (run.code, run.cell["status"]) == (0, "deselected")


def test_repeat_counts_the_runs_that_failed(project):
    project.suite("""
        @pytest.fixture
        def number():
            with open("runs", "a") as file: print("x", file=file)
            return len(Path("runs").read_text().split())
        def test_sometimes(number): assert number % 4
    """)
    run = project.run("--repeat", "10")
    assert (run.code, "2 of 10 runs failed" in run.output) == (1, True), run
    assert Counter(attempt["outcome"] for attempt in run.results["test_sometimes"]["tries"]) == {
        "passed": 8,
        "failed": 2,
    }


def test_each_waiver_is_judged_by_itself_and_a_file_pattern_covers_the_import(project):
    tests = ["tests/test_suite.py::test_skips", "tests/test_broken.py::*", "tests/test_gone.py::*"]
    project.matrix({"waivers": [{"test": test, "reason": "known"} for test in tests]})
    project.suite("def test_ok(): pass\ndef test_skips(): pytest.skip('no')")
    project.suite("import not_installed", "tests/test_broken.py")
    run = project.run()
    assert (run.code, list(run.findings("stale-waiver"))) == (0, ["tests/test_gone.py::*"])


def test_failed_does_not_call_an_unfinished_run_green(project):
    project.suite("def test_skips(): pytest.skip('no')")
    assert project.run().code == 3
    run = project.run("--failed")
    assert (run.code, "--resume" in run.output, run.report["status"]) == (2, True, "incomplete")
