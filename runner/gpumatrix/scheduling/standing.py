"""What has gone wrong in a cell beyond its tests, and whether it goes on."""

from __future__ import annotations

from gpumatrix.agent.protocol import Message
from gpumatrix.planning.selection import Choice
from gpumatrix.scheduling.ports import Journal

_MOST_SETBACKS = 3  # in a row, with no result between them


class Standing:
    def __init__(self, choice: Choice, journal: Journal) -> None:
        self._choice, self._journal = choice, journal
        self._said: set[str] = set()
        self._setbacks = 0
        self.abandoned = False

    def notice(self, text: str) -> None:
        if self._is_new(text):
            self._journal.say(f"[{self._choice.label}] {text}")

    def problem(self, status: str, reason: str, detail: str = "") -> None:
        if self._is_new(reason):
            self._journal.record(self._choice.key, "problem", {"status": status, "reason": reason, "detail": detail})

    def trouble(self, death: Message) -> None:
        """A process died outside any test."""
        detail = "\n".join(filter(None, (death["output"], death["traceback"])))
        self.problem(death.get("status", "failed"), death["trouble"], detail)

    def abandon(self, status: str, reason: str, detail: str = "") -> None:
        """No further test starts."""
        if not self.abandoned:
            self.abandoned = True
            self.problem(status, reason, detail)

    def setback(self, reason: str, detail: str = "") -> None:
        self._setbacks += 1
        if self._setbacks >= _MOST_SETBACKS:
            self.abandon("incomplete", reason, detail)
        elif not self.abandoned:
            self.notice(f"{reason}; starting again")

    def made_progress(self) -> None:
        self._setbacks = 0

    def _is_new(self, text: str) -> bool:
        new = text not in self._said
        self._said.add(text)
        return new
