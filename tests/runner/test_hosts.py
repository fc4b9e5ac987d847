"""Runs on other machines, through real ssh. Except under nox, the caller has nothing that only Linux has."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.hosts import Hosts, script
from support.marks import SLOW_IN_DOCKER
from support.project import wait_for
from support.services import folder_of_all_workers, require_service
from support.terminal import Terminal, Watch

LAPTOP = "without_linux"
SECRET = "a-token-for-nobody"
TARGETS = {name: {"gpu": name} for name in ("ada", "hopper", "blackwell")}
HOPPER = {"targets": {"hopper": {"gpu": "hopper"}}}
# Tests leave their marks in a folder that both sides can see.
GATES = """
    def note(name):
        with open(Path(os.environ["GATES"], name), "a") as file:
            print(os.environ.get("BOX"), file=file)
    def wait(name):
        while not Path(os.environ["GATES"], name).exists():
            time.sleep(0.02)
"""


@pytest.fixture
def hosts(request, tmp_path, tmp_path_factory):
    project = request.getfixturevalue("anywhere" if "anywhere" in request.fixturenames else "project")
    (tmp_path / "laptop").mkdir()
    shutil.copy(Path(__file__).with_name("support") / f"{LAPTOP}.py", tmp_path / "laptop")
    project.env["PYTHONPATH"] = str(tmp_path / "laptop")
    with Hosts(tmp_path / "hosts", project.env, folder_of_all_workers(tmp_path_factory) / "ssh") as hosts:
        yield hosts
        wait_for(lambda: not project.processes(), "the hosts' processes to end")


def start(project, *arguments, out="out", **options):
    return project.start("run", "--out", out, *arguments, program=LAPTOP, **options)


def run(project, *arguments):
    return project.finish(start(project, *arguments))


def gated(project, hosts, **group):
    """A matrix for Hopper, whose tests can use GATES."""
    gates, top = project.root.parent / "gates", dict(HOPPER)
    gates.mkdir()
    group["env"] = {"GATES": str(gates)}
    if project.base_image:
        fleet = hosts.folder / "fleets/gpu1"
        top["mounts"] = [f"{fleet}:{fleet}", f"{gates}:{gates}"]
        group["env"]["LD_LIBRARY_PATH"] = str(fleet)
    project.matrix(top, **group)
    return gates


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
    return subprocess.run(
        ["git", *who, *arguments], cwd=folder, check=True, capture_output=True, text=True
    ).stdout.strip()


def is_leased(box):
    with (box.fleet.folder / "leases" / box.fleet.uuids[0]).open() as lease:
        try:
            fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_three_hosts_give_one_report_with_three_architectures(project, hosts):
    boxes = [hosts.add("small", "L4", is_new=True), hosts.add("big", "H100"), hosts.add("new", "B200")]
    (boxes[0].home / ".bashrc").write_text("printf 'Welcome!\\n#00000004 and no newline'; echo Mind the quota >&2")
    project.env |= {"TOKEN": SECRET, "FLAVOUR": "mint"}
    project.matrix({"targets": {**TARGETS, "rtx": {"gpu": "12.0"}, "cpu": {"gpu": "none"}}}, secrets=["TOKEN"])
    project.suite(f"""
        def test_variables():
            assert (os.environ["TOKEN"][::-1], os.environ["FLAVOUR"]) == ("{SECRET[::-1]}", "mint")
            assert not any(os.environ["TOKEN"] in open(f"/proc/{{pid}}/cmdline").read() for pid in ancestors())
        def ancestors(pid="self"):
            while (pid := open(f"/proc/{{pid}}/stat").read().rpartition(")")[2].split()[1]) != "0":
                yield pid
        def test_not_on_blackwell():
            print("the token is", os.environ["TOKEN"])
            Path(os.environ["GPUMATRIX_ARTIFACTS"], "errors.csv").write_text("1,2")
            assert os.environ["BOX"] != "new" or not os.environ["CUDA_VISIBLE_DEVICES"]
    """)
    project.commit()
    on = [word for box in boxes for word in ("--on", box.name)]
    first = run(project, *on, "--env", "FLAVOUR", "--junitxml=reports/mine.xml")
    assert first.statuses == {
        **dict.fromkeys(("ada/unit", "hopper/unit", "cpu/unit"), "passed"),
        "blackwell/unit": "failed",
        "rtx/unit": "unavailable",
    }, first
    cards = {cell["target"]: (gpu["host"], gpu["capability"]) for cell in first.report["cells"] for gpu in cell["gpus"]}
    assert cards == {"ada": ("small", "8.9"), "hopper": ("big", "9.0"), "blackwell": ("new", "10.0")}
    assert "small has 8.9 (NVIDIA L4); big has 9.0" in first.cells["rtx/unit"]["reason"]
    assert (first.code, first.report["commit"]) == (1, git(project.root, "rev-parse", "HEAD"))
    assert "[small] sending gpumatrix" in first.output and "[small] Mind the quota" in first.output
    assert "[blackwell/unit on new] FAILED tests/test_suite.py::test_not_on_blackwell" in first.output
    assert (project.root / "reports/mine.xml").read_text().count("<testcase") == 8
    history = json.loads((project.root / ".gpumatrix/history.json").read_text())["history"]
    assert {each["target"] for each in history} == {*TARGETS, "cpu"}

    (failure,) = (result for result in first.report["results"] if result["outcome"] == "failed")
    assert "the token is ***" in (first.out / failure["tries"][0]["log"]).read_text()
    assert [(first.out / name).read_text() for name in failure["tries"][0]["files"]] == ["1,2"]
    assert subprocess.run(["grep", "-rlF", SECRET, hosts.folder, project.root]).returncode == 1
    again = project.paste(failure["repro"])
    assert ("--on new" in failure["repro"], again.outcomes) == (True, {"test_not_on_blackwell": "failed"}), again
    assert "sending" not in again.output

    project.suite("def test_variables(): pass\ndef test_not_on_blackwell(): pass")
    mended = run(project, *on, "--failed")
    assert (mended.code, mended.outcomes) == (0, {"test_not_on_blackwell": "passed"}), mended
    assert "sending gpumatrix" not in mended.output and not list(mended.out.glob("gpumatrix-logs/*/*"))


def test_nox_sends_away_only_the_targets_that_this_machine_lacks(project, hosts):
    project.with_gpus("L4")
    big, new = hosts.add("big", "H100"), hosts.add("new", "B200")
    # The host's own packages, which are not gpumatrix's.
    packages = next(big.home.glob("python/lib/*/site-packages"))
    (packages / "yaml.py").write_text("THEIRS = True")
    launcher = ["env", "-i", *(f"{name}={value}" for name, value in new.env.items())]
    runners = {"ada": {"ssh": "unused"}, "hopper": {"ssh": ["big"]}, "blackwell": {"command": launcher}}
    project.matrix({"targets": {name: {"gpu": name, "runners": runners[name]} for name in TARGETS}})
    project.write("noxfile.py", "import gpumatrix.nox\ngpumatrix.nox.sessions()")
    project.suite("def test_a(): import yaml; assert hasattr(yaml, 'THEIRS') == (os.environ.get('BOX') == 'big')")
    done = project.call("--", "--out", "out", program="nox")
    assert (done.code, set(done.statuses.values())) == (0, {"passed"}), done
    places = [cell["gpus"][0]["host"] for cell in done.report["cells"]]
    assert places == [os.uname().nodename, "big", "env for blackwell"]
    shell = project.call("shell", "--target", "blackwell", "--", "printenv", "BOX")
    assert (shell.code, shell.output) == (0, "new\n")


@pytest.mark.slow
def test_srun_is_a_launcher(project, hosts):
    box = hosts.add("unused", "H100")
    project.env["SLURM_CONF"] = require_service("slurm")
    exported = ",".join(f"{name}={value}" for name, value in box.env.items())
    launcher = ["srun", "--gres=gpu:h100:1", f"--export={exported}"]
    project.matrix({"targets": {"hopper": {"gpu": "hopper", "runners": {"command": launcher}}}})
    project.suite("def test_a(): assert os.environ['SLURMD_NODENAME'] == 'hopper'")
    done = run(project)
    assert (done.code, done.outcomes) == (0, {"test_a": "passed"}), done


def test_the_copy_is_the_checkout_and_only_changes_are_sent(project, hosts, tmp_path):
    box, root = hosts.add("gpu1", "H100"), project.root
    groups = {"unit": {"tests": "tests"}, "docs": {"commands": "false", "paths": ["docs/"]}}
    project.matrix({**HOPPER, "groups": groups})
    project.suite("def test_a(): Path('left.txt').touch(); Path('built.so').touch(); Path('data/same').write_text('!')")
    for name in ("data/same", "data/edited", "gone/old.py", "becomes_a_folder", "becomes_a_link/file", "run.sh"):
        project.write(name, name)
    project.write("docs/index.md", "")
    project.write(".gitignore", "*.so\nprivate/\n")
    (library := tmp_path / "library").mkdir()
    (library / "inner.py").write_text("x = 1")
    for folder in (library, root):
        git(folder, "init", "-q")
        git(folder, "add", ".")
        git(folder, "commit", "-qm", "x")
    git(root, "submodule", "add", library, "vendor")
    git(root, "commit", "-qm", "x")
    home_only = ["private/key", ".env", "vendor/.env", "local.so"]
    for name in (*home_only, "new é\n.txt", "data/sample.log", "vendor/untracked.py", "later_private/key"):
        project.write(name, name)
    (root / "large").write_bytes(os.urandom(2_500_000))
    (root / "large").chmod(0o444)
    (root / "link").symlink_to("data/same")

    def contents(top, left_out):
        paths = {str(path.relative_to(top)): path for path in top.rglob("*") if path.is_symlink() or path.is_file()}
        return {
            name: os.readlink(path) if path.is_symlink() else (path.read_bytes(), path.stat().st_mode)
            for name, path in paths.items()
            if name not in left_out
            and not re.search(r"(^|/)(\.git|\.gpumatrix|\.pytest_cache|__pycache__|out)(/|$)", name)
        }

    first = run(project, "--on", "gpu1", "--changed-since", "HEAD")
    assert first.statuses == {"hopper/unit": "passed", "hopper/docs": "deselected"}, first
    assert "the tests wrote data/same and 1 more" in first.output
    (copy,) = box.copies
    assert contents(copy, ["data/same", "left.txt", "built.so"]) == contents(root, ["data/same", *home_only])

    project.suite("def test_a(): pass")
    project.write("data/edited", "DATA/EDITED")
    project.write(".gitignore", "*.so\n*private/\n")
    shutil.rmtree(root / "gone")
    shutil.rmtree(root / "becomes_a_link")
    (root / "becomes_a_link").symlink_to("data")
    (root / "becomes_a_folder").unlink()
    project.write("becomes_a_folder/file", "")
    (root / "run.sh").chmod(0o755)
    os.utime(root / "large")
    second = run(project, "--on", "gpu1", "--group", "unit")
    assert (second.code, "[gpu1] sending 7 files\n" in second.output) == (0, True), second
    assert contents(copy, ["built.so"]) == contents(root, [*home_only, "later_private/key"])
    assert ((copy / "built.so").exists(), (copy / "gone").exists()) == (True, False)
    # What ran there counts as a run of this checkout, uncommitted work and all.
    header = json.loads((second.out / "events.jsonl").read_text().splitlines()[1])
    assert (header["host"], "data/edited" in header["checkout"]["files"]) == ("gpu1", True)


@pytest.mark.slow
def test_two_runs_at_once_have_a_copy_each_and_take_turns_on_the_gpu(project, hosts):
    box, gates = hosts.add("gpu1", "H100"), gated(project, hosts)
    project.write("answer", "first")
    project.suite(GATES + "    def test_a(): note('begun'); wait('go'); note(Path('answer').read_text())")
    first = start(project, "--on", "gpu1")
    wait_for((gates / "begun").exists)
    project.write("answer", "second")
    second = start(project, "--on", "gpu1", out=".gpumatrix/other")
    next(line for line in second.stdout if "waiting for NVIDIA H100" in line)
    (gates / "go").touch()
    assert [project.finish(each).code for each in (first, second)] == [0, 0]
    assert ({path.name for path in gates.iterdir()}, len(box.copies)) == ({"begun", "go", "first", "second"}, 2)
    cleaned = project.call("clean", "--on", "gpu1", program=LAPTOP)
    assert (cleaned.code, cleaned.output.count("removed copy"), box.copies) == (0, 2, []), cleaned


def test_hosts_of_one_kind_share_a_cell_and_one_takes_over_from_the_other(project, hosts):
    boxes = [hosts.add("gpu1", "H100"), hosts.add("gpu2", "H100"), hosts.add("gpu3", "H200"), hosts.add("gpu4", "H100")]
    next(boxes[3].home.glob("python/lib/*/site-packages")).joinpath("torch-1.0.dist-info").mkdir()
    gates = gated(project, hosts)
    for name in "abcd":
        hang = "os.environ['BOX'] == 'gpu2' and (note('stuck'), wait('never'))"
        tests = f"    def test_{name}1(): note('{name}1')\n    def test_{name}2(): {hang}; note('{name}2')"
        project.suite(GATES + tests, f"tests/test_{name}.py")
    running = start(project, *(word for box in boxes for word in ("--on", box.name)))
    wait_for((gates / "stuck").exists)
    wait_for(lambda: (project.root / "out/events.jsonl").read_text().count('"passed"') == 5)
    boxes[1].wire.cut()
    cut = project.finish(running)
    assert (cut.code, cut.cell["counts"]) == (3, {"passed": 5, "missing": 3}), cut
    assert "gpu2: the link was lost" in cut.cell["reason"]
    assert sorted(re.findall(r"(gpu.)\] has nothing to do", cut.output)) == ["gpu3", "gpu4"]
    wait_for(lambda: not is_leased(boxes[1]))

    resumed = run(project, "--on", "gpu1", "--resume")
    assert (resumed.code, resumed.cell["counts"]) == (0, {"passed": 8}), resumed
    ran = {path.name: path.read_text().split() for path in gates.glob("[a-d][12]")}
    assert sorted(ran.values()) == [["gpu1"]] * 7 + [["gpu2"]]
    assert project.merge("out", "--all").code == 0


@SLOW_IN_DOCKER
def test_a_silently_dead_link_is_noticed_at_both_ends_and_loses_no_result(anywhere, hosts):
    project, box, gates = anywhere, hosts.add("gpu1", "H100"), gated(anywhere, hosts)
    project.env["GPUMATRIX_LINK_TIMEOUT"] = "4"
    project.suite(
        GATES
        + """
    def test_before(): note("before")
    def test_in_the_dark(): note("begun"); wait("dark"); note("in the dark"); assert 0, "said in the dark"
    def test_after(): wait("light")
    """
    )
    running = start(project, "--on", "gpu1")
    wait_for(lambda: (gates / "begun").exists() and '"passed"' in (project.root / "out/events.jsonl").read_text())
    assert is_leased(box)
    box.wire.go_silent()
    (gates / "dark").touch()
    lost = project.finish(running)
    assert (lost.code, list(lost.outcomes.values())) == (3, ["passed", "missing", "missing"]), lost
    assert "gpu1: the link was lost: nothing came for 4 s" in lost.cell["reason"]
    wait_for(lambda: not is_leased(box) and not project.processes(), "the host to stop by itself")
    assert project.containers(box.copies[0]) == []

    (gates / "light").touch()
    del project.env["GPUMATRIX_LINK_TIMEOUT"]
    resumed = run(project, "--on", "gpu1", "--resume")
    assert (resumed.code, list(resumed.outcomes.values())) == (1, ["passed", "failed", "passed"]), resumed
    assert "said in the dark" in resumed.log("test_in_the_dark") and not resumed.report["problems"]
    assert [len((gates / name).read_text().split()) for name in ("before", "in the dark")] == [1, 1]


@pytest.mark.slow
def test_a_kill_at_either_end_leaves_nothing_behind_and_the_run_can_go_on(anywhere, hosts):
    project, box, gates = anywhere, hosts.add("gpu1", "H100"), gated(anywhere, hosts)
    project.suite(GATES + "    def test_a(): note('a')\n    def test_b(): note('begun'); wait('go')")
    for flags, victim in (([], LAPTOP), (["--resume"], "-X utf8")):
        running = start(project, "--on", "gpu1", *flags)
        wait_for(lambda: (gates / "begun").exists() and '"passed"' in (project.root / "out/events.jsonl").read_text())
        (gates / "begun").unlink()
        os.kill(next(pid for pid, command in project.processes().items() if victim in command), signal.SIGKILL)
        assert project.finish(running).code in (3, -signal.SIGKILL)
        wait_for(lambda: not (project.processes() or project.containers(box.copies[0]) or is_leased(box)))
        assert project.merge("out").code == 3
    (gates / "go").touch()
    resumed = run(project, "--on", "gpu1", "--resume")
    assert (resumed.code, len((gates / "a").read_text().split())) == (0, 1), resumed
    assert list((box.store / "unsent").iterdir()) == []


@pytest.mark.parametrize("is_silent", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ctrl_c_stops_the_host_and_keeps_what_has_finished(project, hosts, is_silent):
    box, gates = hosts.add("gpu1", "H100"), gated(project, hosts)
    project.suite(GATES + "    def test_a(): pass\n    def test_b(): note('begun'); wait('never')")
    running = start(project, "--on", "gpu1", start_new_session=True)
    wait_for(lambda: (gates / "begun").exists() and '"passed"' in (project.root / "out/events.jsonl").read_text())
    if is_silent:
        box.wire.go_silent()
    os.killpg(running.pid, signal.SIGINT)  # as a terminal does, so ssh gets it too
    stopped = project.finish(running)
    assert (stopped.code, stopped.outcomes) == (130, {"test_a": "passed", "test_b": "missing"}), stopped
    assert stopped.report["problems"] == ["gpu1: the link was lost: the host did not answer Ctrl-C"] * is_silent
    assert is_leased(box) == is_silent
    box.wire.cut()


@pytest.mark.slow
def test_last_failed_starts_again_on_the_host_when_its_test_is_gone(project, hosts):
    hosts.add("gpu1", "H100")
    project.matrix(HOPPER)
    project.suite("def test_a(): assert 0\ndef test_b(): pass")
    assert run(project, "--on", "gpu1").code == 1
    again = run(project, "--on", "gpu1", "--lf", "-k", "test_b")
    assert (again.code, again.outcomes) == (0, {"test_b": "passed"}), again


def test_maxfail_counts_the_failures_of_all_hosts(project, hosts):
    hosts.add("gpu1", "H100"), hosts.add("gpu2", "L4")
    project.matrix({"targets": TARGETS}, timeout="1h")
    project.suite("def test_a(): assert os.environ['BOX'] == 'gpu2'; time.sleep(3600)")
    stopped = run(project, "--on", "gpu1", "--on", "gpu2", "-x")
    assert (stopped.code, "stopped early" in stopped.cells["ada/unit"]["reason"]) == (1, True), stopped


def test_a_host_that_cannot_be_used_says_why_and_is_never_green(project, hosts):
    project.matrix({"targets": TARGETS})
    project.suite("def test_a(): pass")
    boxes = {name: hosts.add(name, "H100") for name in ("good", "off", "impostor", "old", "bare")}
    boxes["off"].close()
    known = hosts.known_hosts.read_text()
    hosts.known_hosts.write_text(known.replace(boxes["impostor"].public_key, boxes["good"].public_key))
    for name in ("old", "bare"):
        (boxes[name].home / ".bashrc").write_text("PATH=~/bin")
        script(boxes[name].home / "bin/sh", "exec /bin/sh")
    script(boxes["old"].home / "bin/python3", "echo 3.8 linux")
    done = run(project, *(word for name in boxes for word in ("--on", name)))
    assert (done.code, list(done.statuses.values())) == (3, ["incomplete", "passed", "incomplete"]), done
    problems = dict(problem.split(": ", 1) for problem in done.report["problems"])
    assert problems.keys() == boxes.keys() - {"good"} and "Connection refused" in problems["off"]
    assert "Host key verification failed" in problems["impostor"] and boxes["impostor"].copies == []
    assert "needs Python 3.10 or later, and found Python 3.8" in problems["old"] and "found none" in problems["bare"]

    refused = run(project, "--on=-oProxyCommand=false")
    assert (refused.code, "expected a host as ssh names it" in refused.output) == (2, True), refused
    project.matrix({"targets": {"hopper": {"gpu": "hopper", "runners": {"ssh": "-V"}}}})
    assert "expected a host as ssh names it" in run(project).output


def test_files_that_flags_name_are_read_and_written_here_and_no_others(project, hosts):
    box, _ = hosts.add("gpu1", "H100"), hosts.add("gpu2", "H100")
    (box.home / ".bashrc").write_text("export PYTEST_ADDOPTS=--junitxml=planted.xml")
    project.matrix(HOPPER)
    project.write("library.py", "def used(): return 1\ndef unused():\n    return 2\n")
    project.suite("""
        def test_kernel():
            import library
            kernel = Path(os.environ["CUDA_CACHE_PATH"], "0/kernel")
            was_there = kernel.exists()
            kernel.parent.mkdir(parents=True, exist_ok=True)
            kernel.write_text("compiled")
            assert was_there
    """)
    flags = ["--cache", "kernels", "--python", sys.executable]
    cold = run(
        project, "--on", "gpu1", *flags, f"--cov={project.root}", f"--cov-report=xml:{project.root}/reports/lines.xml"
    )
    assert (cold.code, "library.py" in (project.root / "reports/lines.xml").read_text()) == (1, True), cold
    assert not (project.root / "planted.xml").exists() and "--junitxml names" in cold.output
    shutil.copy(cold.out / "report.json", earlier := project.root.parent / "earlier.json")
    warm = run(project, "--on", "gpu2", *flags, "--baseline", earlier, "--history", earlier)
    assert (warm.code, "of --cache" in warm.output, "fixed" in warm.output.lower()) == (0, True, True), warm
    refused = run(project, "--on", "gpu1", "--", "--html=mine.html")
    assert (refused.code, "would write its files on the host" in refused.output) == (2, True), refused


@pytest.mark.slow
def test_hosts_that_share_a_cell_reuse_the_passes_of_both(project, hosts):
    hosts.add("gpu1", "H100"), hosts.add("gpu2", "H100")
    project.matrix({**HOPPER, "runtime": "process"})
    for name in "abcd":
        project.write(f"tests/test_{name}.py", f"def test_{name}(): pass")
    assert run(project, "--on", "gpu1", "--on", "gpu2", "--reuse", ".gpumatrix/reuse").code == 0
    # These hosts differ in their variables, so each takes only its own passes.
    reused = []
    for host in ("gpu1", "gpu2"):
        again = run(project, "--on", host, "--reuse", ".gpumatrix/reuse")
        reused.append([name for name, result in again.results.items() if result.get("reused")])
    assert all(reused) and sorted(reused[0] + reused[1]) == ["test_a", "test_b", "test_c", "test_d"]


@pytest.mark.slow
def test_gpus_doctor_and_shell_answer_from_the_host(project, hosts):
    box, _ = hosts.add("gpu1", "H100"), hosts.add("gpu2", "L4")
    project.env["TOKEN"] = SECRET
    project.matrix(HOPPER, secrets=["TOKEN"])
    project.suite("")
    listed = project.call("gpus", "--on", "gpu1", "--on", "gpu2", program=LAPTOP)
    assert re.search(r"gpu1:\n.*H100 80GB HBM3 +9.0 +81559 MiB +hopper.*gpu2:\n.*L4", listed.output, re.S), listed
    checks = project.call("doctor", "--on", "gpu1", "--json", program=LAPTOP, stderr=subprocess.DEVNULL)
    assert "H100" in str(json.loads(checks.output)["checks"]), checks
    program = ["--", "sh", "-c", "tr a-z A-Z; echo $TOKEN >&2; exit 7"]
    piped = project.start(
        "shell", "--on", "gpu1", *program, program=LAPTOP, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    )
    assert (*piped.communicate("abc\n" * 50_000), piped.returncode) == ("ABC\n" * 50_000, f"{SECRET}\n", 7)
    with Terminal(project, "shell", "--on", "gpu1", program=LAPTOP) as terminal:
        terminal.wait_for(r"[#$] $")
        terminal.enter("echo $BOX $(stty size) $CUDA_VISIBLE_DEVICES; sleep 999")
        terminal.wait_for(f"gpu1 40 120 {box.fleet.uuids[0]}")
        assert is_leased(box)
        box.wire.cut()
        cut = terminal.finish()
    assert (cut.code, "gpu1: the link was lost" in cut.output) == (3, True), cut
    wait_for(lambda: not is_leased(box))


@SLOW_IN_DOCKER
def test_pdb_gives_a_prompt_on_the_host(anywhere, hosts):
    project, _ = anywhere, hosts.add("gpu1", "H100")
    gates = gated(project, hosts)
    project.suite(GATES + "    def test_a(): answer = 42; assert 0\n    def test_b(): note('begun'); wait('never')")
    with Terminal(project, "run", "--out", "out", "--on", "gpu1", "--pdb", program=LAPTOP) as terminal:
        terminal.wait_for(r"\(Pdb\) ")
        terminal.enter("p answer + 1, os.environ['GPUMATRIX_TARGET']")
        terminal.wait_for(r"\(43, 'hopper'\)")
        terminal.enter("c")
        wait_for((gates / "begun").exists)
        terminal.wait_for("FAILED")
        terminal.control("c")
        terminal.wait_for(r"\(Pdb\) ")
        terminal.enter("q")
        done = terminal.finish()
    assert (done.code, done.outcomes["test_a"]) == (130, "failed"), done


@SLOW_IN_DOCKER
def test_a_watch_keeps_its_link_and_containers_and_outlives_a_cut(anywhere, hosts):
    project, box = anywhere, hosts.add("gpu1", "H100")
    gates = gated(project, hosts, setup='echo >> "$GATES/setups"')
    project.suite("def test_a(): assert 0")
    with Watch(project, "run", "--watch", "--out", "out", "--on", "gpu1", program=LAPTOP) as watch:
        assert watch.round().outcomes == {"test_a": "failed"}
        assert not is_leased(box)
        mended = watch.after_saving("tests/test_suite.py", "def test_a(): pass")
        assert (mended.outcomes, (gates / "setups").read_text()) == ({"test_a": "passed"}, "\n"), mended
        box.wire.cut()
        watch.wait_for("gpu1")
        assert watch.after_saving("tests/test_suite.py", "def test_b(): pass").outcomes == {"test_b": "passed"}
        watch.type("q")
        assert watch.finish().code == 0
