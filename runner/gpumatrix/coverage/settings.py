"""What the measured pytest sessions asked of coverage, as one wish."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from gpumatrix.agent.coverage_data import REPORT_OPTIONS
from gpumatrix.verdict.runs import RunPart


@dataclass(frozen=True)
class Settings:
    workdir: str
    options: dict[str, Any]
    python: tuple[int, ...]  # the newest that ran
    branch: bool
    is_mixed: bool  # some measured branches, and others did not
    fail_under: float
    reports: tuple[str, ...]
    places: tuple[tuple[str, str], ...]  # where the user wants each kind of file, as the tests see it
    append: bool
    not_on_fail: bool


class Session(msgspec.Struct):
    """As the agent tells it, for each entry that measured."""

    workdir: str
    python: tuple[int, int]
    branch: bool
    fail_under: float
    reports: list[str]
    places: dict[str, str]
    append: bool
    not_on_fail: bool
    options: dict[str, list[str] | str | int | bool | None]


def sessions_of(part: RunPart) -> list[Session]:
    return msgspec.convert((part.plan or {}).get("coverage", []), list[Session])


def joined(parts: Sequence[RunPart]) -> Settings:
    """The first session says how to report. Every report that any asks for is written, and the strictest judges."""
    sessions = [session for part in parts for session in sessions_of(part)]
    first = sessions[0]
    options: dict[str, Any] = {name: first.options[name] for name in REPORT_OPTIONS}
    sources: list[Any] = [each.options["run:source"] or () for each in sessions if each.workdir == first.workdir]
    options["run:source"] = sorted({source for listed in sources for source in listed})
    return Settings(
        first.workdir,
        options,
        max(session.python for session in sessions),
        all(session.branch for session in sessions),
        any(session.branch != first.branch for session in sessions),
        max(session.fail_under for session in sessions),
        tuple(dict.fromkeys(kind for session in sessions for kind in session.reports)),
        tuple(dict.fromkeys(place for session in sessions for place in session.places.items())),
        any(session.append for session in sessions),
        all(session.not_on_fail for session in sessions),
    )
