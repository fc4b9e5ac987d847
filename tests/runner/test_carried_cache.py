"""`run --cache DIR` carries compiled kernels to a fresh machine, and nothing in that folder can spoil a run."""

import os
import shutil
import time
import zlib

import pytest

from gpumatrix.agent.compilers import COMPILERS
from gpumatrix.caches import packs
from gpumatrix.caches.carried import TOP, CarriedFolder
from gpumatrix.caches.entries import read_unnoticed
from support.project import wait_for

# Each stores a kernel as its namesake does. Triton lists a kernel's files by their full paths.
COMPILES = """
    import json
    def triton(name):
        group = Path(os.environ["TRITON_CACHE_DIR"], name, "__grp__kernel.json")
        if group.exists() and os.path.exists(code := json.loads(group.read_text())["child_paths"]["cubin"]):
            return Path(code).read_text() == name * 1000
        group.parent.mkdir(exist_ok=True)
        group.with_name("cubin").write_text(name * 1000)
        group.write_text(json.dumps({"child_paths": {"cubin": str(group.with_name("cubin"))}}))
    def inductor(name, variable="TORCHINDUCTOR_CACHE_DIR"):
        code = Path(os.environ[variable], name)
        if code.exists(): return code.read_text() == name
        code.write_text(name)
    def cupy(name): return inductor(name, "CUPY_CACHE_DIR")

    @pytest.mark.parametrize("name", "ab")
    def test_kernel(name):
        for compiler in (triton, inductor, cupy):
            is_right = compiler(name)
            assert is_right is not False
            if is_right is None:
                with open("compiled", "a") as file: print(compiler.__name__, file=file)
        while os.path.exists("wait"): time.sleep(0.02)
"""
ALL = ["cupy", "inductor", "triton"]
TRITON = COMPILERS[0]
DAY = 24 * 3600


def compiled(project, folder, *arguments):
    (project.root / "compiled").unlink(missing_ok=True)
    project.last = project.run("--cache", str(folder), *arguments)
    assert project.last.code == 0, project.last
    return sorted(set(project.lines("compiled")))


def test_a_fresh_checkout_compiles_only_what_an_edit_may_have_changed(in_each_runtime, tmp_path):
    first = in_each_runtime
    first.suite(COMPILES)
    first.write("lib/kernels.py", "FACTOR = 2")
    first.write("lib/ops.py", "from lib import backward\ndef define(): torch.library.custom_op")
    first.write("lib/backward.py", "FACTOR = 2")
    assert compiled(first, tmp_path / "saved") == ALL
    assert "cache: saved 6 new entries" in first.last.output
    folder = shutil.copytree(tmp_path / "saved", tmp_path / "fetched", copy_function=shutil.copyfile)
    second = first.on_another_machine(tmp_path / "elsewhere")
    second.write("lib/kernels.py", "FACTOR = 3")
    assert compiled(second, folder) == []
    assert "cache: restored 6 entries" in second.last.output and "saved" not in second.last.output
    second.write("lib/backward.py", "FACTOR = 3")
    assert compiled(second, folder) == ["inductor"]
    assert "inductor starts cold" in second.last.output


def test_shards_share_a_folder_at_once_and_the_machine_lends_nothing_to_the_next_run(project, tmp_path):
    project.suite(COMPILES.replace('"ab"', '"a"'))
    project.suite(COMPILES.replace('"ab"', '"b"'), "tests/test_other.py")
    project.write("wait", "")
    runs = [project.start("run", f"--shard={n}/2", f"--cache={tmp_path}/kept", f"--out=out{n}") for n in (1, 2)]
    wait_for(lambda: len(project.lines("compiled")) == 6)
    (project.root / "wait").unlink()
    assert [project.finish(run).code for run in runs] == [0, 0]
    assert compiled(project, tmp_path / "kept") == []
    assert compiled(project, tmp_path / "empty") == ALL
    assert len(list(tmp_path.glob("cache/**/cubin"))) == 2  # the last run's, which the next one removes


@pytest.mark.slow
def test_a_group_that_runs_as_another_user_has_its_kernels_carried(in_docker, tmp_path):
    in_docker.matrix(user="4711")
    in_docker.suite(COMPILES)
    in_docker.root.chmod(0o777)
    assert compiled(in_docker, tmp_path / "kept", "-k", "not [b]") == ALL
    assert compiled(in_docker, tmp_path / "kept") == ALL and len(in_docker.lines("compiled")) == 3
    assert compiled(in_docker, tmp_path / "kept") == []


def test_a_damaged_or_foreign_folder_costs_only_warmth(project, tmp_path):
    project.suite(COMPILES)
    folder = tmp_path / "mine"
    notes = project.write("../mine/notes.txt", "keep")
    assert compiled(project, folder) == ALL
    assert "holds no cache. Its files are left alone" in project.last.output

    (cut,), (forged,) = folder.glob("*/*/triton*/*.pack"), folder.glob("*/*/cupy*/*.pack")
    os.truncate(cut, cut.stat().st_size - 5)
    outside = [f"{tmp_path}/outside", "../" * 20 + f"{tmp_path}/outside"]
    for name in map(os.fsencode, outside):
        entry = packs.PackedEntry(name, 0, [packs.PackedFile(name, 0, False, b"")])
        packs.write_pack(packs.Pack("/".join(forged.parts[-3:-1]), [entry]), forged.parent, time.time())
    assert compiled(project, folder) == ["triton"]
    assert project.last.output.count("has damaged files, which are ignored") == 1

    project.env["GPUMATRIX_CACHE_SIZE"] = "1b"
    assert compiled(project, folder) == []
    assert "damaged files" not in project.last.output and "is over its limit" in project.last.output
    assert (list(folder.rglob("*.pack")), notes.read_text(), (tmp_path / "outside").exists()) == ([], "keep", False)

    refused = project.run("--cache", str(notes))
    assert (refused.code, "is not a folder" in refused.output) == (2, True)


def test_a_signalled_run_goes_straight_to_its_report(project, tmp_path):
    project.suite(COMPILES)
    project.write("wait", "")
    running = project.start("run", f"--cache={tmp_path}/kept", "--out=out")
    wait_for(lambda: len(project.lines("compiled")) == 3)
    running.terminate()
    project.finish(running)
    assert ((project.root / "out/report.json").exists(), (tmp_path / "kept").exists()) == (True, False)


def test_a_file_that_holds_a_secret_stays_out_of_the_folder(project, tmp_path):
    """Inductor notes each variable with TORCH in its name, and a build notes its flags."""
    project.env["TORCH_TOKEN"] = "open sesame"
    project.matrix(secrets=["TORCH_TOKEN"])
    project.suite(COMPILES + "        Path(os.environ['TORCHINDUCTOR_CACHE_DIR'], 'graph').write_text(str(os.environ))")
    assert compiled(project, tmp_path / "kept") == ALL
    assert "does not get the files of inductor that hold one of your secrets" in project.last.output
    stored = b"".join(zlib.decompress(pack.read_bytes()) for pack in tmp_path.glob("kept/**/*.pack"))
    assert (b"cubin" in stored, b"sesame" in stored, compiled(project, tmp_path / "kept")) == (True, False, [])


class Shelf:
    """Runs that use one shelf, each on a fresh machine."""

    def __init__(self, tmp_path):
        self.said = []
        self.folder, self.work = CarriedFolder(tmp_path / "carried", self.said.append), tmp_path / "work"

    def restore(self):
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()
        self.restored = self.folder.restore("arch/triton@any", self.work)
        files = self.work.glob("*/*")
        return {str(file.relative_to(self.work)): read_unnoticed(file, file.stat()).decode() for file in files}

    def save(self, files, age=0):
        for name, text in files.items():
            (self.work / name).parent.mkdir(exist_ok=True)
            (self.work / name).write_text(text)
            os.utime(self.work / name, (time.time() - age,) * 2)
        self.folder.save("arch/triton@any", self.work, TRITON, self.restored)

    @property
    def packs(self):
        return list(self.folder.path.rglob("*.pack"))


def test_two_versions_of_an_entry_are_never_mixed(tmp_path):
    """numba numbers a function's files in the order in which it compiled them."""
    one, other = Shelf(tmp_path), Shelf(tmp_path)
    one.restore(), other.restore()
    one.save({"f/index": "int, float", "f/1": "int", "f/2": "float"})
    shutil.rmtree(one.work / "f")
    other.save({"f/index": "float", "f/1": "float"})
    assert one.restore() in (
        {"f/index": "float", "f/1": "float"},
        {"f/index": "int, float", "f/1": "int", "f/2": "float"},
    )
    assert one.said == other.said == []


def test_packs_are_joined_without_what_no_run_has_used_for_weeks(tmp_path):
    shelf = Shelf(tmp_path)
    shelf.restore()
    shelf.save({"unused/code": "1", "used/code": "2"}, age=20 * DAY)
    shelf.restore()
    for name, read in (("unused", 20 * DAY), ("used", 0)):
        file = shelf.work / name / "code"
        os.utime(file, (time.time() - read, file.stat().st_mtime))
    shelf.save({"new/code": "3"})
    shelf.folder.tidy(10**9, most_runs=0)
    assert (len(shelf.packs), shelf.restore()) == (1, {"used/code": "2", "new/code": "3"})


def test_past_the_limit_an_old_kernel_that_is_still_used_outlasts_newer_ones(tmp_path):
    shelf = Shelf(tmp_path)
    for name, days in (("favourite", 9), ("older", 6), ("newer", 3)):
        shelf.restore()
        shelf.save({f"{name}/code": os.urandom(10_000).hex()}, age=days * DAY)
    shelf.restore()
    favourite = shelf.work / "favourite/code"
    os.utime(favourite, (time.time(), favourite.stat().st_mtime))
    shelf.save({})
    shelf.folder.tidy(32_000)
    assert sum(pack.stat().st_size for pack in shelf.packs) <= 32_000
    assert sorted(shelf.restore()) == ["favourite/code", "newer/code"]


def test_links_lead_neither_into_the_folder_nor_out_of_it(tmp_path):
    shelf = Shelf(tmp_path)
    shelf.restore()
    (tmp_path / "private").write_text("secret")
    (shelf.work / "linked").mkdir()
    (shelf.work / "linked/code").symlink_to(tmp_path / "private")
    shelf.save({"plain/code": "1"})
    assert shelf.restore() == {"plain/code": "1"}
    moved = (shelf.folder.path / TOP / "arch").rename(tmp_path / "other")
    (shelf.folder.path / TOP / "arch").symlink_to(moved)
    assert shelf.restore() == {}
    shelf.save({"more/code": "2"})
    shelf.folder.tidy(1)
    assert (len(list(moved.rglob("*.pack"))), "a link in it leads elsewhere" in shelf.said[0]) == (1, True)
