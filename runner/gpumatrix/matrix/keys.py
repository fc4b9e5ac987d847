"""How a key of the matrix is declared: as a field of a dataclass, with its kind, its default and a docstring.

    retries: int = key(kinds.integer(0, 100), 2)
    "How many more tries a test gets."

Reading, inheritance from `defaults`, the JSON Schema and the reference page all follow from that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field
from typing import Any, Generic, TypeVar, cast

from gpumatrix.matrix.values import YamlMapping, YamlValue

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Schema = dict[str, Any]  # JSON Schema, in which {"$ref": SomeDataclass} stands for a mapping of that class's keys

# The loader takes every value as text, where an editor sees a number or a boolean.
TEXT: Schema = {"type": ["string", "number", "boolean"]}
_REQUIRED: Any = MISSING


@dataclass(frozen=True)
class Kind(Generic[T_co]):
    """A kind of value, such as a duration. Call it to read one."""

    form: str  # what is accepted, for messages and for the reference
    parse: Callable[[YamlValue, str], T_co]  # gets the form too, and raises ValueError for a mistake
    schema: Schema = field(default_factory=TEXT.copy)

    def __call__(self, value: YamlValue) -> T_co:
        return self.parse(value, self.form)


def kind(form: str, schema: Schema = TEXT) -> Callable[[Callable[[YamlValue, str], T]], Kind[T]]:
    """Makes a Kind of the function that parses it."""
    return lambda parse: Kind(form, parse, schema)


@dataclass(frozen=True)
class Key:
    """What key() records. A bare Key, as a ClassVar, declares a key that only the loader uses, such as `defaults`."""

    kind: Kind[Any]
    default: Any = None
    required: bool = False
    pytest_only: bool = False  # a mistake in a group that runs `commands`, and not inherited by one
    merges: bool = False  # a group's mapping adds to that of `defaults`, where any other value replaces it


def key(kind: Kind[T], default: T = _REQUIRED, *, pytest_only: bool = False, merges: bool = False) -> T:
    """Declares a field that is read from the key of the same name. With no default, the key is required."""
    metadata = {"key": Key(kind, default, default is _REQUIRED, pytest_only, merges)}
    if default == {}:
        return cast(T, field(default_factory=dict, metadata=metadata))
    return field(default=default, metadata=metadata)


@functools.cache
def keys_of(record: Any) -> dict[str, Key]:
    # dataclasses.fields() would leave out the ClassVars.
    declared = {name: each.metadata.get("key", each.default) for name, each in record.__dataclass_fields__.items()}
    return {name: each for name, each in declared.items() if isinstance(each, Key)}


def required_keys(record: type) -> list[str]:
    return [name for name, each in keys_of(record).items() if each.required]


def read_keys(value: YamlValue, record: type, *, postponed: tuple[str, ...] = ()) -> YamlMapping:
    """Reads a mapping of the record's keys, except for those that the caller will read later."""
    readers = {name: (lambda value: None) if name in postponed else each.kind for name, each in keys_of(record).items()}
    return value.mapping(readers, required_keys(record))


def mapping_of(record: type[T]) -> Kind[T]:
    """The kind of a mapping whose keys are exactly the record's fields."""

    def parse(value: YamlValue, form: str) -> Any:
        values = read_keys(value, record).values
        # Where one is missing, that mistake is recorded, and so nothing will use the result.
        return record(**values) if values.keys() >= set(required_keys(record)) else None

    return Kind("a mapping", parse, {"$ref": record})
