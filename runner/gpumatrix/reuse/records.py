"""What a run leaves in the folder of --reuse for one cell. This file is the reference for that format.

Paths are relative to the matrix. Readers ignore fields that they do not know: give a new one a default, and raise
VERSION if a record without it would no longer be safe.
"""

from msgspec import Struct

from gpumatrix.events.json_files import Time
from gpumatrix.events.types import Attempt, GpuUseEvent, ImageEvent, PackagesEvent, Unmasked

VERSION = 1


class Trace(Struct, omit_defaults=True):
    """What some processes did with the project."""

    ran: dict[str, list[int]] = {}  # the first lines of the functions that started
    read: dict[str, list[int]] = {}  # and of those whose code something looked at
    loaded: list[str] = []  # the files that were imported
    opened: list[str] = []  # those that were read as data or run as scripts, or looked for in vain
    listed: list[str] = []  # folders
    modules: dict[str, str] = {}  # the file of each module name
    plugins: list[str] = []  # the files that pytest searched for hooks and fixtures, such as conftests
    asked: list[str] = []  # the modules that were imported by a name in a string
    sought: list[str] = []  # what was imported or not found: top-level names, and else paths without .py
    names: list[str] = []  # those in code that has no file in the project
    caches: list[str] = []  # the compilers that read their caches
    stamps: dict[str, str] = {}  # digests of the files and folders that the snapshot does not cover
    blind: bool = False  # `ran` is unknown, as before Python 3.12
    unseen: list[str] = []  # the programs that were started, and not traced
    never: list[str] = []  # why nothing that these processes did may be reused


class RecordedTest(Struct, array_like=True):
    id: str
    function: str
    case: Unmasked[str]
    attempt: Attempt


class FileRecord(Struct, omit_defaults=True):
    """One test file, or the part of it that the run had."""

    entry: Unmasked[str | None]
    file: Unmasked[str]
    traces: list[int] = []  # places in the pack's: that of collection, and then those of its workers
    tests: list[RecordedTest] = []  # empty if it may not be reused
    refusal: str = ""  # why not
    failed: bool = False  # no earlier pass holds any more
    missed: bool = False  # it failed where a pass seemed to hold


class Pack(Struct):
    version: int
    time: Time
    commit: Unmasked[str | None]
    sharded: bool
    only: list[str] | None  # the paths that narrowed its collection
    settings: Unmasked[dict[str, str]]  # digests of what the matrix and the command line say, by the words for each
    machine: Unmasked[dict[str, str]]  # and of what can be known only where the tests run
    snapshot: Unmasked[dict[str, str]]  # every file's digest
    patterns: Unmasked[list[str]]  # what the suite calls a test file
    visited: Unmasked[list[str]]  # the files that pytest collected
    collected: list[tuple[Unmasked[str | None], str, Unmasked[str]]] | None  # entry, function, case; or None
    traces: Unmasked[list[Trace]]
    files: list[FileRecord]
    facts: list[ImageEvent | PackagesEvent | GpuUseEvent]  # what the tests ran on, for a report that starts no job
    deselected: list[str] = []  # likewise, the tests that the group's own arguments left out
    expressions: tuple[str, str] = ("", "")  # of -k and -m
