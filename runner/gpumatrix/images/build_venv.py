"""Builds for the process runtime, whose image is a virtual environment.

The requirements get one, and the project an overlay: one that sees its base's packages, and installs into itself.
"""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gpumatrix.errors import InfrastructureError
from gpumatrix.images.architectures import flags_on_this_machine
from gpumatrix.images.image import Files, Image, content_address, write_files
from gpumatrix.images.progress import BuildProgress
from gpumatrix.images.project import INSTALL_SCRIPT, INSTALL_SETTINGS, SOURCES, project_files
from gpumatrix.images.requirements import ALL_REQUIREMENTS, PYTEST_REQUIREMENT, gather_requirements
from gpumatrix.images.store import exclusively, venv_store
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Matrix, Target

_VIRTUALENV = (sys.executable, "-m", "virtualenv", "--quiet", "--no-periodic-update")
_MAKE_OVERLAY = Path(__file__).with_name("inside") / "make_overlay.py"


def prepare_venv(spec: ImageSpec, matrix: Matrix, python: str | None, progress: BuildProgress) -> Image:
    """With `python`, the user's own interpreter, nothing is installed."""
    if python and spec.python:
        _check_version(python, spec.python)
    if python or not (spec.requirements or spec.python):
        return Image(python or sys.executable, None, "present")
    files = gather_requirements(spec.requirements, matrix.root)
    address = content_address(f"environment{spec.python or ''}", files)
    link = venv_store(matrix) / content_address([address, sys.version, sys.base_prefix, platform.machine()], {})
    image = _stored_environment(link, lambda folder: _install(folder, files, progress, spec.python), progress)
    return replace(image, address=address)


def with_project(base: Image, target: Target, spec: ImageSpec, matrix: Matrix, progress: BuildProgress) -> Image:
    """`image.install`: a lasting overlay that holds only the project."""
    if not spec.install:
        return base
    files = project_files(spec.install[0], matrix.root, spec.args, at_root=True)
    flags = flags_on_this_machine(target, spec)
    compiler = shutil.which("nvcc")
    # Targets share a project that has nothing to compile.
    for_target = [flags, compiler and os.path.realpath(compiler)] if files.is_compiled else None
    digest = content_address([base.reference, os.path.realpath(base.reference), for_target], files.addressed)

    def install(folder: Path) -> None:
        progress.say(f"installing the project in {folder}")
        make_overlay(base.reference, folder)
        python = folder / "bin" / "python"
        # Outside the checkout, which a build tool would otherwise find above it.
        with tempfile.TemporaryDirectory(prefix="gpumatrix-build-") as scratch:
            copy = Path(scratch)
            write_files({**files.others, **files.addressed}, copy)
            env = _installer_env(python, Path(base.reference)) | flags
            command = [python, copy / INSTALL_SCRIPT, copy / INSTALL_SETTINGS]
            progress.run(command, "the project did not install", copy / SOURCES, env)

    return replace(_stored_environment(venv_store(matrix) / digest, install, progress), address=digest)


def make_overlay(base: str, folder: Path) -> None:
    if _run(base, "-c", _MAKE_OVERLAY.read_text(encoding="utf-8"), str(folder)).endswith("no pip"):
        _run(*_VIRTUALENV, "--python", base, str(folder))


def _run(*command: str) -> str:
    done = subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InfrastructureError(f"cannot make a throwaway environment with {command[0]}\n{done.stderr.strip()}")
    return done.stdout.strip()


def _stored_environment(link: Path, make: Callable[[Path], None], progress: BuildProgress) -> Image:
    """An environment counts only once a link with its digest points at it, so none is ever seen half-made."""
    try:
        built = not _is_ready(link) and _make_once(link, make, progress)
    except OSError as error:
        raise InfrastructureError(f"cannot make a virtual environment in {link.parent}: {error}") from error
    return Image(str(link.readlink() / "bin" / "python"), link.name, "built" if built else "present")


def _installer_env(*pythons: Path) -> dict[str, str]:
    # pip would take a package on PYTHONPATH as installed, and these settings would put the rest elsewhere.
    hidden = ("PYTHONPATH", "PIP_USER", "PIP_TARGET", "PIP_PREFIX")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    path = [*(str(python.parent) for python in pythons), env.get("PATH", os.defpath)]
    return env | {"PATH": os.pathsep.join(path), "PYTHONUTF8": "1"}


def _check_version(python: str, wanted: str) -> None:
    probe = [python, "-I", "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]
    found = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout.strip()
    if found != wanted:
        raise InfrastructureError(f"image.python is {wanted}, and --python is {found}. Leave out --python.")


def _is_ready(link: Path) -> bool:
    # The scripts of an environment hold its path, so it is no use in a checkout that was moved or copied.
    return link.is_symlink() and link.readlink().parent == link.parent and (link / "bin" / "python").exists()


def _make_once(link: Path, make: Callable[[Path], None], progress: BuildProgress) -> bool:
    with exclusively(link, "making the same virtual environment", progress):
        if _is_ready(link):
            return False
        (link.parent / ".gitignore").write_text("*\n")  # `plan` or `build` may come before any run
        link.unlink(missing_ok=True)
        for abandoned in link.parent.glob(f"{link.name}-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        folder = link.with_name(f"{link.name}-{os.urandom(3).hex()}")
        try:
            make(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        link.symlink_to(folder)
        return True


def _install(folder: Path, files: Files, progress: BuildProgress, version: str | None) -> None:
    progress.say(f"making a virtual environment in {folder}")
    flags = [f"--python={version}"] if version else []
    missing = f"Python {version} is not on PATH, or does not work"
    progress.run([*_VIRTUALENV, *flags, folder], missing if version else "the virtual environment could not be made")
    python = folder / "bin" / "python"
    env = _installer_env(python)
    pip = [str(python), "-u", "-m", "pip", "install", "--disable-pip-version-check", "--no-input", "-r"]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_files(files, Path(scratch))
        progress.run([*pip, ALL_REQUIREMENTS], "pip could not install the requirements", Path(scratch), env)
        if subprocess.run([python, "-I", "-c", "import pytest"], capture_output=True).returncode:
            progress.run([*pip, PYTEST_REQUIREMENT], "pip could not install pytest", Path(scratch), env)
