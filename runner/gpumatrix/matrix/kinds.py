"""The kinds of value that keys take: how each is read, what its message says, and its JSON Schema."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

from gpumatrix.errors import did_you_mean
from gpumatrix.matrix.keys import TEXT, Kind, Schema, kind
from gpumatrix.matrix.quantities import DURATION_FORM, SIZE_FORM, parse_bytes, parse_duration
from gpumatrix.matrix.values import YamlValue

T = TypeVar("T")

NAME = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,62}[A-Za-z0-9])?")
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

# Pieces of JSON Schema


def such_as(*examples: str) -> Schema:
    return {**TEXT, "examples": list(examples)}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def one_or_more(item: Schema) -> Schema:
    return either(item, {"type": ["array", "null"], "items": item})


def nullable(schema: Schema) -> Schema:
    if "enum" in schema:
        return {"enum": [*schema["enum"], None]}
    if isinstance(schema.get("type"), list):
        return {**schema, "type": list(dict.fromkeys([*schema["type"], "null"]))}
    return either(schema, {"type": "null"})


def by_name(item: Schema, names: re.Pattern[str] = NAME) -> Schema:
    return {
        "type": ["object", "null"],
        "propertyNames": {"pattern": f"^{names.pattern}$"},
        "additionalProperties": item,
    }


# Single values


def text(form: str) -> Kind[str]:
    return Kind(form, YamlValue.text)


def matching(pattern: str | re.Pattern[str], form: str, examples: Collection[str] = ()) -> Kind[str]:
    def parse(value: YamlValue, form: str) -> str:
        if not re.fullmatch(pattern, written := value.text(form)):
            raise value.expected(form)
        return written

    return Kind(form, parse, such_as(*examples) if examples else TEXT)


def one_line(form: str) -> Kind[str]:
    line = matching(".+", f"{form} on one line")
    return Kind(form, lambda value, form: line(value))


def choice(choices: Collection[str]) -> Kind[Any]:
    """One of these words, in any case."""
    by_spelling = {word.lower(): word for word in choices}

    def parse(value: YamlValue, form: str) -> str:
        word = by_spelling.get(value.text(form).lower())
        if word is None:
            raise value.expected(form, choices)
        return word

    return Kind("one of " + ", ".join(choices), parse, {"enum": list(choices)})


def integer(low: int, high: int, *words: str) -> Kind[Any]:
    """A number in this range, or one of the words."""

    def parse(value: YamlValue, form: str) -> int | str:
        written = value.text(form).lower()
        if written in words:
            return written
        if not re.fullmatch(r"[0-9]{1,9}", written) or not low <= int(written) <= high:
            raise value.expected(form, words)
        return int(written)

    schema = {"type": ["integer", "string"], "minimum": low, "maximum": high, "pattern": "^[0-9]+$"}
    form = " or ".join([f"a whole number from {low} to {high}", *words])
    return Kind(form, parse, either(schema, {"enum": list(words)}) if words else schema)


@kind("true or false", {"enum": [True, False, *BOOLEANS]})
def boolean(value: YamlValue, form: str) -> bool:
    meant = BOOLEANS.get(value.text(form).lower())
    if meant is None:
        raise value.expected(form, ("true", "false"))
    return meant


@kind(DURATION_FORM, {"type": ["string", "number"], "examples": ["90s", "10m", "1h"]})
def duration(value: YamlValue, form: str) -> float:
    return parse_duration(value.text(form))


@kind(SIZE_FORM, such_as("64GB"))
def size(value: YamlValue, form: str) -> int:
    return parse_bytes(value.text(form))


@kind("a date as year-month-day, such as 2027-03-01")
def day(value: YamlValue, form: str) -> date:
    if found := re.fullmatch(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})([T ][0-9:.+Z -]+)?", value.text(form)):
        try:
            return date(int(found[1]), int(found[2]), int(found[3]))
        except ValueError:
            raise value.expected("a day that is in the calendar, as year-month-day") from None
    raise value.expected(form)


@kind("a regular expression")
def regular_expression(value: YamlValue, form: str) -> str:
    value.text(form)
    # Spaces at its ends are part of a pattern; the line break that ends a YAML block is not.
    pattern = value.verbatim(form).rstrip("\n")
    try:
        matches_anything = re.search(pattern, "") is not None
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f'expected {form}, not "{pattern}": {error}') from None
    if matches_anything:
        raise value.expected(f"{form} that does not match empty text")
    return pattern


@kind("the name of a variable on the host, such as HF_TOKEN")
def secret_name(value: YamlValue, form: str) -> str:
    # What was written may be the secret itself, so it is never quoted.
    name = value.node.value
    if value.is_null or not isinstance(name, str) or not VARIABLE.fullmatch(name):
        raise ValueError(f'expected only {form}, with no "$" or value')
    return name


name = matching(NAME, 'a name of up to 64 letters, digits, "-", "_" and ".", with a letter or digit at each end')
verbatim = Kind("one value", YamlValue.verbatim, nullable(TEXT))

# Paths


def existing(what: str) -> Kind[Path]:
    """`what` is "file" or "folder"."""
    exists = os.path.isdir if what == "folder" else os.path.isfile

    def parse(value: YamlValue, form: str) -> Path:
        written = value.text(form)
        path = value.file.host_path(written)
        if exists(path):
            return path
        try:
            siblings = [name for name in os.listdir(path.parent) if exists(path.parent / name)]
        except OSError:
            siblings = []
        hint = did_you_mean(written, [os.path.join(os.path.dirname(written), name) for name in siblings])
        raise ValueError(f"expected {form}, relative to the matrix, but {path} is not one.{hint}")

    return Kind(f"the path of a {what}", parse)


@kind("a path on the host")
def host_path(value: YamlValue, form: str) -> Path:
    return value.file.host_path(value.text(form))


@kind("a folder")
def workdir(value: YamlValue, form: str) -> str:
    return posixpath.normpath(one_line(form)(value))


@kind("a path or a node id")
def test_path(value: YamlValue, form: str) -> str:
    path = one_line(form)(value)
    if path.startswith("-"):
        raise ValueError(f'expected {form}, not "{path}"; options for pytest go in "args"')
    return path


@kind("an absolute path in the container, other than /")
def container_path(value: YamlValue, form: str) -> str:
    return absolute(value.text(form), value, form)


@kind(f"true, false or {container_path.form}")
def mount_point(value: YamlValue, form: str) -> str | bool:
    return boolean(value) if value.text(form).lower() in BOOLEANS else container_path.parse(value, form)


@kind('an absolute folder in the container, or one under "~/"')
def cache_folder(value: YamlValue, form: str) -> str:
    written = value.text(form)
    return "~" + absolute(written[1:], value, form) if written.startswith("~/") else absolute(written, value, form)


def absolute(path: str, value: YamlValue, form: str) -> str:
    """The path, which is all or a part of the value, if it lies below the container's root."""
    inside = posixpath.normpath(path).lstrip("/")
    if not path.startswith("/") or not inside:
        raise value.expected(form)
    return "/" + inside


@kind("a pattern in gitignore syntax, such as src/ or *.cu")
def gitignore_pattern(value: YamlValue, form: str) -> str:
    from pathspec import PathSpec

    # Git would match nothing with these spellings, and the group would never run.
    pattern = re.sub(r"^(!?)(\./)+", r"\1/", one_line(form)(value))
    pattern = "**" if pattern in (".", "/") else pattern
    if re.search(r"\\\w", pattern):
        raise value.expected(f'{form}, with "/" between folders')
    if re.search(r"(?<!\\)\{.*,.*\}", pattern):
        raise value.expected(f"{form}, which has no {{a,b}}: list each one")
    try:
        if all(rule.include is None for rule in PathSpec.from_lines("gitignore", [pattern]).patterns):
            raise ValueError
    except (ValueError, re.error):
        raise value.expected(form) from None
    return pattern


# Kinds that are made of others


def or_none(inner: Kind[T]) -> Kind[T | None]:
    """Lets `none` lift a setting that is inherited or on by default."""

    def parse(value: YamlValue, form: str) -> T | None:
        return None if value.is_null or str(value.node.value).lower() == "none" else inner(value)

    schema = {"enum": [*inner.schema["enum"], "none"]} if "enum" in inner.schema else inner.schema
    return Kind(inner.form.removesuffix(", or none") + ", or none", parse, nullable(schema))


def list_of(inner: Kind[T], *, distinct: bool = False, at_least_one: str = "") -> Kind[tuple[T, ...]]:
    """A list, or one value. With `distinct`, a repeat adds nothing. `at_least_one` names what must not be missing."""

    def parse(value: YamlValue, form: str) -> tuple[T, ...]:
        if at_least_one and not value.items():
            raise ValueError(f"expected at least one {at_least_one}")
        items: Iterable[T] = (meant for item in value.items() if (meant := item.read(inner)) is not None)
        return tuple(dict.fromkeys(items) if distinct else items)

    return Kind(f"{inner.form}, or a list of them", parse, one_or_more(inner.schema))


def set_of(inner: Kind[T], *, at_least_one: str = "") -> Kind[tuple[T, ...]]:
    return list_of(inner, distinct=True, at_least_one=at_least_one)


def names_of(what: str) -> Kind[tuple[str, ...]]:
    """Some of the matrix's targets or groups. `what` is "target" or "group"."""
    any_name = text(f"the name of a {what}")

    def parse(value: YamlValue, form: str) -> tuple[str, ...]:
        names = value.file.names[what]
        # Where the matrix has none at all, that is the one mistake to report.
        known = set_of(
            choice(names) if names else any_name, at_least_one=f"{what}; leave the key out to mean all of them"
        )
        return tuple(dict.fromkeys(meant for name in known(value) for meant in names.get(name, [name])))

    return replace(set_of(any_name), parse=parse)


def variables_of(inner: Kind[T]) -> Kind[dict[str, T]]:
    def parse(value: YamlValue, form: str) -> dict[str, T]:
        variables = {}
        for name, child in value.pairs(form).items():
            if not VARIABLE.fullmatch(name):
                child.reject('expected a variable name of letters, digits and "_", as in {NAME: value}')
            elif (meant := child.read(inner)) is not None:
                variables[name] = meant
        return variables

    return Kind("a mapping such as {NAME: value}", parse, by_name(inner.schema, VARIABLE))


@kind("a list of arguments, or one shell-like string", one_or_more(TEXT))
def arguments(value: YamlValue, form: str) -> tuple[str, ...]:
    if value.is_list or value.is_null:
        return list_of(Kind("one argument", YamlValue.verbatim))(value)
    words = shlex.shlex(value.verbatim(form).replace("\\\n", ""), posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.whitespace += "\xa0"  # as pasted from a web page
    try:
        return tuple(words)
    except ValueError:
        raise value.expected(f"{form} whose quotes are closed") from None


@kind(arguments.form, arguments.schema)
def sanitizer_options(value: YamlValue, form: str) -> tuple[str, ...]:
    words = arguments(value)
    for option in (word.partition("=")[0] for word in words):
        if option in ("--tool", "--log-file", "--prefix", "--mode", "--read", "--xml"):
            raise ValueError(f"{option} would keep gpumatrix from reading the findings; remove it")
    return words


commands = list_of(text("a shell command"))
variables = variables_of(verbatim)
