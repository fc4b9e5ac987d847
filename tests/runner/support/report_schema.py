"""Derives docs/report.schema.json from the structs of the report. Run this file to renew it."""

import dataclasses
import inspect
import json
import re
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec

from gpumatrix.events import json_files, types
from gpumatrix.reports import json_report
from gpumatrix.reports.json_report import ReportHead, ReportLists
from gpumatrix.verdict import model

PATH = Path(__file__).parents[3] / "docs/report.schema.json"
CLASSES = {name: kind for module in (types, json_files, model, json_report) for name, kind in vars(module).items()}


def report_schema():
    # The writer's lists are lazy, and a schema knows only real ones.
    hints = get_type_hints(ReportLists)
    lists = {
        name: list[get_args(get_args(hint)[0] if type(None) in get_args(hint) else hint)]
        for name, hint in hints.items()
    }
    (_, *forms), definitions = msgspec.json.schema_components([ReportHead, *lists.values()])
    for name, form in definitions.items():
        form.pop("title")
        if "properties" in form:
            describe(form, CLASSES[name])
    head = definitions.pop("ReportHead")
    body = describe({"properties": dict(zip(lists, forms, strict=True))}, ReportLists)
    head["required"] += body["required"]
    head["properties"] |= body["properties"] | {"version": {"const": json_files.VERSION}}
    letters = f"^[{''.join(model.OUTCOMES)}]{{0,{model.KEPT_RUNS}}}$"
    definitions["Past"]["properties"]["outcomes"]["pattern"] = letters
    title = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "gpumatrix report.json"}
    return title | head | {"$defs": definitions}


def describe(form, kind):
    """Adds each field's comment. A field is always written, unless its struct omits defaults; then it is never null."""
    source = inspect.getsource(kind)
    comments = dict(re.findall(r"^    (\w+): .*?  # (.*)", source, re.MULTILINE))
    omits = not dataclasses.is_dataclass(kind) and kind.__struct_config__.omit_defaults
    optional = [field.name for field in msgspec.structs.fields(kind) if not field.required] if omits else []
    form["required"] = [name for name in form["properties"] if name not in optional]
    for name, field in form["properties"].items():
        field.pop("default", None)
        if name in optional and "anyOf" in field:
            field |= next(each for each in field.pop("anyOf") if each != {"type": "null"})
        if text := comments.get(name):
            field["description"] = f"{text if text.startswith('pytest') else text[0].upper() + text[1:]}."
    return form


if __name__ == "__main__":
    PATH.write_text(json.dumps(report_schema(), indent=2) + "\n")
