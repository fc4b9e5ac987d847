"""One bash that runs commands in turn, so that each sees the folder, variables and jobs of those before it."""

from __future__ import annotations

import os
import select
import shutil
import subprocess
import sys

from .processes import describe_exit
from .protocol import WORKER_VARIABLES

# `set -e` alone would end bash, and with it the variables, functions and jobs that later commands need. So where it is
# about to, this trap leaves each function and sourced file, and then goes on with the outermost loop.
STOP_AT_FAILURE = (
    "set -E; trap '{ __status=$? __line=$LINENO; if [[ $- == *e* && $BASH_SUBSHELL == 0 ]]; then "
    '[[ ! ${BASH_SOURCE+inside} ]] || return "$__status"; set +e; continue 9999; fi; } 2>/dev/null\' ERR'
)

# Its folder and exports are saved after every command, so a new bash can go on after `exit` or a timeout.
_LOOP = r"""
exec 201<&"$1" 202>&"$2"
eval "exec $1<&- $2>&-"
__state=$3 __stop=$4
set --
__save() {
    local IFS=$'\n' __name
    {
        printf '%s\0' "$PWD"
        for __name in $(compgen -e); do printf '%s=%s\0' "$__name" "${!__name-}"; done
    } >|"$__state"
}
trap '{ __save; } 2>/dev/null' EXIT
__answer() {
    [[ ${__status-} ]] || return 0
    __save
    printf '%s %s\n' "$__status" "$((__line - __top))" >&202
}
while { set +e; __answer; IFS= read -r -d '' -u 201 __command; } 2>/dev/null; do
    for __once in 1; do  # a stray `break` ends only this loop
        { __status=0 __line=0; eval "$__stop"; set -e; } 2>/dev/null
        { __top=$LINENO; } 2>/dev/null; eval $'\n'"$__command"  # so that line 0 is eval itself
        { __status=$? __line=0; } 2>/dev/null
    done 201<&- 202>&-
done
"""


class Shell:
    def __init__(self, scratch: str, name: str, workdir: str) -> None:
        self._state = os.path.join(scratch, f"{name}.state")
        self._first = os.path.abspath(workdir), dict(os.environ)
        self._bash: subprocess.Popen[bytes] | None = None
        self._commands = self._statuses = -1

    def saved(self) -> tuple[str, dict[str, str]]:
        """The working directory and the environment, as the last command left them."""
        try:
            with open(self._state, "rb") as file:
                folder, *pairs = os.fsdecode(file.read()).split("\0")[:-1]
        except (OSError, ValueError):
            return self._first
        environment = dict(pair.split("=", 1) for pair in pairs)
        # Bash passes on names that it cannot hold as variables, and does not list them.
        return folder, {
            **{name: value for name, value in self._first[1].items() if not name.isidentifier()},
            **environment,
        }

    def run(self, command: str) -> str | None:
        """How it failed, if it did. It stops at its first failing line."""
        if self._bash is None:
            if shutil.which("bash") is None:
                print("`setup` and `commands` need bash, and this image has none.", file=sys.stderr, flush=True)
                return describe_exit(127)
            self._bash = self._start()
        with open(self._commands, "wb", closefd=False) as commands:
            commands.write(os.fsencode(command) + b"\0")
        while True:
            answered = select.select([self._statuses], [], [], 0.1)[0]
            status = os.read(self._statuses, 64) if answered else b""
            if status:
                return _failure(command, *map(int, status.split()))
            if answered or self._bash.poll() is not None:
                return _failure(command, self._ended(self._bash.wait()))

    def _start(self) -> subprocess.Popen[bytes]:
        folder, environment = self.saved()
        commands, self._commands = os.pipe()
        self._statuses, statuses = os.pipe()
        arguments = str(commands), str(statuses), self._state, STOP_AT_FAILURE
        bash = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", _LOOP, "bash", *arguments],
            pass_fds=(commands, statuses),
            cwd=folder if os.path.isdir(folder) else self._first[0],
            env={**environment, **{name: os.environ[name] for name in WORKER_VARIABLES if name in os.environ}},
            start_new_session=True,
        )
        os.close(commands)
        os.close(statuses)
        return bash

    def _ended(self, code: int) -> int:
        os.close(self._commands)
        os.close(self._statuses)
        self._bash = None
        return code


def _failure(command: str, code: int, line: int = 0) -> str | None:
    if code == 0:
        return None
    lines = command.rstrip().split("\n")
    where = f" at line {line} ({lines[line - 1].strip()})" if len(lines) > 1 and 0 < line <= len(lines) else ""
    return describe_exit(code) + where
