"""`gpumatrix schema`: prints the matrix's JSON Schema."""

from __future__ import annotations

import argparse
import json

from gpumatrix.errors import ExitCode

SUMMARY = "print the matrix's JSON Schema, for an editor"
EXAMPLES = {"schema > matrix.schema.json": "for `# yaml-language-server: $schema=matrix.schema.json`"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def main(options: argparse.Namespace) -> ExitCode:
    from gpumatrix.matrix.schema import schema

    print(json.dumps(schema(), indent=1))
    return ExitCode.GREEN
