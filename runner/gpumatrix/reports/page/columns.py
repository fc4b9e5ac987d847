"""The results as the page's script reads them: columns of numbers, so that a huge run opens at once."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import TypeVar

from gpumatrix.events.attempt import Attempt
from gpumatrix.reports.changes import past_words, story
from gpumatrix.reports.failures import explanation, has_tries, telling_attempt
from gpumatrix.reports.text import pasteable, readable, shorten, visible
from gpumatrix.verdict.model import Result, Verdict
from gpumatrix.verdict.past import LETTERS

K = TypeVar("K", bound=Hashable)

_ALL_QUOTES = 10_000_000  # characters; the logs have the rest
_BRIEF_MESSAGE = 200


class Numbered(dict[K, int]):
    """Gives each distinct value the next number."""

    def __missing__(self, key: K) -> int:
        self[key] = len(self)
        return len(self) - 1


class Columns:
    """A value that many results share stands once in a table, and the columns hold its number there."""

    def __init__(self, verdict: Verdict, origin: float, failures: Sequence[Sequence[Result]]) -> None:
        self._origin = origin
        self._cells = {(cell.target, cell.group): number for number, cell in enumerate(verdict.cells)}
        self._signatures = {id(result): number for number, group in enumerate(failures) for result in group}
        self._tests = Numbered[tuple[str, str | None, str]]()
        self._gpu_sets = Numbered[tuple[str, ...]]()
        self._commands = Numbered[str]()
        self._texts = Numbered[str | None]({None: 0})
        self._past = functools.cache(lambda past: (self._texts[past.outcomes], self._texts[past_words(past)]))
        self._room = _ALL_QUOTES
        for attempt in filter(None, (telling_attempt(group[0]) for group in failures)):  # one of each kind comes first
            self._attempt(attempt)

    def of(self, results: Sequence[Result]) -> dict[str, Sequence[object]]:
        lasts = [result.attempts[-1] if result.attempts else None for result in results]
        pasts = [self._past(result.past) if result.past else (0, 0) for result in results]
        return {
            "cell": [self._cells[result.target, result.group] for result in results],
            "test": [self._tests[result.group, result.entry, result.test] for result in results],
            "outcome": [LETTERS[result.outcome] for result in results],
            "ms": [int(result.duration * 1000 + 0.5) for result in results],
            "peak": [result.peak_memory_mib or 0 for result in results],
            "gpuSet": [self._gpu_sets[result.gpus] for result in results],
            # With NUL for the test's id, most of a cell's commands are the same.
            "repro": [
                self._commands[r.repro.replace(r.test, "\0") if r.repro.isprintable() else pasteable(r.repro)]
                for r in results
            ],
            "start": [int((last.started - self._origin) * 1000) if last else None for last in lasts],
            "worker": [last.worker if last else 0 for last in lasts],
            "ram": [last.peak_ram_mib or 0 if last else 0 for last in lasts],
            "inherited": [1 if result.inherited_peak else 0 for result in results],
            "past": [letters for letters, _ in pasts],
            "pastWords": [words for _, words in pasts],
        }

    def more(self, results: Sequence[Result], first: int) -> dict[int, dict[str, object]]:
        """What only few results have, by their numbers."""
        notable = ((at, r) for at, r in enumerate(results, first) if r.message or r.change or r.waiver or has_tries(r))
        return {at: fields for at, result in notable if (fields := self._more(result))}

    def _more(self, result: Result) -> dict[str, object]:
        cause, message = explanation(result)
        fields = {
            "cause": cause and readable(cause),
            "message": self._quote(message, _BRIEF_MESSAGE),
            "story": self._texts[story(result) or None],
            "waiver": self._texts[result.waiver],
            "changes": result.change and result.change.kinds,
            "tries": has_tries(result) and [self._attempt(attempt) for attempt in result.attempts],
        }
        kept: dict[str, object] = {name: value for name, value in fields.items() if value}
        if id(result) in self._signatures:
            kept["signature"] = self._signatures[id(result)]
        return kept

    def tables(self) -> dict[str, Sequence[object]]:
        """Ask for them last."""
        return {
            "ids": [visible(test) for _, _, test in self._tests],
            "entries": [self._texts[entry] for _, entry, _ in self._tests],
            "gpuSets": [[readable(uuid) for uuid in uuids] for uuids in self._gpu_sets],
            "commands": list(self._commands),
            "texts": [readable(text or "") for text in self._texts],
        }

    def _attempt(self, attempt: Attempt) -> dict[str, object]:
        fields = {
            "outcome": attempt.outcome,
            "start": int((attempt.started - self._origin) * 1000),
            "ms": round(attempt.duration * 1000),
            "gpus": self._gpu_sets[attempt.gpus],
            "worker": attempt.worker,
            "peak": attempt.peak_memory_mib,
            "message": self._quote(attempt.message, _BRIEF_MESSAGE),
            "traceback": self._quote(attempt.traceback),
            "output": self._quote(attempt.output),
            "remark": self._texts[attempt.remark],
            "crowded": attempt.crowded,
            "log": attempt.log and visible(attempt.log),
            "files": [visible(file) for file in attempt.files],
        }
        return {name: value for name, value in fields.items() if value}

    def _quote(self, text: str | None, at_least: int = 0) -> int:
        """All of it while the page has room, and then only this many characters."""
        if text and text not in self._texts:
            if self._room <= 0:
                return self._texts[
                    shorten(text, at_least) if at_least else "(left out to keep the page small: see the log)"
                ]
            self._room -= len(text)
        return self._texts[text]
