"""Reads the arguments that a command has for pytest, whether they follow `--` or stand among its own flags."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpumatrix.checkout.pytest_settings import USUAL_PATTERNS
from gpumatrix.errors import UsageError
from gpumatrix.planning.command_lines import takes_a_value, takes_nothing
from gpumatrix.planning.pytest_options import OPTIONS
from gpumatrix.planning.selection import Narrowing

# Any other plugin's option needs `--` before it, or a mistyped flag would be found only in the container.
_OF_COMMON_PLUGINS = re.compile(r"--(no-cov|cov|timeout|reruns)(-.*)?")


class PytestArguments(NamedTuple):
    narrowing: Narrowing
    max_failures: int | None
    last_failed: bool  # --lf
    or_nothing: bool  # with no failure known, --lf runs no test


class _Word(NamedTuple):
    """An option with its value, or a word that is none."""

    typed: tuple[str, ...]
    option: str | None
    value: str | None


def first_stranger(words: Sequence[str]) -> str | None:
    """Among words that no `--` came before, one that is not plainly pytest's."""
    for word in _read(words):
        if word.option is None:
            path = word.typed[0].partition("::")[0]
            if not (os.path.exists(path) or "/" in path or path.endswith(".py")):
                return word.typed[0]
        elif word.option not in OPTIONS and not _OF_COMMON_PLUGINS.fullmatch(word.option):
            return word.option
    return None


def read_pytest_arguments(arguments: Sequence[str]) -> PytestArguments:
    """Takes out what chooses tests or stops the run, and refuses what would have no effect."""
    words = list(_read(arguments))
    _refuse_unsupported(words)
    expressions: dict[str, list[str]] = {"-k": [], "-m": []}
    paths: list[str] = []
    rest: list[str] = []
    max_failures, last_failed, or_nothing = None, False, False
    after_unknown = False
    for typed, option, value in words:
        if option in expressions:
            if value is None:
                raise UsageError(f"pytest's {option} needs an expression, such as `{option} attention`.")
            expressions[option] += [value] if value.strip() else []
        elif option in ("-x", "--exitfirst"):
            max_failures = 1
        elif option == "--maxfail":
            if not (value or "").isdecimal():
                raise UsageError(f'pytest\'s --maxfail needs a number, not "{value or ""}".')
            max_failures = int(value or "") or None
        elif option in ("--lf", "--last-failed"):
            last_failed = True
        elif option in ("--lfnf", "--last-failed-no-failures"):
            if value not in ("all", "none"):
                raise UsageError(f'pytest\'s {option} takes all or none, not "{value or ""}".')
            or_nothing = value == "none"
        elif option is None and (not after_unknown or _looks_like_tests(typed[0])):
            paths += typed
        else:
            rest += typed
        after_unknown = option is not None and value is None and not takes_nothing(option)
    keyword, markers = (
        " and ".join(f"({e})" for e in found) if len(found) > 1 else "".join(found) for found in expressions.values()
    )
    narrowing = Narrowing(paths=tuple(paths), keyword=keyword, markers=markers, args=tuple(rest))
    return PytestArguments(narrowing, max_failures, last_failed, or_nothing)


def _read(arguments: Sequence[str]) -> Iterator[_Word]:
    """Short options that share a dash, as in -xvk, come one by one."""
    rest = [word for word in reversed(arguments) if word != "-"]
    while rest:
        word = rest.pop()
        if not word.startswith("-"):
            yield _Word((word,), None, None)
        elif word.startswith("--") and "=" in word:
            yield _Word((word,), word.partition("=")[0], word.partition("=")[2])
        elif not word.startswith("--") and word[2:] and word[:2] in OPTIONS:
            if OPTIONS[word[:2]].takes_value:
                yield _Word((word,), word[:2], word[2:].removeprefix("="))
            else:
                rest += [f"-{word[2:]}", word[:2]]
        elif rest and takes_a_value(word) and not re.match(r"-\D\S*$", rest[-1]):
            yield _Word((word, rest[-1]), word, rest.pop())
        else:
            yield _Word((word,), word, None)


def _refuse_unsupported(words: Sequence[_Word]) -> None:
    values = {word.option: word.value for word in words if word.option}
    for name in values:
        if name in OPTIONS and (instead := OPTIONS[name].instead):
            raise UsageError(f"pytest's {name} does not work under gpumatrix: {instead.format(name)}.")
    if "--log-file" in values and values.get("--log-file-mode") != "a":
        raise UsageError("Each of pytest's processes would overwrite the --log-file. Add --log-file-mode=a.")


def _looks_like_tests(word: str) -> bool:
    """After a plugin's option, which may or may not take a value."""
    if os.path.isdir(word):
        return any(any(Path(word).rglob(pattern)) for pattern in USUAL_PATTERNS)
    return "::" in word or (word.endswith(".py") and os.path.exists(word))
