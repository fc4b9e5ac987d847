"""What the host, the supervisor and the workers say to each other. docs/architecture.md lists the messages."""

from __future__ import annotations

import json
import struct
from typing import Any

from .untouched import os

Message = dict[str, Any]

# A worker's queue is a pipe of these records: a test's place in the catalog, or one of the words below.
RECORD = struct.Struct("<i")
PAUSE = -1  # nothing for now
FINISH = -2
AGAIN = -3  # what was queued has been taken back

TEXT_LIMIT = 64 * 1024

# Bound now, since tests patch json.
_encode = json.JSONEncoder(separators=(",", ":")).encode


def encode(message: Message) -> bytes:
    return _encode(message).encode() + b"\n"


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


class Lines:
    """Cuts a stream into messages. Whatever is not one, such as the half line of a killed process, is dropped."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []

    def feed(self, data: bytes) -> list[Message]:
        self._partial.append(data)
        if b"\n" not in data:
            return []
        *lines, rest = b"".join(self._partial).split(b"\n")
        self._partial = [rest]
        messages = []
        for line in lines:
            try:
                message = json.loads(line)
            except ValueError:
                continue
            if isinstance(message, dict) and "op" in message:
                messages.append(message)
        return messages


def _gap(count: int, unit: str) -> str:
    return f"...\n[{count:,} {unit} left out]\n..."


def clip(text: str, limit: int = TEXT_LIMIT) -> str:
    """The head and the tail. The tail gets more room, since errors come last."""
    if len(text) <= limit:
        return text
    head = limit // 4
    return text[:head] + _gap(len(text) - limit, "characters") + text[head - limit :]


def read_clipped(descriptor: int, start: int, end: int) -> str:
    """`clip` for a part of a file, without reading its middle."""

    def text(offset: int, size: int) -> str:
        return os.pread(descriptor, size, offset).decode("utf-8", "replace")

    if end - start <= TEXT_LIMIT:
        return text(start, end - start)
    head = TEXT_LIMIT // 4
    tail = TEXT_LIMIT - head
    return text(start, head) + _gap(end - start - TEXT_LIMIT, "bytes") + text(end - tail, tail)


def read_file(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return read_clipped(descriptor, 0, os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)


def read_output(folder: str) -> str:
    """What a process wrote since its current test started."""
    parts = [(name, read_file(os.path.join(folder, name))) for name in ("stdout", "stderr")]
    return join_sections(parts)


def join_sections(sections: list[tuple[str, str]]) -> str:
    kept = [(title, text.rstrip("\n")) for title, text in sections if text.strip()]
    return clip("\n".join(f"[{title}]\n{text}" for title, text in kept), 2 * TEXT_LIMIT + 1024)
