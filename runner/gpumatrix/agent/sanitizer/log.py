"""What compute-sanitizer has written for one worker, and what that means for a test's result."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import NamedTuple

from ..clipping import clip, read_file
from ..processes import read_proc, write_all
from ..protocol import TryResult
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
_CHECKED = b"Setting up kernel launch for"  # "Tracking launch" is logged for those that are filtered out too
_LAUNCH_LOG_SETTINGS = """\
$ {log}
ForceFlush
Format $text
+ 50i 0w 0ef 0IW 0EF sanitizer_collection
"""


class SanitizerReport(NamedTuple):
    summary: str
    is_finding: bool  # or else the tool's own trouble, which leaves the code unchecked
    text: str


def log_path(folder: str) -> str:
    return os.path.join(folder, "sanitizer")


def has_report(folder: str, *, used_gpu: bool = False) -> bool:
    """For the worker itself, which must then retire."""
    if used_gpu and _LIBRARY not in read_proc("/proc/self/maps"):
        descriptor = os.open(log_path(folder), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        write_all(descriptor, f"{_PREFIX} Error: it is not attached to the test's process\n".encode())
        os.close(descriptor)
    return read(folder) is not None


def read(folder: str) -> SanitizerReport | None:
    """The first finding, or failing that the first trouble."""
    text = _INTERPRETER_FRAME.sub("", read_file(log_path(folder)))
    reports: list[list[str]] = []
    for line in text.splitlines():
        content = line.removeprefix(_PREFIX)
        if content == line or not content.strip():
            continue
        if not content.startswith("   "):
            reports.append([])
        if reports:
            reports[-1].append(content.strip())
    unusual = [lines for lines in reports if not _ROUTINE.match(lines[0])]
    finding = next((lines for lines in unusual if not _OWN_TROUBLE.match(lines[0])), None)
    if finding is not None:
        return SanitizerReport(_summarise(finding), True, text)
    return SanitizerReport(unusual[0][0], False, text) if unusual else None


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


def charge(result: TryResult, tool: str, report: SanitizerReport) -> None:
    """Puts the report into the result. The test's own failure stays below it: that is usually the finding's echo."""
    result["traceback"] = clip("\n\n".join(filter(None, (report.text.strip(), result.get("traceback")))))
    message = f"{tool}: {report.summary}" if report.is_finding else f"{tool} could not check it: {report.summary}"
    if report.is_finding:
        result.update({"outcome": "failed", "cause": "sanitizer", "message": message})
    elif result["outcome"] in ("passed", "skipped", "xfailed"):
        result.update({"outcome": "missing", "message": message})
    else:
        result["remark"] = "; ".join(filter(None, (message, result.get("remark"))))


# The report is the same for sound kernels as for none at all. But the tool's diagnostic log has a line for each launch
# that gets past the filters. `--dump-kernel-launches` would say so too, but only the newest versions have it, and each
# launch then counts against `--print-limit`.


def log_launches_to(folder: str) -> dict[str, str]:
    """The variables under which every process of the tool appends to this folder's log."""
    settings = os.path.join(folder, "nvlog.config")
    with open(settings, "wb") as file:
        file.write(os.fsencode(_LAUNCH_LOG_SETTINGS.format(log=_launch_log(folder))))
    return {"NVLOG_CONFIG_FILE": settings, "NVLOG_LOG_FILE": _launch_log(folder)}


def any_checked(folder: str) -> bool:
    try:
        with open(_launch_log(folder), "rb") as file:
            return any(_CHECKED in line for line in file)
    except OSError:
        return False


_proof_was_logged = functools.cache(any_checked)


def checked_no_kernel(folder: str, proof_folder: str) -> bool:
    """Since the last call. False too where the tool did not log the launch of the planted fault, and so logs none."""
    none = _proof_was_logged(proof_folder) and not any_checked(folder)
    with contextlib.suppress(OSError):
        os.truncate(_launch_log(folder), 0)
    return none


def _launch_log(folder: str) -> str:
    return os.path.join(folder, "launches")
