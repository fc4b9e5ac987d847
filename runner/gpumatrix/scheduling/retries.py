"""Why a test failed, and whether it gets another try."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gpumatrix.agent.protocol import Message
from gpumatrix.causes.capability import needed_capability
from gpumatrix.causes.classify import Causes
from gpumatrix.hardware.gpus import Gpu
from gpumatrix.matrix.model import Group

FIRST_PAUSE = 1.0
_GRACE_SECONDS = 30.0


def explain(causes: Causes, result: Message, gpus: Sequence[Gpu]) -> tuple[str | None, str]:
    """A red result's cause, and its message with the evidence for that."""
    message = result.get("message", "")
    if result.get("cause") == "sanitizer":
        return "sanitizer", message
    if result.get("host_oom"):
        return "host-oom", f"{message}: the machine or container ran out of memory"
    errors = result.get("errors", [])
    found = causes.explain(errors, result.get("output", ""), timed_out=result.get("outcome") == "timeout")
    if result.get("fault") and (found is None or found.cause != "gpu-lost"):
        # The driver's word on the context outweighs what the test made of it.
        found = causes.explain([f"RuntimeError: CUDA error: {result['fault']}"], "")
        message = message if result["fault"].partition(": ")[2] in message else f"{message}\n{result['fault']}"
        return ("gpu-lost" if found and found.cause == "gpu-lost" else "cuda-fault"), message
    if found is None:
        return None, message
    if found.evidence not in message:
        message += f"\n{found.evidence}"
    if found.cause == "wrong-arch" and gpus:
        needed = needed_capability("\n".join((*errors, found.evidence)))
        wanted = f"needs capability {needed}" if needed else "was not built for this GPU"
        message += f"\nThe code {wanted}; {gpus[0].name} has capability {gpus[0].capability_text}."
    return found.cause, message


@dataclass
class Budget:
    """Retries may take as long as first tries did, and a little more: an outage cannot triple a run."""

    earned: float = _GRACE_SECONDS
    spent: float = 0.0


class Retries:
    def __init__(self, group: Group, causes: Causes, budget: Budget) -> None:
        self._group, self._causes, self._budget = group, causes, budget
        self._tries: Counter[int] = Counter()
        self._charged: dict[int, float] = {}
        self.exhausted = False

    def pause_for(self, test: int) -> float:
        return float(min(FIRST_PAUSE * 3 ** (self._tries[test] - 1), 30))

    def is_last(self, test: int) -> bool:
        return self._tries[test] >= self._group.retries

    def passed(self, test: int, seconds: float) -> None:
        if test in self._charged:
            self._budget.spent -= self._charged.pop(test)
        self._budget.earned += seconds

    def grant(self, test: int, seconds: float, cause: str | None, *, pausing: bool) -> bool:
        """Whether a test that has failed gets another try."""
        if not self._tries[test]:
            self._budget.earned += seconds
        if self._tries[test] >= self._group.retries or not (self._group.retry_any or self._causes.is_transient(cause)):
            return False
        self._tries[test] += 1
        if not self._group.retry_any:
            # Tests that wait at the same time share one pause.
            cost = seconds + 0.05 + (0 if pausing else self.pause_for(test))
            if self._budget.spent + cost > self._budget.earned:
                self.exhausted = True
                return False
            self._budget.spent += cost
            self._charged[test] = self._charged.get(test, 0) + cost
        return True
