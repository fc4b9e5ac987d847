"""`gpumatrix clean`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from gpumatrix.cli.command import Command


def _flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="also other projects' images and containers, anybody's")
    parser.add_argument("--dry-run", action="store_true", help="list them, and remove nothing")


def _clean(options: argparse.Namespace, _: Sequence[str]) -> int:
    from gpumatrix.commands.clean import clean
    from gpumatrix.request import Request

    return clean(Request(options.matrix), every_project=options.all, dry_run=options.dry_run)


CLEAN = Command(
    "remove the images, environments and containers that gpumatrix made for this project",
    _flags,
    _clean,
    examples=(("clean --dry-run", "list what would go"), ("clean --all", "every project's images too")),
)
