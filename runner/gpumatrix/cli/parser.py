"""Parses a command line, and completes one for a shell."""

from __future__ import annotations

import argparse
import functools
import importlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from gpumatrix import __version__
from gpumatrix.cli import flags
from gpumatrix.errors import GpumatrixError, UsageError, did_you_mean

# In the order of --help. Each is a file in commands/.
COMMANDS = (
    *("run", "open", "bisect", "plan", "report", "build", "shell", "gpus", "ci", "submit", "clean"),
    *("init", "doctor", "audit", "import", "schema", "completion"),
)
_EPILOG = """\
examples:
  gpumatrix run                                   whatever this machine can run
  gpumatrix run --target hopper --group dcp       one cell, which must run
  gpumatrix run --shard 1/4 --out out/1           one of four jobs
  gpumatrix report out --all                      merge them, and require every cell
  gpumatrix run -k attention                      only the tests that pytest's -k keeps

exit codes: 0 green, 1 a test failed, 2 bad usage or matrix, 3 incomplete, 130 interrupted"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def load_command(name: str) -> ModuleType:
    return importlib.import_module(f"gpumatrix.commands.{name}")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """What follows `--` goes into `pytest_args`, and so do pytest's own options and paths before it."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    own, pytest_args = list(arguments[:cut]), list(arguments[cut + 1 :])
    if own[:1] == ["help"]:
        own = [*own[1:], "--help"]
    parser, commands = build_parsers(own[:1] if own and own[0] in COMMANDS else COMMANDS)
    if "_ARGCOMPLETE" in os.environ:
        _complete(parser, commands.values())
    if own and not own[0].startswith("-") and own[0] not in COMMANDS:
        _unknown("command", own[0], COMMANDS, "See `gpumatrix --help`.")
    options, unknown = parser.parse_known_args(own)
    if options.command is None:
        raise UsageError(f"Name a command: {', '.join(COMMANDS)}. See `gpumatrix --help`.")
    if "program" in options:
        options.program, pytest_args = pytest_args, []
        if unknown and not unknown[0].startswith("-"):
            raise UsageError(f"Put `--` before the command, as in `gpumatrix {options.command} -- {unknown[0]}`.")
    takes_pytest = "pytest_args" in options
    if unknown and takes_pytest:
        from gpumatrix.cli.pytest_arguments import first_stranger

        pytest_args = [*unknown, *pytest_args]
        unknown = [stranger] if (stranger := first_stranger(unknown)) is not None else []
    if unknown:
        hint = "A plugin's arguments go after `--`." if takes_pytest else f"See `gpumatrix {options.command} --help`."
        _unknown("argument", unknown[0].partition("=")[0], flags_by_command()[options.command], hint)
    if pytest_args and not takes_pytest:
        raise UsageError(f"`gpumatrix {options.command}` takes no pytest arguments. Leave out what follows `--`.")
    options.pytest_args, options.arguments = pytest_args, arguments
    return options


def peek(arguments: Sequence[str]) -> argparse.Namespace:
    """The command and the files that it names. `parse` stops at the first mistake, and this at none."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--out", "--matrix"):
        parser.add_argument(flag, nargs="?", const="")
    parser.add_argument("--history", "--baseline", nargs="?", action="append", default=[], dest="inputs")
    given, rest = parser.parse_known_args(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    given.inputs = [Path(path) for path in given.inputs if path]
    given.command = next((word for word in rest if not word.startswith("-")), None)
    given.rest = set(rest)
    return given


def build_parsers(names: Iterable[str] = COMMANDS) -> tuple[_Parser, dict[str, _Parser]]:
    """The main parser, and those of these commands."""
    parser = _Parser(
        prog="gpumatrix",
        description="Run a pytest suite on every GPU architecture that a project supports.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpumatrix {__version__}")
    flags.add_matrix(parser, default=None)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in names:
        command = load_command(name)
        examples = [f"  gpumatrix {arguments}\n      {meaning}" for arguments, meaning in command.EXAMPLES.items()]
        subparser = subparsers.add_parser(
            name,
            help=command.SUMMARY,
            description=f"{command.SUMMARY[0].upper()}{command.SUMMARY[1:]}.",
            epilog="\n".join(["examples:", *examples]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        flags.add_matrix(subparser, default=argparse.SUPPRESS)  # or it would undo one before the command
        command.add_flags(subparser)
    return parser, dict(subparsers.choices)


def flags_by_command() -> dict[str, dict[str, bool]]:
    """Each command's flags, and whether each takes a value."""
    return {
        name: {flag: action.nargs != 0 for action in command._actions for flag in action.option_strings}
        for name, command in build_parsers()[1].items()
    }


def _unknown(kind: str, word: str, known: Iterable[str], otherwise: str) -> NoReturn:
    # Flags share their dashes, which makes any two of them look a little alike.
    hint = did_you_mean(word, list(known), likeness=0.65) or f" {otherwise}"
    raise UsageError(f'Unknown {kind} "{word}".{hint}')


def _complete(parser: argparse.ArgumentParser, commands: Iterable[argparse.ArgumentParser]) -> None:
    """Answers the shell, and exits."""
    import argcomplete

    for action in (action for command in commands for action in command._actions):
        if action.dest in ("target", "group", "tag", "entry", "runtime"):
            action.completer = functools.partial(_values_of, action.dest)  # type: ignore[attr-defined]
    argcomplete.autocomplete(parser, always_complete_options=False)


def _values_of(flag: str, parsed_args: argparse.Namespace, **_: object) -> Sequence[str]:
    from gpumatrix.matrix.load import find_matrix, load_matrix
    from gpumatrix.matrix.model import target_names

    if flag == "runtime":
        return flags.RUNTIMES
    try:
        matrix = load_matrix(find_matrix(getattr(parsed_args, "matrix", None), Path.cwd()))
    except GpumatrixError:
        return ()
    return {
        "target": list(target_names(matrix.targets.values())),
        "group": list(matrix.groups),
        "tag": [tag for group in matrix.groups.values() for tag in group.tags],
        "entry": [entry.name for group in matrix.groups.values() for entry in group.entries if entry.name],
    }[flag]
