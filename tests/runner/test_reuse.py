"""`run --reuse`: what the reports say, when a pass stops holding, shards, the folder, and --full."""

import gzip
import json
import shutil
import signal

import pytest

from support.project import wait_for
from support.reuse import Reusing, files, red_files
from support.services import python_312
from support.terminal import Watch


def two_files(project):
    for name in "ab":
        project.write(f"lib_{name}.py", "def f(): return 1")
        project.suite(f"import lib_{name}\ndef test_{name}(): assert lib_{name}.f() == 1", f"tests/test_{name}.py")
    return Reusing(project)


def packs(reusing):
    return sorted(reusing.folder.glob("*/cells/*/*/*"))


def test_a_reused_pass_says_so_in_every_report(anywhere):
    reusing = two_files(anywhere)
    anywhere.commit()
    first = reusing.run()
    assert "reused" not in first.results["test_a"]
    reusing.edit("lib_b.py", "return 1", "return 2 - 1")
    anywhere.commit()
    plan = reusing.plan().output
    assert "cpu/unit: 1 of 2 files, " in plan
    assert "tests/test_b.py: f in lib_b.py changed" in plan

    finished = reusing.run()
    assert (finished.code, finished.outcomes) == (0, {"test_a": "passed", "test_b": "passed"})
    reused = finished.results["test_a"]["reused"]
    assert reused["commit"] == first.report["commit"] != finished.report["commit"]
    assert reused["time"] == pytest.approx(first.report["runs"][0]["started"], abs=30)
    assert (finished.cell["counts"], finished.cell["reused"]) == ({"passed": 2}, {"passed": 1})
    assert "Passed: 1 test ran on cpu, and no GPU was used; 1 reused on cpu." in finished.output
    for text in (finished.output, (finished.out / "report.md").read_text().replace("\xa0", " ")):
        assert "1 passed, 1 reused" in text
    assert f'name="reused" value="commit {reused["commit"][:10]}' in (finished.out / "junit.xml").read_text()
    assert "Passed: no test had to run; 2 reused on cpu." in reusing.run().output
    assert files(anywhere.run()) == {"a", "b"}


def test_only_a_clean_pass_is_reused(project):
    project.matrix({"waivers": [{"test": "tests/test_waived.py", "reason": "known"}]}, retry_any=True)
    bodies = {
        "clean": "pass",
        "failed": "assert False",
        "waived": "assert False",
        "crashed": "os.abort()",
        "flaky": "assert Path('../tried').exists() or Path('../tried').touch()",
        "leaky": "subprocess.Popen(['sleep', '100'])",
    }
    for name, body in bodies.items():
        project.suite(f"def test_{name}(): {body}\ndef test_beside_{name}(): pass", f"tests/test_{name}.py")
    reusing = Reusing(project)
    assert reusing.run().outcomes["test_flaky"] == "flaky"
    assert reusing.reasons().keys() == bodies.keys() - {"clean"}


@pytest.mark.slow
def test_a_pass_holds_only_where_all_else_is_the_same(project):
    fleet = project.with_gpus("H100")
    project.suite("def test(): stub_gpu.allocate(1)")
    reusing = Reusing(project)
    reusing.run()
    again = reusing.run("--strict")
    assert (again.code, files(again)) == (0, set())

    def why(*arguments):
        return reusing.plan(*arguments).output.partition("tests/test_suite.py: ")[2].partition("\n")[0]

    assert why("-v") == ""
    assert why("-Werror") == "pytest's command line changed"
    assert why("--env", "A=1") == "`env` changed"
    project.env["NEW_VARIABLE"] = "1"
    assert why() == "the variable NEW_VARIABLE changed"
    del project.env["NEW_VARIABLE"]
    (fleet.folder / "new-1.0.dist-info").mkdir()
    assert why() == "the set of packages changed"
    (fleet.folder / "new-1.0.dist-info").rmdir()
    project.matrix(reuse="0.1s")
    assert why() == "its pass is older than 0.1s"
    project.matrix(reuse=False)
    assert why() == "its group is never reused"
    shutil.rmtree(fleet.folder)
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    project.with_gpus("H200")
    assert why() == "the GPU changed"


def test_a_part_of_a_file_does_not_stand_for_the_whole(project):
    project.suite("@pytest.mark.parametrize('n', [time.time(), os.getpid()], ids=['one', 'two'])\ndef test(n): pass")
    reusing = Reusing(project)
    reusing.run("-k", "one")
    assert files(reusing.run("-k", "two")) == {"suite"}
    assert reusing.reasons() == {}


def test_a_skip_does_not_stand_for_a_test_that_is_now_asked_for(project):
    project.suite("def test(request): assert not (request.config.option.markexpr or pytest.skip('only with -m'))")
    reusing = Reusing(project)
    assert reusing.run().outcomes == {"test": "skipped"}
    assert reusing.run("-m", "not other").outcomes == {"test": "failed"}


@pytest.mark.slow
def test_the_callers_pytest_addopts_counts_wherever_it_reaches_the_tests(anywhere):
    anywhere.suite("import warnings\ndef test(): warnings.warn('old')")
    reusing = Reusing(anywhere)
    assert reusing.run().code == 0
    anywhere.env["PYTEST_ADDOPTS"] = "-Werror::UserWarning"
    assert reusing.run().code == anywhere.run().code == (0 if anywhere.base_image else 1)
    assert reusing.run("--env", "PYTEST_ADDOPTS").code == 1


@pytest.mark.slow
def test_a_resumed_run_keeps_its_reused_passes_and_records_no_more_than_it_ran(project):
    reusing = two_files(project)
    reusing.run()
    waits = "Path('../begun').touch(); time.sleep(0 if os.path.exists('../go') else 100)"
    project.suite(f"def test_red(): assert False\ndef test_waits(): {waits}", "tests/test_c.py")
    project.suite("def test_later(): pass", "tests/test_d.py")
    process = project.start("run", "--out", "out", "--reuse", reusing.folder)
    wait_for((project.root.parent / "begun").exists)
    process.send_signal(signal.SIGINT)
    project.finish(process)
    project.write("../go", "")
    resumed = reusing.run("--resume")
    assert (resumed.code, len(resumed.results), files(resumed), red_files(resumed)) == (1, 5, {"c", "d"}, {"c"})
    assert reusing.reasons() == {"c": "it failed last time"}


def test_nothing_is_reused_while_coverage_is_measured(project):
    reusing = two_files(project)
    project.matrix(args="-p pytest_cov --cov=.")
    reusing.run()
    assert reusing.reasons() == dict.fromkeys("ab", "coverage is measured")


def test_a_full_run_counts_a_miss_and_stops_reusing_that_file(project):
    reusing = two_files(project)
    project.suite("def test_unseen(): assert not os.path.exists('../broken')", "tests/test_unseen.py")
    reusing.run()
    checked = reusing.run("--full")
    assert (files(checked), checked.cell["reusable"]) == ({"a", "b", "unseen"}, 3)
    assert "no miss" in checked.output
    assert "--reuse would have left out 3 of 3 tests" in checked.output

    broken = project.write("../broken", "")
    reusing.edit("lib_a.py", "1", "2")
    checked = reusing.run("--full")
    assert red_files(checked) == {"a", "unseen"}
    assert list(checked.findings("reuse-miss")) == ["tests/test_unseen.py::test_unseen"]
    assert "1 missed" in checked.output
    broken.unlink()
    reusing.edit("lib_a.py", "2", "1")
    assert reusing.run().code == 0
    assert reusing.reasons() == {"unseen": "reuse has missed a failure in it"}


def test_failed_tests_run_again_whatever_the_records_say(project):
    project.suite("def test_unseen(): assert not os.path.exists('../broken')")
    reusing = Reusing(project)
    reusing.run()
    project.write("../broken", "")
    assert project.run().code == reusing.run("--failed").code == 1


@pytest.mark.slow
def test_shards_agree_on_one_folder_and_balance_what_is_left(project):
    project.matrix(workers=2)
    for name in "abcd":
        project.write(f"lib_{name}.py", "def f(): return 1")
        body = f"@pytest.mark.parametrize('n', range(3))\ndef test_{name}(n): lib_{name}.f()"
        project.suite(f"import lib_{name}\n{body}", f"tests/test_{name}.py")
    reusing = Reusing(project, python_312())

    def in_two_shards():
        shards = [reusing.run("--shard", f"{index}/2", out=f"out/{index}") for index in (1, 2)]
        merged = project.merge("out/1", "out/2")
        assert (merged.code, len(merged.report["results"])) == (0, 12), merged
        return files(merged), [sum("reused" not in each for each in shard.report["results"]) for shard in shards]

    assert in_two_shards() == (set("abcd"), [6, 6])
    for name in "ac":
        reusing.edit(f"lib_{name}.py", "1", "2")
    assert in_two_shards() == ({"a", "c"}, [3, 3])
    assert in_two_shards() == (set(), [0, 0])


def test_another_checkout_can_use_the_records(project, tmp_path):
    reusing = two_files(project)
    reusing.run()
    (tmp_path / "elsewhere").mkdir()
    other = Reusing(project.on_another_machine(tmp_path / "elsewhere"))
    shutil.copytree(reusing.folder, other.folder)
    assert other.reasons() == {}


def test_a_damaged_or_foreign_folder_means_that_all_runs(project):
    reusing = two_files(project)
    project.write("../records/notes.txt", "mine")
    reusing.run()
    (pack,) = packs(reusing)
    whole = pack.read_bytes()
    newer = gzip.compress(json.dumps(json.loads(gzip.decompress(whole)) | {"version": 2}).encode())
    for content in (whole[:-9], gzip.compress(b"[]"), newer):
        pack.write_bytes(content)
        assert reusing.reasons().keys() == {"a", "b"}
    finished = reusing.run()
    assert "is damaged, so all of cpu/unit runs" in finished.output
    assert reusing.reasons() == {}
    for source in reusing.folder.glob("*/sources/*"):
        source.write_bytes(gzip.compress(b"def f(): return 2"))
    reusing.edit("lib_a.py", "1", "2")
    assert reusing.reasons().keys() == {"a", "b"}
    assert (reusing.folder / "notes.txt").read_text() == "mine"


def test_a_file_in_the_place_of_the_folder_is_refused(project):
    reusing = two_files(project)
    reusing.folder.write_text("mine")
    finished = reusing.run()
    assert (finished.code, "is a file" in finished.output) == (2, True)
    assert project.run("--full").code == 2


def test_the_folder_does_not_grow_without_end(project):
    reusing = two_files(project)
    for _ in range(5):
        reusing.run("--full")
    assert len(packs(reusing)) == 3


def test_no_secret_reaches_the_folder(project):
    project.env["TOKEN"] = "s3cret-value-123"
    project.matrix(secrets=["TOKEN"])
    project.write("settings.py", "TOKEN = 's3cret-value-123'")
    project.suite("""
        import settings
        @pytest.mark.parametrize("token", [settings.TOKEN])
        def test_a(token, record_property):
            record_property("token", token)
            pytest.raises(OSError, open, token)
        def test_b(): pytest.skip(settings.TOKEN)
    """)
    reusing = Reusing(project)
    reusing.run()
    stored = [gzip.decompress(path.read_bytes()) for path in reusing.folder.rglob("*.gz")]
    assert len(stored) == 2
    assert not any(b"s3cret" in content for content in stored)


def test_a_watch_runs_only_what_a_save_concerns(project):
    reusing = two_files(project)
    with Watch(project, "run", "--watch", "--out", "out", "--reuse", reusing.folder, "--python", python_312()) as watch:
        assert files(watch.round()) == {"a", "b"}
        assert files(watch.after_saving("lib_a.py", "def f(): return 2 - 1")) == {"a"}
        assert red_files(watch.after_saving("lib_b.py", "def f(): return 0 + 0")) == {"b"}
