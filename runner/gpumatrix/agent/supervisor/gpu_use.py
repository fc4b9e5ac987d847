"""Tells the host which GPU libraries a session's processes have loaded, their CUDA, and whether this driver suits it.

A library that cannot says so only if it is asked, and most suites then skip, or fall back to the CPU.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Callable

from .. import processes
from ..plugins.gpu_libraries import LIBRARIES, LibraryBuild, build_in, toolkit_build, toolkit_files
from ..protocol import ToHost

_LOOK_EVERY = 0.25  # importing any of them takes longer
_LOOK_EVERY_ONCE_TOUCHED = 2.0
_LOADED = [(f"/{name}/", re.compile(rf" (/.*/{name})/{file}$", re.MULTILINE)) for name, file in LIBRARIES.items()]
_CONTEXT = "/dev/nvidia-uvm\n"


def _version_of(build: LibraryBuild) -> dict[str, str]:
    return {build.name: build.cuda} if build.cuda and build.is_certain else {}


class GpuWatcher:
    def __init__(self, environment: dict[str, str], tell_host: Callable[[ToHost], None]) -> None:
        self._environment, self._tell_host = environment, tell_host
        self._paths: set[str] = set()
        self._touched = False
        self._looked_at = 0.0

    def take_from(self, message: ToHost) -> None:
        """What a collector or a worker says of its own process."""
        paths: list[str] = []
        if message["op"] == "result":
            self._touched |= "used_gpu" in message
            paths = message.pop("imported", paths)
        elif message["op"] == "collected":
            paths = message["imported"]
        for path in paths:
            self._note(path)

    def scan_processes(self, now: float) -> None:
        """For all the others: commands, the tests' children, and the servers that setup started."""
        if now - self._looked_at < (_LOOK_EVERY_ONCE_TOUCHED if self._touched else _LOOK_EVERY):
            return
        self._looked_at = now
        for pid in processes.descendants(os.getpid()):
            mapped = processes.read_proc(f"/proc/{pid}/maps")
            for sign, pattern in _LOADED:
                if sign in mapped and (found := pattern.search(mapped)):
                    self._note(found[1])
            for path in toolkit_files(mapped):
                self._note(path)
            if not self._touched and _CONTEXT in mapped:
                self._touched = True
                self._tell_host({"op": "gpu_use", "touched": True, "builds": {}, "cuda": {}})

    def _note(self, path: str) -> None:
        if path in self._paths:
            return
        self._paths.add(path)
        if build := toolkit_build(path):
            self._tell_host({"op": "gpu_use", "touched": False, "builds": {}, "cuda": _version_of(build)})
        elif build := build_in(path):
            reason = self._why_unusable(build)
            self._tell_host(
                {"op": "gpu_use", "touched": False, "builds": {build.name: reason}, "cuda": _version_of(build)}
            )
            if reason:
                self._tell_host({"op": "notice", "text": f"{build.name} cannot use the GPU: it {reason}"})

    def _why_unusable(self, build: LibraryBuild) -> str | None:
        if build.cuda is None:
            return "has no CUDA support"
        # Within one major version, a driver runs what was built for a later minor one.
        major = int(build.cuda.partition(".")[0])
        driver = _driver_version(frozenset(self._environment.items()))
        if driver and major > driver // 1000:
            most = f"{driver // 1000}.{driver % 1000 // 10}"
            return f"is built for CUDA {major}, and the driver supports only {most}"
        return None


@functools.cache  # for the rounds of a watch
def _driver_version(environment: frozenset[tuple[str, str]]) -> int | None:
    """Of the library that the tests load, which is newer than the machine's under forward compatibility."""
    import subprocess

    command = [sys.executable, "-I", os.path.join(processes.AGENT_FOLDER, "cuda.py"), "version"]
    try:
        return int(subprocess.run(command, env=dict(environment), capture_output=True, timeout=20).stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
