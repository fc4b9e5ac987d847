"""Shards run as separate jobs, and are merged."""

import json
import shutil
from collections import Counter

import pytest

from support.marks import slow

COUNTED = """
    @pytest.mark.parametrize("n", range(9))
    def test_n(n):
        with open("ran", "a") as file: print(n, file=file)
"""


def run_shards(project, count, *arguments):
    return [project.run("--shard", f"{i}/{count}", *arguments, out=f"shards/{i}") for i in range(1, count + 1)]


def test_every_case_runs_in_exactly_one_shard(project):
    project.suite(COUNTED)
    assert [(run.code, run.cell["counts"]) for run in run_shards(project, 3)] == [(0, {"passed": 3})] * 3
    assert sorted(project.lines("ran")) == list("012345678")
    merged = project.merge("shards", "shards/2", "--all")
    assert (merged.code, merged.cell["counts"], merged.results["test_n[0]"]["attempts"]) == (0, {"passed": 9}, 1)


@pytest.mark.parametrize("either_way", [slow("forked after collection"), "collecting in each worker"], indirect=True)
def test_unstable_parameters_run_exactly_once_by_value(either_way):
    either_way.matrix(workers=2)
    either_way.suite("""
        import random, uuid
        noise = [object() for _ in range(random.randrange(1000))]
        class Named:
            def __init__(self, name): self.name = name
        class Opaque:
            __slots__ = ()
        def shuffled(values): return random.sample(list(values), len(values))
        def note(text):
            with open("ran", "a") as file: print(text, file=file)
        names = {Opaque(): f"opaque{n}" for n in range(6)}

        @pytest.mark.parametrize("value", {"a", "b", "c", "d"})
        def test_strings(value): note(value)
        @pytest.mark.parametrize("value", shuffled({Named(f"named{n}") for n in range(6)}))
        def test_objects(value): note(value.name)
        @pytest.mark.parametrize("value", shuffled(names))
        def test_lookalikes(value): note(names[value])
        @pytest.mark.parametrize("value", [Named(f"address{n}") for n in range(4)], ids=repr)
        def test_addresses(value): note(value.name)
        @pytest.mark.parametrize("n", range(4), ids=lambda _: uuid.uuid4().hex)
        def test_random_ids(n): note(f"id{n}")
        @pytest.mark.parametrize("n, seed", [(n, random.random()) for n in range(4)])
        def test_random_values(n, seed): note(f"seed{n}")
    """)
    assert [run.code for run in run_shards(either_way, 3)] == [0, 0, 0]
    ran = Counter(either_way.lines("ran"))
    assert (len(ran), set(ran.values())) == (28, {1})
    merged = either_way.merge("shards")
    assert (merged.code, len(merged.outcomes), merged.cell["counts"]) == (0, 28, {"passed": 28}), merged


def test_an_absent_or_cut_shard_makes_the_merge_incomplete(project):
    project.suite(COUNTED)
    run_shards(project, 3)
    absent = project.merge("shards/1", "shards/3")
    assert (absent.code, absent.cell["counts"]) == (3, {"passed": 6, "missing": 3})
    assert absent.cell["reason"] == "shard 2/3 is absent"
    assert project.merge("shards", "nowhere").code == 3
    log = project.root / "shards/2/events.jsonl"
    text = log.read_text()
    log.write_text(text[: text.rindex('"attempt"')])
    cut = project.merge("shards")
    assert (cut.code, cut.cell["counts"]) == (3, {"passed": 8, "missing": 1})


@pytest.mark.parametrize("change", ["commit", slow("source"), "plan", "collection"])
def test_shards_that_disagree_make_the_merge_incomplete(project, change):
    project.suite(COUNTED + "    if os.environ.get('MORE'): test_more = lambda: None\n")
    project.commit()
    project.run("--shard", "1/2", out="shards/1")
    arguments = []
    if change == "commit":
        project.commit()
    elif change == "source":
        project.suite(COUNTED + "    # edited\n")
    elif change == "plan":
        durations = {f"tests/test_suite.py::test_n[{n}]": n * n for n in range(9)}
        arguments = ["--history", project.write("durations.json", json.dumps(durations))]
    else:
        project.env["MORE"] = "1"
    project.run("--shard", "2/2", *arguments, out="shards/2")
    merged = project.merge("shards")
    said = {"commit": "different commits", "source": "different source", "plan": "--history", "collection": "test_more"}
    assert (merged.code, said[change] in " ".join(merged.output.split())) == (3, True), merged


def test_a_retried_job_is_merged_test_by_test(project):
    project.suite("""
        again = Path("again").exists()
        def test_mends(): assert again
        def test_breaks(): assert not again
        def test_skips_later():
            if again: pytest.skip("gone")
    """)
    project.run(out="jobs/b")
    project.write("again", "")
    project.run(out="jobs/a")
    assert project.merge("jobs").outcomes == {
        "test_mends": "flaky",
        "test_breaks": "failed",
        "test_skips_later": "passed",
    }


def test_one_shard_may_be_empty_or_skip_but_not_all(project):
    project.suite("def test_skips(): pytest.skip('no')\ndef test_runs(): os.environ.get('SKIP') and pytest.skip('no')")
    assert [run.code for run in run_shards(project, 3)] == [0, 0, 0]
    assert project.merge("shards").code == 0
    project.env["SKIP"] = "1"
    assert [run.code for run in run_shards(project, 2)] == [0, 0]
    shutil.rmtree(project.root / "shards/3")
    assert project.merge("shards").code == 3


def test_report_judges_cells_that_no_folder_covers(project):
    groups = {"one": {"tests": "tests"}, "two": {"tests": "tests"}, "nightly": {"tests": "tests", "optional": True}}
    project.matrix({"groups": groups})
    project.suite("def test_ok(): pass")
    project.run("--group", "one", out="jobs/1")
    assert project.merge("jobs").code == 0
    merged = project.merge("jobs", "--all")
    assert (merged.code, merged.statuses["cpu/two"], merged.statuses["cpu/nightly"]) == (3, "incomplete", "deselected")
    assert project.merge("jobs", "--group", "two").code == 3
    project.run("--group", "two", "--group", "nightly", out="jobs/2")
    merged = project.merge("jobs", "--all")
    assert (merged.code, set(merged.statuses.values())) == (0, {"passed"})
    (project.root / "matrix.yaml").unlink()
    assert project.merge("jobs").statuses == merged.statuses


def test_a_log_of_a_newer_format_is_refused(project):
    project.write("new/events.jsonl", '{"format":"gpumatrix-events","version":99,"event":"run"}\n')
    merged = project.merge("new")
    assert (merged.code, "Upgrade" in merged.output) == (2, True)


def plan(project, *arguments):
    finished = project.call("plan", "--json", *arguments, stderr=None)
    assert finished.code == 0
    return json.loads(finished.output)["shards"]


def test_plan_balances_by_history_and_is_what_runs(project):
    project.matrix(shards=2)
    project.suite(COUNTED)
    durations = {f"tests/test_suite.py::test_n[{n}]": 8 if n == 4 else 1 for n in range(9)}
    history = project.write("durations.json", json.dumps(durations))
    shards = plan(project, "--history", history)
    assert [(shard["index"], len(shard["tests"]), shard["seconds"]) for shard in shards] == [(1, 1, 8), (2, 8, 8)]
    assert project.lines("ran") == []
    assert [[r["test"] for r in run.report["results"]] for run in run_shards(project, 2, "--history", history)] == [
        shard["tests"] for shard in shards
    ]
    assert project.merge("shards").code == 0
    assert sum(len(shard["tests"]) for shard in plan(project, "--history", "merged/report.json")) == 9


def test_plan_for_an_absent_gpu_says_that_it_is_approximate(project):
    project.matrix({"targets": {"hopper": {"gpu": "hopper"}}})
    project.suite(COUNTED)
    finished = project.call("plan")
    assert (finished.code, "hopper (approximate)" in finished.output) == (0, True)


@pytest.mark.parametrize(("split", "sizes"), [("test", [1, 1, 1, 1, 1, 2]), ("class", [1, 1, 2, 3]), ("file", [3, 4])])
def test_split_and_xdist_group_keep_tests_together(project, split, sizes):
    project.matrix(split=split, shards=9)
    project.suite(
        "class TestA:\n" + "".join(f"    def test_{n}(self): pass\n" for n in range(3)) + "def test_b(): pass"
    )
    grouped = "".join(f"@pytest.mark.xdist_group('g')\ndef test_{n}(): pass\n" for n in range(2))
    project.suite(grouped + "def test_c(): pass", "tests/test_other.py")
    assert sorted(len(shard["tests"]) for shard in plan(project) if shard["tests"]) == sizes


@pytest.mark.parametrize("content", ["", "[1, 2]", '{"a": "slow"}', '{"a": NaN}', '{"version": 9, "results": []}'])
def test_a_history_that_is_none_is_refused(project, content):
    run = project.run("--history", project.write("history.json", content))
    assert (run.code, "--history" in run.output) == (2, True)


def test_a_fix_between_two_runs_is_not_taken_for_flakiness(project):
    project.suite("def test_it(): assert False")
    project.run(out="jobs/1")
    project.suite("def test_it(): assert True")
    project.run(out="jobs/2")
    merged = project.merge("jobs")
    assert (merged.code, "different source" in merged.cell["reason"]) == (3, True)


def test_a_merge_says_when_a_filter_left_tests_out(project):
    project.suite("def test_ok(): pass\ndef test_bad(): assert False")
    project.run("--", "-k", "ok", out="some")
    assert project.merge("some").cell["reason"] == "a filter left out some of its tests"
    project.run(out="all")
    merged = project.merge("all", "--test", "tests/test_suite.py::test_ok")
    assert (merged.code, merged.outcomes) == (0, {"test_ok": "passed"})
    assert project.merge("all", "--test", "tests/test_suite.py::test_typo").code == 3
