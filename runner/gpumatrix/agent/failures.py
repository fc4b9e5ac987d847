"""Turns pytest's reports and exceptions into plain text."""

from __future__ import annotations

from typing import Any

from .clipping import clip

_CHAIN_LIMIT = 16
_MESSAGE_LIMIT = 16 * 1024


def error_chain(error: BaseException) -> list[str]:
    """Each exception that led to this one, outermost first."""
    chain = [error]
    for link in chain:
        members = getattr(link, "exceptions", ())
        earlier = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
        for other in (*(members if isinstance(members, tuple) else ()), earlier):
            if isinstance(other, BaseException) and len(chain) < _CHAIN_LIMIT and all(other is not c for c in chain):
                chain.append(other)
    return [_describe(link) for link in chain]


def _describe(error: BaseException) -> str:
    kind = type(error)
    name = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    text = text_of(error)
    return clip(f"{name}: {text}" if text else name, _MESSAGE_LIMIT)


def text_of(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return "<its message could not be read>"


def first_line_of(report: Any) -> str:
    """pytest's own summary of a failure."""
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is not None:
        return clip(str(crash.message), _MESSAGE_LIMIT)
    explained = getattr(report.longrepr, "errorstring", None) or report.longreprtext
    lines = [line for line in str(explained).splitlines() if line.strip()]
    marked = [line[1:].strip() for line in lines if line.startswith("E ")]
    return clip((marked[-1:] or lines or ["failed"])[0], _MESSAGE_LIMIT)


def skip_reason(report: Any) -> str:
    reason = str(report.longrepr[2] if isinstance(report.longrepr, (tuple, list)) else report.longreprtext)
    return clip(reason.removeprefix("Skipped: "), 1024)
