"""Writes and reads a run's events, as JSON Lines."""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from gpumatrix.errors import InfrastructureError, UsageError
from gpumatrix.events import types
from gpumatrix.events.json_files import NOT_JSON, WRONG_SHAPE, decode
from gpumatrix.events.types import Attempt

Event = dict[str, Any]

FILE_NAME = "events.jsonl"
FORMAT = "gpumatrix-events"
VERSION = 1
_SIGNATURE = f'{{"format":"{FORMAT}"'.encode()

_encode = json.JSONEncoder(separators=(",", ":")).encode
_ATTEMPT_START = b'{"event":"attempt",'
_PLAN_START = re.compile(rb'\{"event":"plan","time":[0-9.]+,"cell":[0-9]+(?=,)')


class EventLog:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._pending: list[str] = []
        try:
            self._file = self._path.open("ab+", buffering=0)
            size = self._file.seek(0, os.SEEK_END)
            if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
                self._pending.append("\n")  # a killed run's last line
        except OSError as error:
            raise cannot_write(self._path, error) from None

    def begin(self, header: Event) -> None:
        self._pending.append(
            _encode({"format": FORMAT, "version": VERSION, "event": "run", "time": _now(), **header}) + "\n"
        )
        self.flush()

    def add(self, kind: str, fields: Event) -> None:
        self._pending.append(_encode({"event": kind, "time": _now(), **fields}) + "\n")

    def flush(self) -> None:
        data = "".join(self._pending).encode()
        self._pending.clear()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise cannot_write(self._path, error) from None

    def close(self) -> None:
        self._file.close()


def cannot_write(path: Path, error: OSError) -> InfrastructureError:
    return InfrastructureError(
        f"Cannot write {path}: {error.strerror}. Make room there, or choose another folder with --out. "
        "`gpumatrix run --resume` goes on from what was saved."
    )


def is_event_log(path: Path) -> bool:
    """True also for one that was cut off within its first words."""
    try:
        with path.open("rb") as file:
            return _SIGNATURE.startswith(file.read(len(_SIGNATURE)))
    except OSError:
        return False


def read_events(path: Path, plans: dict[bytes, Event] | None = None) -> Iterator[Event | Attempt]:
    """A line that is not whole, or lacks what its event must hold, comes as the event `damaged`.

    Every shard logs its cell's whole plan. Logs that are read with the same `plans` share one copy of each.
    """
    plans = {} if plans is None else plans
    with path.open("rb", 1 << 20) as file:
        for line in file:
            try:
                yield decode(line, Attempt) if line.startswith(_ATTEMPT_START) else _other_event(line, path, plans)
            except (*NOT_JSON, WRONG_SHAPE, LookupError, TypeError, ValueError):
                yield {"event": "damaged"}


def _other_event(line: bytes, path: Path, plans: dict[bytes, Event]) -> Event | Attempt:
    event: Event
    if start := _PLAN_START.match(line):
        rest = memoryview(line)[start.end() + 1 :]
        key = hashlib.sha256(rest).digest()
        if key not in plans:
            plans[key] = _with_tests(decode(b"{" + rest))
        event = decode(start[0] + b"}") | plans[key]
    else:
        event = decode(line)
        if event["event"] == "attempt":
            return cast(Attempt, decode(line, Attempt))
        if event["event"] in ("plan", "cases"):
            event = _with_tests(event)
    if event["event"] == "run" and event["version"] > VERSION:
        raise UsageError(
            f"{path} has event format {event['version']}, and this gpumatrix reads up to {VERSION}. "
            "Upgrade gpumatrix to read it."
        )
    types.check(event)
    return event


def _with_tests(plan: Event) -> Event:
    return plan | {"tests": types.planned_tests(plan)}


def _now() -> float:
    return round(time.time(), 6)
