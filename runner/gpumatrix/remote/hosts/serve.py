"""On a host: does what home asks, until the link ends. A link that is lost stops the tests as Ctrl-C would."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import queue
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpumatrix.causes.classify import Causes
from gpumatrix.checkout.copy import Copy
from gpumatrix.errors import ExitCode, GpumatrixError, UsageError
from gpumatrix.events.secrets import masker_for
from gpumatrix.events.types import RuntimeEvent
from gpumatrix.execution import rerun
from gpumatrix.execution.jobs import jobs_for
from gpumatrix.execution.loop import run_jobs
from gpumatrix.execution.stages import carrying
from gpumatrix.hardware.gpus import Inventory
from gpumatrix.hardware.inventory import read_inventory
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.selection import Choice, place_on, select
from gpumatrix.remote.hosts import messages as m
from gpumatrix.remote.hosts.copies import Mirror, remove_copies, take_place
from gpumatrix.remote.hosts.folders import all_files
from gpumatrix.remote.hosts.link import Link, LinkLost
from gpumatrix.remote.hosts.parcel import CARRIED
from gpumatrix.remote.hosts.sender import SentJournal, SentLog, SentProgress, send_the_rest
from gpumatrix.request import Request
from gpumatrix.runtimes.interface import Runtime
from gpumatrix.runtimes.process import check_interpreter
from gpumatrix.scheduling.ports import Job
from gpumatrix.signals import handled_by
from gpumatrix.verdict.last_failed import carried_by

if TYPE_CHECKING:
    from gpumatrix.runtimes.standby import Standby

_LAST_WORDS_SECONDS = 5.0
_LIST_PACKAGES = """import os, sys
names = (name for folder in sys.path if os.path.isdir(folder) for name in os.listdir(folder))
print(sys.version_info, sorted(name for name in names if name.endswith("-info")))"""


def serve(link: Link, store: Path) -> None:
    server = _Server(link, store)
    with handled_by(server.end, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        server.serve()


class _Server:
    _request = Request()
    _matrix: Matrix
    _inventory: Inventory
    _runtime: Runtime

    def __init__(self, link: Link, store: Path) -> None:
        self._link, self._store, self._progress = link, store, SentProgress(link)
        self._orders: queue.Queue[m.ToHost] = queue.Queue(8)
        self._stop, self._is_over = threading.Event(), False
        self._place: Path | None = None
        self._mirrors: dict[str, Mirror] = {}
        self._standby: Standby | None = None
        self._keys, self._called = queue.SimpleQueue[m.Keys](), False
        self._failures, self._failures_elsewhere = 0, 0

    def end(self, *_: object) -> None:
        self._is_over = True
        self._stop.set()

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            while not self._is_over:
                with contextlib.suppress(queue.Empty):
                    self._obey(self._orders.get(timeout=0.02))
        except GpumatrixError as error:
            self._send(m.Failed(str(error), isinstance(error, UsageError)))
        except OSError as error:
            self._send(m.Failed(f"cannot use {error.filename or self._store} there: {error.strerror}"))
        finally:
            if self._standby:
                self._standby.close()
            self._link.close(0 if self._link.lost.is_set() else _LAST_WORDS_SECONDS)

    def _send(self, message: m.FromHost) -> None:
        self._link.send(m.encode(message))

    def _listen(self) -> None:
        """For what cannot wait until a run is over."""
        with contextlib.suppress(LinkLost):
            while True:
                match message := pickle.loads(self._link.receive() or b""):
                    case m.Interrupt(for_good=True):
                        self._stop.set()
                    case m.Interrupt():
                        os.kill(os.getpid(), signal.SIGINT)
                    case m.Keys():
                        if self._called:
                            self._keys.put(message)
                        elif (on_keys := self._progress.on_keys) and message.size:
                            on_keys(message.keys, message.size)
                    case m.FailuresElsewhere():
                        self._failures_elsewhere = message.count
                    case m.Received():
                        for run in message.ids:
                            self._spool(run).unlink(missing_ok=True)
                    case _:
                        self._called |= isinstance(message, m.Call)
                        if isinstance(message, m.Start):
                            self._stop.clear()
                            self._failures, self._failures_elsewhere = 0, 0
                        self._orders.put(message)
        self.end()

    def _obey(self, order: m.ToHost) -> None:
        match order:
            case m.Recover():
                for run, count in order.received.items():
                    send_the_rest(self._link, self._spool(run), count)
                self._send(m.Done())
            case m.Compare():
                self._send(self._mirror(order).compare(order.buckets))
            case m.Change():
                self._mirrors[order.area].change(order.remove, order.add)
            case m.Pieces():
                self._mirrors[order.area].write(order.pieces)
            case m.Load():
                self._load(order)
            case m.Start():
                self._send(self._run(order))
            case m.Call():
                from gpumatrix.remote.hosts.called import run_command

                self._send(m.Done(run_command(order, self._request.matrix, self._keys, self._send, self._stop)))
            case m.RemoveCopies():
                for line in remove_copies(self._store / "copies", self._place, order):
                    self._send(m.Output(1, os.fsencode(f"{line}\n")))
                self._send(m.Done())

    def _spool(self, run: str) -> Path:
        return self._store / "unsent" / os.path.basename(run)

    def _mirror(self, order: m.Compare) -> Mirror:
        self._place = self._place or take_place(self._store / "copies" / f"{order.name}-{order.project}")
        if order.area not in self._mirrors:
            top = self._place / order.area / (order.name if order.area == m.CHECKOUT else CARRIED[order.area])
            self._mirrors[order.area] = Mirror(top, self._place / f"{order.area}.json")
        return self._mirrors[order.area]

    def _load(self, order: m.Load) -> None:
        assert self._place is not None
        for mirror in self._mirrors.values():
            mirror.settle()
        checkout, untracked = self._mirrors[m.CHECKOUT], set(order.untracked)
        tracked = sorted(name for name in checkout.names if name not in untracked)
        Copy.current = Copy(checkout.top, order.commit, tracked, list(order.untracked))
        os.environ.update(order.env)
        folders = {name: self._place / name for name in order.carried}
        request = _with_paths_moved(order.request, order.top, checkout.top)
        self._request = replace(request, matrix=checkout.top / order.matrix, **folders)  # type: ignore[arg-type]
        os.chdir((checkout.top / order.matrix).parent)
        if not order.offer:
            return
        self._matrix, self._inventory = self._request.load_matrix(), read_inventory(os.environ)
        choose = functools.partial(self._request.choose_runtime, self._matrix, self._progress.say)
        self._runtime = (
            choose() if order.redone is None else self._on_standby(order.redone).runtime_for(self._matrix, choose)
        )
        software = _own_software(request.python) if self._runtime.name == "process" else ("", "")
        self._send(m.Offer(self._inventory, f"{self._runtime.name} {platform.machine()}", *software))

    def _on_standby(self, redone: int) -> Standby:
        from gpumatrix.runtimes.standby import Standby

        checkout = self._mirrors[m.CHECKOUT]
        if self._standby is None:
            self._standby = Standby()
        else:
            self._standby.note_saved(
                [os.path.relpath(checkout.top / name, self._matrix.root) for name in checkout.changed]
            )
        if redone != self._standby.redone:
            self._standby.redo_setups()
            self._standby.redone = redone
        return self._standby

    def _run(self, order: m.Start) -> m.Done:
        os.environ.update(order.secrets)
        request, matrix, runtime, progress = self._request, self._matrix, self._runtime, self._progress
        runtime.forget_cancellation()
        choices = place_on(self._inventory, select(matrix, request.selection))
        jobs, masker, causes = self._jobs(order, choices), masker_for(matrix), Causes(matrix.causes)
        with contextlib.closing(SentLog(self._link, masker, self._spool(order.id))) as log:
            journal = SentJournal(Path("--out"), log, choices, progress, causes, masker)
            journal.know(order.logs)
            journal.follow(order.resumed, carried_by(order.resumed[0]) if order.resumed else order.failures)
            log.add(RuntimeEvent(runtime.name))
            run_jobs(
                jobs,
                runtime,
                journal,
                causes,
                progress,
                self._stop,
                log.flush,
                request.max_failures,
                carrying(request),
                terminal=progress,
                trade_failures=self._trade_failures,
            )
        was_stopped = self._stop.is_set()
        self._send_what_was_written(in_haste=was_stopped)
        progress.tick()
        junit = {path: list(keys) for path, keys in journal.junit.items()}
        return m.Done(ExitCode.INTERRUPTED if was_stopped else 0, list(journal.patterns), junit)

    def _jobs(self, order: m.Start, choices: list[Choice]) -> list[Job]:
        request, mine = self._request, [choice for choice in choices if choice.key in order.cells]
        jobs = jobs_for(
            request, self._matrix, request.selection, mine, order.history, self._inventory, self._progress.say
        )
        jobs = [_as_share(replace(job, terminal=order.terminal), order.cells[job.choice.key]) for job in jobs]
        if order.splits_by_history:
            jobs = [replace(job, durations=job.timings) for job in jobs]
        jobs = rerun.narrowed_jobs(jobs, request, order.failures)
        if order.resumed:
            rerun.check_same_images(Path("--out"), order.resumed, self._runtime, mine, self._progress)
        return rerun.unfinished_jobs(Path("--out"), order.resumed, jobs)

    def _trade_failures(self, here: int) -> int:
        if here != self._failures:
            self._failures = here
            self._send(m.Failures(here))
        return self._failures_elsewhere

    def _send_what_was_written(self, *, in_haste: bool) -> None:
        """What does not go now goes after the next run here. Compiled kernels are large, and can wait."""
        for area, mirror in self._mirrors.items():
            if self._link.is_closed or (in_haste and area in (m.CHECKOUT, "cache")):
                continue
            if area != m.CHECKOUT:
                for name in (added := set(all_files(mirror.top)).difference(mirror.names)):
                    self._send_file(area, mirror, name)
                mirror.change((), list(added))  # so that they need not come back
            elif names := [name for name in mirror.written_since() if not name.startswith(".")]:
                more = f" and {len(names) - 1:,} more" * (len(names) > 1)
                self._progress.say(f"the tests wrote {names[0]}{more}, which the next run discards, in {mirror.top}")

    def _send_file(self, area: str, mirror: Mirror, name: str) -> None:
        if (path := mirror.top / name).is_file() and not path.is_symlink():
            with path.open("rb") as file:
                while content := file.read(m.PIECE_BYTES):
                    self._send(m.Sent(area, name, content, is_last=False))
            self._send(m.Sent(area, name, b"", is_last=True))


def _with_paths_moved(request: Request, home: str, here: Path) -> Request:
    """For pytest's arguments such as --ignore=$PWD/tests/slow."""
    narrowing, path = request.selection.narrowing, re.compile(rf"(?<![^=:]){re.escape(home)}(?=/|$)")
    args = tuple(path.sub(lambda _: str(here), word) for word in narrowing.args)
    return replace(request, selection=replace(request.selection, narrowing=replace(narrowing, args=args)))


def _own_software(python: str | None) -> tuple[str, str]:
    given = check_interpreter(python) if python else sys.executable
    listed = subprocess.run([given, "-c", _LIST_PACKAGES], cwd="/", stdin=subprocess.DEVNULL, capture_output=True)
    return platform.python_version(), hashlib.sha256(listed.stdout).hexdigest()


def _as_share(job: Job, share: m.Share) -> Job:
    if share is None:
        return job
    group = job.choice.group
    split = group.shard_split if group.shards > 1 else group.worker_split
    return replace(job, choice=replace(job.choice, group=replace(group, split=split)), shard=share)
