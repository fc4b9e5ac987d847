"""Decides whether a process may be forked into workers. Correct comes before fast."""

from __future__ import annotations

import atexit
import fcntl
import os
import re
import sys
import threading
from collections import Counter
from typing import Any

import pytest

from .. import processes
from ..channel import Channel
from ..cuda import Driver
from ..plugins.known_packages import is_traced, module_of, unknown_hooks
from .fork_blockers import ForkBlockers

_THREADS_THAT_SURVIVE_A_FORK = ("jemalloc_bg_thd",)
# Starting NVML, as torch.cuda.is_available() may, leaves these (seen with driver 580), and a fork needs none of them.
_NVML_THREAD = re.compile(r"cuda[0-9a-f]+")
_NVML_OPENS = {"anon_inode:[eventfd]": 2, "pipe": 4}


class ForkSafety:
    def __init__(self, channel: Channel, root: str = "") -> None:
        self._channel, self._root = channel, root
        self.blockers = ForkBlockers(root, self.cuda_started)
        self._driver = Driver()
        self._files_before = _open_files()
        self._cuda_starter: str | None = None
        self._has_exit_handler = False
        self._has_warned = False

    def cuda_started(self) -> bool:
        return self._driver.initialised()

    def has_context(self) -> bool:
        return self._driver.has_context()

    def imported(self, file: str, config: pytest.Config) -> None:
        self.blockers.imported(file)
        if self._cuda_starter is None and self.cuda_started():
            self._cuda_starter = self.blockers.cuda or file
        if not self._has_warned and (self._cuda_starter or self.blockers.per_process_value):
            self._has_warned = True
            if not self.cleans_up(config):
                self._channel.send({"op": "unforkable"})

    def watch_exit_handlers(self) -> None:
        register = atexit.register

        def noting(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_code.co_filename
            self._has_exit_handler |= caller.startswith(self._root + os.sep) and "-packages/" not in caller
            return register(*args, **kwargs)

        atexit.register = noting

    def cleans_up(self, config: pytest.Config) -> bool:
        """Whether the suite's own code runs as a session ends, and so may remove what other sessions use."""
        return self._has_exit_handler or _unknown_hook(config, "conftest") is not None

    def hazard(self, config: pytest.Config) -> str | None:
        """Why a process that has collected cannot be forked, if it cannot."""
        if self.cuda_started():
            return f"{self._cuda_starter or self.blockers.cuda or 'a hook'} starts CUDA on import"
        if self.blockers.per_process_value:
            return f"{self.blockers.per_process_value} on import"
        if hook := _unknown_hook(config):
            return hook
        if is_traced():
            return "something other than pytest-cov traces the process"
        return self.process_hazard()

    def process_hazard(self) -> str | None:
        for thread in threading.enumerate():
            if thread is not threading.main_thread():
                return f"{self.blockers.threads.get(thread, 'a library')} starts the thread {thread.name} on import"
        for pid in processes.children(os.getpid()):
            if processes.is_alive(pid):
                return f"a process was started on import: {processes.command_of(pid)[:80]}..."
        nvmls = Counter(_NVML_OPENS if _has_nvml() else {})
        for descriptor, target in sorted(_open_files().items() - self._files_before.items()):
            kind = "pipe" if target.startswith("pipe:") else target
            nvmls[kind] -= 1
            if nvmls[kind] < 0 and not self._can_be_shared(descriptor, target):
                return f"{target} was opened on import"
        if _native_threads():
            # OpenBLAS stops its threads before a fork. OpenMP does not, and its next use would hang in the child.
            child = os.fork()
            if not child:
                os._exit(0)
            os.waitpid(child, 0)
            if _native_threads():
                return "a library started a thread pool on import"
        return None

    def _can_be_shared(self, descriptor: int, target: str) -> bool:
        # While CUDA has not started, NVIDIA's devices are open only through NVML, which does not mind a fork.
        if target.startswith(
            (self._channel.folder + os.sep, "/dev/null", "/dev/urandom", "/dev/random", "/dev/nvidia")
        ):
            return True
        return target.startswith("/") and bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)


def _unknown_hook(config: pytest.Config, module_ending: str = "") -> str | None:
    for name in ("pytest_sessionfinish", "pytest_unconfigure", "pytest_runtestloop"):
        for module in map(module_of, unknown_hooks(config, name)):
            if module.endswith(module_ending):
                return f"{module} has a {name} hook"
    return None


def _native_threads() -> list[str]:
    pid = os.getpid()
    names = [
        processes.read_proc(f"/proc/{pid}/task/{t}/comm").strip() for t in processes.threads_of(pid) if t != str(pid)
    ]
    names = [name for name in names if name and name not in _THREADS_THAT_SURVIVE_A_FORK]
    return [name for name in names if not (_NVML_THREAD.fullmatch(name) and _has_nvml())]


def _has_nvml() -> bool:
    return "libnvidia-ml" in processes.read_proc("/proc/self/maps")


def _open_files() -> dict[int, str]:
    found = {}
    for name in processes.listing("/proc/self/fd"):
        try:
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
        except OSError:
            continue  # the listing's own descriptor
    return found
