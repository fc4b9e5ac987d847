"""A process that has imported pytest, and perhaps the heavy libraries, and is forked for each pytest run."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator

from . import arguments, processes, randomness
from .keeper import fork_kept
from .protocol import Message
from .slot import Slot


def read_spec(folder: str, name: str = "spec") -> Message:
    with open(os.path.join(os.path.dirname(folder), f"{name}.json"), encoding="utf-8") as file:
        spec: Message = json.load(file)
    return spec


def main(folder: str) -> None:
    os.setsid()  # not every build of Python can ask posix_spawn for this
    processes.signal_when_parent_dies(signal.SIGKILL)
    slot = Slot(folder)
    spec = read_spec(folder)
    reason = enter(spec)
    if reason:
        slot.send({"op": "unusable", "reason": reason})
        return
    with _ending_quietly():
        _serve(slot, spec)


@contextlib.contextmanager
def _ending_quietly() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:  # it has unwound, and its traceback would only be in the way
        os._exit(1)


def _serve(slot: Slot, spec: Message) -> None:
    preloader = None
    while True:
        order = slot.next_order()
        processes.reap()
        if order["op"] == "preload":
            from .preload import Preloader

            preloader = preloader or Preloader()
            safe = preloader.replay(order["imports"], slot)
            slot.send({"op": "preloaded", "safe": safe, "spoiled": safe < len(order["imports"])})
        elif fork_kept(order["folder"]):
            slot.close()
            slot = take_slot(order["folder"])
            os.environ.update(order["env"])
            randomness.renew()
            if order["role"] != "zygote":
                if spec["sanitizer"]:
                    from .sanitizer.tool import start_again_under_it

                    start_again_under_it(spec, slot.folder, order["role"])
                sys.exit(live(slot, order["role"]))


def take_slot(folder: str) -> Slot:
    try:
        slot = Slot(folder)
    except FileNotFoundError:  # it was given up before it was born
        os._exit(0)
    slot.send({"op": "born", "pid": os.getpid()})
    return slot


def enter(spec: Message) -> str | None:
    """Why the session cannot start, if it cannot."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    if not os.path.isdir(spec["workdir"]):
        return f"workdir {spec['workdir']} does not exist"
    os.chdir(spec["workdir"])
    if spec.get("commands"):
        return None
    try:
        import pytest
    except ImportError:
        return f"pytest is not installed for {sys.executable}; add it to the image's requirements"
    if int(pytest.__version__.partition(".")[0]) < 7:
        return f"gpumatrix needs pytest 7 or later, and {sys.executable} has {pytest.__version__}"
    sys.path.insert(0, os.getcwd())  # as `python -m pytest` does
    sys.argv = [os.path.join(os.path.dirname(pytest.__file__), "__main__.py"), *arguments.as_typed(spec)]
    return None


@_ending_quietly()
def live(slot: Slot, role: str) -> int:
    spec = read_spec(slot.folder)
    if spec.get("commands"):
        from .commands import run_commands

        run_commands(slot, spec)
        return 0
    from .pytest_run import run_pytest

    return run_pytest(slot, spec, role)
