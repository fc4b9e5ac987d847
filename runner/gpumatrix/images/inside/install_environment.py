"""Installs a lock, the requirements and pytest, as order.json in the current folder says.

Without a lock they go into this Python, and with one into `env` there. It leaves two commands there, each of which runs
its arguments: `activate` in the tests' environment, and `installing` with the settings for a later install too.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Mapping, Sequence
from importlib import metadata, util
from pathlib import Path
from typing import Any

from .install_lock import install_lock
from .tools import PIP, Failure, fetched, notice, pip_install, pip_settings, run, trust_what_pip_trusts, uv_install

_TORCH_PACKAGES = ("torch", "torchvision", "torchaudio")
_TOOLKIT_LIBRARIES = re.compile(r"/usr/local/cuda[\d.-]*/(lib64|targets/[^/]+/lib)/?")


def without_lock(order: Mapping[str, Any], home: Path) -> str:
    """Returns the lines that set the variables for a later install."""
    more = torch_settings(order["torch"], home) if order["torch"] and not util.find_spec("torch") else {}
    lines = ""
    for name, values in more.items():
        variable, known = f"PIP_{name.upper().replace('-', '_')}", pip_settings().get(name, "")
        # A variable hides pip's files, so it repeats them. What the variable held may be a secret, and is not kept.
        lines += f'[ -n "${variable}" ] || {variable}={shlex.quote("" if variable in os.environ else known)}\n'
        lines += f'export {variable}="${variable} "{shlex.quote(values)}\n'
        os.environ[variable] = f"{known} {values}"
    pip_settings.cache_clear()
    folder = home / "requirements"
    if (folder / "requirements.txt").stat().st_size:
        words = "\n".join(path.read_text("utf-8") for path in folder.iterdir() if path.is_file())
        if not (order["uv"] and uv_install(["-r", "requirements.txt"], words, folder)):
            pip_install(["-r", "requirements.txt"], folder)
    if order["pytest"] and not has_pytest(sys.executable):
        add_pytest(["-r", "pytest.txt"], folder, PIP)
    return lines


def torch_settings(torch: Mapping[str, Any], home: Path) -> dict[str, str]:
    """As links, the index supplies these packages alone, and their `+cu128` makes them win over the default wheels."""
    if re.search(r"pytorch\.org|/whl\b", " ".join(pip_settings().values())):
        return {}
    pages = [f"{torch['index']}/{name}/" for name in _TORCH_PACKAGES]
    try:
        with urllib.request.urlopen(pages[0], timeout=30) as page:
            listed = re.findall(r"torch-(\d+)\.(\d+)\.(\d+)(?:\+|%2B)cu", page.read().decode(errors="replace"))
    except OSError as error:
        notice(f"torch is the default wheel, since {pages[0]} cannot be read: {error}")
        return {}
    notice(f"torch comes from {torch['index']}, to fit image.cuda")
    more = {"find-links": " ".join(pages)}
    if listed and not torch["pinned"]:  # or a newer release, for another CUDA, would win
        newest = ".".join(max(listed, key=lambda parts: tuple(map(int, parts))))
        (home / "torch.txt").write_text(f"torch<={newest}\n")
        more["constraint"] = (home / "torch.txt").as_uri()
    return more


def with_lock(order: Mapping[str, Any], home: Path) -> tuple[str, str]:
    """Returns the lines that activate the environment, and those that set the variables for a later install."""
    lock = order["lock"]
    prefix, hook = install_lock(lock, home)
    if prefix != home / "env":
        (home / "env").symlink_to(prefix)
    python = prefix / "bin" / "python"
    if not python.exists():
        sys.exit(f"error: the environment of {lock['file']} has no Python. Add `python` to its dependencies.")
    if order["container"] and (prefix / "pyvenv.cfg").exists():  # a process may get an overlay's
        hook += exports({"VIRTUAL_ENV": str(prefix)})
    variables = {}
    pip = [str(python), "-u", "-m", "pip"]
    if not (prefix / "bin" / "pip").exists():  # it gets one that is not among its packages
        shutil.copytree(fetched("pip") / "pip", home / "pip" / "pip")
        variables["GPUMATRIX_PIP"] = str(home / "pip" / "pip")
        pip = [str(python), "-u", variables["GPUMATRIX_PIP"]]
        for name in ("pip", "pip3"):
            write_command(prefix / "bin" / name, "", pip)
    activation = f'export PATH={shlex.quote(str(prefix / "bin"))}:"$PATH"\n{hook}\n{exports(lock["variables"])}'
    write_command(home / "activate", activation, [])
    pip.insert(0, str(home / "activate"))
    if (home / "pip-section").is_dir():
        pip_install(["--upgrade", "-r", "requirements.txt"], home / "pip-section", pip)
    installed = metadata.distributions(path=list({str(path.resolve()) for path in prefix.glob("lib/*/site-packages")}))
    pins = {found.metadata["Name"]: found.version for found in installed if found.metadata["Name"]}
    (home / "locked.txt").write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
    folder, locked = home / "requirements", ["-c", str(home / "locked.txt")]
    if (folder / "requirements.txt").stat().st_size:
        pip_install([*locked, "-r", "requirements.txt"], folder, pip)
    if not has_pytest(str(python)):
        notice(f"{lock['file']} brings no pytest, so pytest is added, and no locked version changes")
        add_pytest([*locked, "-r", "pytest.txt"], folder, pip)
    return activation, exports(variables)


def has_pytest(python: str) -> bool:
    return not subprocess.run([python, "-I", "-c", "import pytest"], capture_output=True).returncode


def add_pytest(arguments: Sequence[str], folder: Path, pip: Sequence[str]) -> None:
    try:
        pip_install(arguments, folder, pip)
    except Failure:
        sys.exit("error: pip could not install pytest beside the other packages. Add it to the project's dependencies.")


def wheels_before_toolkit() -> str:
    """A wheel finds its own cuBLASLt by RUNPATH, which ranks after LD_LIBRARY_PATH but before the loader's cache."""
    folders = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if _TOOLKIT_LIBRARIES.fullmatch(path)]
    if not folders:
        return ""
    Path("/etc/ld.so.conf.d/000-gpumatrix.conf").write_text("".join(f"{folder}\n" for folder in folders))
    run(["/sbin/ldconfig"])
    lines = ['kept=":${LD_LIBRARY_PATH-}:"', *(f'kept=${{kept//":{folder}:"/:}}' for folder in folders)]
    return "\n".join([*lines, "kept=${kept#:}", 'export LD_LIBRARY_PATH="${kept%:}"\n'])


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def write_command(path: Path, lines: str, command: Sequence[str]) -> None:
    """The streams are the agent's, so the lines may use neither. In a function, they cannot change the arguments."""
    prelude = f"prepare() {{\n{lines}\n:\n}}\nprepare </dev/null >&2\n" if lines else ""
    path.write_text(f'#!/usr/bin/env bash\n{prelude}exec {shlex.join(command)} "$@"\n', "utf-8")
    path.chmod(0o755)


def main() -> None:
    home = Path.cwd()
    order = json.loads((home / "order.json").read_bytes())
    os.environ.update(order["env"])
    trust_what_pip_trusts()
    activation, variables = with_lock(order, home) if order["lock"] else ("", without_lock(order, home))
    if order["container"]:
        activation = wheels_before_toolkit() + activation
    write_command(home / "activate", activation, [])
    write_command(home / "installing", variables, [str(home / "activate")])


if __name__ == "__main__":
    try:
        main()
    except Failure:
        sys.exit(1)
