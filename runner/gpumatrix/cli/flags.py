"""The flags that several commands share, and the kinds of value that flags take."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from gpumatrix.matrix.quantities import parse_duration

RUNTIMES = ("auto", "docker", "apptainer", "process")
_MOST_SHARDS = 1024


def add_repeatable(parser: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{text} (repeatable)")


def add_matrix(parser: argparse.ArgumentParser, default: object) -> None:
    text = "the matrix (default: matrix.yaml, searched upwards)"
    parser.add_argument("--matrix", type=path, default=default, metavar="FILE", help=text)


def add_cells(parser: argparse.ArgumentParser) -> None:
    add_repeatable(parser, "--target", "NAME", "only this target, which must run")
    add_repeatable(parser, "--group", "NAME", "only this group, which must run on some target")
    add_repeatable(parser, "--tag", "NAME", "only the groups with this tag")
    parser.add_argument("--all", action="store_true", help="every selected cell must run")
    parser.add_argument("--optional", action="store_true", help="include the optional groups and targets")


def add_selection(parser: argparse.ArgumentParser, *, tests: bool = True) -> None:
    add_cells(parser)
    parser.add_argument("--changed-since", metavar="REF", help="only the groups that the changes since REF concern")
    if tests:
        add_repeatable(parser, "--test", "ID", "only this test, function, class, file or folder")


def add_scheduling(parser: argparse.ArgumentParser) -> None:
    add_entry(parser)
    parser.add_argument("--shard", type=_shard, metavar="I/N", help="only shard I of N, counted from 1")
    add_history(parser)
    add_workers(parser)
    parser.add_argument("--retries", type=count(0, 100), metavar="N", help="further tries after a transient failure")


def add_entry(parser: argparse.ArgumentParser) -> None:
    add_repeatable(parser, "--entry", "NAME", "only this named entry of a group's `tests`")


def add_case(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--case", metavar="DIGEST", help="from a repro command: the case of --test with these values")


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=_workers, metavar="N|auto", help="tests at a time on each GPU")


def add_history(
    parser: argparse.ArgumentParser, text: str = "a report.json or pytest-split file, to balance shards"
) -> None:
    parser.add_argument("--history", type=path, metavar="FILE", help=text)


def add_runtime(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runtime", type=_runtime, metavar="|".join(RUNTIMES), help="default: the matrix's, or auto")
    parser.add_argument("--python", metavar="PATH", help="run as processes, with this interpreter")
    add_repeatable(parser, "--image", "[TARGET=]REF", "use this image, and build none")


def add_env(parser: argparse.ArgumentParser) -> None:
    add_repeatable(parser, "--env", "NAME[=VALUE]", "set this variable for setup and tests, or pass on yours")


def add_releases(parser: argparse.ArgumentParser) -> None:
    text = "install this release over the image's, before the tests (repeatable)"
    parser.add_argument(
        "--with", type=_release, action="append", default=[], dest="releases", metavar="NAME==VERSION", help=text
    )


def add_reporting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--baseline", type=path, metavar="REPORT", help="an earlier report.json, to tell what is new")
    parser.add_argument("--strict", action="store_true", help="exit 3 on audit findings that no waiver covers")
    parser.add_argument("--out", type=path, metavar="DIR", help="where the reports go (default: under .gpumatrix/)")


def add_cache(parser: argparse.ArgumentParser, text: str = "read and renew compiled kernels in this folder") -> None:
    parser.add_argument("--cache", type=path, metavar="DIR", help=text)


def add_hosts(parser: argparse.ArgumentParser, text: str = "do it on this host, over ssh") -> None:
    parser.add_argument("--on", type=_host, action="append", default=[], metavar="HOST", help=text)


def add_reuse(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--reuse", type=path, metavar="DIR", help=text)


def add_full(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="with --reuse: run all, and count what it would miss")


def add_ci_plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ci-plan", type=path, metavar="DIR", help="in a pipeline: follow what `ci --start` decided")


def allow_pytest_args(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(pytest_args=[])


def path(text: str) -> Path:
    if not text:  # it would mean the current folder
        raise argparse.ArgumentTypeError("expected a path, and it is empty; is a variable not set?")
    return Path(text)


def count(least: int, most: int = 99999, alternative: str = "") -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,5}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f'expected a whole number from {least} to {most}{alternative}, not "{text}"'
            )
        return int(text)

    return read


def _workers(text: str) -> int | str:
    return text if text == "auto" else count(1, 1024, " or auto")(text)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if found is None or not 1 <= int(found[1]) <= int(found[2]) <= _MOST_SHARDS:
        raise argparse.ArgumentTypeError(f'expected I/N such as 1/4, with 1 <= I <= N <= {_MOST_SHARDS}, not "{text}"')
    return int(found[1]), int(found[2])


def _host(text: str) -> str:
    from gpumatrix.matrix.ci import HOST, HOST_FORM

    if not re.fullmatch(HOST, text):
        raise argparse.ArgumentTypeError(f'expected {HOST_FORM}, not "{text}"')
    return text


def _release(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*==[\w.+!-]+", text):
        raise argparse.ArgumentTypeError(f'expected NAME==VERSION such as triton==3.4.0, not "{text}"')
    return text


def _runtime(text: str) -> str:
    if text not in RUNTIMES:
        raise argparse.ArgumentTypeError(f'"{text}" is unknown; expected {", ".join(RUNTIMES[:-1])} or {RUNTIMES[-1]}')
    return text


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
