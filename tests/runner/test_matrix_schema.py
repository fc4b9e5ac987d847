"""The schema for editors agrees with the loader."""

import copy
import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from gpumatrix.errors import UsageError
from gpumatrix.matrix.schema import schema
from support.matrices import load_text

ROOT = Path(__file__).parents[2]
SCHEMA = schema()
VALIDATOR = Draft7Validator(SCHEMA)
EVERY_MAPPING = yaml.safe_load("""
version: 1
image: {cuda: 12.8, install: {path: .}}
targets:
  t:
    gpu: {capability: 9.0}
    runners: {github: {group: g}, gitlab: {tags: t}, slurm: {partition: p}}
defaults: {timeout: 1m}
groups: {g: {tests: {name: n, tests: t}}}
waivers: {test: t, reason: r}
causes: {cause: c, pattern: p}
mounts: {source: s, destination: /d}
ci: {install: false}
""")


def mappings(value=EVERY_MAPPING, path=()):
    if isinstance(value, dict):
        if path not in (("targets",), ("groups",)):
            yield path
        for key, item in value.items():
            yield from mappings(item, (*path, key))


def changed(path, key, value):
    document = place = copy.deepcopy(EVERY_MAPPING)
    for step in path:
        place = place[step]
    place[key] = value
    return document


def objects(form):
    """The forms of a mapping that a schema allows."""
    if "$ref" in form:
        yield from objects(SCHEMA["definitions"][form["$ref"].rpartition("/")[2]])
    for other in (*form.get("anyOf", ()), *form.get("allOf", ())):
        yield from objects(other)
    if "additionalProperties" in form:
        yield form


def keys_at(path):
    form = SCHEMA
    for step in path:
        (form,) = objects(form["properties"][step] if "properties" in form else form["additionalProperties"])
    return form["properties"]


def complaint(folder, document):
    (folder / "pyproject.toml").touch()
    try:
        load_text(folder, json.dumps(document))
    except UsageError as error:
        return str(error)
    return None


@pytest.mark.parametrize("path", [*mappings()], ids=".".join)
def test_both_know_the_same_keys(tmp_path, path):
    document = changed(path, "zzz", 1)
    known = re.search(r"unknown key; expected one of ([\w, ]+)\.", complaint(tmp_path, document))[1]
    assert sorted(keys_at(path)) == sorted(known.split(", "))
    assert not VALIDATOR.is_valid(document)


@pytest.mark.parametrize("path", [*mappings()], ids=".".join)
def test_what_loads_is_valid_and_what_is_offered_loads(tmp_path, path):
    values = [
        None,
        True,
        "no",
        0,
        2,
        "2",
        1025,
        12.8,
        "t",
        "auto",
        "none",
        "/a",
        "10m",
        [],
        ["t"],
        ["t", "g"],
        {},
        {"A": 1},
    ]
    for key, form in keys_at(path).items():
        for value in values:
            document = changed(path, key, value)
            assert complaint(tmp_path, document) or VALIDATOR.is_valid(document), (key, value)
        for value in form.get("enum", form.get("examples", ())) if key != "capability" else ():
            assert complaint(tmp_path, changed(path, key, value)) is None, (key, value)


def test_the_examples_are_valid(project):
    Draft7Validator.check_schema(SCHEMA)
    assert json.loads(project.call("schema").output) == SCHEMA
    assert json.loads((ROOT / "docs/matrix.schema.json").read_text()) == SCHEMA, (
        "renew it with `python docs/generate.py`"
    )
    VALIDATOR.validate(yaml.load((ROOT / "matrix.yaml").read_text(), yaml.BaseLoader))
    for example in re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/reference/matrix.md").read_text(), re.DOTALL):
        VALIDATOR.validate(EVERY_MAPPING | json.loads(json.dumps(yaml.safe_load(example), default=str)))
