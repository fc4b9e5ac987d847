import contextlib
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gpumatrix.errors import InfrastructureError
from gpumatrix.hardware import leases as leases_module
from gpumatrix.hardware.leases import Leases

GPU = "GPU-1234"


@pytest.fixture
def leases(tmp_path):
    with contextlib.closing(Leases(tmp_path / "leases")) as leases:
        yield leases


@contextlib.contextmanager
def other_run(directory, code):
    """A process that runs the code, prints a line, and lives until its input closes."""
    script = (
        f"import os, sys\nfrom gpumatrix.hardware.leases import Leases\nleases = Leases()\n{code}\nsys.stdin.read()"
    )
    environ = {**os.environ, "GPUMATRIX_LEASE_DIR": str(directory)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], env=environ, text=True, **pipes) as process:
        assert process.stdout.readline() == "True\n"
        yield process


def test_a_gpu_has_one_holder_until_it_is_released(leases):
    with contextlib.closing(Leases(leases.directory)) as other:
        assert leases.acquire(GPU, "first")
        assert leases.acquire(GPU, "second")
        assert other.holder(GPU).endswith("(second)")
        other.release(GPU)
        assert not other.acquire(GPU, "other")
        assert other.acquire("GPU-5678", "other")
        leases.release(GPU)
        assert other.holder(GPU) == "nobody"
        assert other.acquire(GPU, "other")
    assert leases.acquire(GPU, "third")


def test_a_killed_holder_frees_the_lease_though_its_fork_lives(leases):
    code = f"held = leases.acquire('{GPU}', 'nightly')\nif os.fork() == 0: leases.close(); print(held)"
    with other_run(leases.directory, code) as process:
        assert not leases.acquire(GPU, "mine")
        assert leases.holder(GPU).startswith(f"pid {process.pid} of user ")
        process.kill()
        process.wait()
        assert leases.acquire(GPU, "mine")


def test_a_program_started_by_the_holder_does_not_keep_the_lease(leases):
    code = (
        f"import subprocess\nheld = leases.acquire('{GPU}', 'x')\nsubprocess.Popen('cat', close_fds=False)\nprint(held)"
    )
    with other_run(leases.directory, code) as process:
        process.kill()
        process.wait()
        assert leases.acquire(GPU, "mine")


def test_the_holder_is_one_short_printable_line(leases):
    leases.acquire(GPU, "a\nb\x1b[2J\udc80" + "x" * 5000)
    holder = leases.holder(GPU)
    assert "(a b [2J" in holder
    assert holder.isprintable()
    assert len(holder) <= 300


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as a second user")
def test_users_share_leases_whatever_their_umask():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        directory = os.path.join(folder, "leases")
        with other_run(directory, f"os.umask(0o077); print(leases.acquire('{GPU}', 'first'))"):
            assert stat.S_IMODE(os.stat(directory).st_mode) == 0o1777
            with other_run(directory, f"os.setuid(54321); print(not leases.acquire('{GPU}', 'second'))"):
                pass
        with other_run(directory, f"os.setuid(54321); print(leases.acquire('{GPU}', 'second'))"):
            assert Leases(Path(directory)).holder(GPU).endswith("of user 54321 (second)")


@pytest.mark.parametrize("plant", [os.symlink, os.link, lambda _, path: os.mkfifo(path)])
def test_only_a_plain_file_is_written(leases, tmp_path, plant):
    notes = tmp_path / "notes.txt"
    notes.write_text("keep")
    leases.directory.mkdir()
    plant(notes, leases.directory / GPU)
    with pytest.raises(InfrastructureError, match=GPU):
        leases.acquire(GPU, "mine")
    assert notes.read_text() == "keep"


def test_only_a_folder_that_the_user_named_may_be_a_link(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.delenv("GPUMATRIX_LEASE_DIR", raising=False)
    monkeypatch.setattr(leases_module, "default_directory", lambda: tmp_path / "link")
    with pytest.raises(InfrastructureError, match="link"):
        Leases().acquire(GPU, "mine")
    with contextlib.closing(Leases(tmp_path / "link")) as named:
        assert named.acquire(GPU, "mine")


def test_an_unusable_folder_names_the_fix(leases):
    leases.directory.write_text("")
    with pytest.raises(InfrastructureError, match="GPUMATRIX_LEASE_DIR"):
        leases.acquire(GPU, "mine")


def test_the_default_folder_ignores_tmpdir(tmp_path):
    code = "from gpumatrix.hardware.leases import Leases; print(Leases().directory)"
    printed = subprocess.check_output([sys.executable, "-c", code], env={"TMPDIR": str(tmp_path)}, text=True)
    assert printed.strip() in ("/run/lock/gpumatrix", "/tmp/gpumatrix-leases")
