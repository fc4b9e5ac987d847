"""The worker of a `commands` group: each command is one test."""

from __future__ import annotations

import os
import re
import time

from .processes import describe_exit
from .shell import Shell
from .slot import Slot
from .wire import FINISH, Message, read_output

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PYTEST_SUMMARY = re.compile(r"^=* ?(no tests ran|\d+ [a-z ]+(?:, \d+ [a-z ]+)*) in \d+\.\d+s", re.MULTILINE)


def run_commands(slot: Slot, spec: Message) -> None:
    shell = Shell(spec["scratch"], "commands", ".")
    slot.send({"op": "working", "pid": os.getpid()})
    while (index := slot.next_record(idle=True)) != FINISH:
        if index < 0:
            continue
        slot.forget_output()
        slot.send({"op": "start", "test": index})
        started = time.monotonic()
        code = shell.run(spec["commands"][index])
        output = read_output(slot.folder)
        result = {"op": "result", "test": index, "duration": time.monotonic() - started, "output": output}
        slot.send({**result, **_judge(code, output)})
    slot.send({"op": "finishing"})


def _judge(code: int, output: str) -> Message:
    if code != 0:
        return {"outcome": "failed", "message": f"the command {describe_exit(code)}"}
    for summary in _PYTEST_SUMMARY.findall(_COLOUR.sub("", output)):
        if not re.search(r"passed|failed|error", summary):
            return {"outcome": "skipped", "message": f"pytest ran no test ({summary})", "ran_nothing": True}
    return {"outcome": "passed"}
