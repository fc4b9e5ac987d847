"""Reads a pipeline file, or a folder of them, into steps."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from gpumatrix.errors import UsageError
from gpumatrix.matrix.document import Unreadable, line_of, read_document
from gpumatrix.matrix.kinds import BOOLEANS
from gpumatrix.text import read_text

_SUFFIXES = (".yaml", ".yml", ".json")
_EMOJI = re.compile(r":[a-z0-9_+-]+:|%[Nnt]\b")
# What a file or a group hands down. Other top-level keys are only there to hold anchors.
_INHERITED = ("env", "agents", "image", "secrets", "notify", "priority", "depends_on", "if", "if_changed", "skip")


class _Keys(dict[str, Any]):
    line = 1


class _Constructor(yaml.SafeLoader):
    """Keeps scalars as they are written, so that `ON` and `1.10` reach `env` unchanged."""

    def text(self, node: yaml.ScalarNode) -> str:
        return str(node.value)

    def keys(self, node: yaml.MappingNode) -> _Keys:
        keys = _Keys({str(key): value for key, value in self.construct_mapping(node, deep=True).items()})
        keys.line = line_of(node)
        return keys


_Constructor.add_constructor("tag:yaml.org,2002:map", _Constructor.keys)
for _kind in ("bool", "int", "float", "timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_kind}", _Constructor.text)


@dataclass(frozen=True)
class Step:
    """It notes which keys were read, so that the others can be listed."""

    where: str  # file and line
    keys: Mapping[str, Any]  # with those that it inherits from its file and group
    area: str | None = None  # the name of its group or file
    blocked: bool = False  # it comes after a block step
    _read: set[str] = field(default_factory=set)

    @property
    def label(self) -> str:
        written = next(filter(None, map(self.get, ("label", "name", "key", "block", "trigger", "input"))), "")
        return " ".join(_EMOJI.sub("", str(written)).split())

    @property
    def unread(self) -> list[str]:
        return [key for key, value in self.keys.items() if key not in self._read and value]

    def get(self, *spellings: str) -> Any:
        """The value under the first of these keys that has one."""
        self._read.update(spellings)
        return next((self.keys[key] for key in spellings if self.keys.get(key)), None)

    def text(self, *spellings: str) -> str | None:
        value = self.get(*spellings)
        if value is None or isinstance(value, str):
            return value
        raise self.mistake(spellings, "one value")

    def texts(self, *spellings: str) -> list[str]:
        value = self.get(*spellings) or []
        items = [item for item in (value if isinstance(value, list) else [value]) if item]
        if not all(isinstance(item, str) for item in items):
            raise self.mistake(spellings, 'text, or a list of texts; put one that holds ": " in quotes')
        return items

    def is_set(self, *spellings: str) -> bool:
        value = self.get(*spellings)
        return BOOLEANS.get(value.lower(), True) if isinstance(value, str) else bool(value)

    def count(self, *spellings: str) -> int | None:
        value = self.text(*spellings)
        if value is not None and not re.fullmatch(r"[0-9]{1,6}", value):
            raise self.mistake(spellings, f'a whole number, not "{value}"')
        return None if value is None else int(value)

    def mistake(self, spellings: tuple[str, ...], form: str) -> UsageError:
        key = next(key for key in spellings if self.keys.get(key))
        return UsageError(f"{self.where}: {key}: expected {form}.")


def read_steps(path: Path) -> tuple[list[Step], list[str]]:
    """The steps, and the files in a folder that hold none."""
    if not os.path.exists(path):
        raise UsageError(f"There is no {path}. Name a Buildkite pipeline file, or a folder of them.")
    files = sorted(f for f in path.rglob("*") if f.suffix in _SUFFIXES and f.is_file()) if path.is_dir() else [path]
    steps: list[Step] = []
    others = []
    for file in files:
        name = str(file.relative_to(path)) if path.is_dir() else file.name
        document = _read_file(file, in_folder=path.is_dir())
        document = {"steps": document} if isinstance(document, list) and not path.is_dir() else document
        if isinstance(document, dict) and isinstance(document.get("steps"), list) and document["steps"]:
            steps += _steps_in(document, name, {}, None)
        else:
            others.append(name)
    if not steps:
        raise UsageError(f"{path} has no `steps`. Name a Buildkite pipeline file, or a folder of them.")
    return steps, others


def _read_file(file: Path, *, in_folder: bool) -> object:
    try:
        return _Constructor("").construct_document(read_document(file))
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except Unreadable as error:
        # A folder may hold other files too, and one that is only comments is no mistake anywhere.
        if not re.search(r"(?m)^[\s{\"]*steps\b" if in_folder else r"(?m)^\s*[^#\s]", read_text(file, "the pipeline")):
            return None
        raise UsageError(f"{file}:{error.line}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{file}:{line}: not valid YAML: {error.problem}. Put the value in quotes.") from None


def _steps_in(group: Mapping[str, Any], file: str, outer: Mapping[str, Any], area: str | None) -> Iterator[Step]:
    shared = _merged(outer, {key: value for key, value in group.items() if key in _INHERITED})
    area = _EMOJI.sub("", str(group.get("group") or group.get("label") or "")).strip() or area
    blocked = False
    for item in filter(None, group["steps"]):
        keys = item if isinstance(item, dict) else {str(item): str(item)}
        where = f"{file}:{item.line}" if isinstance(item, _Keys) else file
        inner = isinstance(keys.get("steps"), list)
        for step in _steps_in(keys, file, shared, area) if inner else [Step(where, _merged(shared, keys), area)]:
            yield replace(step, blocked=step.blocked or blocked)
        blocked = blocked or "block" in keys


def _merged(outer: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**outer, **own}
    inherited, added = as_mapping(outer.get("env")), as_mapping(own.get("env"))
    if inherited and added is not None:
        merged["env"] = inherited | added
    return merged


def as_mapping(written: object) -> dict[str, str] | None:
    """Buildkite also takes a list of NAME=value. None for anything else."""
    written = written or {}
    if isinstance(written, dict) and all(isinstance(value, str | None) for value in written.values()):
        return {name: value or "" for name, value in written.items()}
    if isinstance(written, list) and all(isinstance(item, str) and "=" in item for item in written):
        return dict(item.split("=", 1) for item in written)
    return None
