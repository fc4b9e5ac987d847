"""Escapes users' text, so that neither a terminal nor a CI system takes it for a command."""

from __future__ import annotations

import os
import re
from pathlib import Path

from gpumatrix.text import without_escapes

# Controls but tab and newline, line separators, bidirectional overrides, lone surrogates and non-characters.
_UNPRINTABLE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff"
_UNPRINTABLE_CHARACTER = re.compile(f"[{_UNPRINTABLE}]")
_RETURN = re.compile(r"\r+\n?")
_GITHUB_COMMAND = re.compile(r"^([^\S\n]*:)(?=:)", re.MULTILINE)
_INLINE_COMMAND = re.compile(r"(##(?:vso|teamcity)?)(?=\[)", re.IGNORECASE)
_BUILDKITE_HEADER = re.compile(r"^(?=(?:---|\+\+\+|~~~|\^\^\^)(?:\s|$))", re.MULTILINE)
_SHELL_PIECE = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|(?:[^'"\\]|\\.)+|.""", re.DOTALL)
_UNTYPABLE_RUN = re.compile(f"[\t\n{_UNPRINTABLE}]+")


def visible(text: str) -> str:
    """Spell out the characters that a terminal would obey, or that XML or UTF-8 cannot hold."""
    if text.isprintable():
        return text
    return _UNPRINTABLE_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def readable(text: str) -> str:
    """Like `visible`, for a program's output: its colours are dropped and its carriage returns end lines."""
    if text.replace("\n", "").isprintable():
        return text
    return visible(_RETURN.sub("\n", without_escapes(text)))


def plain(text: str) -> str:
    """Text that neither a terminal nor a CI system takes for a command. Newlines and tabs stay.

    What is a command depends on where lines start, so apply this last, after wrapping and joining.
    """
    text = _GITHUB_COMMAND.sub(r"\1 ", readable(text))
    return _BUILDKITE_HEADER.sub(" ", _INLINE_COMMAND.sub(r"\1 ", text))


def one_line(text: str, limit: int = 300) -> str:
    """Inert text on a single line, its middle cut out if it is longer than the limit."""
    return plain(shorten(readable(shorten(text, limit)).replace("\n", " ").replace("\t", " ").strip(), limit))


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    tail = (limit - 3) // 2
    return f"{text[: limit - 3 - tail]}...{text[len(text) - tail :]}"


def pasteable(command: str) -> str:
    """An inert line that bash and zsh read as the same command. `plain` would change its arguments."""
    return plain("".join(_requote(piece) for piece in _SHELL_PIECE.findall(command)))


def _requote(piece: str) -> str:
    quote = piece[0] if piece[0] in "'\"" else ""
    piece = _UNTYPABLE_RUN.sub(lambda found: f"{quote}$'{_byte_escapes(found[0])}'{quote}", piece)
    return _INLINE_COMMAND.sub(r"\1" + 2 * (quote or "'"), piece)


def _byte_escapes(text: str) -> str:
    # U+DC80 to U+DCFF stand for the bytes of a file name that is not UTF-8.
    encoded = b"".join(
        character.encode(errors="surrogateescape" if "\udc80" <= character <= "\udcff" else "surrogatepass")
        for character in text
    )
    return "".join(f"\\x{byte:02x}" for byte in encoded)


def openable(path: Path) -> str:
    """Relative if it lies under the working directory."""
    try:
        if path.is_absolute():
            path = path.relative_to(os.getcwd())
    except (ValueError, OSError):
        pass
    return visible(str(path)).replace("\n", "\\n")
