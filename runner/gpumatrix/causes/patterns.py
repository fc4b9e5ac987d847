"""The built-in wording in patterns.yaml, read and compiled when it is first needed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path


class Wording:
    """Regular expressions for lower-cased text. Kept apart, since each then scans for its own literal prefix."""

    def __init__(self, sources: list[str]) -> None:
        self.sources = sources

    @cached_property
    def _compiled(self) -> list[re.Pattern[str]]:
        return [re.compile(source, re.MULTILINE) for source in self.sources]

    @cached_property
    def _any(self) -> re.Pattern[str]:
        return re.compile("|".join(self.sources) or "(?!)", re.MULTILINE)

    def occurs_in(self, lowered: str) -> bool:
        return self._any.search(lowered) is not None

    def offsets(self, lowered: str) -> list[int]:
        return [match.start() for pattern in self._compiled for match in pattern.finditer(lowered)]


@dataclass(frozen=True)
class Cause:
    advice: str
    transient: bool = False


@dataclass(frozen=True)
class Rule:
    cause: str
    wording: Wording
    unless: Wording  # on the same line, or in any exception of the same chain
    symptom: bool  # often only the echo of another process's failure
    asserted: bool  # libraries say this with `assert`


@dataclass(frozen=True)
class Patterns:
    causes: Mapping[str, Cause]
    rules: tuple[Rule, ...]  # roots before their symptoms
    deaths: Wording
    harmless: Wording
    never_harmless: Wording


@cache
def built_in() -> Patterns:
    import yaml

    text = Path(__file__).with_name("patterns.yaml").read_text(encoding="utf-8")
    data = yaml.load(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return Patterns(
        causes={name: Cause(**fields) for name, fields in data["causes"].items()},
        rules=tuple(
            Rule(
                cause=rule["cause"],
                wording=Wording(rule["match"]),
                unless=Wording(rule.get("unless", [])),
                symptom=rule.get("symptom", False),
                asserted=rule.get("asserted", False),
            )
            for rule in data["rules"]
        ),
        deaths=Wording(data["deaths"]),
        harmless=Wording(data["harmless"]),
        never_harmless=Wording(data["never_harmless"]),
    )
