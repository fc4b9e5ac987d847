"""Loads the known error messages in patterns.yaml, and searches text for hundreds of them at once."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_Choice = frozenset[str]  # every match holds one of these runs of letters

_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\\])(?:\\.|[^\]\\])*\]|\((?:\?<?[:=!])?|(?:[?*+]|\{[\d,]+\})\??|[a-z]+|.")
_OPTIONAL = ("?", "*", "{0", "{,")
_ONLY_LETTERS = bytes(byte if ord("a") <= byte <= ord("z") else ord(" ") for byte in range(256))


def vocabulary(lowered: str) -> str:
    """Each run of letters once. A log repeats itself, so this is far shorter."""
    return b" ".join(set(lowered.encode("ascii", "replace").translate(_ONLY_LETTERS).split())).decode()


class PatternSet:
    """Regular expressions for lower-cased text. For speed, only those whose plain words are in the text are tried."""

    def __init__(self, sources: list[str]) -> None:
        self.sources = sources

    def occurs_in(self, lowered: str) -> bool:
        return any(branch.pattern.search(lowered) for branch in self._candidates(lowered))

    def offsets(self, lowered: str, words: str) -> list[int]:
        """Where matches start. `words` is the text's vocabulary."""
        found = "|".join(branch.source for branch in self._candidates(words) if branch.pattern.search(lowered))
        return [match.start() for match in re.finditer(found, lowered, re.MULTILINE)] if found else []

    @cached_property
    def _branches_by_word(self) -> list[tuple[str, _Branch]]:
        branches = [_Branch(tokens) for source in self.sources for tokens in _split(iter(_TOKEN.findall(source)))]
        return [(word, branch) for branch in branches for word in _rarest(branch.needs)]

    def _candidates(self, words: str) -> list[_Branch]:
        hinted = {branch: None for word, branch in self._branches_by_word if word in words}
        return [branch for branch in hinted if branch.may_match(words)]


NOTHING = PatternSet([])


class _Branch:
    """One alternative at the top level of a regular expression."""

    def __init__(self, tokens: list[str]) -> None:
        self.source = "".join(tokens)
        self.needs = _needs(tokens)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.source, re.MULTILINE)

    def may_match(self, words: str) -> bool:
        return all(any(word in words for word in choice) for choice in self.needs)


def _split(tokens: Iterator[str]) -> list[list[str]]:
    """The alternatives, up to the end of the group that `tokens` is inside."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += token.startswith("(") - (token == ")")
        if depth < 0:
            break
        if token == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(token)
    return branches


def _needs(tokens: list[str]) -> list[_Choice]:
    needs: list[_Choice] = []
    remaining, previous = iter(tokens), ""
    for token in remaining:
        if token.startswith(_OPTIONAL):
            needs[-1] = frozenset({previous[:-1] if previous.isalpha() else ""})
        elif token.startswith("("):
            choices = [_rarest(_needs(branch)) for branch in _split(remaining)]
            needs.append(frozenset({""}) if token.endswith(("=", "!")) else frozenset().union(*choices))
        else:
            needs.append(frozenset({token if token.isascii() and token.isalpha() else ""}))
        previous = token
    return [choice for choice in needs if "" not in choice]


def _rarest(needs: list[_Choice]) -> _Choice:
    """Longer words are rarer. Any text holds the empty word."""
    return max(needs, key=lambda choice: min(map(len, choice)), default=frozenset({""}))


@dataclass(frozen=True)
class Cause:
    advice: str
    transient: bool = False
    command: str = ""


@dataclass(frozen=True)
class Rule:
    """patterns.yaml explains the fields."""

    cause: str
    match: PatternSet
    unless: PatternSet = NOTHING
    within: PatternSet = NOTHING
    symptom: bool = False
    asserted: bool = False


@dataclass(frozen=True)
class Patterns:
    """The top-level keys of patterns.yaml."""

    causes: Mapping[str, Cause]
    rules: tuple[Rule, ...]  # roots before their symptoms
    deaths: PatternSet
    failed_exits: PatternSet
    quiet: PatternSet
    carried_on: PatternSet
    never_harmless: PatternSet
    retrying: PatternSet
    moved_on: PatternSet


@cache
def built_in() -> Patterns:
    return read_yaml("patterns.yaml", Patterns)


def read_yaml(name: str, record: type[T]) -> T:
    import yaml

    data = yaml.load(Path(__file__).with_name(name).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return msgspec.convert(data, record, dec_hook=lambda _, sources: PatternSet(_flat(sources)))


def _flat(sources: Any) -> list[str]:
    return [sources] if isinstance(sources, str) else [source for item in sources for source in _flat(item)]
