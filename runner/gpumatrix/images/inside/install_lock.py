"""Has a lock's own tool make the environment. images/locks.py has chosen the files and the arguments."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from .tools import Failure, cache, output, run, tool

Order = dict[str, Any]
Made = tuple[Path, str]  # the environment, and the lines of bash that activate it

_STALE = re.compile(r"needs to be updated|changed significantly|lock.?file (is )?not up.to.date", re.IGNORECASE)
_CALLERS_OWN = ("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "CONDA_SHLVL", "UV_FROZEN", "UV_NO_SYNC")
_FOR_A_HOOK = ("PATH", "HOME", "XDG_CACHE_HOME", "MAMBA_ROOT_PREFIX", "CONDA_OVERRIDE_CUDA")
_PIXI_SHELL = ("PIXI_PROJECT_", "PIXI_ENVIRONMENT_", "PIXI_IN_SHELL", "PIXI_FROZEN")


def install_lock(order: Order, home: Path) -> Made:
    # The caller may be in an environment of the same tool, which the tool would then fill.
    for name in list(os.environ):
        if name in _CALLERS_OWN or name.startswith(_PIXI_SHELL):
            del os.environ[name]
    if order["cuda"]:  # a build has no GPU, from which the solver would conclude that nothing needs CUDA
        os.environ.setdefault("CONDA_OVERRIDE_CUDA", order["cuda"])
    installers = {"uv": _uv, "pylock": _pylock, "poetry": _poetry, "pixi": _pixi, "conda": _conda}
    try:
        return installers[order["tool"]](order, home / order["folder"], home)
    except Failure as failure:
        if _STALE.search(str(failure)):
            sys.exit(f"error: {order['file']} is out of date. Run `{order['tool']} lock`, and commit the result.")
        raise


def _uv(order: Order, folder: Path, home: Path) -> Made:
    env = {**os.environ, "UV_PROJECT_ENVIRONMENT": str(home / "env")}
    flags = ["--locked", "--no-install-workspace", "--no-editable", "--compile-bytecode", *_uv_python(order)]
    run([*tool("uv", order["version"]), "sync", *flags, *order["arguments"]], folder, env)
    return home / "env", ""


def _pylock(order: Order, folder: Path, home: Path) -> Made:
    uv = tool("uv")
    run([*uv, "venv", "--no-project", *_uv_python(order), home / "env"], folder)
    flags = ["--python", str(home / "env"), "--compile-bytecode", "--requirements", order["file"]]
    run([*uv, "pip", "install", *flags, *order["arguments"]], folder)
    return home / "env", ""


def _uv_python(order: Order) -> list[str]:
    return ["--python", order["python"]] if order["python"] else []


def _poetry(order: Order, folder: Path, home: Path) -> Made:
    poetry = [*tool("poetry", order["version"]), "--no-interaction"]
    env = {**os.environ, "POETRY_VIRTUALENVS_CREATE": "true", "POETRY_VIRTUALENVS_IN_PROJECT": "true"}
    if order["python"]:
        run([*poetry, "env", "use", sys.executable], folder, env)
    run([*poetry, "install", "--no-root", "--compile", *order["arguments"]], folder, env)
    return folder / ".venv", ""


def _pixi(order: Order, folder: Path, home: Path) -> Made:
    pixi, chosen = tool("pixi"), ["--environment", order["environment"]]
    verify = [*pixi, "workspace", "requires-pixi", "verify"]
    if order["version"] and subprocess.run(verify, cwd=folder, capture_output=True).returncode:
        pixi = tool("pixi", order["version"])
    run([*pixi, "config", "set", "--local", "detached-environments", "false"], folder)
    run([*pixi, "install", "--locked", *chosen, *order["arguments"]], folder)
    hook = _hook([*pixi, "shell-hook", "--frozen", "--no-install", "--shell", "bash", *chosen], folder)
    # What it says of the project's folder is to hold for the checkout, though the environment stays in the copy.
    checkout = '"$gpumatrix_checkout"'
    hook = re.sub(rf"{re.escape(str(folder))}(?!/\.pixi/)", lambda _: checkout, hook.partition("\n# shellcheck")[0])
    where = f'"$GPUMATRIX_PROJECT"/{shlex.quote(order["from_root"])}'
    start = f"gpumatrix_checkout={shlex.quote(str(folder))}\n"
    start += f'[ -z "${{GPUMATRIX_PROJECT-}}" ] || gpumatrix_checkout=$(cd {where} && pwd)\n'
    return folder / ".pixi" / "envs" / order["environment"], start + hook


def _conda(order: Order, folder: Path, home: Path) -> Made:
    micromamba, prefix = tool("micromamba"), str(home / "env")
    os.environ.setdefault("MAMBA_ROOT_PREFIX", str(cache() / "mamba"))
    env = {**os.environ, "MAMBA_REGISTER_ENVS": "false"}
    run([*micromamba, "create", "--yes", "--prefix", prefix, "--file", order["file"]], folder, env)
    hook = _hook([*micromamba, "shell", "activate", "--shell", "bash", "--prefix", prefix], folder)
    return home / "env", hook


def _hook(command: list[str], folder: Path) -> str:
    """Less the lines that would keep this build's PATH."""
    env = {name: value for name, value in os.environ.items() if name in _FOR_A_HOOK}  # it repeats some, even secrets
    lines = output(command, folder, env).splitlines()
    first = next(line for line in lines if line.startswith("export PATH="))
    return "\n".join(
        line for line in lines if line != first and not line.startswith(("PS1=", "export CONDA_ENV_SHLVL"))
    )
