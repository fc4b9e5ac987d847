"""Turns parsed flags, and pytest's arguments after `--`, into a Request."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from gpumatrix.checkout.pytest_settings import USUAL_PATTERNS
from gpumatrix.errors import UsageError
from gpumatrix.matrix.variables import Variables
from gpumatrix.planning.command_lines import TAKES_A_VALUE, TAKES_NOTHING
from gpumatrix.planning.selection import Narrowing, Selection
from gpumatrix.request import Request

_UNSUPPORTED = {
    ("--collect-only", "--co", "--setup-only", "--setup-plan", "--fixtures", "--markers"): "use `gpumatrix plan`",
    ("--lf", "--last-failed", "--ff", "--failed-first", "--sw", "--stepwise"): "use --failed",
    ("-n", "--numprocesses", "--dist"): "use --workers",
    ("--pdb", "--trace"): "tests have no terminal; use `gpumatrix shell`, and run pytest there",
    ("-h", "--help", "-V", "--version"): "ask pytest itself",
}


def to_request(options: argparse.Namespace) -> Request:
    given = vars(options)
    narrowing, max_failures = _read_pytest_args(options.pytest_args)
    if "" in given.get("test", ()):
        raise UsageError("--test is empty. Give a test's id, such as tests/test_a.py::test_x.")
    if given.get("resume") and (given["failed"] or given["repeat"] > 1):
        raise UsageError("--resume cannot go with --failed or --repeat. Run those again from the start.")
    tests = [_function_of(given)] if given.get("case") is not None else given.get("test", ())
    narrowing = replace(narrowing, tests=tuple(tests), entries=tuple(given.get("entry", ())))
    targets, groups, tags = (tuple(given.get(key, ())) for key in ("target", "group", "tag"))
    selection = Selection(targets, groups, tags, given.get("all", False), given.get("optional", False), narrowing)
    # The other flags have the names of their fields.
    same = {field.name for field in fields(Request)} & given.keys()
    return Request(
        selection=selection,
        images=dict(map(_image, given.get("image", ()))),
        variables=Variables.parse(given.get("env", ())),
        max_failures=given.get("maxfail") or max_failures,
        **{key: given[key] for key in same},
    )


def _function_of(given: Mapping[str, Any]) -> str:
    if len(given["test"]) != 1 or "::" not in given["test"][0] or given["failed"]:
        raise UsageError("--case goes with one --test that names a test, as in a repro command, and not with --failed.")
    file, _, name = given["test"][0].partition("::")
    return f"{file}::{name.partition('[')[0]}"


def _image(text: str) -> tuple[str | None, str]:
    target, _, name = text.rpartition("=")
    if not name:
        raise UsageError(f'--image: expected [TARGET=]REF such as hopper=my/image:1.0, not "{text}".')
    return target or None, os.path.abspath(os.path.expanduser(name)) if name.endswith(".sif") else name


def _read_pytest_args(arguments: Sequence[str]) -> tuple[Narrowing, int | None]:
    """Takes out what chooses tests or stops the run, since those must hold across groups and workers."""
    expressions: dict[str, list[str]] = {"-k": [], "-m": []}
    paths, rest = [], []
    max_failures = None
    words = iter(arguments)
    before = ""
    for word in words:
        option, equals, value = word.partition("=")
        _refuse_unsupported("-n" if re.fullmatch(r"-n(\d+|auto|logical)", word) else option)
        if cluster := re.fullmatch(r"-([vqsxl]+)([km].*)?", word, re.DOTALL):
            max_failures = 1 if "x" in cluster[1] else max_failures
            rest += [f"-{flags}"] if (flags := cluster[1].replace("x", "")) else []
            word = f"-{cluster[2] or ''}"
        if word[:2] in expressions:
            expression = word[2:].removeprefix("=") if word[2:] else next(words, None)
            if expression is None:
                raise UsageError(f"pytest's {word} needs an expression, such as `-- {word} attention`.")
            expressions[word[:2]] += [expression] if expression.strip() else []
        elif option in ("--maxfail", "--exitfirst"):
            number = "1" if option == "--exitfirst" else value if equals else next(words, "")
            if not number.isdecimal():
                raise UsageError(f'pytest\'s --maxfail needs a number, not "{number}".')
            max_failures = int(number)
        elif _is_path(word, before):
            paths.append(word)
        elif word != "-":
            rest.append(word)
        before = word if rest[-1:] == [word] else ""
    keyword, markers = (
        " and ".join(f"({e})" for e in found) if len(found) > 1 else "".join(found) for found in expressions.values()
    )
    return Narrowing(paths=tuple(paths), keyword=keyword, markers=markers, args=tuple(rest)), max_failures


def _refuse_unsupported(option: str) -> None:
    for options, advice in _UNSUPPORTED.items():
        if option in options:
            raise UsageError(f"pytest's {option} has no meaning under gpumatrix: {advice}.")


def _is_path(word: str, before: str) -> bool:
    if word.startswith("-") or TAKES_A_VALUE.fullmatch(before):
        return False
    if not before.startswith("-") or "=" in before or TAKES_NOTHING.fullmatch(before):
        return True
    # After a plugin's option, which may or may not take a value.
    if os.path.isdir(word):
        return any(any(Path(word).rglob(pattern)) for pattern in USUAL_PATTERNS)
    return "::" in word or (word.endswith(".py") and os.path.exists(word))
