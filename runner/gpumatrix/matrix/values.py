"""Readers for the kinds of value that several keys share."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from gpumatrix.matrix.fields import Field, Reader
from gpumatrix.matrix.quantities import DURATION_FORM, SIZE_FORM, parse_bytes, parse_duration

T = TypeVar("T")

NAME = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,62}[A-Za-z0-9])?")
NAME_FORM = 'a name of up to 64 letters, digits, "-", "_" and ".", with a letter or digit at each end'
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def text(form: str) -> Reader[str]:
    return lambda field: field.text(form)


def matching(pattern: str | re.Pattern[str], form: str) -> Reader[str]:
    def read(field: Field) -> str:
        if not re.fullmatch(pattern, value := field.text(form)):
            raise field.expected(form)
        return value

    return read


def one_line(form: str) -> Reader[str]:
    return matching(".+", f"{form} on one line")


def choice(choices: Collection[str]) -> Reader[str]:
    """One of these words, in any case."""
    by_spelling = {word.lower(): word for word in choices}
    form = "one of " + ", ".join(choices)

    def read(field: Field) -> str:
        word = by_spelling.get(field.text(form).lower())
        if word is None:
            raise field.expected(form, choices)
        return word

    return read


def boolean(field: Field) -> bool:
    value = BOOLEANS.get(field.text("true or false").lower())
    if value is None:
        raise field.expected("true or false", ("true", "false"))
    return value


def integer(low: int, high: int, *, besides: Collection[str] = ()) -> Reader[int | str]:
    form = " or ".join([f"a whole number from {low} to {high}", *besides])

    def read(field: Field) -> int | str:
        value = field.text(form).lower()
        if value in besides:
            return value
        if not re.fullmatch(r"[0-9]{1,9}", value) or not low <= int(value) <= high:
            raise field.expected(form, besides)
        return int(value)

    return read


def duration(field: Field) -> float:
    return parse_duration(field.text(DURATION_FORM))


def size(field: Field) -> int:
    return parse_bytes(field.text(SIZE_FORM))


def or_none(reader: Reader[T]) -> Reader[T | None]:
    """Lets `none` lift a limit that `defaults` sets."""
    return lambda field: None if field.is_null or str(field.node.value).lower() == "none" else reader(field)


def list_of(reader: Reader[T | None]) -> Reader[tuple[T, ...]]:
    return lambda field: tuple(value for item in field.items() if (value := item.read(reader)) is not None)


def set_of(reader: Reader[T]) -> Reader[tuple[T, ...]]:
    """A list in which a repeat adds nothing."""
    return lambda field: tuple(dict.fromkeys(list_of(reader)(field)))


def names_among(kind: str, names: Mapping[str, Sequence[str]]) -> Reader[tuple[str, ...]]:
    """Each name may stand for several. Where there are none at all, that is the one mistake to report."""
    read_names = set_of(choice(names) if names else text(f"the name of a {kind}"))

    def read(field: Field) -> tuple[str, ...]:
        if not field.items():
            raise ValueError(f"expected at least one {kind}; leave the key out to mean all of them")
        return tuple(dict.fromkeys(meant for name in read_names(field) for meant in names.get(name, [name])))

    return read


def variables(field: Field) -> dict[str, str]:
    return by_variable(field, lambda name: one_value)


def one_value(field: Field) -> str:
    return field.verbatim("one value")


def by_variable(field: Field, reader_for: Callable[[str], Reader[T]]) -> dict[str, T]:
    values = {}
    for name, child in field.pairs("a mapping such as {NAME: value}").items():
        if not VARIABLE.fullmatch(name):
            child.complain('expected a variable name of letters, digits and "_", as in {NAME: value}')
        elif (value := child.read(reader_for(name))) is not None:
            values[name] = value
    return values


def arguments(field: Field) -> tuple[str, ...]:
    """A list, or one string that is split as a shell would."""
    if field.items() != [field]:
        return list_of(lambda item: item.verbatim("one argument"))(field)
    line = field.verbatim("a list of arguments, or one shell-like string")
    words = shlex.shlex(line.replace("\\\n", ""), posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.whitespace += "\xa0"  # as pasted from a web page
    try:
        return tuple(words)
    except ValueError:
        raise field.expected("a list of arguments, or one shell-like string whose quotes are closed") from None


def host_path(root: Path, written: str) -> Path:
    return Path(os.path.normpath(root / os.path.expanduser(written)))


commands = list_of(text("a shell command"))
