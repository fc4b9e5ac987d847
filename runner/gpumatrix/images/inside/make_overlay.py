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

_WRITTEN_BY_WHEELS = ("bin", "etc", "include", "lib", "man", "share")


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


def link_missing(source: Path, folder: Path) -> None:
    """File by file, so that a package that is installed in `folder` writes nothing into `source`."""
    folder.mkdir(exist_ok=True)
    for entry in os.scandir(source):
        if source.name == "lib" and entry.name.startswith("python"):
            continue
        if entry.is_dir(follow_symlinks=False) and os.access(entry, os.R_OK):
            link_missing(Path(entry.path), folder / entry.name)
        elif not os.path.lexists(folder / entry.name) and (source.name != "bin" or os.access(entry, os.X_OK)):
            os.symlink(entry.path, folder / entry.name)


def link_prefix(prefix: Path, folder: Path) -> None:
    """Libraries look under sys.prefix for an environment's headers, shared objects and programs."""
    for source in prefix.glob("[!.]*"):
        if source.is_dir() and source.name in _WRITTEN_BY_WHEELS:
            link_missing(source, folder / source.name)
        elif source.is_dir() and not os.path.lexists(folder / source.name):
            (folder / source.name).symlink_to(source)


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
    if sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir():
        link_prefix(Path(sys.prefix), folder)
    print("ready" if importlib.util.find_spec("pip") else "no pip")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
