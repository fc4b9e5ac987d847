"""Reads a recipe's text files, however they were saved."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from gpumatrix.errors import UsageError

# UTF-32 goes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, what: str) -> str:
    """The file's text, with plain line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path} ({what}): {error.strerror}. Correct the path.") from error
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("latin-1")
    if "\0" in text:
        raise UsageError(f"{path} ({what}) is not a text file. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)
