"""Tells the host which GPU libraries a session's processes have loaded, and whether those can use this driver.

A library that cannot says so only if it is asked, and most suites then skip, or fall back to the CPU.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from functools import cached_property
from typing import Callable

from .. import processes
from ..plugins.gpu_libraries import LIBRARIES, LibraryBuild, build_in
from ..protocol import ToHost

_LOOK_EVERY = 0.25  # importing any of them takes longer
_LOADED = [(f"/{name}/", re.compile(rf" (/.*/{name})/{file}$", re.MULTILINE)) for name, file in LIBRARIES.items()]
_CONTEXT = "/dev/nvidia-uvm\n"


class GpuWatcher:
    def __init__(self, environment: dict[str, str], tell_host: Callable[[ToHost], None]) -> None:
        self._environment, self._tell_host = environment, tell_host
        self._folders: set[str] = set()
        self._touched = False
        self._looked_at = 0.0

    def take_from(self, message: ToHost) -> None:
        """What a collector or a worker says of its own process."""
        folders: list[str] = []
        if message["op"] == "result":
            self._touched |= "used_gpu" in message
            folders = message.pop("imported", folders)
        elif message["op"] == "collected":
            folders = message["imported"]
        for folder in folders:
            self._note(folder)

    def scan_processes(self, now: float) -> None:
        """For all the others: commands, the tests' children, and the servers that setup started."""
        if self._touched or now - self._looked_at < _LOOK_EVERY:
            return
        self._looked_at = now
        for pid in processes.descendants(os.getpid()):
            mapped = processes.read_proc(f"/proc/{pid}/maps")
            for sign, pattern in _LOADED:
                if sign in mapped and (found := pattern.search(mapped)):
                    self._note(found[1])
            self._touched |= _CONTEXT in mapped
        if self._touched:
            self._tell_host({"op": "gpu_use", "touched": True, "builds": {}})

    def _note(self, folder: str) -> None:
        if folder in self._folders:
            return
        self._folders.add(folder)
        if build := build_in(folder):
            reason = self._why_unusable(build)
            self._tell_host({"op": "gpu_use", "touched": False, "builds": {build.name: reason}})
            if reason:
                self._tell_host({"op": "notice", "text": f"{build.name} cannot use the GPU: it {reason}"})

    def _why_unusable(self, build: LibraryBuild) -> str | None:
        if build.cuda is None:
            return "has no CUDA support"
        # Within one major version, a driver runs what was built for a later minor one.
        if self._driver_version and build.cuda > self._driver_version // 1000:
            most = f"{self._driver_version // 1000}.{self._driver_version % 1000 // 10}"
            return f"is built for CUDA {build.cuda}, and the driver supports only {most}"
        return None

    @cached_property
    def _driver_version(self) -> int | None:
        """Of the library that the tests load, which is newer than the machine's under forward compatibility."""
        command = [sys.executable, "-I", os.path.join(processes.AGENT_FOLDER, "cuda.py"), "version"]
        try:
            return int(subprocess.run(command, env=self._environment, capture_output=True, timeout=20).stdout)
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return None
