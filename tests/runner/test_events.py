"""The event log: what is written reads back, with secrets masked in every field that is not marked otherwise."""

import contextlib
import json
from datetime import date
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import pytest

from gpumatrix.events.log import EventLog, read_events
from gpumatrix.events.secrets import Masker
from gpumatrix.events.types import UNMASKED, CellEvent, DamagedEvent, Event, RunEvent, RunProblemEvent

KINDS = [kind for kind in (*Event.__subclasses__(), *CellEvent.__subclasses__()) if kind is not CellEvent]
SECRET = "hunter-two"


def example(hint, text, unmasked):
    """A value of that type, in which every list has an item and every field is set."""
    origin, inner = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return example(inner[0], unmasked if UNMASKED in inner else text, unmasked)
    if origin is Literal:
        return inner[0]
    if origin in (Union, UnionType):
        return example(next(each for each in inner if each is not NoneType), text, unmasked)
    if origin in (list, tuple):
        return origin(example(each, text, unmasked) for each in inner if each is not ...)
    if origin is dict:
        return dict([[example(each, text, unmasked) for each in inner]])
    if isinstance(hint, type) and issubclass(hint, Enum):
        return next(iter(hint))
    if isinstance(hint, type) and issubclass(hint, msgspec.Struct):
        return hint(**{field.name: example(field.type, text, unmasked) for field in msgspec.structs.fields(hint)})
    # A type that is not known here, such as a dataclass, is not known to the masker either.
    return {str: text, Any: text, bool: True, int: 1, float: 1.0, date: date(2030, 1, 1)}[hint]


def written_and_read(event, folder, *secrets):
    with contextlib.closing(EventLog(folder, Masker(secrets))) as log:
        (log.begin if isinstance(event, RunEvent) else log.add)(event)
        log.flush()
    (read,) = read_events(folder / "events.jsonl")
    return msgspec.structs.replace(read, time=1.0)


@pytest.mark.parametrize("kind", KINDS)
def test_every_text_is_masked_unless_its_type_exempts_it(kind, tmp_path):
    read = written_and_read(example(kind, f"a {SECRET} b", SECRET), tmp_path, SECRET)
    assert read == example(kind, "a *** b", SECRET)


@pytest.mark.parametrize("kind", KINDS)
def test_a_secret_that_is_one_of_gpumatrixs_own_words_spoils_no_event(kind, tmp_path):
    read = written_and_read(example(kind, "42", "42"), tmp_path, "e", "d")  # as in passed, selected, failed and red
    assert read == example(kind, "42", "42")


@pytest.mark.parametrize("kind", KINDS)
def test_a_byte_that_is_not_utf8_survives(kind, tmp_path):
    assert written_and_read(example(kind, "caf\udce9", "\udcff"), tmp_path) == example(kind, "caf\udce9", "\udcff")


def test_a_new_field_is_masked_with_no_word_about_it():
    later = msgspec.defstruct("Later", [("hints", dict[str, list[str]])])
    assert Masker([SECRET]).data(later({SECRET: [SECRET]})) == later({"***": ["***"]})


def test_unknown_events_and_fields_are_no_damage_but_a_missing_time_is(tmp_path):
    lines = [
        {"event": "later", "time": 1, "cell": 0, "what": []},
        {"event": "problem", "time": 1, "reason": "why", "later": {}},
        {"event": "problem", "reason": "why"},
    ]
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert list(read_events(tmp_path / "events.jsonl")) == [
        Event(time=1),
        RunProblemEvent("why", time=1),
        DamagedEvent(),
    ]
