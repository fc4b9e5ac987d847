"""Take the failures out of a log that pytest printed, leaving its source listings and test names behind."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from gpumatrix.causes.passages import plain_lines

_PART = re.compile(r"={3,200} (.{1,300}) ={3,200}$")
_TEST = re.compile(r"_{1,200} (?!_ ).{1,1000} _{1,200}$")
_CAPTURED = re.compile(r"-{3,200} Captured ")
_ERROR = re.compile(r"E(?: {3}|\s{0,3}$)")
_SUMMARY = re.compile(r"(?:FAILED|ERROR) [^\s:\[]{1,300}\.py(?:::[^\s\[]{1,300}(?:\[.{0,500}?\])?)?(?: - (.*))?$")
_FAILURE_PARTS = ("FAILURES", "ERRORS")
_UNRELATED_PARTS = ("PASSES", "XFAILURES", "XPASSES", "warnings summary", "short test summary", "slowest")


@dataclass
class LoggedFailure:
    messages: list[list[str]] = field(default_factory=list)  # innermost first, as printed
    listing: list[str] = field(default_factory=list)
    captured: list[str] = field(default_factory=list)

    @property
    def errors(self) -> list[str]:
        return [_exception(lines) for lines in reversed(self.messages)]

    @property
    def output(self) -> str:
        # With no `E` lines the listing is a plain traceback (--tb=native).
        return "\n".join(self.captured if self.messages else self.captured + self.listing)


@dataclass(frozen=True)
class PytestLog:
    failures: list[LoggedFailure]  # none in any other program's log
    rest: str  # printed outside any report: under -s, or by another program


def read_pytest_log(text: str) -> PytestLog:
    failures: list[LoggedFailure] = []
    summarised: list[LoggedFailure] = []
    rest: list[str] = []
    part, failure, capturing, in_message = "", None, False, False
    for line in plain_lines(text):
        continues, in_message = in_message, False
        if heading := _PART.match(line):
            part, failure, capturing = heading[1], None, False
        elif summary := _SUMMARY.match(line):
            summarised.append(LoggedFailure([[summary[1]]] if summary[1] else []))
        elif part.startswith(_UNRELATED_PARTS):
            continue
        elif _TEST.match(line) and (failure or part in _FAILURE_PARTS):
            failures.append(failure := LoggedFailure())
            capturing = False
        elif _ERROR.match(line) and not capturing and (continues or line[1:].strip()):
            if failure is None:  # the log was cut above this point
                failures.append(failure := LoggedFailure())
            if not continues:
                failure.messages.append([])
            failure.messages[-1].append(line[1:])
            in_message = True
        elif failure is None:
            rest.append(line)
        elif _CAPTURED.match(line):
            capturing = True
        else:
            (failure.captured if capturing else failure.listing).append(line)
    return PytestLog(failures or summarised, "\n".join(rest))


def _exception(lines: list[str]) -> str:
    margin = len(lines[0]) - len(lines[0].lstrip())
    text = "\n".join(line[margin:] if line[:margin].isspace() else line for line in lines)
    return f"AssertionError: {text}" if text.startswith("assert ") else text
