"""Splits a log into tracebacks and other output, drops source code, and finds the role of each line that is left."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from gpumatrix.causes.patterns import built_in

_ANSI = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]")
# What a launcher puts before a line. It names the process, which keeps interleaved tracebacks apart.
# One launcher may run inside another, so a line may have several.
_PROCESS_PREFIX = re.compile(
    r"(?:\[(?:rank|default)\d{1,5}\]: ?|\([\w.:=\[\] -]{1,60}? pid=\d{1,8}[^()]{0,40}\) ?"
    r"|\[\d{1,4},\d{1,4}\]<std\w{3}>:){1,3}"
)
_LOG_TAG = re.compile(
    r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]{8,15} \[?[\w./-]{1,100}:\d{1,6}\] ?"
    r"|\[?[IWEF]\d{3,4} [\d:.]{8,18} [^\]]{1,200}\] ?"
    r"|\[?\d{4}-\d\d-\d\d[ T][\d:.,]{8,18}Z?\]? ?"
    r"|#\d{1,3} \d{1,5}\.\d{1,3} "
)
_GROUP_MARGIN = re.compile(r" {2,20}(?:\| ?|\+ (?=Exception Group))")
_FRAME = re.compile(r' {0,40}File ".{1,500}", line \d')
_TRACEBACK = re.compile(r"(?:Original |Exception Group )?Traceback \(most recent call last\)")
_LINK = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_IGNORED = re.compile(r"Exception ignored|--- Logging error ---")
_EXCEPTION = re.compile(
    r"(?:[\w<>]{1,60}\.){0,12}"
    r"(?P<type>\w{1,80}(?:Error|Exception|Exit|Interrupt|Expired)|Exception|Failed(?=:)|(?<=\.)\w{1,80}(?=: ))(?:: ?|$)"
)
_PYTHON_WARNING = re.compile(r".{1,500}:\d{1,6}: \w{0,60}Warning: ")
_TEST_NAME = re.compile(r"(?:\[gw\d{1,4}\] .{0,10})?(?:[A-Z]{4,7} )?[^\s:]{1,300}\.py::|\+{1,4} \S")
_COMPARISON = re.compile(r"assert |Regex pattern did not match|DID NOT RAISE")
_RELAYED = re.compile(r"(?:(?i:failed|error|exception|raised|stderr)\b[^:'\"]{0,60}|\w(?:Error|Exception)):(?: |$)")
_EXPECTATION = re.compile(r"(?i)\b(?:expect|should|must|wanted|not found in)| != ")
_QUOTED = re.compile(r"'[^']{0,300}'|\"[^\"]{0,300}\"")
_COMMAND = re.compile(r"Command '.*' (?=returned non-zero|died with|timed out after)")
_ASSERTIONS = frozenset({"AssertionError", "Failed"})
# Their messages quote a program's own names and values.
_MISTAKES = frozenset({"AttributeError", "IndexError", "KeyError", "ModuleNotFoundError", "NameError", "TypeError"})

# The layout of pytest's own output.
_PART = re.compile(r"={3,200} (.{1,300}) ={3,200}$")
_TEST = re.compile(r"_{1,200} (?!_ ).{1,1000} _{1,200}$")
_CAPTURED = re.compile(r"-{3,200} Captured ")
_ERROR = re.compile(r"E(?: {3}|\s{0,3}$)")
_SUMMARY = re.compile(r"(?:FAILED|ERROR) [^\s:\[]{1,300}\.py(?:::[^\s\[]{1,300}(?:\[.{0,500}?\])?)?(?: - (.*))?$")
_FAILURE_PARTS = ("FAILURES", "ERRORS")
_UNRELATED_PARTS = ("PASSES", "XFAILURES", "XPASSES", "warnings summary", "short test summary", "slowest")


class Role(Enum):
    """Whether a line can be evidence of a cause."""

    ERROR = auto()
    CLAIM = auto()  # a test author's own words, or a mistake that quotes a name
    HARMLESS = auto()  # a warning, a note, a retry
    COMPARED = auto()  # the values in a failed assertion


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    searched: str  # lower case, less what it merely quotes
    role: Role
    raises: bool  # it starts an exception's message


@dataclass
class Passage:
    """One chain of exceptions, or else a stretch of log."""

    raised: bool = False
    lines: list[Line] = field(default_factory=list)
    frames: list[str] = field(default_factory=list)


def plain_lines(text: str) -> list[str]:
    return _ANSI.sub("", text).splitlines()


def read_passages(text: str, *, raised: bool = False) -> list[Passage]:
    """With `raised`, the text is one exception's message: the first passage is its own, and the rest it embeds."""
    passages = [Passage(raised)]
    readers = {"": _PassageReader(passages, passages[0], in_exception=raised)}
    for number, line in enumerate(plain_lines(text)):
        prefix = _PROCESS_PREFIX.match(line)
        name = prefix[0].rstrip() if prefix else ""
        if name not in readers:
            passages.append(Passage())
            readers[name] = _PassageReader(passages, passages[-1])
        readers[name].read(number, line, line[prefix.end() :] if prefix else line)
    return passages


def _strip(prefix: re.Pattern[str], text: str) -> str:
    match = prefix.match(text)
    return text[match.end() :] if match else text


class _PassageReader:
    """Follows what one process printed."""

    def __init__(self, passages: list[Passage], passage: Passage, *, in_exception: bool = False) -> None:
        self._passages = passages
        self._passage = passage
        self._in_exception = in_exception  # the text is known to start with one, whatever its type is called
        self._source_indent: int | None = None  # lines indented further are source code
        self._linked = False  # the next traceback continues this chain
        self._ignored = False  # Python carried on after this traceback
        self._finished = False  # an exception has been read since the last frame
        self._tagged = False  # this traceback went through a logger
        self._role = Role.ERROR  # of the rest of this exception's message

    def read(self, number: int, line: str, unprefixed: str) -> None:
        untagged = _strip(_LOG_TAG, unprefixed)
        tagged = len(untagged) < len(unprefixed)
        body = _strip(_GROUP_MARGIN, untagged)
        words = body.strip()
        if not words or self._is_source(body):
            return
        if self._role is Role.COMPARED and body[0] == " ":
            self._add(number, line, words, Role.COMPARED)
        elif _LINK.match(words):
            self._linked = True
        elif _IGNORED.match(words):
            self._begin(raised=False, tagged=tagged)
            self._ignored = self._linked = True
        elif _TRACEBACK.match(words):
            if not self._linked:
                self._begin(raised=True, tagged=tagged)
            self._linked = self._finished = False
            self._role = Role.ERROR
        elif exception := _EXCEPTION.match(words):
            if not self._ignored and (not self._passage.raised or self._is_between_chains()):
                # The first line of its traceback is lost.
                frames = self._passage.frames
                self._begin(raised=True, tagged=tagged)
                self._passage.frames = frames[-1:]
            self._read_exception(number, line, unprefixed[: len(unprefixed) - len(untagged)], words, exception)
        elif self._in_exception:
            self._add(number, line, words, Role.ERROR, raises=True)
        elif not _TEST_NAME.match(words):
            if self._passage.raised and tagged and not self._tagged:
                self._begin(raised=False, tagged=tagged)
            self._read_other(number, line, unprefixed, words)
        self._in_exception = False

    def _is_between_chains(self) -> bool:
        """Other lines have followed the last exception, and no traceback leads to this one."""
        lines = self._passage.lines
        return self._finished and not self._linked and self._role is Role.ERROR and not lines[-1].raises

    def _is_source(self, body: str) -> bool:
        indent = len(body) - len(body.lstrip())
        if _FRAME.match(body):
            self._source_indent = indent
            self._passage.frames.append(body.lower())
            self._finished = False
            return True
        if self._source_indent is not None and indent > self._source_indent:
            return True
        self._source_indent = indent if _PYTHON_WARNING.match(body) else None
        return False

    def _begin(self, *, raised: bool, tagged: bool) -> None:
        self._passage = Passage(raised)
        self._passages.append(self._passage)
        self._ignored = self._finished = False
        self._tagged, self._role = tagged, Role.ERROR

    def _read_exception(self, number: int, line: str, tag: str, words: str, exception: re.Match[str]) -> None:
        kind, message = exception["type"], words[exception.end() :]
        role = Role.ERROR
        if not self._in_exception and (self._ignored or _is_harmless(tag)):
            role = Role.HARMLESS
            self._passage.raised = self._passage.raised and any(line.raises for line in self._passage.lines)
            self._ignored = False
        elif kind in _ASSERTIONS and _COMPARISON.match(message):
            role = Role.COMPARED
        elif kind in _MISTAKES or (kind in _ASSERTIONS and not _relays_an_error(message)):
            role = Role.CLAIM
        elif command := _COMMAND.match(message):
            words = words[: exception.end()] + message[command.end() :]
        self._role = Role.ERROR if role is Role.HARMLESS else role
        self._finished, self._linked = True, False
        self._add(number, line, words, role, raises=role is not Role.HARMLESS)

    def _read_other(self, number: int, line: str, unprefixed: str, words: str) -> None:
        if self._passage.raised and words.startswith("assert "):
            self._role = Role.COMPARED
        elif self._role is Role.COMPARED:
            self._role = Role.CLAIM
        self._add(number, line, words, Role.HARMLESS if _is_harmless(unprefixed) else self._role)

    def _add(self, number: int, line: str, words: str, role: Role, *, raises: bool = False) -> None:
        searched = _QUOTED.sub("''", words) if role is Role.CLAIM else words
        self._passage.lines.append(Line(number, line.strip(), searched.lower(), role, raises))


def _relays_an_error(message: str) -> bool:
    return _RELAYED.search(message) is not None and _EXPECTATION.search(message) is None


def _is_harmless(text: str) -> bool:
    lowered = text.lower()
    known = built_in()
    routine = known.quiet.occurs_in(lowered) or known.carried_on.occurs_in(lowered)
    return routine and not known.never_harmless.occurs_in(lowered)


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


def read_pytest_log(text: str) -> tuple[list[LoggedFailure], str]:
    """The failures, without source listings and test names; and what was printed under -s, or by another program."""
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
    return failures or summarised, "\n".join(rest)


def _exception(lines: list[str]) -> str:
    margin = len(lines[0]) - len(lines[0].lstrip())
    text = "\n".join(line[margin:] if line[:margin].isspace() else line for line in lines)
    return f"AssertionError: {text}" if text.startswith("assert ") else text
