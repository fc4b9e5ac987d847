"""Run by an overlay's base interpreter (Python 3.9 or newer): makes the overlay in the folder that it is given."""

from __future__ import annotations

import importlib.util
import os
import shlex
import site
import sys
import sysconfig
import venv
from pathlib import Path


def python_script(path: Path) -> str | None:
    """What this interpreter runs for it: by its first line, by the prelude for long paths, or by `write_script`."""
    try:
        with path.open("rb") as stream:
            first, _, rest = stream.read(4096).partition(b"\n")
    except OSError:
        return None
    words = first[2:].split() if first.startswith(b"#!") else []
    if not words or b"\0" in first:
        return None
    if rest.startswith(os.fsencode(f"exec {shlex.quote(str(path.with_name('python')))} ")):
        return shlex.split(os.fsdecode(rest))[2]
    is_ours = os.path.realpath(os.fsdecode(words[0])) == os.path.realpath(sys.executable)
    return str(path) if is_ours or rest.startswith(b"'''exec'") else None


def write_script(path: Path, *arguments: str) -> None:
    command = shlex.join([str(path.with_name("python")), *arguments])
    path.write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
    path.chmod(0o755)


def make(folder: Path) -> None:
    venv.EnvBuilder(symlinks=True).create(folder)
    sites = site.getsitepackages()
    scripts = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    if site.ENABLE_USER_SITE:
        sites.insert(0, site.getusersitepackages())
        scripts.insert(0, os.path.join(site.getuserbase(), "bin"))

    # addsitedir, unlike a plain path, follows the base's own .pth files: editable installs need that.
    lines = [f"import site; site.addsitedir({path!a})\n" for path in sites if os.path.isdir(path)]
    (next(folder.glob("lib/*/site-packages")) / "zz_gpumatrix_base.pth").write_text("".join(lines))

    for name in ("pip", "pip3", "pip{}.{}".format(*sys.version_info)):
        write_script(folder / "bin" / name, "-m", "pip")
    for source in dict.fromkeys(scripts):
        for script in Path(source).glob("*"):
            if not (folder / "bin" / script.name).exists() and script.is_file() and (runs := python_script(script)):
                write_script(folder / "bin" / script.name, runs)
    print("ready" if importlib.util.find_spec("pip") else "no pip")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
