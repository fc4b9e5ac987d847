"""Cuts long text to a size that can be sent and stored, and reads a process's output files so."""

from __future__ import annotations

from .unpatched import os

TEXT_LIMIT = 64 * 1024


def _gap(count: int, unit: str) -> str:
    return f"...\n[{count:,} {unit} left out]\n..."


def clip(text: str, limit: int = TEXT_LIMIT) -> str:
    """The head and the tail. The tail gets more room, since errors come last."""
    if len(text) <= limit:
        return text
    head = limit // 4
    return text[:head] + _gap(len(text) - limit, "characters") + text[head - limit :]


def read_clipped(descriptor: int, start: int, end: int, limit: int = TEXT_LIMIT) -> str:
    """`clip` for a part of a file, without reading its middle."""

    def text(offset: int, size: int) -> str:
        return os.pread(descriptor, size, offset).decode("utf-8", "replace")

    if end - start <= limit:
        return text(start, end - start)
    head = limit // 4
    tail = limit - head
    return text(start, head) + _gap(end - start - limit, "bytes") + text(end - tail, tail)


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
