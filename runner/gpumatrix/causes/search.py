"""Searches a failure's exceptions and output for the rule that explains it.

One fault often causes others, so several rules may match. The *root* is the match whose rule comes first.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from heapq import nlargest
from itertools import accumulate

from gpumatrix.causes.logs import Line, Passage, Role, read_passages, read_pytest_log
from gpumatrix.causes.parts import by_parts
from gpumatrix.causes.patterns import built_in, vocabulary
from gpumatrix.matrix.model import CausePattern

# A matrix's patterns may backtrack, so they get a long line in overlapping pieces.
_PIECE, _OVERLAP = 1000, 300
_EVIDENCE_LIMIT = 1000
_LAST_LINES = 5  # of a log, in which the error that ended it is looked for
_LAST_WARNING_LINES = 2  # lines of a log, in which a warning may be why it ended
_TIMEOUT_BANNER = "+++ Timeout +++"  # pytest-timeout's, above its stacks
_CAPTURE_BREAK = re.compile(r"\\n|\.\.\.|stderr=")


@dataclass(frozen=True, order=True)
class Match:
    rank: int  # the lowest is the root; a matrix's own patterns are below zero
    line_number: int
    cause: str
    evidence: str
    symptom: bool = False
    last_line_number: int = 0  # where the same rule matched last


class Search:
    def __init__(self, extra: Sequence[CausePattern], is_transient: Callable[[str], bool]) -> None:
        self._extra, self._is_transient = extra, is_transient
        self._own_patterns = [re.compile(own.pattern) for own in extra]

    def root(self, errors: Sequence[str], output: str, *, timed_out: bool) -> Match | None:
        return self._in_failure(errors, output, nested=False) or (_by_last_retry(output) if timed_out else None)

    def _in_failure(
        self, errors: Sequence[str], output: str, *, nested: bool, elsewhere: Match | None = None
    ) -> Match | None:
        """`nested` is for a failure out of a pytest log, and `elsewhere` what the rest of that log shows."""
        messages = [read_passages(error, raised=True) for error in errors]
        parts = [passage for passages in messages for passage in passages]
        chain = Passage(True, _lines_of(parts), [frame for passage in parts for frame in passage.frames])
        found = self._by_own_patterns(chain.lines) or _by_built_in_rules(chain)
        guess = None if found else self._guess(chain)
        if guess and guess.symptom:
            found, guess = guess, None
        if found and found.rank >= 0 and self._is_transient(found.cause) and _was_expected(errors):
            return None
        if found and not found.symptom:
            return found
        if errors and not found and not _reports_dead_process(chain):
            return (self._by_own_patterns(_lines_of(read_passages(output))) if self._extra else None) or guess

        embedded = [passage for passages in messages for passage in passages[1:]]
        failures, rest = ([], output) if nested else read_pytest_log(output)
        passages = read_passages(rest)
        if failures:
            outside = self._in_passages(passages, None)
            each = [self._in_failure(f.errors, f.output, nested=True, elsewhere=outside) for f in failures]
            return _root([found, self._of_several(each)]) or guess
        return self._in_passages(passages, _root([found, elsewhere]), embedded) or guess

    def _in_passages(
        self, passages: Sequence[Passage], known: Match | None, embedded: Sequence[Passage] = ()
    ) -> Match | None:
        """The root among what several processes printed. An ordinary exception can be that root too."""
        if own := self._by_own_patterns(_lines_of(passages)):
            return own
        matches = [(passage, _by_built_in_rules(passage)) for passage in passages if passage.lines]
        ordinary = [p for p, found in matches if not found and _is_uncaught(p)]
        last_ordinary = max((p.lines[0].number for p in ordinary), default=-1)
        blamed = bool(ordinary) or any(_is_uncaught(p) and not _by_built_in_rules(p) for p in embedded)

        @cache
        def last_progress() -> int:
            return max(last_ordinary, _last_moved_on(passages))

        def stands(passage: Passage, found: Match) -> bool:
            if self._is_transient(found.cause):
                return found.last_line_number >= last_progress()
            return passage.raised or found.last_line_number >= last_ordinary

        root = _root([known, *(found for passage, found in matches if found and stands(passage, found))])
        if root and not (root.symptom and blamed and self._is_transient(root.cause)):
            return root
        # Only the last exception, or else the last lines, can have ended the process.
        suspects = [p for p, found in matches if not found and (not ordinary or p.lines[0].number == last_ordinary)]
        guess = self._guess_at_end(suspects, passages, blamed=blamed and (len(ordinary) != 1 or bool(embedded)))
        return guess or (None if blamed else self._by_last_warning(passages))

    def _by_last_warning(self, passages: Sequence[Passage]) -> Match | None:
        """A process that ended with no error may have warned why. That is too little to retry on."""
        last = nlargest(_LAST_WARNING_LINES, _lines_of(passages), key=lambda line: line.number)
        warned = [replace(line, role=Role.ERROR) for line in reversed(last) if line.role is Role.HARMLESS]
        if any(built_in().carried_on.occurs_in(line.searched) for line in last):
            return None
        found = _by_built_in_rules(Passage(lines=warned)) or self._guess(Passage(lines=warned), 0)
        return None if found and self._is_transient(found.cause) else found

    def _guess(self, passage: Passage, ending: int | None = None) -> Match | None:
        """By a message's parts. It ranks after every known sentence, and a transient guess yields to any root."""
        if not (match := by_parts(passage, ending)):
            return None
        position, cause, line = match
        rank = len(built_in().rules) + position
        return Match(rank, line.number, cause, _excerpt(line.text, 0), self._is_transient(cause), line.number)

    def _guess_at_end(self, suspects: Sequence[Passage], passages: Sequence[Passage], *, blamed: bool) -> Match | None:
        """`blamed` says that some other exception is unexplained too, which rules out a transient cause."""
        numbers = sorted(line.number for passage in passages for line in passage.lines[-_LAST_LINES:])
        ending = min(numbers[-_LAST_LINES:], default=0)
        guess = _root([self._guess(p, ending) for p in suspects if p.lines[-1].number >= ending or _is_uncaught(p)])
        if not guess or guess.line_number < _last_moved_on(passages):
            return None
        return None if guess.symptom and (blamed or guess.line_number < ending) else guess

    def _of_several(self, matches: Sequence[Match | None]) -> Match | None:
        """One cause for a command in which several tests failed: transient only if every failure is."""
        lasting = [found for found in matches if not found or not self._is_transient(found.cause)]
        return _root(lasting or matches)

    def _by_own_patterns(self, lines: Sequence[Line]) -> Match | None:
        for index, pattern in enumerate(self._own_patterns):
            for line in lines:
                if line.role is Role.COMPARED:
                    continue
                for start in range(0, max(len(line.text) - _OVERLAP, 1), _PIECE - _OVERLAP):
                    if match := pattern.search(line.text, start, start + _PIECE):
                        evidence = _excerpt(line.text, match.start())
                        return Match(index - len(self._extra), line.number, self._extra[index].cause, evidence)
        return None


def _by_last_retry(output: str) -> Match | None:
    """The error that a test was still retrying when its time ran out: on the line that says so, or the one before."""
    own = output.partition(_TIMEOUT_BANNER)[0].rstrip("+")
    last = nlargest(_LAST_WARNING_LINES, _lines_of(read_passages(own)), key=lambda line: line.number)
    if not last or not built_in().retrying.occurs_in(last[0].searched):
        return None
    return _by_built_in_rules(Passage(lines=[replace(line, role=Role.ERROR) for line in reversed(last)]))


def _by_built_in_rules(passage: Passage) -> Match | None:
    lines = list(_error_lines(passage))
    if not lines:
        return None
    text = "\n".join(line.searched for line in lines)
    words = vocabulary(text)
    starts = list(accumulate((len(line.searched) + 1 for line in lines), initial=0))
    exceptions = "\n".join(line.searched for line in lines if line.raises)
    for rank, rule in enumerate(built_in().rules):
        offsets = {bisect_right(starts, offset) - 1: offset for offset in rule.match.offsets(text, words)}
        hits = [
            index
            for index in offsets
            if (lines[index].role is Role.ERROR or rule.asserted) and not rule.unless.occurs_in(lines[index].searched)
        ]
        if not hits or rule.unless.occurs_in(exceptions):
            continue
        if rule.within.sources and not rule.within.occurs_in("\n".join(passage.frames)):
            continue
        index = min(hits, key=lambda index: not lines[index].raises)
        evidence = _excerpt(lines[index].text, offsets[index] - starts[index])
        return Match(rank, lines[index].number, rule.cause, evidence, rule.symptom, lines[hits[-1]].number)
    return None


def _error_lines(passage: Passage) -> Iterator[Line]:
    # `assert child.returncode == 0, child.stderr` is not the author's claim but the child's own words.
    relayed = any(line.role is Role.CLAIM for line in passage.lines) and _reports_dead_process(passage)
    for line in passage.lines:
        if line.role is Role.CLAIM and relayed:
            yield replace(line, role=Role.ERROR, searched=line.text.lower())
        elif line.role in (Role.ERROR, Role.CLAIM):
            yield line
        elif line.role is Role.COMPARED and built_in().failed_exits.occurs_in(line.searched):
            # Under `capture_output`, the child's last line survives at the end of CompletedProcess's repr.
            captured = line.searched.rpartition("\\n')")[0]
            yield replace(line, role=Role.ERROR, searched=_CAPTURE_BREAK.split(captured)[-1])


def _reports_dead_process(passage: Passage) -> bool:
    return any(
        (built_in().failed_exits if line.role is Role.COMPARED else built_in().deaths).occurs_in(line.searched)
        for line in passage.lines
        if line.role is not Role.HARMLESS
    )


def _is_uncaught(passage: Passage) -> bool:
    return passage.raised and any(line.raises for line in passage.lines) and not _reports_dead_process(passage)


def _last_moved_on(passages: Sequence[Passage]) -> int:
    return max(
        (line.number for line in _lines_of(passages) if built_in().moved_on.occurs_in(line.searched)), default=-1
    )


def _was_expected(errors: Sequence[str]) -> bool:
    """The test provoked the exception under `pytest.raises`, and objects only to its wording."""
    return errors[0].startswith("AssertionError: Regex pattern did not match")


def _root(matches: Sequence[Match | None]) -> Match | None:
    return min((found for found in matches if found), default=None)


def _lines_of(passages: Sequence[Passage]) -> list[Line]:
    return [line for passage in passages for line in passage.lines]


def _excerpt(line: str, offset: int) -> str:
    start = max(0, min(offset - _EVIDENCE_LIMIT // 4, len(line) - _EVIDENCE_LIMIT))
    end = start + _EVIDENCE_LIMIT
    return ("..." if start else "") + line[start:end] + ("..." if end < len(line) else "")
