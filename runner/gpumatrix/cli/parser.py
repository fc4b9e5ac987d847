"""The commands and their flags."""

from __future__ import annotations

import argparse
import difflib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from gpumatrix import __version__
from gpumatrix.errors import UsageError

NOT_BUILT = ("ci", "submit", "init", "doctor", "import", "--baseline", "--changed-since")
_MOST_SHARDS = 1000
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
    if own and not own[0].startswith("-") and own[0] not in commands:
        _refuse(own[0], "command", list(commands))
    options, unknown = parser.parse_known_args(own)
    if options.command is None:
        raise UsageError(f"Name a command: {', '.join(commands)}. See `gpumatrix --help`.")
    takes_pytest = options.command in ("run", "plan")
    if unknown:
        flags = list(flags_by_command()[options.command])
        _refuse(
            unknown[0].partition("=")[0], "argument", flags, " pytest's own arguments go after `--`." * takes_pytest
        )
    if for_pytest and not takes_pytest:
        raise UsageError(f"`gpumatrix {options.command}` takes no pytest arguments. Leave out what follows `--`.")
    return options, for_pytest


def flags_by_command() -> dict[str, dict[str, bool]]:
    """Each command's flags, and whether each takes a value."""
    return {
        name: {flag: action.nargs != 0 for action in command._actions for flag in action.option_strings}
        for name, command in _build()[1].items()
    }


def _refuse(word: str, kind: str, known: list[str], otherwise: str = "") -> NoReturn:
    if word in NOT_BUILT:
        raise UsageError(f"`{word}` is not built yet in gpumatrix {__version__}. See `gpumatrix --help` for what is.")
    close = difflib.get_close_matches(word, known, 1, 0.65)
    hint = f' Did you mean "{close[0]}"?' if close else otherwise or " See `gpumatrix --help`."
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

    def command(name: str, text: str, *flags: Callable[[argparse.ArgumentParser], None]) -> argparse.ArgumentParser:
        added = subparsers.add_parser(name, help=text, description=text[0].upper() + text[1:] + ".", allow_abbrev=False)
        _matrix(added, argparse.SUPPRESS)
        for add in flags:
            add(added)
        return added

    run = command("run", "build, collect, run and report", _cells, _test_names, _tests, _environment, _verdict)
    run.epilog = "Arguments after `--` go to pytest, and only narrow what each group runs."
    run.add_argument("--resume", action="store_true", help="run only what the run in --out did not finish")
    run.add_argument("--failed", action="store_true", help="run only what failed in the run in --out")
    run.add_argument(
        "--repeat", type=_count(1), default=1, metavar="N", help="run each test N times, to find flaky ones"
    )
    run.add_argument("--maxfail", type=_count(1), metavar="N", help="stop the whole run after N failures")
    plan = command(
        "plan", "collect, and show the shards without running a test", _cells, _test_names, _tests, _environment
    )
    plan.add_argument("--json", action="store_true", help="print JSON, with each shard's tests")
    report = command("report", "merge the runs in some folders into one report", _cells, _test_names, _verdict)
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="searched for runs, at any depth")
    build = command("build", "build the images; this needs no GPU", _cells, _environment)
    build.add_argument("--push", action="store_true", help="push each image to its `registry`")
    command("shell", "open a prompt in the container that a cell's tests get", _cells, _environment)
    gpus = command("gpus", "list this machine's GPUs, and the targets that they serve")
    gpus.add_argument("--json", action="store_true", help="print JSON")
    return parser, dict(subparsers.choices)


def _matrix(parser: argparse.ArgumentParser, default: object) -> None:
    text = "the matrix (default: matrix.yaml, searched upwards)"
    parser.add_argument("--matrix", type=Path, default=default, metavar="FILE", help=text)


def _repeatable(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{text} (repeatable)")


def _cells(parser: argparse.ArgumentParser) -> None:
    _repeatable(parser, "--target", "NAME", "only this target, which must run")
    _repeatable(parser, "--group", "NAME", "only this group, which must run on some target")
    _repeatable(parser, "--tag", "NAME", "only the groups with this tag")
    parser.add_argument("--all", action="store_true", help="every selected cell must run")
    parser.add_argument("--optional", action="store_true", help="include the optional groups")


def _test_names(parser: argparse.ArgumentParser) -> None:
    _repeatable(parser, "--test", "ID", "only this test, function, class, file or folder")


def _tests(parser: argparse.ArgumentParser) -> None:
    _repeatable(parser, "--entry", "NAME", "only this named entry of a group's `tests`")
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="only shard I of N, counted from 1")
    parser.add_argument(
        "--history", type=Path, metavar="FILE", help="a report.json or pytest-split file, to balance shards"
    )
    parser.add_argument("--workers", type=_workers, metavar="N|auto", help="tests at a time on each GPU")
    parser.add_argument("--retries", type=_count(0), metavar="N", help="further tries after a transient failure")


def _environment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runtime", type=_runtime, metavar="auto|docker|process", help="default: the matrix's, or auto"
    )
    parser.add_argument("--python", metavar="PATH", help="run as processes, with this interpreter")
    _repeatable(parser, "--image", "[TARGET=]REF", "use this image, and build none")


def _verdict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="exit 3 on audit findings that no waiver covers")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the reports go (default: under .gpumatrix/)")


def _count(least: int, alternative: str = "") -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) < least:
            raise argparse.ArgumentTypeError(
                f'expected a whole number from {least} to 99999{alternative}, not "{text}"'
            )
        return int(text)

    return read


def _workers(text: str) -> int | str:
    return text if text == "auto" else _count(1, " or auto")(text)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if found is None or not 1 <= int(found[1]) <= int(found[2]) <= _MOST_SHARDS:
        raise argparse.ArgumentTypeError(f'expected I/N such as 1/4, with 1 <= I <= N <= {_MOST_SHARDS}, not "{text}"')
    return int(found[1]), int(found[2])


def _runtime(text: str) -> str:
    if text not in ("auto", "docker", "process"):
        why = "apptainer is not built yet; use" if text == "apptainer" else f'"{text}" is unknown; expected'
        raise argparse.ArgumentTypeError(f"{why} auto, docker or process")
    return text
