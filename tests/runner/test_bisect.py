"""`gpumatrix bisect`, on real histories with a planted fault."""

import json
import os
import re
import shutil
import signal
import site
import venv
import zipfile

import pytest

from gpumatrix.bisection.odds import Tally, fails_more, rule_for
from support.commits import History, git, users_files
from support.containers import write_wheel
from support.hosts import Hosts, script
from support.project import PATIENCE, wait_for

TEST = "tests/test_suite.py::test_error"
SUITE = "import kernels\ndef test_error(): assert kernels.error() < 0.01"
KERNELS = "src/kernels/__init__.py"
GOOD, BAD = "def error(): return 0.001", "def error(): return 0.03"
ONLY_ON_ADA = "import os\ndef error(): return 0.03 if os.environ['GPUMATRIX_TARGET'] == 'ada' else 0.001"
TARGETS = {"targets": {name: {"gpu": name} for name in ("ada", "hopper")}}
slow = pytest.mark.slow


def library(project, suite=SUITE):
    project.suite(suite)
    project.write("pytest.ini", "[pytest]\npythonpath = src")
    project.write(KERNELS, GOOD)
    return History(project.root)


def bisect(project, *arguments, test=TEST, target="cpu", **options):
    project.patience = 5 * PATIENCE  # it makes many runs
    finished = project.call("bisect", "--test", test, "--target", target, *arguments, **options)
    assert len(git(project.root, "worktree", "list").splitlines()) == 1, finished
    return finished


def blamed(finished):
    found = re.search(r"The first bad commit is (\w{40})\n  (.*)", finished.output)
    assert (finished.code == 0) == bool(found), finished
    return found and found[2]


def candidates(finished):
    assert finished.code == 3, finished
    return re.findall(r"(?m)^  \w{10}  (.*?)(?:  \(|$)", finished.output.partition("one of these")[2])


def steps(project):
    return len(list((project.root / ".gpumatrix/bisect").iterdir()))


def test_it_finds_one_commit_among_sixty_and_touches_nothing_of_the_users(project, tmp_path):
    project.with_gpus("L4", "H100")
    project.matrix(TARGETS)
    project.suite(SUITE)
    project.write(KERNELS, GOOD)
    project.env["PYTHONPATH"] += f"{os.pathsep}{project.root}/src"  # as an editable install would
    commits = History(project.root).count_to(60, {37: {KERNELS: ONLY_ON_ADA}})
    git(project.root, "checkout", "-q", commits["start"])
    assert project.run(out=tmp_path / "night").code == 0
    git(project.root, "checkout", "-q", "main")
    today = project.call("run", "--baseline", tmp_path / "night", out=".gpumatrix/run")
    assert today.statuses == {"ada/unit": "failed", "hopper/unit": "passed"}
    # They are in the middle of their own bisect, with staged work, and have a hook.
    git(project.root, "bisect", "start", "--no-checkout", "main", commits["commit 50"])
    project.write(KERNELS, GOOD)
    git(project.root, "add", KERNELS)
    script(project.root / ".git/hooks/post-checkout", f"touch {project.root}/hook-ran")
    before = users_files(project.root)
    project.env |= {"GIT_DIR": f"{project.root}/.git", "GIT_INDEX_FILE": f"{project.root}/.git/index"}

    finished = bisect(project, target="ada")

    assert blamed(finished) == "commit 37", finished
    assert f"last passed at {commits['start'][:10]}" in finished.output
    assert "assert 0.03 < 0.01" in finished.output
    assert steps(project) <= 2 + 6 + 2
    assert users_files(project.root) == before
    assert project.processes() == {}


def releases(project, *, last):
    """`fastmath` goes wrong in its release 1.3. The other package changes too, and is harmless."""
    for minor in range(last + 1):
        write_wheel(project.root / "wheels", "fastmath", BAD if minor >= 3 else GOOD, f"1.{minor}")
    write_wheel(project.root / "wheels", "colours", "", f"{last}.0")


def with_fastmath(project):
    project.suite("import fastmath\ndef test_error(): assert fastmath.error() < 0.01")
    project.write("requirements.txt", "--no-index\n--find-links wheels\nfastmath\ncolours\n")


@pytest.fixture
def gpu1(project, tmp_path, tmp_path_factory):
    with Hosts(tmp_path / "hosts", project.env, tmp_path_factory.getbasetemp() / "ssh") as hosts:
        yield hosts.add("gpu1", "L4")


@pytest.mark.parametrize("host", ["local", pytest.param("gpu1", marks=slow)])
def test_it_finds_a_packages_first_bad_release(project, tmp_path, request, host):
    """The user's own environment was upgraded, and the commit is the same."""
    if host != "local":
        request.getfixturevalue(host)
    with_fastmath(project)
    project.matrix({"image": {"requirements": "requirements.txt"}})
    History(project.root).write()
    releases(project, last=3)
    python = environment_with(tmp_path, fastmath=("1.1", GOOD))
    assert project.run("--python", python, out=tmp_path / "night").code == 0
    environment_with(tmp_path, fastmath=("1.4", BAD))

    python = os.path.relpath(python, project.root) if host == "local" else python
    finished = bisect(project, "--on", host, "--python", python, "--baseline", tmp_path / "night")

    assert (finished.code, "The first bad release is fastmath 1.3\n" in finished.output) == (0, True), finished
    assert "0 of 6 runs with fastmath==1.2" in finished.output
    assert " --with fastmath==1.3" in max(project.root.glob(".gpumatrix/bisect/*/output.txt")).read_text()
    assert [path.name for path in tmp_path.glob("venv/lib/*/site-packages/fastmath-*")] == ["fastmath-1.4.dist-info"]


@slow
def test_a_commit_that_only_led_to_a_new_build_comes_with_the_release(project, tmp_path):
    with_fastmath(project)
    pytests = "\n".join(site.getsitepackages())
    for minor in range(5):
        wheel = write_wheel(tmp_path / "later", "fastmath", BAD if minor >= 3 else GOOD, f"1.{minor}")
        with zipfile.ZipFile(wheel, "a") as archive:
            archive.writestr("ours.pth", pytests)
    (tmp_path / "wheels").mkdir()
    shutil.copy(next(tmp_path.glob("later/fastmath-1.1-*")), tmp_path / "wheels")
    requirements = f"--no-index\n--find-links {tmp_path}/wheels\nfastmath\n"
    project.write("requirements.txt", requirements)
    project.matrix({"image": {"requirements": "requirements.txt"}})
    History(project.root).count_to(2, {2: {"requirements.txt": f"{requirements}# a comment\n"}})
    git(project.root, "checkout", "-q", "HEAD~2")
    assert project.call("run").code == 0
    git(project.root, "checkout", "-q", "main")
    shutil.copytree(tmp_path / "later", tmp_path / "wheels", dirs_exist_ok=True)
    finished = bisect(project)
    assert blamed(finished) == "commit 2"
    assert re.search("only led to a new build.\nThe first bad release is fastmath 1.3\n", finished.output), finished


def environment_with(tmp_path, **packages):
    """It gets pytest and pip from ours."""
    venv.create(tmp_path / "venv", symlinks=True, clear=True)
    (folder,) = tmp_path.glob("venv/lib/*/site-packages")
    (folder / "ours.pth").write_text("\n".join(site.getsitepackages()))
    for name, (version, source) in packages.items():
        (folder / f"{name}.py").write_text(source)
        (folder / f"{name}-{version}.dist-info").mkdir()
        (folder / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return tmp_path / "venv/bin/python"


def test_what_stops_it_before_any_run(project, tmp_path):
    project.matrix({"targets": {"cpu": {"gpu": "none"}, "ada": {"gpu": "ada"}}})
    history = library(project)
    history.add("aside")
    history.add("one", after="start")
    history.add("merge", merges="aside")
    commits = history.write()
    for arguments, code, words in [
        ([], 2, "Name one with --good, or give the report.json"),
        (["--good", "v9"], 2, "--good is v9, and git knows no such commit"),
        (["--good", "HEAD", "--bad", "HEAD~"], 2, "is newer than the bad one"),
        (["--good", commits["aside"], "--bad", "HEAD~"], 2, f"`--good {commits['start'][:10]}`"),
    ]:
        finished = bisect(project, *arguments)
        assert (finished.code, words in finished.output) == (code, True), finished
    absent = bisect(project, "--good", "HEAD~", target="ada")
    assert (absent.code, "Name a machine that fits with --on" in absent.output) == (3, True), absent
    git(tmp_path, "clone", "-q", "--depth=1", project.root.as_uri(), "shallow")
    shallow = bisect(project, "--good", commits["start"], cwd=tmp_path / "shallow")
    assert (shallow.code, "git fetch --unshallow" in shallow.output) == (2, True), shallow


@slow
def test_a_failure_of_uncommitted_work_is_no_commits(project):
    library(project).count_to(2, {})
    project.write(KERNELS, BAD)
    finished = bisect(project, "--good", "HEAD~2")
    assert finished.code == 3
    assert "it passed 6 times" in finished.output
    assert f"your uncommitted changes are left out: {KERNELS}" in finished.output


def test_the_odds():
    assert fails_more(Tally(5, 5), Tally(0, 5))
    assert not fails_more(Tally(4, 4), Tally(0, 4))
    assert not fails_more(Tally(12, 40), Tally(8, 40))
    assert rule_for(0.001, 0.999, 100) == (1, 1)
    assert rule_for(0.0001, 0.5, 100) == (7, 1)  # the first power of a half that is under a hundredth
    assert rule_for(0.5, 0.9999, 100) == (7, 7)


@slow
def test_commits_that_cannot_be_judged_are_skipped_and_stay_candidates(project):
    suite = "tests/test_suite.py"
    changes = {
        2: {KERNELS: "def error(:"},
        3: {KERNELS: GOOD, "conftest.py": "import absent"},
        4: {"conftest.py": None, suite: "def test_other(): pass"},
        5: {suite: "import pytest\ndef test_error(): pytest.skip('not today')", KERNELS: BAD},
        6: {suite: SUITE, KERNELS: "def error(): return undefined"},
        7: {KERNELS: BAD},
    }
    library(project).count_to(9, changes)
    finished = bisect(project, "--good", "HEAD~9")
    assert candidates(finished) == [f"commit {number}" for number in range(2, 8)]
    for reason in ("SyntaxError", "No module named 'absent'", "has no such test", "not today", "NameError"):
        assert reason in finished.output.partition("one of these")[2], finished


@slow
def test_an_older_failure_that_was_mended_is_not_blamed(project):
    older = "def error(): assert not 'ready'"
    library(project).count_to(16, {3: {KERNELS: older}, 12: {KERNELS: GOOD}, 14: {KERNELS: BAD}})
    assert blamed(bisect(project, "--good", "HEAD~16")) == "commit 14"


@slow
def test_it_enters_a_merged_branch_only_if_that_is_to_blame(project):
    history = library(project)
    history.add("old fault", {KERNELS: BAD})
    history.add("branch from before the fix")
    history.add("fix", {KERNELS: GOOD}, after="old fault")
    history.add("harmless merge", merges="branch from before the fix")
    history.add("side 1")
    history.add("side 2", {KERNELS: BAD})
    history.add("side 3")
    history.add("main", after="harmless merge")
    history.add("the merge", {KERNELS: BAD}, merges="side 3")
    history.add("feature", after="start")
    history.add("feature takes main", {KERNELS: BAD}, merges="the merge")
    history.add("fine alone", after="start")
    history.add("bad together", {KERNELS: BAD}, after="feature", merges="fine alone")
    history.add("all", merges="feature takes main")
    commits = history.write()
    for bad in ("the merge", "feature takes main"):
        finished = bisect(project, "--good", commits["fix"], "--bad", commits[bad])
        assert blamed(finished) == "side 2"
        assert f"It came with the merge {commits['the merge'][:10]}" in finished.output
    finished = bisect(project, "--good", commits["start"], "--bad", commits["bad together"])
    assert (blamed(finished), "only with both together" in finished.output) == ("bad together", True)


# Seeded by a counter that lasts, so that the test of this is not flaky.
DICE = """
import os, random
def dice():
    with open(os.environ["THROWS"], "a") as file:
        file.write(".")
        return random.Random(file.tell()).random()
"""


@slow
@pytest.mark.parametrize("is_known", [True, False])
def test_a_flaky_test_is_repeated(project, tmp_path, is_known):
    """Either it always failed now and then, or only the fault makes it do so."""
    project.env["THROWS"] = str(tmp_path / "throws")
    history = library(project)
    first, second = (0.25, 1) if is_known else (0, 0.6)
    history.add("dice", {KERNELS: f"{DICE}def error(): return int(dice() < {first})"})
    history.count_to(12, {4: {KERNELS: f"{DICE}def error(): return int(dice() < {second})"}})
    if is_known:
        report = project.run(out=tmp_path / "night").report
        report["results"][0]["past"] = {"outcomes": "ppkpfppkpppkppf", "failing_since": None, "ever_passed": True}
        (tmp_path / "night/report.json").unlink()
        (tmp_path / "night/report.json").write_text(json.dumps(report))
    finished = bisect(project, "--good", "HEAD~12", *["--baseline", tmp_path / "night"] * is_known)
    assert blamed(finished) == "commit 4", finished
    assert ("It was flaky in 4 of 14 runs" if is_known else "The test is flaky") in finished.output
    assert re.search(r"Each step runs the test \d+ times", finished.output)


@slow
def test_a_test_that_was_always_flaky_blames_nothing(project, tmp_path):
    project.env["THROWS"] = str(tmp_path / "throws")
    history = library(project)
    history.add("dice", {KERNELS: f"{DICE}def error(): return int(dice() < 0.5)"})
    history.count_to(8, {})
    finished = bisect(project, "--good", "HEAD~8")
    assert (blamed(finished), "flaky" in finished.output) == (None, True), finished


@slow
def test_a_test_that_cannot_run_twice_in_one_process(project):
    suite = "import kernels\nseen = []\ndef test_error():\n seen.append(1)\n assert kernels.error() * len(seen) < .0015"
    library(project, suite).count_to(3, {2: {KERNELS: BAD}})
    finished = bisect(project, "--good", "HEAD~3")
    assert (blamed(finished), "each run now gets its own" in finished.output) == ("commit 2", True)


@slow
def test_the_reports_own_command_finds_the_commit_that_made_a_metric_worse(project, tmp_path):
    project.matrix(metrics={"error": {"worse": "higher", "by": "50%", "fail": True, "timing": False}})
    suite = "import kernels\ndef test_error(record_property): record_property('error', kernels.error())"
    library(project, suite).count_to(3, {2: {KERNELS: BAD}})
    git(project.root, "checkout", "-q", "HEAD~3")
    assert project.run(out="night").code == 0
    git(project.root, "checkout", "-q", "main")
    result = project.run("--baseline", "night").results["test_error"]
    assert result["cause"] == "regression"
    assert blamed(project.paste(result["bisect"])) == "commit 2"


@slow
def test_the_machines_failure_is_not_blamed_on_a_commit(project, tmp_path):
    """The network is down in the third run, and again from the fifth on."""
    project.env["RUNS"] = str(tmp_path / "runs")
    outage = """
        def test_error():
            with open(os.environ["RUNS"], "a") as file:
                file.write(".")
                if file.tell() == 3 or file.tell() > 4:
                    raise ConnectionError("[Errno -3] Temporary failure in name resolution")
            assert __import__("kernels").error() < 0.01
    """
    commits = library(project, outage).count_to(8, {7: {KERNELS: BAD}})
    finished = bisect(project, "--good", "HEAD~8")
    assert (blamed(finished), finished.code) == (None, 3)
    assert "The machine has failed" in finished.output
    assert f"--good {commits['commit 4'][:10]} --bad {commits['commit 8'][:10]}" in finished.output


@slow
def test_it_says_when_only_the_driver_or_the_gpu_differs(project, tmp_path):
    project.with_gpus("H100")
    project.env["ERROR"] = "0"
    library(project, "def test_error(): assert float(os.environ['ERROR']) < 0.01").count_to(1, {})
    git(project.root, "checkout", "-q", "HEAD~")
    report = project.run(out=tmp_path / "night").out / "report.json"
    git(project.root, "checkout", "-q", "main")
    driver = json.loads(report.read_text())["cells"][0]["driver"]
    report.write_text(report.read_text().replace(driver, "525.60.13"))
    project.env["ERROR"] = "1"
    finished = bisect(project, "--baseline", report, target="hopper")
    assert (blamed(finished), f"driver: 525.60.13 -> {driver}" in finished.output) == (None, True), finished


@slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_after_an_interruption_nothing_is_left_or_the_next_search_clears_it(project, tmp_path, ending):
    hangs = f"import time\ndef error(): open({str(tmp_path / 'hangs')!r}, 'w'); time.sleep(600)"
    library(project).count_to(4, {2: {KERNELS: hangs}, 3: {KERNELS: GOOD}, 4: {KERNELS: BAD}})
    before = users_files(project.root)
    process = project.start("bisect", "--test", TEST, "--target", "cpu", "--good", "HEAD~4")
    wait_for((tmp_path / "hangs").exists)
    process.send_signal(ending)
    finished = project.finish(process)
    if ending == signal.SIGKILL:
        assert blamed(bisect(project, "--good", "HEAD~")) == "commit 4"
    else:
        assert (finished.code, "To go on from here" in finished.output) == (130, True), finished
    assert project.processes() == {}
    assert users_files(project.root).items() - before.items() == {(".gpumatrix/.gitignore", b"*\n")}
    assert [path.suffix for path in (tmp_path / "cache/gpumatrix/bisect").iterdir()] == [".lock"]


@slow
def test_a_submodule_and_a_matrix_that_came_later_in_a_subfolder(project, tmp_path):
    (tmp_path / "module").mkdir()
    (tmp_path / "module/kernels.py").write_text(GOOD)
    module = History(tmp_path / "module").count_to(2, {2: {"kernels.py": BAD}})
    matrix = (project.root / "matrix.yaml").read_text()
    (project.root / "matrix.yaml").unlink()
    project.write("lib/pytest.ini", "[pytest]\npythonpath = ../vendor")
    project.suite(SUITE, "lib/tests/test_suite.py")
    History(project.root).write()
    git(project.root, "submodule", "add", "-q", tmp_path / "module", "vendor")
    for subject, commit in (("add", "start"), ("bump 1", "commit 1"), ("bump 2", "commit 2"), ("matrix", "commit 2")):
        git(project.root / "vendor", "checkout", "-q", module[commit])
        if subject == "matrix":
            project.write("lib/matrix.yaml", matrix)
        git(project.root, "add", ".")
        git(project.root, "commit", "-qm", subject)
    git(project.root, "config", "submodule.recurse", "true")
    before = users_files(project.root)
    finished = bisect(project, "--matrix", "lib", "--good=HEAD~3", test=f"lib/{TEST}")
    assert blamed(finished) == "bump 2"
    assert {name: text for name, text in users_files(project.root).items() if ".gpumatrix" not in name} == before


@slow
def test_an_uncommitted_matrix_and_test_with_the_flags_of_a_repro_command(project):
    matrix = (project.root / "matrix.yaml").read_text()
    (project.root / "matrix.yaml").unlink()
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--limit', type=float)")
    library(project).count_to(4, {3: {KERNELS: BAD}})
    project.write("matrix.yaml", matrix)
    project.suite(
        """
        import kernels
        class Shape: pass
        @pytest.mark.parametrize("scale", [0, 1], ids=lambda scale: repr(Shape()) + hex(id(object()) + scale))
        def test_new(scale, request):
            assert kernels.error() * scale < request.config.getoption("limit") * int(os.environ["FACTOR"])
        """,
        "tests/test_new.py",
    )
    repro = next(
        r["repro"] for r in project.run("--env", "FACTOR=2", "--", "--limit=0.005").report["results"] if r["message"]
    )
    assert " --case " in repro
    finished = project.paste(repro.replace("gpumatrix run", "gpumatrix bisect --good HEAD~4 --bad HEAD"))
    assert (blamed(finished), "every commit gets your copy" in finished.output) == ("commit 3", True)


@slow
def test_an_installed_copy_of_the_project_is_refused(project, tmp_path):
    project.suite(SUITE)
    project.write(KERNELS, GOOD)
    History(project.root).count_to(2, {2: {KERNELS: BAD}})
    python = environment_with(tmp_path)
    (folder,) = tmp_path.glob("venv/lib/*/site-packages")
    (folder / "kernels").mkdir()
    (folder / "kernels/__init__.py").write_text(BAD)
    arguments = "--good", "HEAD~2", "--python", python
    finished = bisect(project, *arguments)
    assert (finished.code, f"import kernels from {folder}" in finished.output) == (2, True), finished
    assert blamed(bisect(project, *arguments, "--env", "PYTHONPATH=src")) == "commit 2"
    # In editable form, with a module that was compiled from the user's files.
    (folder / "editable.pth").write_text(f"import sys; sys.path.insert(0, {str(project.root / 'src')!r})")
    project.write("src/kernels/_C.so", "")
    finished = bisect(project, *arguments)
    assert (finished.code, "has compiled modules" in finished.output) == (2, True), finished


@slow
def test_through_ssh(project, gpu1):
    project.matrix(TARGETS)
    library(project).count_to(8, {3: {KERNELS: ONLY_ON_ADA}})
    assert blamed(bisect(project, "--good", "HEAD~8", "--on", "gpu1", target="ada")) == "commit 3"
    assert len(gpu1.copies) == 1
    gpu1.close()
    lost = bisect(project, "--good", "HEAD~8", "--on", "gpu1", target="ada")
    assert (blamed(lost), "The machine has failed" in lost.output) == (None, True), lost


BACKEND = """
import os, zipfile
def build_wheel(folder, *_, **__):
    if "#error" in (source := open("kernel.cu").read()):
        raise SystemExit("kernel.cu(1): error: #error directive")
    with zipfile.ZipFile(os.path.join(folder, name := "kernels-1-py3-none-any.whl"), "w") as wheel:
        wheel.writestr("built.py", f"def error(): return {source}")
        wheel.writestr("kernels-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: kernels\\nVersion: 1\\n")
        wheel.writestr("kernels-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("kernels-1.dist-info/RECORD", "")
    return name
"""


@slow
def test_in_docker_each_commit_is_built_and_finds_its_mounts(in_docker, tmp_path):
    project = in_docker
    image = {"base": project.base_image, "network": "host", "install": True}
    project.matrix({"image": image, "mounts": ["../weights:/weights:ro", "data:/data"]})
    project.suite("import built\ndef test_error(): assert built.error() < float(Path('/data/limit').read_text())")
    project.write("backend.py", BACKEND)
    project.write("pyproject.toml", "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']")
    project.write("kernel.cu", "0.001")
    project.write(".gitignore", "data\n")
    History(project.root).count_to(8, {4: {"kernel.cu": "#error"}, 5: {"kernel.cu": "0.001"}, 6: {"kernel.cu": "0.03"}})
    project.write("data/limit", "0.01")
    (tmp_path / "weights").mkdir()
    try:
        finished = bisect(project, "--good", "HEAD~8")
    finally:
        cleaned = project.call("clean")
    assert (blamed(finished), "does not build" in finished.output) == ("commit 6", True), finished
    assert finished.output.count("preparing the image") == 3  # once for each text of the kernel
    assert "removed image" in cleaned.output
    assert (project.root / "data/limit").exists()


@slow
def test_a_release_that_a_new_image_took_in_docker(in_docker, tmp_path):
    """The last run had a baseline, and so knows the old packages."""
    project = in_docker
    with_fastmath(project)
    project.write(".gitignore", "wheels\n")
    project.matrix({"image": {"base": project.base_image, "network": "host", "requirements": "requirements.txt"}})
    History(project.root).count_to(2, {})
    try:
        git(project.root, "checkout", "-q", "HEAD~2")
        releases(project, last=1)
        assert project.run(out=tmp_path / "night").code == 0
        git(project.root, "checkout", "-q", "main")
        releases(project, last=5)
        assert project.call("run", "--baseline", tmp_path / "night").code == 1
        finished = bisect(project)
    finally:
        project.call("clean")
    assert (finished.code, "The first bad release is fastmath 1.3\n" in finished.output) == (0, True), finished
