"""`gpumatrix report` on folders as CI systems deliver them, and on those that earlier versions wrote."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from gpumatrix.events import json_files, log
from gpumatrix.reports.files import REPORT_FILES

STORED = Path(__file__).parent / "data" / "stored"
SCHEMA = json.loads((Path(__file__).parents[2] / "docs/report.schema.json").read_text())
SUITE = """
    @pytest.mark.parametrize("n", range(4))
    def test_n(n):
        state = "mended" if Path("mended").exists() else "broken"
        Path(os.environ["GPUMATRIX_ARTIFACTS"], "state of things.txt").write_text(f"{n} {state}")
        assert n or state == "mended", "zero is broken"
"""


def kept(run, name):
    return [(run.out / file).read_text() for tried in run.results[name]["tries"] for file in tried["files"]]


def test_a_merge_of_nested_retried_and_strange_folders_stands_alone(project):
    project.suite(SUITE)
    shards = [project.run("--shard", f"{n}/2", out=f"delivered/job {n}/deep/out") for n in (1, 2)]
    project.write("mended", "")
    project.run("--shard", f"{1 + shards[1].code}/2", out="delivered/retry")
    shutil.copytree(shards[0].out, project.root / "delivered/twice")
    project.write("delivered/theirs/events.jsonl", '{"event": "click"}\n')
    project.write("delivered/theirs/report.json", "{}")
    project.write("delivered/folder/events.jsonl/file", "")
    shutil.copytree(STORED / "1/run", project.root / "delivered/retry/gpumatrix-logs/kept-by-a-test")

    merged = project.merge("delivered")
    shutil.rmtree(project.root / "delivered")
    merged.out = merged.out.rename(project.root.parent / "published")
    assert (merged.code, len(merged.report["runs"])) == (0, 3), merged
    assert merged.outcomes == {"test_n[0]": "flaky", **{f"test_n[{n}]": "passed" for n in (1, 2, 3)}}
    assert kept(merged, "test_n[0]") == ["0 broken", "0 mended"]
    assert "zero is broken" in (merged.out / merged.results["test_n[0]"]["tries"][0]["log"]).read_text()


def test_a_merge_into_a_runs_own_folder_keeps_its_files_and_drops_those_of_the_last_merge(project):
    project.suite(SUITE)
    project.run(out="merged")
    project.run(out="other")
    assert kept(project.merge("merged", "other"), "test_n[1]") == ["1 broken"] * 2
    again = project.merge("merged")
    assert kept(again, "test_n[1]") == ["1 broken"]
    assert not (again.out / "gpumatrix-logs/merged").exists()


def test_only_a_runs_own_files_are_brought_along(project):
    run = shutil.copytree(STORED / "1/run", project.root / "run")
    private = project.write("private.txt", "not for publishing")
    linked, absent, renamed, *_ = sorted(run.glob("gpumatrix-logs/*/*.log"))
    linked.unlink()
    linked.symlink_to(private)
    absent.unlink()
    events = run / "events.jsonl"
    events.write_text(events.read_text().replace(str(renamed.relative_to(run)), "gpumatrix-logs/../../private.txt"))
    merged = project.merge("run")
    logs = {tried["log"] for each in merged.report["results"] for tried in each.get("tries", ())} - {None}
    assert logs and all((merged.out / name).is_file() for name in logs)
    assert not any(b"not for publishing" in path.read_bytes() for path in merged.out.rglob("*") if path.is_file())


def test_each_format_has_a_stored_sample():
    assert log.VERSION == json_files.VERSION == max(int(folder.name) for folder in STORED.glob("[0-9]*"))


@pytest.mark.parametrize("stored", sorted(STORED.glob("[0-9]*")), ids=lambda folder: folder.name)
def test_what_an_earlier_version_wrote_still_reads(project, stored):
    (project.root / "matrix.yaml").unlink()
    then = json.loads((stored / "report.json").read_text())
    merged = project.merge(stored / "run", "--baseline", stored / "report.json", "--history", stored / "report.json")
    jsonschema.validate(merged.report, SCHEMA)
    assert merged.code == then["exit_code"] == 1

    def essence(report):
        fields = ("target", "group", "test", "outcome", "cause", "message", "repro", "peak_memory_mib", "past")
        return [[each[field] for field in fields] for each in report["results"]]

    assert essence(merged.report) == essence(then)
    assert (merged.report["baseline"]["counts"], merged.report["baseline"]["underneath"]) == ({"still-failing": 6}, [])


@pytest.mark.parametrize(("name", "version"), [("run/events.jsonl", '"version":'), ("report.json", '"version": ')])
def test_a_newer_format_is_refused(project, name, version):
    path = shutil.copytree(STORED / "1", project.root / "newer") / name
    path.write_text(path.read_text().replace(f"{version}1", f"{version}99", 1))
    merged = project.merge("newer/run", "--baseline", "newer")
    assert merged.code == 2
    assert "format 99" in merged.output and "Upgrade gpumatrix" in merged.output
    assert not any((merged.out / file).exists() for file in REPORT_FILES)


def test_a_retry_that_imports_a_file_answers_for_the_try_that_could_not(project):
    project.suite("def test_a(): pass", "tests/test_a.py")
    project.suite("assert not os.path.exists('broken')\ndef test_b(): pass\ndef test_c(): pass", "tests/test_b.py")
    broken = project.write("broken", "")
    for shard in (1, 2):
        project.run("--shard", f"{shard}/2", out=f"runs/{shard}")
    broken.unlink()
    for shard in (1, 2):
        assert project.merge("runs", "--all").code != 0
        project.run("--shard", f"{shard}/2", out=f"runs/{shard}-again")
    merged = project.merge("runs", "--all")
    passed = dict.fromkeys(["test_a", "test_b", "test_c"], "passed")
    assert (merged.code, merged.outcomes) == (0, {**passed, "tests/test_b.py": "flaky"}), merged


def test_a_log_whose_first_event_is_damaged_is_no_run(project):
    events = shutil.copytree(STORED / "1/run", project.root / "run") / "events.jsonl"
    events.write_text(events.read_text().replace('"commit"', '"comnit"', 1))
    merged = project.merge("run")
    assert (merged.code, "cut off or damaged" in merged.output) == (3, True), merged
