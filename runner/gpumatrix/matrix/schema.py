"""Derives the JSON Schema for editors from the declared keys. It knows keys and shapes; the loader judges the rest."""

from __future__ import annotations

import ast
import inspect
from itertools import pairwise
from typing import Any

from gpumatrix.matrix.keys import Schema, keys_of, required_keys
from gpumatrix.matrix.model import Matrix


def schema() -> Schema:
    definitions: dict[str, Schema] = {}

    def resolved(part: Any) -> Any:
        if isinstance(part, type):  # the value of a "$ref"
            definitions[part.__name__] = resolved(_mapping_schema(part))
            return f"#/definitions/{part.__name__}"
        if isinstance(part, dict):
            return {name: resolved(item) for name, item in part.items()}
        return [resolved(item) for item in part] if isinstance(part, list) else part

    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "gpumatrix matrix, version 1",
        **resolved(_mapping_schema(Matrix)),
        "patternProperties": {"^x-": {}},
        "definitions": definitions,
    }


def descriptions(record: type) -> dict[str, str]:
    """The docstring under each field. Python does not keep those, so they are read from the source."""
    (definition,) = ast.parse(inspect.getsource(record)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(following.value).split())
        for field, following in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def _mapping_schema(record: type) -> Schema:
    described = descriptions(record)
    properties = {}
    for name, key in keys_of(record).items():
        assert name in described, f"{record.__name__}.{name} needs a docstring under it, which describes the key"
        # In this draft, what stands beside a reference is not read.
        shape = {"allOf": [key.kind.schema]} if "$ref" in key.kind.schema else key.kind.schema
        properties[name] = {"description": described[name], **shape}
    required = required_keys(record)
    mapping = {"type": "object", "required": required} if required else {"type": ["object", "null"]}
    return {**mapping, "properties": properties, "additionalProperties": False}
