"""Writes and reads a run's events, as JSON Lines."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpumatrix.errors import InfrastructureError, UsageError

Event = dict[str, Any]

FILE_NAME = "events.jsonl"
FORMAT = "gpumatrix-events"
VERSION = 1
_SIGNATURE = f'{{"format":"{FORMAT}"'.encode()

_encode = json.JSONEncoder(separators=(",", ":")).encode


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


def read_events(path: Path) -> Iterator[Event]:
    """A line that is not whole comes as the event `damaged`."""
    with path.open("rb") as file:
        for line in file:
            try:
                event = json.loads(line)
            except ValueError:
                event = None
            if not isinstance(event, dict) or "event" not in event:
                event = {"event": "damaged"}
            elif event["event"] == "run" and event.get("version") != VERSION:
                raise UsageError(
                    f"{path} has event format {event.get('version')}, and this gpumatrix reads up to {VERSION}. "
                    "Upgrade gpumatrix to read it."
                )
            yield event


def _now() -> float:
    return round(time.time(), 6)
