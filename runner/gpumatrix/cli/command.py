"""What a command's module gives the parser."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpumatrix.request import Request


@dataclass(frozen=True)
class Command:
    """Every command's module is imported at each start, so `carry_out` imports what it needs only once called."""

    summary: str
    add_flags: Callable[[argparse.ArgumentParser], None]
    carry_out: Callable[[argparse.Namespace, Sequence[str]], int]  # given the options, and what follows `--`
    takes_pytest: bool = False
    examples: tuple[tuple[str, str], ...] = ()  # for --help: the arguments, and what they do


def request_of(options: argparse.Namespace, for_pytest: Sequence[str] = ()) -> Request:
    from gpumatrix.cli.to_request import to_request

    return to_request(options, for_pytest)
