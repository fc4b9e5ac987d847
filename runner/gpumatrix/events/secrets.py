"""Keeps secrets out of all that is shown or stored."""

from __future__ import annotations

import base64
import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Literal, TypeVar, cast, get_args, get_origin

import msgspec

from gpumatrix.events.json_files import Count, Seconds, Time
from gpumatrix.events.types import UNMASKED
from gpumatrix.matrix.model import Matrix
from gpumatrix.text import without_escapes

T = TypeVar("T")
MASK = "***"

_SHORTEST_PIECE = 4
_BACKSLASH = r"\\{1,8}"  # each further repr doubles it
_PERCENT = "%(?:25){0,2}"
_LETTERS = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_OTHERS = {" ": [r"\+"], "'": ["'\"'\"'", r"'\\''", "&apos;"]}
_WRAP = rf"(?:\r?\n|{_BACKSLASH}n)?"
# pytest and gpumatrix both shorten long text with "...", which may fall inside a value, and inside an escape.
_BEFORE_CUT, _AFTER_CUT = r"(?=\.\.\.)", r"(?<=\.\.\.)"
_START_OF_ESCAPE, _END_OF_ESCAPE = r"[%\\][\w\\%]{0,11}", r"[0-9A-Fa-fxuU%\\]{1,11}"

_Spelling = list[str]  # an expression for each character


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        found = [spelling for secret in sorted(set(secrets)) if secret.strip() for spelling in _spellings(secret)]
        self._spellings = sorted(found, key=len, reverse=True)  # one may lie within another
        self._whole = [_SecretPattern(spelling[: 2 * _SHORTEST_PIECE], spelling) for spelling in self._spellings]

    @property
    def has_secrets(self) -> bool:
        return bool(self._whole)

    @functools.cached_property
    def _cut_off(self) -> list[_SecretPattern]:
        return [part for spelling in self._spellings for part in _cut_patterns(spelling)]

    def text(self, text: str) -> str:
        text = self._masked(text)
        if self._whole and "\x1b" in text:  # a highlighter colours parts of a word, and the reports join them again
            bare = without_escapes(text)
            if (masked := self._masked(bare)) != bare:
                return masked
        return text

    def _masked(self, text: str) -> str:
        for pattern in self._whole:
            text = pattern.replace(text, MASK)
        for pattern in self._cut_off if self._whole and "..." in text else ():
            text = pattern.replace(text, MASK)
        return text

    def data(self, value: T) -> T:
        """Masks all the text within an event, or any part of one. The original is left as it is."""
        return cast(T, self._within(value)) if self._whole else value

    def _within(self, value: object) -> object:
        if type(value) is str:  # and not an enum
            return self.text(value)
        if isinstance(value, msgspec.Struct):
            texts = {name: self._within(v) for name in _masked_fields(type(value)) if (v := getattr(value, name))}
            return msgspec.structs.replace(value, **texts)
        if isinstance(value, (list, tuple)):
            return type(value)(map(self._within, value))
        if isinstance(value, dict):
            return {self._within(key): self._within(item) for key, item in value.items()}
        return value


@functools.cache
def _masked_fields(kind: type[msgspec.Struct]) -> list[str]:
    def is_exempt(hint: object) -> bool:
        """Numbers are among them only to save time."""
        return get_origin(hint) is Literal or UNMASKED in get_args(hint) or hint in (bool, Count, Seconds, Time)

    return [field.name for field in msgspec.structs.fields(kind) if not is_exempt(field.type)]


def masker_for(matrix: Matrix) -> Masker:
    return Masker(os.environ.get(name, "") for name in matrix.secrets)


# Regular expressions for the ways in which a program may print a value


class _SecretPattern:
    """A long value's expression is slow to compile, so that waits for a text that holds a small part of it."""

    def __init__(self, sign: _Spelling, expression: _Spelling) -> None:
        self._sign, self._expression = re.compile("".join(sign)), "".join(expression)

    def replace(self, text: str, mask: str) -> str:
        return re.sub(self._expression, mask, text) if self._sign.search(text) else text


def _spellings(value: str) -> Iterator[_Spelling]:
    lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= 2 * _SHORTEST_PIECE]
    for text in dict.fromkeys((value, value.strip(), *lines)):
        yield [_character(character) for character in text]
    for text in _in_base64(os.fsencode(value.strip())):
        first, *rest = (_base64_digit(digit) for digit in text)
        yield [first, *(_WRAP + digit for digit in rest)]


def _cut_patterns(spelling: _Spelling) -> Iterator[_SecretPattern]:
    """Its head before a "...", and its tail after one."""
    if len(spelling) <= _SHORTEST_PIECE:
        return
    head, rest = spelling[:_SHORTEST_PIECE], spelling[_SHORTEST_PIECE:]
    yield _SecretPattern(
        head, [*head, *(f"(?:{one}|{_if_escaped(one, _START_OF_ESCAPE)}{_BEFORE_CUT})" for one in rest)]
    )
    rest, tail = spelling[:-_SHORTEST_PIECE], spelling[-_SHORTEST_PIECE:]
    left_out = (f"(?:{one}|{_AFTER_CUT}{_if_escaped(one, _END_OF_ESCAPE)})" for one in rest)
    yield _SecretPattern(tail, [_AFTER_CUT, r"(?!\.\.)", *left_out, *tail])


def _if_escaped(character: str, part: str) -> str:
    return f"(?:{part})??" if _PERCENT in character else ""


@functools.cache
def _character(character: str) -> str:
    """Encoders differ in which characters they escape, so each character may be in any of its forms."""
    if character.isascii() and character.isalnum():
        return character
    from html.entities import codepoint2name

    code, encoded = ord(character), os.fsencode(character)
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    escapes = [
        "".join(f"{_PERCENT}{byte:02x}" for byte in encoded),
        "".join(f"{_BACKSLASH}x{byte:02x}" for byte in encoded),
        "".join(f"{_BACKSLASH}u{unit}" for unit in units),
        f"{_BACKSLASH}(?:x{code:02x}|u{code:08x})",
        f"&(?:#0?{code}|#x{code:x}{f'|{codepoint2name[code]}' if code in codepoint2name else ''});",
    ]
    quoted = _BACKSLASH + re.escape(_LETTERS.get(character, character))
    forms = [f"(?i:{'|'.join(dict.fromkeys(escapes))})", *_OTHERS.get(character, ()), quoted, re.escape(character)]
    return f"(?:{'|'.join(forms)})"


def _in_base64(data: bytes) -> Iterator[str]:
    """For each place in a group of three bytes at which it may start, the digits that its neighbours do not change."""
    for before in range(3):
        digits = base64.b64encode(bytes(before) + data).decode()
        own = digits[(8 * before + 5) // 6 : 8 * (before + len(data)) // 6]
        if len(own) >= _SHORTEST_PIECE:
            yield own


def _base64_digit(digit: str) -> str:
    for_urls = {"+": "-", "/": "_"}
    return f"(?:{for_urls[digit]}|{_character(digit)})" if digit in for_urls else digit
