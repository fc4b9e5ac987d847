"""Which GPUs each cell asks for, and which it gets. A GPU goes to one container, which others may then join."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gpumatrix.hardware.gpus import Gpu, largest_set, take_all_or_none, waiting_for
from gpumatrix.planning.fit import Fit
from gpumatrix.scheduling.container import ContainerState
from gpumatrix.scheduling.ports import Job, World
from gpumatrix.scheduling.queue import WorkQueue

_CROWDED_BELOW = 0.5  # of a GPU's memory free, before any test of ours is on it
_ASK_AGAIN_AFTER = 0.2  # seconds


class GpuPool:
    def __init__(self, world: World, gpus: Sequence[Gpu]) -> None:
        self._world = world
        self._gpus = gpus
        self._held: set[str] = set()
        self._users: Counter[tuple[Gpu, ...]] = Counter()  # the empty set stands for the processor
        self._losses: Counter[str] = Counter()
        self._refused_at: dict[str, float] = {}
        self._said: set[str] = set()
        self.set_aside: dict[str, str] = {}  # with the reason

    @property
    def sets_in_use(self) -> int:
        return len(self._users)

    def could_serve(self, fit: Fit) -> bool:
        return largest_set(self._usable(fit)) >= fit.count

    def take(self, fit: Fit, purpose: str, *, needed: bool, reserved: set[str]) -> tuple[Gpu, ...] | None:
        """GPUs for a new container, or None for now. A container that is not needed takes only a quiet one."""
        if fit.count == 0:
            return None if () in self._users else self.join(())
        usable = self._usable(fit)
        free = [gpu for gpu in usable if gpu.uuid not in self._held and gpu.uuid not in reserved]
        now = self._world.clock()
        free = [gpu for gpu in free if now >= self._refused_at.get(gpu.uuid, now - _ASK_AGAIN_AFTER) + _ASK_AGAIN_AFTER]
        if largest_set(free) < fit.count:
            return None
        free_share = {gpu.uuid: self._free_share(gpu) for gpu in free}
        quiet = [gpu for gpu in free if free_share[gpu.uuid] >= _CROWDED_BELOW]
        worth_waiting = largest_set(quiet + [gpu for gpu in usable if gpu.uuid in self._held]) >= fit.count
        candidates = free if needed and not worth_waiting else quiet
        candidates.sort(key=lambda gpu: (self._losses[gpu.uuid], -round(free_share[gpu.uuid], 1)))
        chosen = self._lease(candidates, fit.count, purpose, needed)
        for gpu in free:
            if chosen is None:
                self._refused_at[gpu.uuid] = now
            elif gpu in chosen and free_share[gpu.uuid] < _CROWDED_BELOW:
                self._say_once(
                    f"{gpu.name} ({gpu.uuid}) has only {free_share[gpu.uuid]:.0%} of its memory free: another process "
                    "holds the rest, and no other GPU fits. Tests may run out of memory."
                )
        return chosen and self.join(chosen)

    def join(self, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
        self._users[gpus] += 1
        return gpus

    def give_back(self, gpus: tuple[Gpu, ...]) -> None:
        self._users -= Counter([gpus])
        for gpu in () if gpus in self._users else gpus:
            self._held.remove(gpu.uuid)
            self._world.machine.release(gpu.uuid)

    def suspect(self, uuids: Sequence[str]) -> None:
        """A test saw one vanish. Others go first, but only NVML or a failed proof of hardware rules one out."""
        self._losses.update(uuids)

    def lose(self, uuid: str, reason: str) -> None:
        if uuid not in self.set_aside:
            self.set_aside[uuid] = reason
            self._world.journal.say(f"{uuid} is set aside for the rest of this run: {reason}")

    def _usable(self, fit: Fit) -> list[Gpu]:
        return [gpu for gpu in self._gpus if gpu.uuid in fit.eligible and gpu.uuid not in self.set_aside]

    def _free_share(self, gpu: Gpu) -> float:
        usage = self._world.machine.sample(gpu.uuid)
        if usage.lost:
            self.lose(gpu.uuid, usage.lost)
            return 0.0
        return 1.0 if usage.free_mib is None else usage.free_mib / max(gpu.memory_mib, 1)

    def _lease(self, candidates: list[Gpu], count: int, purpose: str, needed: bool) -> tuple[Gpu, ...] | None:
        machine = self._world.machine
        candidates = [gpu for gpu in candidates if gpu.uuid not in self.set_aside]
        chosen, busy = take_all_or_none(candidates, count, lambda uuid: machine.lease(uuid, purpose), machine.release)
        self._held.update(gpu.uuid for gpu in chosen or ())
        for gpu in busy if needed and not chosen else ():
            self._say_once(waiting_for(gpu, machine.holder(gpu.uuid)))
        return chosen

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._world.journal.say(text)


class GpuDemand:
    """What one cell asks the pool for. Its queue is None until it has been planned."""

    def __init__(self, job: Job, pool: GpuPool, containers: Sequence[ContainerState]) -> None:
        self._job, self._pool, self._containers = job, pool, containers
        gpus = job.choice.gpus
        self._to_collect = Fit(job.choice.group.gpus if gpus else 0, frozenset(gpu.uuid for gpu in gpus))
        self._unproven: set[str] = set()  # GPUs that failed the proof of hardware in this cell's image

    def rule_out(self, uuids: Sequence[str]) -> None:
        self._unproven.update(uuids)

    def needed(self, queue: WorkQueue | None) -> Fit | None:
        """What it cannot go on without."""
        fits = [self._to_collect] if queue is None else [lane.fit for lane in queue.lanes()]
        if self._job.debugging and self._containers:
            return None
        if not fits or any(container.serves(fit) for fit in fits for container in self._containers):
            return None
        return self._proven(fits[0])

    def wanted(self, queue: WorkQueue | None) -> Fit | None:
        """What would make it faster."""
        if self._job.plan_only or self._job.debugging or not self._to_collect.count:
            return None
        if queue is None:
            return None if self._job.narrowing.tests or not self._containers else self._proven(self._to_collect)
        lanes = queue.lanes()
        for lane in lanes:
            serving = sum(container.serves(lane.fit) for container in self._containers)
            if queue.size(lane) > serving and lane.fit.count == lanes[0].fit.count:
                return self._proven(lane.fit)
        return None

    def drop_hopeless(self, queue: WorkQueue | None) -> str | None:
        """Empties the lanes for which no GPU is left. Returns why, if there were any, or none is left to collect on."""
        if not self._unproven and not self._pool.set_aside:
            return None
        if queue is None:
            hopeless = not self._pool.could_serve(self._proven(self._to_collect))
        else:
            lanes = [lane for lane in queue.lanes() if not self._pool.could_serve(self._proven(lane.fit))]
            for lane in lanes:
                queue.drop(lane)
            hopeless = bool(lanes)
        lost = (
            f"{uuid} was lost: {why}" for uuid, why in self._pool.set_aside.items() if uuid in self._to_collect.eligible
        )
        return f"no GPU is left for some tests ({next(lost, 'it failed its check')})" if hopeless else None

    def _proven(self, fit: Fit) -> Fit:
        return replace(fit, eligible=fit.eligible - self._unproven) if self._unproven else fit
