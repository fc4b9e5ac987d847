"""The real machine behind the scheduler's port. Whatever blocks runs in a thread, and reports to one inbox."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

from gpumatrix.agent.processes import available_ram_mib, cgroup_files, read_proc
from gpumatrix.agent.protocol import FromHost, MessageReader, ToHost, encode
from gpumatrix.caches.cells import CellCaches
from gpumatrix.errors import GpumatrixError
from gpumatrix.execution.images import prepare_images
from gpumatrix.hardware.gpus import Gpu, Usage
from gpumatrix.hardware.leases import Leases
from gpumatrix.hardware.monitor import Monitor
from gpumatrix.images.image import Image
from gpumatrix.planning.selection import CellKey, Choice
from gpumatrix.reports.progress import Progress
from gpumatrix.runtimes.caches import CompilerFolders
from gpumatrix.runtimes.container import RunningContainer
from gpumatrix.runtimes.interface import Launch, Runtime
from gpumatrix.scheduling.ports import ContainerEnded, GpuSampled, ImageReady, Received, Update
from gpumatrix.scheduling.sessions import environment

_SAMPLE_EVERY = 0.025
_GRACE_SECONDS = 10.0  # the agent lets its processes unwind before it ends
_MOST_UNREAD = 64  # past this an agent waits, so that a noisy suite cannot fill the host's memory


def launch_for(choice: Choice, image: Image, gpus: Sequence[Gpu], caches: CompilerFolders | None = None) -> Launch:
    group = choice.group
    disposable, sanitized = bool(group.setup or group.commands), bool(group.sanitizer)
    env = environment(choice, {})
    return Launch(image, tuple(gpus), choice.label, group.user, group.memory_limit, disposable, sanitized, caches, env)


@dataclass
class _Link:
    """To one container."""

    outbox: SimpleQueue[bytes | None] = field(default_factory=SimpleQueue)
    stopping: threading.Event = field(default_factory=threading.Event)
    running: RunningContainer | None = None


class LocalMachine:
    def __init__(self, runtime: Runtime, choices: Sequence[Choice], progress: Progress, caches: CellCaches) -> None:
        self._runtime, self._progress = runtime, progress
        self._choices = {choice.key: choice for choice in choices}
        self._links: dict[int, _Link] = {}
        self._threads: list[threading.Thread] = []
        self._leases = Leases()
        self._caches = caches
        self._monitor = Monitor()
        self._watched: frozenset[str] = frozenset()
        self._closing = threading.Event()
        self.inbox: SimpleQueue[Update | BaseException] = SimpleQueue()
        self.images: dict[CellKey, Image] = {}
        self.cores = _usable_cores()

    def __enter__(self) -> LocalMachine:
        self._in_thread(self._prepare_images)
        if any(choice.gpus for choice in self._choices.values()):
            self._in_thread(self._keep_sampling)
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._runtime.cancel()
        for link in self._links.values():
            link.stopping.set()
        for thread in self._threads:
            thread.join(60)
        self._leases.close()
        self._monitor.close()

    def start(self, container: int, cell: CellKey, gpus: Sequence[Gpu]) -> None:
        link = self._links[container] = _Link()
        self._in_thread(lambda: self._run_container(container, link, self._choices[cell], gpus))

    def send(self, container: int, message: FromHost) -> None:
        self._links[container].outbox.put(encode(message))

    def stop(self, container: int) -> None:
        self._links[container].stopping.set()

    def host_pid(self, container: int) -> int | None:
        running = self._links[container].running
        return None if running is None else running.host_pid

    def sample(self, uuid: str) -> Usage:
        return self._monitor.sample(uuid)

    def free_ram_mib(self) -> int | None:
        available = available_ram_mib()
        amounts = [] if available is None else [available]
        for path in cgroup_files("memory", "memory.max", "memory.limit_in_bytes"):
            limit = read_proc(path).strip()
            if limit.isdigit():
                # The page cache gives way, so only the processes' own memory counts as used.
                counts = dict(line.split() for line in read_proc(str(Path(path).with_name("memory.stat"))).splitlines())
                amounts.append((int(limit) - int(counts.get("anon") or counts.get("total_rss") or 0)) >> 20)
        return min(amounts, default=None)

    def lease(self, uuid: str, purpose: str) -> bool:
        if got := self._leases.acquire(uuid, purpose):
            self._watched |= {uuid}
        return got

    def release(self, uuid: str) -> None:
        self._watched -= {uuid}
        self._leases.release(uuid)

    def holder(self, uuid: str) -> str:
        return self._leases.holder(uuid)

    def _in_thread(self, work: Callable[[], None], *, awaited: bool = True) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:  # or the scheduler would wait for ever
                self.inbox.put(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        if awaited:
            self._threads.append(thread)
        return thread

    def _prepare_images(self) -> None:
        for choice, image in prepare_images(self._runtime, list(self._choices.values()), self._progress):
            if self._closing.is_set():
                return
            if isinstance(image, Image):
                self.images[choice.key] = image
            self.inbox.put(ImageReady(choice.key, None if isinstance(image, Image) else str(image)))

    def _keep_sampling(self) -> None:
        while not self._closing.wait(_SAMPLE_EVERY):
            for uuid in self._watched:
                self.inbox.put(GpuSampled(uuid, self._monitor.sample(uuid), time.monotonic()))

    def _run_container(self, number: int, link: _Link, choice: Choice, gpus: Sequence[Gpu]) -> None:
        image = self.images[choice.key]
        try:
            caches = self._caches.folders_for(choice, image)
            container = link.running = self._runtime.start(launch_for(choice, image, gpus, caches))
        except GpumatrixError as error:
            reason, _, detail = str(error).partition("\n")
            self.inbox.put(ContainerEnded(number, reason, detail))
            return
        reader = self._in_thread(lambda: self._read(number, link, container), awaited=False)
        self._in_thread(lambda: _write(link, container), awaited=False)
        link.stopping.wait()
        link.outbox.put(None)
        ending = container.stop(_GRACE_SECONDS)
        reader.join(_GRACE_SECONDS)
        how = "vanished" if ending.exit_code is None else f"ended with code {ending.exit_code}"
        what = "the agent" if self._runtime.name == "process" else "the container"
        self.inbox.put(ContainerEnded(number, f"{what} {how}", ending.detail, ending.out_of_memory))

    def _read(self, number: int, link: _Link, container: RunningContainer) -> None:
        reader = MessageReader[ToHost]()
        try:
            while data := container.read():
                if messages := reader.feed(data):
                    self.inbox.put(Received(number, messages))
                while self.inbox.qsize() > _MOST_UNREAD and not link.stopping.wait(0.002):
                    pass
        finally:
            link.stopping.set()


def _write(link: _Link, container: RunningContainer) -> None:
    while (data := link.outbox.get()) is not None:
        container.write(data)


def _usable_cores() -> int:
    """Within this process's affinity and cgroups."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for path in cgroup_files("cpu", "cpu.max", "cpu.cfs_quota_us"):
        # Version 2 has the quota and the period in one file, and version 1 in two.
        words = read_proc(path).split() + read_proc(str(Path(path).with_name("cpu.cfs_period_us"))).split()
        if len(words) > 1 and words[0].isdigit():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores
