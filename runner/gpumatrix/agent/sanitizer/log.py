"""What the tool has written for one worker, and what that means for a test's result."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..clipping import clip, read_file
from ..processes import read_proc, write_all
from ..protocol import Message
from ..unpatched import os

_PREFIX = "========="
_LIBRARY = "libsanitizer-collection"
_ROUTINE = re.compile(r"COMPUTE-SANITIZER|[A-Z]+ SUMMARY:|Info(?:rmation)?:|Target application returned", re.I)
_OWN_TROUBLE = re.compile(r"Internal Sanitizer|(?:Fatal|Error|Warning):(?!.*\b(?:race|hazard)\b)", re.I)
_SEVERITY = re.compile(r"^(?:error|warning): ", re.I)
# Such as `at add(float *)+0x90 in add.cu:7`; before CUDA 12, `at 0x90 in add(float *)`.
_PLACE = re.compile(
    r"\bat (?:0x\w+ in (?P<old>.+)|(?P<function>(?!0x|__shared__).+?)[+:]0x\w+(?: in (?P<line>\S+:\d+))?)"
)
_CALLER = re.compile(r"Device Frame: ?(?P<function>.+?)[+:]0x")
_INTERPRETER_FRAME = re.compile(
    r"^=+ +Host Frame:.*\] in (?:(?:lib)?python[\d.]*|libc)(?:\.?so[\d.]*)?\n", re.MULTILINE
)
_LONGEST_NAME = 200


class Report(NamedTuple):
    summary: str
    is_finding: bool  # or else the tool's own trouble, which leaves the code unchecked
    text: str


def log_path(folder: str) -> str:
    return os.path.join(folder, "sanitizer")


def has_news(folder: str, *, used_gpu: bool = False) -> bool:
    """For the worker itself, which must then retire."""
    if used_gpu and _LIBRARY not in read_proc("/proc/self/maps"):
        descriptor = os.open(log_path(folder), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        write_all(descriptor, f"{_PREFIX} Error: it is not attached to the test's process\n".encode())
        os.close(descriptor)
    return read(folder) is not None


def read(folder: str) -> Report | None:
    """The first finding, or failing that the first trouble."""
    text = _INTERPRETER_FRAME.sub("", read_file(log_path(folder)))
    reports: list[list[str]] = []
    for line in text.splitlines():
        said = line.removeprefix(_PREFIX)
        if said == line or not said.strip():
            continue
        if not said.startswith("   "):
            reports.append([])
        if reports:
            reports[-1].append(said.strip())
    news = [lines for lines in reports if not _ROUTINE.match(lines[0])]
    finding = next((lines for lines in news if not _OWN_TROUBLE.match(lines[0])), None)
    if finding is not None:
        return Report(_summarise(finding), True, text)
    return Report(news[0][0], False, text) if news else None


def _summarise(lines: list[str]) -> str:
    """Without addresses or threads, so that the tests which meet one bug share a message."""
    place = next(filter(None, map(_PLACE.search, lines)), None)
    what = _SEVERITY.sub("", lines[0]).partition(" at ")[0].rstrip(".")
    if place is None:
        return what
    if what.startswith("Race reported"):
        what = "Race on shared memory"
    callers = [found["function"] for line in lines if (found := _CALLER.match(line))]
    kernel = callers[-1] if callers else place["function"] or place["old"]
    where = f" ({place['line']})" if place["line"] else ""
    cut = "..." * (len(kernel) > _LONGEST_NAME)  # by which the host knows a part of a secret
    return f"{what} in kernel {kernel[:_LONGEST_NAME]}{cut}{where}"


def charge(result: Message, tool: str, report: Report) -> Message:
    """The test's own failure stays below the report: it is usually the finding's echo."""
    traceback = clip("\n\n".join(filter(None, (report.text.strip(), result.get("traceback")))))
    said = f"{tool}: {report.summary}" if report.is_finding else f"{tool} could not check it: {report.summary}"
    if not report.is_finding and result["outcome"] not in ("passed", "skipped", "xfailed"):
        changes = {"remark": "; ".join(filter(None, (said, result.get("remark"))))}
    elif report.is_finding:
        changes = {"outcome": "failed", "cause": "sanitizer", "message": said}
    else:
        changes = {"outcome": "missing", "message": said}
    return {**result, **changes, "traceback": traceback}
