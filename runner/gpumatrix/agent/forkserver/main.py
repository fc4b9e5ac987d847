"""The fork server: it imports pytest and the suite's heavy libraries once, and forks a child for each order."""

from __future__ import annotations

import contextlib
import glob
import importlib
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from .. import processes
from ..channel import Channel, open_channel, temporary_folder
from ..node_ids import in_both
from ..plugins import gpu_libraries
from ..plugins.extension_builds import guard_extension_builds
from ..plugins.known_packages import HEAVY, origin_of
from ..protocol import CHECKPOINT_SECONDS, ImportStep, PreloadedMessage, PytestSpec, Role, Spec
from ..reaper import fork_under_reaper

if TYPE_CHECKING:
    from .freshness import Imported


@contextlib.contextmanager
def _ending_quietly() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:  # it has unwound, and its traceback would only be in the way
        os._exit(1)


def main(folder: str) -> None:
    os.setsid()  # not every build of Python can ask posix_spawn for this
    processes.signal_when_parent_dies(signal.SIGKILL)
    channel = Channel(folder)
    spec, started = channel.read_spec(), time.time_ns()
    if reason := _prepare(spec):
        channel.send({"op": "cannot_start", "reason": reason})
        return
    guard_extension_builds()
    if spec["side_by_side"]:
        from ..plugins.kernel_turns import take_turns

        take_turns(temporary_folder(folder))
    if spec["op"] == "open_pytest" and spec["in_watch"]:
        from ..plugins.pytest_private import import_own_plugins
        from .freshness import Imported

        importlib.import_module("..worker.main", __package__)
        import_own_plugins()
        _serve(channel, spec, Imported(folder, started))
    else:
        _serve(channel, spec, None)


def restart(folder: str, role: Role) -> None:
    """The entry point of a child that has started Python anew, and goes on with its channel."""
    channel = open_channel(folder)
    sys.exit(_prepare(channel.read_spec()) or _run(channel, role))


def restart_under_sanitizer(folder: str, role: Role) -> None:
    gpu_libraries.turn_off_cupy_pool()
    # The tool hides a child's fatal signal, and waits for any daemon that it leaves. A reaper inside does neither.
    if fork_under_reaper(folder):
        restart(folder, role)
    os.wait()


@_ending_quietly()
def _serve(channel: Channel, spec: Spec, imported: Imported | None) -> None:
    preloader = None
    while True:
        order = channel.next_order()
        processes.reap()
        if order["op"] == "preload":
            preloader, started = preloader or Preloader(imported), time.time_ns()
            preloaded = preloader.replay(order["imports"], channel)
            if imported:
                imported.settle(started)
            channel.send(preloaded)
        elif order["op"] == "fork" and fork_under_reaper(order["folder"]):
            channel.close()
            channel = open_channel(order["folder"])
            os.environ.update(order["env"])
            gpu_libraries.reseed()
            if order["role"] != "forkserver":
                if spec["sanitizer"]:
                    from ..sanitizer.tool import restart_under_it

                    restart_under_it(spec, channel.folder, order["role"])
                sys.exit(_run(channel, order["role"], imported))


def _prepare(spec: Spec) -> str | None:
    """Makes this process look like `python -m pytest`. Returns why the session cannot start, if it cannot."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    if not os.path.isdir(spec["workdir"]):
        return f"workdir {spec['workdir']} does not exist"
    os.chdir(spec["workdir"])
    if spec["op"] == "open_commands":
        return None
    try:
        import pytest
    except ImportError:
        return f"pytest is not installed for {sys.executable}; add it to the image's requirements"
    if int(pytest.__version__.partition(".")[0]) < 7:
        return f"gpumatrix needs pytest 7 or later, and {sys.executable} has {pytest.__version__}"
    if not os.access(spec["root"], os.W_OK) and (store := os.environ.get("GPUMATRIX_BYTECODE_DIR")):
        from ..plugins import bytecode

        bytecode.keep_in(store)
    sys.path.insert(0, os.getcwd())  # as `python -m pytest` does
    sys.argv = [os.path.join(os.path.dirname(pytest.__file__), "__main__.py"), *_shown_arguments(spec)]
    return None


@_ending_quietly()
def _run(channel: Channel, role: Role, imported: Imported | None = None) -> int:
    spec = channel.read_spec()  # it may have changed since the server started
    if spec["op"] == "open_commands":
        from ..worker.commands import run_commands

        run_commands(channel, spec)
        return 0
    from ..worker.main import run_pytest

    plugins: list[object] = []
    if imported:
        from .freshness import FreshnessPlugin

        sys.argv[1:] = _shown_arguments(spec)
        if role == "collector":
            plugins.append(FreshnessPlugin(channel, spec, imported))
    return run_pytest(channel, spec, role, _real_arguments(spec), plugins)


class Preloader:
    """Imports the heavy libraries in the way that the collector's `ImportLog` saw the suite do it."""

    def __init__(self, imported: Imported | None) -> None:
        self._imported, self._for_imports = imported, dict(os.environ)

    def replay(self, steps: list[ImportStep], channel: Channel) -> PreloadedMessage:
        """Imports them, or only the first few if those take long."""
        from ..worker.fork_safety import ForkSafety

        safety, lasting = ForkSafety(channel), dict(os.environ)
        pause_at = time.monotonic() + CHECKPOINT_SECONDS
        for done, (name, environment, file, keeps_filters) in enumerate(steps):
            if done and time.monotonic() > pause_at:
                steps = steps[:done]
                break
            self._for_imports = environment or self._for_imports
            if name in sys.modules:
                continue
            _set_environment(self._for_imports)
            libraries = {library: sys.modules[library] for library in HEAVY & sys.modules.keys()}
            with contextlib.nullcontext() if keeps_filters else warnings.catch_warnings():
                if not _imports_alike(name, file) or safety.cuda_started():
                    return {"op": "preloaded", "safe": done, "spoiled": True}
            # transformers replaces itself in some of its imports. The suite would hold the old one, and get the new.
            if any(sys.modules.get(library) is not module for library, module in libraries.items()):
                return {"op": "preloaded", "safe": done, "spoiled": True}
            if self._imported:
                self._imported.add_step(name, self._for_imports)
            lasting.update(os.environ.items() - self._for_imports.items())
            self._for_imports = dict(os.environ)
        _set_environment(lasting)
        is_spoiled = bool(safety.process_hazard())
        return {"op": "preloaded", "safe": 0 if is_spoiled else len(steps), "spoiled": is_spoiled}


def _imports_alike(name: str, file: str) -> bool:
    if origin_of(name.partition(".")[0]) != file:
        return False
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        return error.name == name  # the suite only asked whether it is there
    except Exception:
        return False
    return True


def _set_environment(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)


# The arguments that pytest starts with, and those that the suite sees


def _real_arguments(spec: PytestSpec) -> list[str]:
    # A flag goes first, or a bare `--cov` at the end of addopts would take the first path for its value.
    return ["-pno:gpumatrix", *_paths(spec, spec["tests"]), *spec["args"]]


def _shown_arguments(spec: PytestSpec) -> list[str]:
    """What a person would have given pytest for these tests."""
    paths = _plain(_paths(spec, spec["tests"]))
    if spec["only"]:
        paths = list(dict.fromkeys(in_both(_plain(_paths(spec, spec["only"])), paths or ["."]))) or paths
    filters = [word for option in (("-k", spec["keyword"]), ("-m", spec["markexpr"])) if option[1] for word in option]
    return [*paths, *spec["args"], *filters]


def _plain(paths: list[str]) -> list[str]:
    return [path.removeprefix("./") for path in paths]


def _paths(spec: PytestSpec, tests: Sequence[str]) -> list[str]:
    paths = []
    for test in tests:
        path, separator, rest = test.partition("::")
        whole = os.path.normpath(os.path.join(spec["root"], path))
        if os.path.exists(whole):
            # Relative, since pytest refuses brackets in an argument and the root may have them.
            paths.append(os.path.join(".", os.path.relpath(whole)) + separator + rest)
        elif matches := glob.glob(os.path.join(glob.escape(spec["root"]), path), recursive=True):
            paths += sorted(os.path.join(".", os.path.relpath(found)) for found in matches)
        else:
            paths.append(test if "--pyargs" in spec["args"] else os.path.relpath(whole))
    return paths
