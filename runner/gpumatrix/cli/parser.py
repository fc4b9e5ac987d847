"""From the words of a command line to a command and its options."""

from __future__ import annotations

import argparse
import os
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from gpumatrix import __version__
from gpumatrix.cli import adopt, ci, clean, flags, local, submit, tools
from gpumatrix.cli.command import Command
from gpumatrix.errors import UsageError, did_you_mean

COMMANDS = {
    "run": local.RUN,
    "plan": local.PLAN,
    "report": local.REPORT,
    "build": local.BUILD,
    "shell": local.SHELL,
    "gpus": local.GPUS,
    "ci": ci.CI,
    "submit": submit.SUBMIT,
    "clean": clean.CLEAN,
    **adopt.COMMANDS,
    "schema": tools.SCHEMA,
    "completion": tools.COMPLETION,
}
_EXAMPLES = """\
examples:
  gpumatrix run                                   whatever this machine can run
  gpumatrix run --target hopper --group dcp       one cell, which must run
  gpumatrix run --shard 1/4 --out out/1           one of four jobs
  gpumatrix report out --all                      merge them, and require every cell
  gpumatrix run -- -k attention                   only the tests that pytest's -k keeps

exit codes: 0 green, 1 a test failed, 2 bad usage or matrix, 3 incomplete, 130 interrupted"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options, and what follows `--`."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    own, for_pytest = list(arguments[:cut]), list(arguments[cut + 1 :])
    parser, commands = _build()
    if "_ARGCOMPLETE" in os.environ:
        tools.complete(parser, commands.values())
    if own[:1] == ["help"]:
        own = [*own[1:], "--help"]
    if own and not own[0].startswith("-") and own[0] not in commands:
        _refuse(own[0], "command", list(commands), " See `gpumatrix --help`.")
    options, unknown = parser.parse_known_args(own)
    if options.command is None:
        raise UsageError(f"Name a command: {', '.join(commands)}. See `gpumatrix --help`.")
    takes_pytest = COMMANDS[options.command].takes_pytest
    if unknown:
        known = list(flags_by_command()[options.command])
        hint = "pytest's own arguments go after `--`." if takes_pytest else f"See `gpumatrix {options.command} --help`."
        _refuse(unknown[0].partition("=")[0], "argument", known, f" {hint}")
    if for_pytest and not takes_pytest:
        raise UsageError(f"`gpumatrix {options.command}` takes no pytest arguments. Leave out what follows `--`.")
    return options, for_pytest


def flags_by_command() -> dict[str, dict[str, bool]]:
    """Each command's flags, and whether each takes a value."""
    return {
        name: {flag: action.nargs != 0 for action in command._actions for flag in action.option_strings}
        for name, command in _build()[1].items()
    }


def _refuse(word: str, kind: str, known: list[str], otherwise: str) -> NoReturn:
    # Flags share their dashes, which makes any two of them look a little alike.
    hint = did_you_mean(word, known, likeness=0.65) or otherwise
    raise UsageError(f'Unknown {kind} "{word}".{hint}')


def _build() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(
        prog="gpumatrix",
        description="Run a pytest suite on every GPU architecture that a project supports.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpumatrix {__version__}")
    _matrix(parser, None)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        sentence = f"{command.summary[0].upper()}{command.summary[1:]}."
        added = subparsers.add_parser(
            name,
            help=command.summary,
            description=sentence,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        _matrix(added, argparse.SUPPRESS)
        command.add_flags(added)
        added.epilog = "\n\n".join(filter(None, [textwrap.fill(added.epilog or "", 78), _examples(command)]))
    return parser, dict(subparsers.choices)


def _examples(command: Command) -> str:
    lines = [f"  gpumatrix {arguments}\n      {meaning}" for arguments, meaning in command.examples]
    return "\n".join(["examples:", *lines]) if lines else ""


def _matrix(parser: argparse.ArgumentParser, default: object) -> None:
    text = "the matrix (default: matrix.yaml, searched upwards)"
    parser.add_argument("--matrix", type=flags.path, default=default, metavar="FILE", help=text)
