"""Decodes the text files that users write, however their editor saved them."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from gpumatrix.errors import UsageError

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([A-Z0-9])")


def read_text(path: Path, what: str) -> str:
    """`what` tells the user why the file was read."""
    try:
        text = decode(path.read_bytes(), path)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({what}): {error.strerror}. Correct the path.") from error
    if "\0" in text:
        raise UsageError(f"{path} ({what}) is not a text file. Save it as UTF-8.")
    return text


def read_toml(file: Path) -> Mapping[str, Any]:
    """Empty if it is absent. Callers share the result, and must not change it."""
    return _parsed(read_text(file, "the project's settings"), file) if file.is_file() else {}


@lru_cache(maxsize=64)  # each target asks for the same lock, which may have megabytes
def _parsed(text: str, file: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11) and file.name != "pixi.toml":  # pixi takes TOML 1.1, and tomllib does not
        import tomllib as toml
    else:
        import tomli as toml  # type: ignore[no-redef, unused-ignore]

    try:
        return toml.loads(text)
    except (toml.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"Cannot read {file}: {' '.join(str(error).split())}. Correct it.") from None


def decode(data: bytes, path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with plain line ends. Any other encoding would be a guess, and could change a value."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        encoding = error.encoding.upper()
        raise UsageError(f"{path}:{line}: the file is not valid {encoding} text; save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text)


def without_escapes(text: str) -> str:
    """A program's output, less its colours, links and cursor movements."""
    return _ESCAPE_SEQUENCE.sub("", text)
