"""Writes the files of the manual that are derived from the code. Run `python docs/generate.py` to renew them."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

from gpumatrix.cli.parser import build_parsers, load_command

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
    return " ".join([*action.option_strings[-1:], value + ("..." if action.nargs == "+" else "")]).strip()


# From each file's path below docs/ to the function that gives its text.
GENERATED: dict[str, Callable[[], str]] = {
    "reference/commands.md": command_reference,
}

if __name__ == "__main__":
    for path, generate in GENERATED.items():
        (DOCS / path).write_text(generate(), encoding="utf-8")
