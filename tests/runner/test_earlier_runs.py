"""The reports of the last few runs stay, and `gpumatrix open` finds them."""

import json
import re
import sys

from gpumatrix.matrix.load import load_matrix
from gpumatrix.output import earlier
from gpumatrix.output.runs import runs_in
from gpumatrix.verdict.judge import Criteria, judge


def pages(project):
    listed = project.call("open", "--list")
    return [project.root / name for name in re.findall(r"\S+/report\.html", listed.output)]


def test_a_run_outlives_those_that_replace_it(project):
    assert project.call("open").code == 2
    project.env["TOKEN"] = "a-long-secret"
    project.matrix(secrets=["TOKEN"])
    project.suite("def test_it(): assert 0, 'the first time'")
    project.run("-k", "not a-long-secret")
    project.suite("def test_it(): assert 0, 'the second time'")
    project.run("--failed")
    assert pages(project)[0] == project.root / "out" / "report.html"
    assert project.run("--target", "absent").code == 2

    for page, text in zip(pages(project), ("the second time", "the first time"), strict=True):
        assert text in page.read_text()
        (result,) = json.loads(page.with_name("report.json").read_text())["results"]
        assert set(re.findall(r"the \w+ time", (page.parent / result["tries"][0]["log"]).read_text())) == {text}

    project.write("browser.py", "import sys; open('opened', 'w').write(sys.argv[1])")
    project.env["BROWSER"] = f"{sys.executable} browser.py %s"
    opened = project.call("open", "2")
    assert project.lines("opened") == [pages(project)[1].as_uri()]
    assert "Failed: 1 of 1 test" in opened.output and "-k" in opened.output and "a-long-secret" not in opened.output
    assert "the oldest is 2" in project.call("open", "3").output
    assert ".gpumatrix holds no run" in project.merge(".gpumatrix").output

    project.env["DOCKER_HOST"] = f"unix://{project.root}/absent.sock"
    assert "3 earlier runs" in project.call("clean").output
    assert pages(project) == [] and (project.root / "merged" / "report.html").exists()


def test_the_limits(project, monkeypatch):
    project.suite("def test_it(): assert 0")
    project.env["CI"] = "true"
    out, matrix = project.run().out, load_matrix(project.root / "matrix.yaml")
    assert earlier.kept_runs(matrix.state_dir) == {}

    def keep(times, **options):
        for _ in range(times):
            earlier.keep(matrix, out, judge(runs_in(out), Criteria()), **options)
        return earlier.kept_runs(matrix.state_dir)

    monkeypatch.setattr(earlier, "is_ci", lambda _: False)
    runs = keep(12)
    with_rounds = keep(8, is_round=True)
    assert (len(runs), len(with_rounds)) == (10, 15) and runs.keys() < with_rounds.keys()

    size = next(iter(runs.values())).size
    monkeypatch.setattr(earlier, "MOST_BYTES", 3 * size)
    assert len(keep(1)) == 3
    next(out.rglob("*.log")).write_bytes(bytes(3 * size))
    assert list(next(iter(keep(1))).rglob("*.log")) == []
    assert len(list(matrix.state_dir.glob("earlier/*"))) == 3
