"""A value in the matrix together with its line, and the list of all the mistakes that were found.

A reader takes a YamlValue and returns what it means, or raises ValueError with the accepted form.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml

from gpumatrix.errors import UsageError, did_you_mean
from gpumatrix.matrix.document import line_of

T = TypeVar("T")
Reader = Callable[["YamlValue"], T]

MAX_MISTAKES = 200
_CURLY_QUOTES = ("\u201c\u201d", "\u2018\u2019")
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


class MatrixFile:
    """What all the values of one file share."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.root = path.parent.resolve()
        self.names: dict[str, Mapping[str, Sequence[str]]] = {}  # for "target" and "group": what each name stands for
        self.mistakes: dict[str, int] = {}  # each message, and its line

    def add_mistake(self, line: int, key: str, problem: str) -> None:
        text = f"{self.path}:{line}: {key}: {problem}" if key else f"{self.path}:{line}: {problem}"
        self.mistakes[_one_line(text if text.endswith((".", "?")) else text + ".")] = line
        if len(self.mistakes) >= MAX_MISTAKES:
            raise self.error()

    def error(self) -> UsageError:
        lines = sorted(self.mistakes, key=self.mistakes.__getitem__)
        if len(lines) > 1:
            more = " or more" if len(lines) >= MAX_MISTAKES else ""
            lines.insert(0, f"{self.path} has {len(lines)}{more} mistakes:")
        return UsageError("\n".join(lines))

    def host_path(self, written: str) -> Path:
        return Path(os.path.normpath(self.root / os.path.expanduser(written)))


@dataclass(frozen=True)
class YamlMapping:
    """A mapping whose keys were read. A key whose value is a mistake is in `written`, but not in `values`."""

    written: dict[str, YamlValue] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    has_unknown_keys: bool = False


@dataclass(frozen=True)
class YamlValue:
    """A value, and where it was written."""

    node: yaml.Node
    key: str  # in full, such as groups.unit.tests[0]
    line: int
    file: MatrixFile

    @property
    def is_null(self) -> bool:
        return self.node.tag == _NULL

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    def reject(self, problem: str) -> None:
        """Records a mistake. Reading goes on, so that the user learns of all of them at once."""
        self.file.add_mistake(self.line, self.key, problem)

    def expected(self, form: str, choices: Collection[str] = ()) -> ValueError:
        if self.is_null:
            return ValueError(f"expected {form}, but there is no value")
        if isinstance(self.node, yaml.ScalarNode):
            return ValueError(f'expected {form}, not "{self.node.value}".{did_you_mean(self.node.value, choices)}')
        if self.is_mapping:
            return ValueError(f'expected {form}, not a mapping. Text that holds ": " needs quotes.')
        return ValueError(f"expected {form}, not a list")

    def read(self, reader: Reader[T]) -> T | None:
        """The value, or None once its mistake is recorded."""
        try:
            return reader(self)
        except ValueError as error:
            self.reject(str(error))
            return None

    def verbatim(self, form: str) -> str:
        """A scalar exactly as it was written, be it empty, `null` or `0.10`."""
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.expected(form)
        if "\0" in self.node.value:
            raise self.expected(f"{form} without a NUL character")
        return str(self.node.value)

    def text(self, form: str) -> str:
        value = self.verbatim(form).strip()
        if self.is_null or not value:
            raise self.expected(form)
        if value[0] + value[-1] in _CURLY_QUOTES and not getattr(self.node, "style", None):
            raise ValueError(f"YAML reads the curly quotes in {value} as text; use straight ones")
        return value

    def items(self) -> list[YamlValue]:
        """The items of a list. One value is a list of one."""
        if not isinstance(self.node, yaml.SequenceNode):
            return [] if self.is_null else [self]
        return [
            YamlValue(node, f"{self.key}[{index}]", line_of(node), self.file)
            for index, node in enumerate(self.node.value)
        ]

    def pairs(self, form: str) -> dict[str, YamlValue]:
        """The keys of a mapping, merge keys resolved."""
        if self.is_null:
            return {}
        if not self.is_mapping:
            raise self.expected(form)
        merged: dict[str, YamlValue] = {}
        own: dict[str, YamlValue] = {}
        lines: dict[str, int] = {}
        for key, node in self.node.value:
            if not isinstance(key, yaml.ScalarNode):
                self.file.add_mistake(line_of(key), self.key, "expected a plain key, not a list or a mapping")
                continue
            child = YamlValue(node, f"{self.key}.{key.value}" if self.key else key.value, line_of(key), self.file)
            if key.value in lines:
                child.reject(f"this key is a duplicate of the one on line {lines[key.value]}; keep one of them")
            elif key.tag == _MERGE:
                merged = self._merged(child)
            else:
                own[key.value] = child
            lines.setdefault(key.value, child.line)
        return merged | own

    def _merged(self, sources: YamlValue) -> dict[str, YamlValue]:
        merged: dict[str, YamlValue] = {}
        for source in sources.items():
            as_own = YamlValue(source.node, self.key, sources.line, self.file)
            for key, child in (as_own.read(lambda value: value.pairs('a mapping after "<<"')) or {}).items():
                merged.setdefault(key, child)
        return merged

    def mapping(self, readers: Mapping[str, Reader[Any]], required: Collection[str] = ()) -> YamlMapping:
        keys = ", ".join(readers)
        written: dict[str, YamlValue] = {}
        values: dict[str, Any] = {}
        hints = []
        for key, child in self.pairs(f"a mapping with the keys {keys}").items():
            if key in readers:
                written[key] = child
                try:
                    values[key] = readers[key](child)
                except ValueError as error:
                    child.reject(str(error))
            elif self.key or not key.startswith("x-"):
                hints.append(did_you_mean(key, readers))
                child.reject(f"unknown key; expected one of {keys}.{hints[-1]}")
        for key in required:
            # A misspelt key is one mistake, not two.
            if key not in written and did_you_mean(key, [key]) not in hints:
                self.reject(f'the key "{key}" is required')
        return YamlMapping(written, values, has_unknown_keys=bool(hints))


def _one_line(text: str) -> str:
    if len(text) > 700:
        text = f"{text[:450]} ... {text[-200:]}"
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
