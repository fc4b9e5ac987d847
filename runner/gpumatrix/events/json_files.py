"""Reads stored JSON as the types that it should hold, with the version and layout checks that all files share.

report.json is read record by record, since a large one would take ten times its size in memory.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from gpumatrix.errors import UsageError

T = TypeVar("T")
# The bounds keep out NaN, and what would overflow a sum or have no date.
Seconds = Annotated[float, msgspec.Meta(gt=-2e11, lt=2e11)]
Time = Annotated[float, msgspec.Meta(ge=0, lt=2e11)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=10**15)]
GREATEST_AMOUNT = 10**9  # in history
Amount = Annotated[float, msgspec.Meta(ge=0, lt=GREATEST_AMOUNT)]
Records = Iterator[tuple[str, Any]]  # each with the key of its list
Lists = Mapping[str, type]  # by key, in the file's order: the type of each record

NOT_JSON = (json.JSONDecodeError, UnicodeError, RecursionError)
WRONG_SHAPE = msgspec.ValidationError
FILE_NAME = "report.json"
VERSION = 1  # of history.json too
READ_BUFFER = 1 << 16  # a larger one makes a long line slower, since each piece of it then gets fresh pages
_SIZE_LIMIT = 1 << 30
_FIRST_LINE = re.compile(rb'\{"version": \d+,\n')
_LIST_START = re.compile(rb' "(\w+)": \[(?:\],?|\]\})?\n')
_decoder = functools.cache(msgspec.json.Decoder)


class StoredSession(msgspec.Struct):
    """The history of one pytest session on one target."""

    target: str
    group: str
    entry: str | None
    overlap: Amount  # how many of its tests ran at a time on each GPU
    startup: Amount  # the seconds of a shard in which no test ran
    tests: dict[str, Sequence[int | float]]  # by id: the fields of `Cost` in history.py, less the trailing zeros


def decode(text: bytes, shape: Any = Any) -> Any:
    try:
        return _decoder(shape).decode(text)
    except WRONG_SHAPE:
        raise
    except (msgspec.DecodeError, UnicodeError):
        # Only the slower parser takes a lone surrogate, which stands for a byte that is not UTF-8.
        return msgspec.convert(json.loads(text), shape)


class _OtherLayout(Exception):
    """It is not laid out as gpumatrix writes it."""


@contextlib.contextmanager
def reading(path: Path, flag: str, complaint: str, fix: str) -> Iterator[Path]:
    """The file that the flag names. Whatever is wrong with it becomes a UsageError; `complaint` is for its content."""
    try:
        if path.is_dir():
            path /= FILE_NAME
        if path.stat().st_size > _SIZE_LIMIT:
            raise UsageError(f"is larger than the limit of 1 GiB. {fix}")
        yield path
    except UsageError as error:
        raise UsageError(f"{flag} {path} {error}") from None
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be read: {error.strerror}. {fix}") from None
    except NOT_JSON as error:
        raise UsageError(f"{flag} {path} is cut off, or is not JSON ({error}). {fix}") from None
    except (WRONG_SHAPE, AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{flag} {path} {complaint} ({why}). {fix}") from None


def read_report(path: Path, lists: Lists, fold: Callable[[Records], T]) -> T:
    """`fold` gets the top-level fields first, and then each record of `lists`. Call it within `reading`."""
    if is_as_written(path):
        with contextlib.suppress(_OtherLayout):
            return fold(_by_line(path, lists))
    report = json.loads(path.read_bytes())
    if not isinstance(report, dict):
        raise TypeError("it is not a JSON object")
    return fold(records_of(report, lists, needed="results"))


def is_as_written(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return _FIRST_LINE.fullmatch(file.readline(100)) is not None


def records_of(report: dict[str, Any], lists: Lists, needed: str | None = None) -> Records:
    """For a report that has been parsed whole."""
    yield _head(report)
    for key, shape in lists.items():
        for record in msgspec.convert(report[key] if key == needed else report.get(key, []), list[Any]):
            yield key, msgspec.convert(record, shape)


def check_version(kind: str, found: int, newest: int) -> None:
    """The caller puts the file's name before the message."""
    if found > newest:
        raise UsageError(
            f"has {kind} format {found}, and this gpumatrix reads up to {newest}. Upgrade gpumatrix to read it."
        )


def _head(head: dict[str, Any]) -> tuple[str, Any]:
    check_version("report", head["version"], VERSION)
    return "head", head


def _by_line(path: Path, lists: Lists) -> Records:
    head: list[bytes] = []
    key, shape, line = None, None, b""
    try:
        with path.open("rb", READ_BUFFER) as file:
            for line in file:
                if key and line.startswith(b"  {"):
                    if shape is not None:
                        yield key, decode(line[:-2] if line.endswith(b"},\n") else line[: line.rfind(b"]")], shape)
                elif (start := _LIST_START.fullmatch(line)) and (key or start[1] == b"runs"):
                    if key is None:
                        yield _head(json.loads(b"".join(head).rstrip(b",\n") + b"}"))
                    key = start[1].decode()
                    shape = lists.get(key)
                elif key is None:
                    head.append(line)
                else:
                    raise _OtherLayout
    except NOT_JSON:
        raise _OtherLayout from None
    if key is None or not line.endswith(b"]}\n"):
        raise _OtherLayout
