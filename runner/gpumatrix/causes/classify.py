"""Names the cause of a failure, and says what is known of a cause. A run with no failure never loads the search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpumatrix.matrix.model import CausePattern

if TYPE_CHECKING:
    from gpumatrix.causes.patterns import Cause


class Explanation(NamedTuple):
    cause: str
    evidence: str  # the line that decided it


class Causes:
    """The built-in causes, and those that a matrix adds."""

    def __init__(self, extra: Sequence[CausePattern] = ()) -> None:
        self._extra = tuple(extra)

    def explain(self, errors: Sequence[str], output: str, *, timed_out: bool = False) -> Explanation | None:
        """`errors` is the exception chain, outermost first; it is empty for a crash, a timeout or a command."""
        from gpumatrix.causes.search import Search

        finding = Search(self._extra, self.is_transient).root(errors, output, timed_out=timed_out)
        return Explanation(finding.cause, finding.evidence) if finding else None

    def advice(self, cause: str) -> tuple[str, str]:
        """Its text, and the form of the command that goes with it, if one does."""
        for own in self._extra:
            if own.cause == cause and own.advice:
                return " ".join(own.advice.split()), ""
        known = _built_in(cause)
        return (known.advice, known.command) if known else ("", "")

    def is_transient(self, cause: str | None) -> bool:
        if cause is None:
            return False
        for own in self._extra:
            if own.cause == cause and own.transient is not None:
                return own.transient
        known = _built_in(cause)
        return known is not None and known.transient


def _built_in(cause: str) -> Cause | None:
    from gpumatrix.causes.patterns import built_in

    return built_in().causes.get(cause)
