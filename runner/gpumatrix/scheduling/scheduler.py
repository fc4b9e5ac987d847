"""Shares the machine between cells. One caller owns it: `hear` the news, then `advance`, until it is `done`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from gpumatrix.hardware.gpus import Gpu
from gpumatrix.planning.fit import Fit
from gpumatrix.scheduling.cell import Cell
from gpumatrix.scheduling.container import Phase, Station
from gpumatrix.scheduling.gpu_pool import Pool
from gpumatrix.scheduling.ports import Ended, ImageReady, Job, News, Said, Sampled, World
from gpumatrix.scheduling.retries import Budget

_SILENCE_SECONDS = 180.0  # an agent speaks every few seconds
_MOST_PEERS = 4
_CORES_EACH = 2
_RAM_EACH_MIB = 3072


class Scheduler:
    def __init__(self, jobs: Sequence[Job], world: World, max_failures: int | None = None) -> None:
        self._world, self._max_failures = world, max_failures
        self._pool = Pool(world, list(dict.fromkeys(gpu for job in jobs for gpu in job.choice.gpus)))
        budget = Budget()
        self._cells = {job.choice.key: Cell(job, world, self._pool, budget) for job in jobs}
        self._stations: dict[int, tuple[Cell, Station]] = {}
        self._numbers = itertools.count(1)

    @property
    def done(self) -> bool:
        return all(cell.done for cell in self._cells.values())

    def hear(self, news: News) -> None:
        match news:
            case Said(number, messages) if number in self._stations:
                cell, station = self._stations[number]
                station.heard_at = self._world.clock()
                for message in messages:
                    cell.hear(station, message)
            case Ended(number):
                cell, station = self._stations.pop(number)
                cell.ended(station, news)
            case Sampled(uuid, usage, at):
                for cell, station in self._stations.values():
                    if uuid in station.uuids and station.phase is not Phase.STOPPING:
                        if usage.lost:
                            cell.lose_gpu(station, uuid, usage.lost, {})
                        elif at >= station.observed_at:
                            station.observe(uuid, usage, self._world.machine.host_pid(station.number), at)
            case ImageReady(key, None):
                self._cells[key].has_image = True
            case ImageReady(key, str(error)):
                reason, _, detail = error.partition("\n")
                self._cells[key].standing.abandon("incomplete", reason, detail)

    def advance(self) -> None:
        for cell, station in self._stations.values():
            if self._world.clock() - station.heard_at > _SILENCE_SECONDS:
                cell.lose_station(station, Ended(station.number, "the container stopped answering"))
        active = [cell for cell in self._cells.values() if not cell.done]
        if self._max_failures and sum(cell.failures for cell in self._cells.values()) >= self._max_failures:
            for cell in active:
                cell.cut_short(f"the run stopped early, as asked, at failure {self._max_failures}")
        for cell in active:
            cell.advance()
        self._hand_out([cell for cell in active if not cell.done])

    def _hand_out(self, cells: list[Cell]) -> None:
        """First what cells need, in the matrix's order; on a GPU of their own or else beside others; then idle GPUs."""
        reserved: set[str] = set()
        for cell in cells:
            fit = cell.need()
            if fit is not None and not self._start(cell, fit, reserved, needed=True) and fit.count > 1:
                reserved |= fit.eligible  # or cells that need fewer would starve it
        for cell in cells:
            if cell.is_sociable and (fit := cell.need()) is not None and fit.count <= 1:
                self._join(cell, fit, reserved)
        for cell in cells:
            while (fit := cell.wish()) is not None and self._start(cell, fit, reserved, needed=False):
                pass

    def _start(self, cell: Cell, fit: Fit, reserved: set[str], *, needed: bool) -> bool:
        gpus = self._pool.take(fit, cell.job.choice.label, needed=needed, reserved=reserved)
        if gpus is not None:
            self._add_station(cell, gpus, [])
        return gpus is not None

    def _join(self, cell: Cell, fit: Fit, reserved: set[str]) -> None:
        """Its imports then overlap the others' tests, and its tests fill the room that theirs leave."""
        machine = self._world.machine
        if _CORES_EACH * (len(self._stations) + 1) > max(machine.cores, 2 * _CORES_EACH * (machine.cores > 1)):
            return
        hosts = [
            station
            for other, station in self._stations.values()
            if other.is_sociable and station.serves(fit) and reserved.isdisjoint(station.uuids)
            if len(station.peers) < _MOST_PEERS and not any(map(_needs_solitude, station.peers))
        ]
        if hosts and ((ram := machine.free_ram_mib()) is None or ram > _RAM_EACH_MIB * (len(self._stations) + 1)):
            host = min(hosts, key=lambda station: len(station.peers))
            self._add_station(cell, self._pool.join(host.gpus), host.peers)

    def _add_station(self, cell: Cell, gpus: tuple[Gpu, ...], peers: list[Station]) -> None:
        number = next(self._numbers)
        self._stations[number] = cell, cell.add_station(number, gpus, peers)


def _needs_solitude(station: Station) -> bool:
    return station.waits_for_solitude or any(worker.is_alone for worker in station.workers.values())
