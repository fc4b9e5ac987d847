"""`gpumatrix completion`: prints a shell's completion script. The completions themselves come from cli/parser.py."""

from __future__ import annotations

import argparse

from gpumatrix.errors import ExitCode

SUMMARY = "print a script that makes a shell complete commands, flags, targets and groups"
EXAMPLES = {"completion bash > ~/.local/share/bash-completion/completions/gpumatrix": "for every new shell"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def main(options: argparse.Namespace) -> ExitCode:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["gpumatrix"], shell=options.shell))
    return ExitCode.GREEN
