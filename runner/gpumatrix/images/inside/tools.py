"""Runs the installers, and fetches those that are absent into a cache, outside the tests' environment."""

from __future__ import annotations

import ast
import functools
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

_FROM_PYPI = {
    "uv": ["uv==0.13.15"],
    "poetry": ["poetry==2.5.4" if sys.version_info >= (3, 10) else "poetry==2.2.1"],
    "pip": ["pip==25.3"],
    "rattler": ["py-rattler==0.30.0" if sys.version_info >= (3, 10) else "py-rattler<0.30"],
}
_FROM_CONDA_FORGE = {"pixi": "pixi==0.69.0", "micromamba": "micromamba==2.9.0"}
_RATTLER = """
import asyncio, sys
sys.path.insert(0, sys.argv[1])
import rattler
async def main():
    records = await rattler.solve(["conda-forge"], [sys.argv[2]], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, sys.argv[3], show_progress=False)
try:
    asyncio.run(main())
except Exception as error:
    sys.exit(f"error: cannot fetch {sys.argv[2]} from conda-forge, so put it on PATH. {error}")
"""
PIP = [sys.executable, "-u", "-m", "pip"]
_QUIET = ["--disable-pip-version-check", "--no-input"]

# The settings and options of pip under which uv installs the same. With any other, pip does the work.
_AS_UV_OPTIONS = ("find-links", "constraint")
_AS_UV_VARIABLES = {"index-url": "UV_INDEX_URL", "extra-index-url": "UV_EXTRA_INDEX_URL"}  # they may hold a password
_HARMLESS = (
    "cert",
    "timeout",
    "default-timeout",
    "retries",
    "disable-pip-version-check",
    "no-input",
    "progress-bar",
    "cache-dir",
    "no-cache-dir",
    "root-user-action",
    "break-system-packages",
)
_SHARED_OPTION = re.compile(
    r"-[rcif]|--(requirement|constraint|(extra-)?index-url|find-links|no-build-isolation|group)"
)
_SEEDS = ("pip", "setuptools", "wheel")


class Failure(Exception):
    """A command failed. Its argument is what the command printed."""


def say(line: str) -> None:
    print(line, flush=True)


def notice(line: str) -> None:
    """The user sees it even if the build succeeds."""
    say(f"gpumatrix: {line}")


def run(command: Sequence[str | Path], cwd: Path | None = None, env: Mapping[str, str] | None = None) -> None:
    lines = []
    with subprocess.Popen(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            say(line.rstrip("\n"))
    if process.returncode:
        raise Failure("".join(lines))


def output(command: Sequence[str | Path], cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        raise Failure(done.stdout)
    return done.stdout


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gpumatrix", "tools")


@functools.cache
def pip_settings() -> dict[str, str]:
    """From pip's files and variables, as `pip install` takes them."""
    listed = re.findall(r"(?m)^(global|install|:env:)\.([\w-]+)=(.*)$", output([*PIP, "config", "list"]))
    order = ("global", "install", ":env:")
    return {name: ast.literal_eval(value) for part in order for section, name, value in listed if section == part}


def trust_what_pip_trusts() -> None:
    """Behind a company's proxy, pip's setting is often the only one that was made."""
    if bundle := pip_settings().get("cert"):
        for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "MAMBA_SSL_VERIFY", "GIT_SSL_CAINFO"):
            os.environ.setdefault(name, bundle)


def tool(name: str, version: str | None = None) -> list[str]:
    """The command: the one on PATH, or else a fetched one. `version` is a range that the project insists on."""
    if version is None and (present := shutil.which(name)):
        return [present]
    folder = fetched(name, version)
    if name == "poetry":  # -S, so that it takes none of this Python's packages for its own
        start = f"import runpy, sys; sys.path.insert(0, {str(folder)!r}); runpy.run_module('poetry', None, '__main__')"
        return [sys.executable, "-I", "-S", "-c", start]
    return [str(folder / "bin" / name)]


def fetched(name: str, version: str | None = None) -> Path:
    wanted = [name + version] if version else _FROM_PYPI.get(name) or [_FROM_CONDA_FORGE[name]]
    label = re.sub(r"[^\w.]+", "-", wanted[0]) if version is None else f"{name}-{version.encode().hex()}"
    folder = cache() / f"{label}-{sys.implementation.cache_tag}-{platform.machine()}"
    if folder.is_dir():
        return folder
    say(f"fetching {wanted[0]}")
    cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache()) as scratch:
        draft = Path(scratch, "tool")
        if name in _FROM_CONDA_FORGE:
            run([sys.executable, "-I", "-c", _RATTLER, fetched("rattler"), wanted[0], draft])
        else:
            flags = ["--quiet", "--no-compile", "--no-warn-conflicts", "--target", str(draft)]
            run([*PIP, "install", *_QUIET, *flags, *wanted], env={**os.environ, "PIP_CONSTRAINT": os.devnull})
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # else another build was first
                raise
    return folder


def pip_install(
    arguments: Sequence[str], cwd: Path | None = None, pip: Sequence[str] = PIP, env: Mapping[str, str] | None = None
) -> None:
    run([*pip, "install", *_QUIET, *arguments], cwd, env)


def uv_install(arguments: Sequence[str], words: str, cwd: Path | None = None) -> bool:
    """Whether uv has installed what pip would, which it does much sooner. `words` holds every option that applies."""
    settings = pip_settings()
    options = re.findall(r"(?<!\S)--?[\w-]+", re.sub(r"(?m)(^|\s)#.*", "", words))
    if settings.keys() - {*_AS_UV_OPTIONS, *_AS_UV_VARIABLES, *_HARMLESS} or _sees_other_environments():
        return False
    if not all(_SHARED_OPTION.fullmatch(option) for option in options):
        return False
    if "index-url" in settings and {"-i", "--index-url"} & {*options}:  # they rank the two differently
        return False
    flags = [f"--{name}={value}" for name in _AS_UV_OPTIONS for value in settings.get(name, "").split()]
    # As pip does: the best version of all indexes, fresh lists of releases, bytecode, and no settings of uv's own.
    flags += ["--index-strategy=unsafe-best-match", "--refresh", "--compile-bytecode", "--no-config", "--no-sources"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    env |= {ours: " ".join(settings[name].split()) for name, ours in _AS_UV_VARIABLES.items() if name in settings}
    env["UV_HTTP_TIMEOUT"] = (settings.get("timeout") or settings.get("default-timeout") or "60").partition(".")[0]
    try:
        run([*tool("uv"), "pip", "install", "--python", sys.executable, *flags, *arguments], cwd, env)
    except Failure:  # uv is the stricter one, for instance about a dependency's pre-releases
        say("uv did not succeed, so pip has the last word")
        return False
    return True


def _sees_other_environments() -> bool:
    """pip counts their packages as installed, and uv does not."""
    own = {os.path.realpath(sysconfig.get_path(name)) for name in ("purelib", "platlib")}
    others = [path for path in sys.path if os.path.realpath(path) not in own]
    return any(found.metadata["Name"] not in _SEEDS for found in metadata.distributions(path=others))
