"""Writes the files of the manual that are derived from the code. Run `python docs/generate.py` to renew them."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, get_args, get_type_hints

import msgspec

from gpumatrix.cli.parser import build_parsers, load_command
from gpumatrix.events import json_files, types
from gpumatrix.matrix import ci, document, image, metrics, model, nvidia, values
from gpumatrix.matrix.keys import Key, keys_of
from gpumatrix.matrix.schema import descriptions, schema
from gpumatrix.reports import json_report
from gpumatrix.reports.json_report import ReportHead, ReportLists
from gpumatrix.verdict import model as verdict

DOCS = Path(__file__).parent
NOTICE = "<!-- Written by docs/generate.py. Change the code, and run that again. -->"


def command_reference() -> str:
    main, commands = build_parsers()
    lines = [
        "# Commands",
        "",
        NOTICE,
        "",
        "`gpumatrix` and `python -m gpumatrix` are the same program. `gpumatrix COMMAND --help` lists the same flags.",
        "",
        "| Command | What it does |",
        "|---|---|",
        *(f"| [`{name}`](#{name}) | {load_command(name).SUMMARY} |" for name in commands),
        "",
        "These go before the command. `--matrix` may also follow it.",
        "",
        *_flag_table([action for action in main._actions if action.option_strings]),
    ]
    for name, parser in commands.items():
        lines += _command_section(name, parser)
    return "\n".join(lines)


def _command_section(name: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    actions = [action for action in parser._actions if action.dest not in ("help", "matrix")]
    flags = [action for action in actions if action.option_strings]
    usage = ["gpumatrix", name, *(_spelling(action) for action in actions if action not in flags)]
    usage += ["[FLAGS]"] if flags else []
    usage += ["[-- PYTEST_ARGS]"] if parser.get_default("pytest_args") is not None else []
    remark = str(parser.epilog).partition("examples:")[0]
    yield from (f"## {name}", "", f"{parser.description} {remark}".strip(), "", "```text", " ".join(usage), "```", "")
    if explained := [action for action in actions if action.help]:
        yield from _flag_table(explained)
    yield "```sh"
    for arguments, meaning in load_command(name).EXAMPLES.items():
        yield f"gpumatrix {arguments}  # {meaning}"
    yield from ("```", "")


def _flag_table(actions: list[argparse.Action]) -> Iterator[str]:
    yield from ("| Argument | Meaning |", "|---|---|")
    for action in actions:
        cells = f"`{_spelling(action)}`", str(action.help)
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
    yield ""


def _spelling(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else str(action.metavar or "")
    value = {"+": f"{value}...", "?": f"[{value}]"}.get(str(action.nargs), value)
    return " ".join([*action.option_strings[-1:], value]).strip()


def matrix_reference() -> str:
    """The introductions in reference/matrix.md.in, with each {{NAME}} filled in. A class's name stands for its keys."""
    title, _, text = (DOCS / "reference/matrix.md.in").read_text(encoding="utf-8").partition("\n")
    known = {
        name: item for module in (model, metrics, image, ci, document, values) for name, item in vars(module).items()
    }
    facts = _matrix_facts(re.findall(r"(?m)^## (.*)", text))

    def fill(found: re.Match[str]) -> str:
        if found[1] in facts:
            return facts[found[1]]
        item = known[found[1]]
        if isinstance(item, int):  # a limit
            return f"{item:,}" if item % 2**20 else f"{item // 2**20} MiB"
        return _key_list(item)

    notice = NOTICE.replace("the code", "the code or matrix.md.in")
    return f"{title}\n\n{notice}\n" + re.sub(r"\{\{(\w+)\}\}", fill, text)


def _matrix_facts(headings: list[str]) -> dict[str, str]:
    first_cuda = [
        f"| {_versions(gpu for gpu, first in nvidia.FIRST_CUDA.items() if first == cuda)} | {_versions([cuda])} |"
        for cuda in sorted(set(nvidia.FIRST_CUDA.values()))
    ]
    excludes = [
        f"- `{source}` cannot go with {', '.join(f'`{name}`' for name in names if name not in image.EXCLUDES)}."
        for source, names in image.EXCLUDES.items()
    ]
    return {
        "contents": " · ".join(f"[{heading}](#{heading.lower().replace(' ', '-')})" for heading in headings),
        "families": "; ".join(f"`{name}` is {_versions(gpus)}" for name, gpus in nvidia.FAMILIES.items()),
        "cards": ", ".join(nvidia.CARDS),
        "cuda_tags": ", ".join(nvidia.CUDA_TAGS.values()),
        "first_cuda": "\n".join(first_cuda),
        "excludes": "\n".join(excludes),
    }


def _key_list(record: type) -> str:
    described = descriptions(record)
    lines = []
    for name, key in keys_of(record).items():
        note = "required" if key.required else ", ".join(filter(None, (_default(key), "pytest only" * key.pytest_only)))
        form = re.sub(r"[*_<>]", r"\\\g<0>", key.kind.form)
        lines += [f"- **`{name}`**{f' ({note})' if note else ''}: {described[name]}\\", f"  *Takes {form}.*"]
    return "\n".join(lines)


def _default(key: Key) -> str:
    match key.default:
        case bool(switch):
            written = str(switch).lower()
        case float(seconds):
            written = f"{seconds / 3600:g}h" if seconds >= 3600 else f"{seconds / 60:g}m"
        case metrics.Allowance(amount):
            written = f"{amount:.0%}"
        case int() | str() if key.default != ".":
            written = str(key.default)
        case (_, *_):
            written = f"[{', '.join(key.default)}]"
        case _:  # nothing, or something that the description explains
            return ""
    return f"default `{written}`"


def _versions(versions: Iterable[tuple[int, int]]) -> str:
    return ", ".join(map(nvidia.dotted, versions))


def report_schema() -> str:
    classes = {
        name: kind for module in (types, json_files, verdict, json_report) for name, kind in vars(module).items()
    }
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
            _describe(form, classes[name])
    head = definitions.pop("ReportHead")
    body = _describe({"properties": dict(zip(lists, forms, strict=True))}, ReportLists)
    head["required"] += body["required"]
    head["properties"] |= body["properties"] | {"version": {"const": json_files.VERSION}}
    letters = f"^[{''.join(verdict.OUTCOMES)}]{{0,{verdict.KEPT_RUNS}}}$"
    definitions["Past"]["properties"]["outcomes"]["pattern"] = letters
    title = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "gpumatrix report.json"}
    return json.dumps(title | head | {"$defs": definitions}, indent=2) + "\n"


def _describe(form: dict[str, Any], kind: Any) -> dict[str, Any]:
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


# From each file's path below docs/ to the function that gives its text.
GENERATED: dict[str, Callable[[], str]] = {
    "reference/commands.md": command_reference,
    "reference/matrix.md": matrix_reference,
    "matrix.schema.json": lambda: json.dumps(schema(), indent=1) + "\n",
    "report.schema.json": report_schema,
}

if __name__ == "__main__":
    for path, generate in GENERATED.items():
        (DOCS / path).write_text(generate(), encoding="utf-8")
